"""Attention over prefix trees, and its place in a transformers model."""
