"""What a report holds of its runs, within a bounded size."""

import base64
import json
import math
import os
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from nemo_rl.config.masking import mask
from nemo_rl.config.schema import flatten
from nemo_rl.errors import UserError
from nemo_rl.tracking.health import Health
from nemo_rl.tracking.run_folder import KINDS, RunFolder
from nemo_rl.tracking.text import abridged

Json = dict[str, Any]

# The runs of a report share these.
_MOST_POINTS = 700_000
_ROLLOUT_BYTES = 10_000_000
_MOST_STEPS_IN_PART = 200
_LONGEST_TEXT = 40_000
_MOST_PICTURES = 16  # of a group


def encode(value: Any) -> str:
    """JSON that cannot end the script element around it."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str).replace("<", "\\u003c")


def describe_runs(paths: Sequence[Path], steps: Sequence[int] | None) -> list[Json]:
    folders = [RunFolder(path) for path in dict.fromkeys(path.resolve() for path in paths)]
    for folder in folders:
        if not (folder.metrics.is_file() and folder.owner()):
            raise UserError(f"{folder.path} is not a run folder: it has no metrics.jsonl and run.json")
    if missing := set(steps or ()) - {step for folder in folders for kind in KINDS for step in folder.steps_of(kind)}:
        raise UserError(f"--steps: there are no rollouts of step {min(missing)}")
    common = os.path.commonpath([folder.path.parent for folder in folders])
    return [{"name": _name(folder, common)} | _describe(folder, steps, len(folders)) for folder in folders]


def _name(folder: RunFolder, common: str) -> str:
    path = str(folder.path)
    masked = mask(path)
    if masked.endswith("}") and masked != path:  # the folder's own name is part of a variable's value
        return Path(masked).name
    return mask(str(folder.path.relative_to(common)))


def _without_expressions(tree: Json) -> Json:
    """Leave out the options that a saved config gives as `${...}`, whose values are not known here."""
    known = {key: value for key, value in tree.items() if not (isinstance(value, str) and "${" in value)}
    return {key: _without_expressions(value) if isinstance(value, dict) else value for key, value in known.items()}


def _describe(folder: RunFolder, steps: Sequence[int] | None, runs: int) -> Json:
    algorithm, config, history = folder.owner()["algorithm"], folder.config(), folder.history()
    health = Health(algorithm, _without_expressions(config), history)
    files = [(kind, step) for kind in KINDS for step in folder.steps_of(kind) if not steps or step in steps]
    return (
        {
            "algorithm": algorithm,
            "config": {
                key: json.dumps(value, ensure_ascii=False, default=str) for key, value in flatten(config).items()
            },
            "findings": [
                {
                    "stands": health.stands(each),
                    "step": each.step,
                    "first": each.first,
                    "last": each.last,
                    "count": each.count,
                }
                | each.symptom._asdict()
                for each in health.findings.values()
            ],
            "seconds": _seconds(history),
        }
        | _curves(history, _MOST_POINTS // runs)
        | _groups(folder, files, _ROLLOUT_BYTES // runs)
    )


def _seconds(history: list[Json]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for key, value in (item for row in history for item in row.items()):
        if key.startswith("time/") and value:
            totals[key.removeprefix("time/")] += value
    return totals


def _curves(history: list[Json], most_points: int) -> Json:
    """Past the bound, a point is the mean of several steps."""
    keys = [key for key in dict.fromkeys(key for row in history for key in row) if key != "step"]
    stride = max(1, math.ceil(len(history) * len(keys) / most_points))
    spans = [history[start : start + stride] for start in range(0, len(history), stride)]

    def mean(key: str, span: list[Json]) -> float | None:
        values = [value for row in span if isinstance(value := row.get(key), int | float) and math.isfinite(value)]
        return float(f"{fmean(values):.5g}") if values else None

    return {
        "stride": stride,
        "steps": [span[-1]["step"] for span in spans],
        "curves": {key: [mean(key, span) for span in spans] for key in keys},
    }


def _groups(folder: RunFolder, files: list[tuple[str, int]], room: int) -> Json:
    """All of them if they fit, and else the first groups of steps that are spread over the run."""
    fits = sum(folder.rows_at(*file).stat().st_size for file in files if folder.rows_at(*file).exists()) <= room
    share, chosen = room if fits else room // min(len(files), _MOST_STEPS_IN_PART), list[Json]()
    whole, kinds = True, [[file for file in files if file[0] == kind] for kind in KINDS]
    for _, (kind, step) in sorted(turn for own in kinds for turn in enumerate(_coarse_to_fine(own))):
        start = room
        for number, rows in groupby(folder.read_rows(kind, step), lambda row: row.get("group")):
            if start - room >= share:
                whole = False
                break
            group = {"kind": kind, "step": step, "group": number} | _group(list(rows), folder)
            if (size := len(encode(group).encode(errors="replace"))) > room:
                return {"groups": chosen, "whole": False}
            chosen.append(group)
            room -= size
    return {"groups": chosen, "whole": whole}


def _coarse_to_fine(items: list[tuple[str, int]]) -> Iterator[tuple[str, int]]:
    """The last, the first, the middle, the quarters, and so on."""
    yield from dict.fromkeys(items[-1:] + items[:1])
    spans = deque([(0, len(items) - 1)])
    while spans:
        low, high = spans.popleft()
        if high - low > 1:
            yield items[middle := (low + high) // 2]
            spans += [(low, middle), (middle, high)]


def _pictures(rows: list[Json], folder: RunFolder) -> Json:
    """Those of the prompt, and of what tools have returned."""
    names = list(dict.fromkeys(name for row in rows for name in row.get("media", ())))[:_MOST_PICTURES]
    files = [path for name in names if (path := folder.media / Path(name).name).is_file()]
    return {"pictures": [base64.b64encode(file.read_bytes()).decode() for file in files]} if files else {}


def _group(rows: list[Json], folder: RunFolder) -> Json:
    def text(value: Any) -> str | None:
        return None if value is None else abridged(str(value), _LONGEST_TEXT)

    def number(value: float | None) -> float | None:
        return float(f"{value:.5g}") if value is not None and math.isfinite(value) else None

    def played(row: Json) -> str | None:
        return text(
            "\n\n".join(f"[{m['role']}] {m['content']}" for m in row.get("transcript", ())) or row.get("response")
        )

    return {
        "prompt": text(rows[0].get("prompt")),
        "answer": text(rows[0].get("answer")),
        "responses": [
            [played(row), number(row.get("reward")), number(row.get("advantage")), row.get("stop_reason")]
            for row in rows
        ],
    } | _pictures(rows, folder)
