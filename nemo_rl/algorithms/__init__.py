"""The training algorithms and the loop they share."""
