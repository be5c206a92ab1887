"""The runtime of SFT, DPO and reward models. `run.py` has the methods that their loops call."""
