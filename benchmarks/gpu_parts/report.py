"""The results so far, as Markdown."""

from collections.abc import Iterable
from typing import Any

from gpu_parts.job import Figures, Job

SECONDS_PER_STEP = "seconds per step"
STEP_COLUMNS = ["algorithm", "library", SECONDS_PER_STEP, "range", "tokens per step", "MFU", "peak GiB"]


def write_report(job: Job) -> None:
    results = list({(result["part"], result["name"]): result for result in job.read("result")}.values())
    steps = [result["figures"] for result in results if SECONDS_PER_STEP in result["figures"]]
    others = [result for result in results if SECONDS_PER_STEP not in result["figures"]]
    statuses = [[each["part"], each["status"], each["seconds"], each["reason"]] for each in job.read("status")]

    sections = ["# A rehearsal on the CPU\n\nIts times and sizes mean nothing." if job.rehearse else "# On one GPU"]
    sections.append(_table(["Part", "Status", "Seconds", "Reason"], statuses))
    if steps:
        header = [name[0].upper() + name[1:] for name in STEP_COLUMNS]
        sections += ["## Steps", _table([*header, "Speed-up over the fastest TRL"], _step_rows(steps))]
    if others:
        rows = [[each["part"], each["name"], "yes" if each["ok"] else "NO", _list(each["figures"])] for each in others]
        sections += ["## Checks and other figures", _table(["Part", "Result", "Right", "Figures"], rows)]
    if gaps := job.read("not exercised"):
        sections += ["## What a CPU could not exercise", "\n".join(f"- {gap['part']}: {gap['what']}" for gap in gaps)]
    job.report_file.write_text("\n\n".join(sections) + "\n")


def _step_rows(steps: list[dict[str, Any]]) -> Iterable[list[Any]]:
    for step in sorted(steps, key=lambda step: step["algorithm"]):
        by_trl = [each for each in steps if each["algorithm"] == step["algorithm"] and "TRL" in each["library"]]
        speed_up = ""
        if by_trl and step not in by_trl:
            speed_up = f"{min(each[SECONDS_PER_STEP] for each in by_trl) / step[SECONDS_PER_STEP]:.2f}x"
        yield [*(step.get(name, "") for name in STEP_COLUMNS), speed_up]


def _list(figures: Figures) -> str:
    return ", ".join(f"{name} {_cell(value)}" for name, value in figures.items())


def _table(header: list[str], rows: Iterable[list[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(_cell, row))} |" for row in [header, ["---"] * len(header), *rows])


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return " ".join(str(value).replace("|", "/").split())
