"""A model that answers requests without training: `nemo-rl chat` and `nemo-rl serve`."""
