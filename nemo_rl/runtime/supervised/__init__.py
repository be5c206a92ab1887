"""The runtime of SFT, DPO, KTO and reward models. `run.py` has the methods that their loops call."""
