"""`nemo-rl rehearse`: a shrunken copy of a job, run on this machine and checked. Start reading at `rehearse.py`."""
