"""What a finished run returns, and the summary that it prints."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class RunResult:
    """Where a finished run's files are, and its metrics.

    Attributes:
        log_dir: The run folder.
        checkpoint: The last step's checkpoint.
        model: The last step's model for transformers and vLLM, unless `checkpoint.export_final` is off.
        metrics: The rows of `metrics.jsonl`.
        best: The best checkpoint, with `checkpoint.save_best`.
    """

    log_dir: Path
    checkpoint: Path
    model: Path | None
    metrics: list[dict[str, Any]]
    best: Path | None = None


def summary(result: RunResult, *details: str, can_chat: bool) -> str:
    """Return a run's last message: its validation metrics, the lines in `details`, its files and how to use them."""
    lines = ["", *_validation_lines(result.metrics), *details]
    if result.best:
        lines.append(f"Best checkpoint: {result.best}")
    lines += [f"Run folder: {result.log_dir}", f"Model: {result.model or result.checkpoint}"]
    checkpoint = shlex.quote(str(result.checkpoint))
    if can_chat:
        lines.append(f"To talk to it: nemo-rl chat {checkpoint}")
    if not result.model:
        lines.append(f"To load it in transformers or vLLM: nemo-rl export {checkpoint} OUT")
    return "\n".join(lines)


def _validation_lines(metrics: list[dict[str, Any]]) -> list[str]:
    """Return a line for each of the main validation metrics, with its value before and after training."""
    validated = [row for row in metrics if "val/count" in row]
    if not validated:
        return []
    first = validated[0]
    last = validated[-1]
    lines = []
    for name in ("loss", "accuracy", "reward", "teacher_kl"):
        key = f"val/{name}"
        if last.get(key) is None:
            continue
        if name != "accuracy" and last[key] == last.get("val/accuracy"):  # as a reward of 0 or 1 only repeats it
            continue
        label = name
        if name == "accuracy":
            rewards = [other.removeprefix(f"{key}/") for other in last if other.startswith(f"{key}/")]
            if rewards:
                label = f"accuracy by {', '.join(rewards)}"
        before = f"{first[key]:.3f} before, " if first["step"] == 0 and first.get(key) is not None else ""
        lines.append(f"Held-out {label}: {before}{last[key]:.3f} after ({last['val/count']} rows)")
    return lines
