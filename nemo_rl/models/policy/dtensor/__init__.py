"""Hugging Face models trained with plain PyTorch and FSDP2."""
