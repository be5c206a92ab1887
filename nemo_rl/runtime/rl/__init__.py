"""The runtime of GRPO, PPO and distillation. `run.py` has the methods that their loops call."""
