"""The loop that the RL algorithms share."""
