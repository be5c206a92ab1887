"""Seeing what a run does: its records and warnings, its use of the hardware, and profiles of chosen steps."""
