"""A file for each algorithm, whose `method` is what it gives the loop in `rl/` or in `supervised/`."""
