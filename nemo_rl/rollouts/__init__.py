"""Episodes from an engine and an environment."""
