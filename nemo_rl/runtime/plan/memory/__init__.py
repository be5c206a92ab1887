"""The memory planner: it estimates a run's memory from configs alone, and chooses the options that make it fit."""
