"""NVIDIA NeMo Gym's agents and resources servers as a run's environment."""
