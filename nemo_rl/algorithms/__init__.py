"""The algorithms and their formulas.

Each of `grpo.py`, `ppo.py`, `distill.py`, `sft.py`, `dpo.py`, `kto.py` and `rm.py` has the loop that its command runs.
A loop uses public names only, so you can copy one, change it, and pass it to `nemo_rl.train(config, loop=f)`.
"""
