"""Rollouts: sampling episodes from an engine and an environment, and scoring them.

Start with `episode.py`, which says what an episode holds, and `runner.py`, which plays one.
"""
