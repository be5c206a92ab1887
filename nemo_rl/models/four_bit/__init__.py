"""Frozen weights in bitsandbytes' 4-bit formats, for QLoRA."""
