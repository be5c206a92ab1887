"""Attention over packed sequences with shared prefixes, and the hook that makes a transformers model use it."""
