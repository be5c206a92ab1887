"""Recipes of verl, SkyRL and NVIDIA's NeMo RL, as native configs. No other package knows their keys."""
