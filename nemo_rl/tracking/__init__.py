"""What a run shows and writes down: the console, the run folder, warnings, trackers and the HTML report."""
