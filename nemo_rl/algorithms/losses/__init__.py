"""Losses over per-token outputs."""
