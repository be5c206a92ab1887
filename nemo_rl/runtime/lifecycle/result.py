"""What a finished run gives back, and says last."""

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


def summary(result: RunResult, *details: str) -> str:
    """What a run says last."""
    lines = [""]
    if validated := [row for row in result.metrics if "val/count" in row]:
        first, last = validated[0], validated[-1]
        for name in ("loss", "accuracy", "reward", "teacher_kl"):
            key = f"val/{name}"
            if last.get(key) is not None and (name == "accuracy" or last[key] != last.get("val/accuracy")):
                before = f"{first[key]:.3f} before, " if first["step"] == 0 and first.get(key) is not None else ""
                parts = [own.removeprefix(f"{key}/") for own in last if own.startswith("val/accuracy/")]
                label = f"{name} by {', '.join(parts)}" if name == "accuracy" and parts else name
                lines.append(f"Held-out {label}: {before}{last[key]:.3f} after ({last['val/count']} rows)")
    lines += details
    if result.best:
        lines.append(f"Best checkpoint: {result.best}")
    lines += [f"Run folder: {result.log_dir}", f"Model: {result.model or result.checkpoint}"]
    if not result.model:
        lines.append(f"To use it: nemo-rl export {shlex.quote(str(result.checkpoint))} OUT")
    return "\n".join(lines)
