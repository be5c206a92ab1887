"""Faster forward passes for transformers' norms, attention and feed-forward blocks, in training and in decoding."""
