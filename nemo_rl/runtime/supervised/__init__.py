"""The loop that SFT, DPO and reward models share."""
