"""The keys of TRL's configs and commands."""
