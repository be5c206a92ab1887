"""The parts of `gpu.py`, and what runs them. A part is a function that takes a `Job` and reports to it."""
