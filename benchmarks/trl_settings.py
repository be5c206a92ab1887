"""What every benchmark tells TRL."""

from pathlib import Path
from typing import Any

from transformers import TrainingArguments

WEIGHTS = {"fp32": "float32", "bf16": "bfloat16"}
# The same objective as nemo_rl's default: no KL term, and the mean over all response tokens of the step.
GRPO = {"top_k": 0, "beta": 0.0, "loss_type": "dapo"}
# The faster cache on two cores. Eager attention and continuous batching, tried in fp32, were slower.
GRPO_ON_A_CPU = {"fp32": GRPO | {"cache_implementation": "static"}, "bf16": GRPO}


def training(steps: int, learning_rate: float, weights: str, folder: Path | str) -> dict[str, Any]:
    """With no output, no casts and nothing computed twice."""
    checkpointing = "activation_checkpointing"
    if not hasattr(TrainingArguments, checkpointing):  # before transformers 5.23
        checkpointing = "gradient_checkpointing"
    return {
        "max_steps": steps,
        "learning_rate": learning_rate,
        "lr_scheduler_type": "constant",
        "model_init_kwargs": {"dtype": WEIGHTS[weights]},
        "bf16": False,
        checkpointing: False,
        "optim": "adamw_torch_fused",
        "output_dir": str(folder),
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
