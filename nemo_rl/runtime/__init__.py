"""From a config to running workers, and all that surrounds a training loop."""
