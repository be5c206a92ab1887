"""The typed options and their loading."""
