"""The data that a report holds about its runs, kept within a size that a browser can open."""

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
from nemo_rl.tracking.run_folder import KINDS, Resume, RunFolder
from nemo_rl.tracking.text import abridged

Json = dict[str, Any]

# The runs of a report share the first two limits between them.
_MAX_POINTS = 700_000
_MAX_ROLLOUT_BYTES = 10_000_000
_MAX_SAMPLED_STEPS = 200  # that share those bytes when not all rollouts fit
_MAX_TEXT_CHARS = 40_000
_MIN_MESSAGE_CHARS = 100  # that are kept of each message of a long transcript
_MAX_CHANGE_CHARS = 300
_MAX_PICTURES = 16  # of a group


def encode(value: Any) -> str:
    """Return a value as JSON that cannot end the `<script>` element around it."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str).replace("<", "\\u003c")


def run_folders(paths: Sequence[Path]) -> list[RunFolder]:
    """Return the folders at these paths, each once."""
    return [RunFolder(path) for path in dict.fromkeys(path.resolve() for path in paths)]


def require_runs(folders: Sequence[RunFolder], steps: Sequence[int] | None) -> None:
    """Raise UserError unless each folder holds a run, and each of the steps has rollouts in one of them."""
    for folder in folders:
        if not folder.has_begun():
            raise UserError(f"{folder.path} is not a run folder: it has no metrics.jsonl and run.json")
    recorded = {step for folder in folders for kind in KINDS for step in folder.steps_of(kind)}
    missing = set(steps or ()) - recorded
    if missing:
        raise UserError(f"--steps: there are no rollouts of step {min(missing)}")


def describe_runs(folders: Sequence[RunFolder], steps: Sequence[int] | None = None) -> list[Json]:
    """Return what the report's page shows of each of these run folders."""
    common = os.path.commonpath([folder.path.parent for folder in folders])
    return [{"name": _name(folder, common)} | _describe(folder, steps, len(folders)) for folder in folders]


def describe_step(folder: RunFolder, kind: str, step: int) -> Json:
    """Return the groups of one step's rollouts or validation, and whether that is all of them."""
    return _groups(folder, [(kind, step)], _MAX_ROLLOUT_BYTES)


def _name(folder: RunFolder, common: str) -> str:
    """Return a run's name in the report: its path below the runs' common folder, with secrets masked."""
    path = str(folder.path)
    masked = mask(path)
    if masked.endswith("}") and masked != path:  # the folder's own name is part of a variable's value
        return Path(masked).name
    return mask(str(folder.path.relative_to(common)))


def _without_expressions(tree: Json) -> Json:
    """Leave out the options that a saved config gives as `${...}`, whose values are not known here."""
    known = {key: value for key, value in tree.items() if not (isinstance(value, str) and "${" in value)}
    return {key: _without_expressions(value) if isinstance(value, dict) else value for key, value in known.items()}


def _describe(folder: RunFolder, steps: Sequence[int] | None, num_runs: int) -> Json:
    """Return one run's config, findings, resumes, times, curves and rollouts. All are empty until it has begun."""
    owner = folder.owner() if folder.has_begun() else {}
    algorithm = owner.get("algorithm", "")
    config = folder.config() if owner else {}
    history = folder.history() if owner else []
    health = Health(algorithm, _without_expressions(config), history, folder.diagnoses() if owner else [])
    files = [(kind, step) for kind in KINDS for step in folder.steps_of(kind) if owner and (not steps or step in steps)]
    return {
        "algorithm": algorithm,
        "total_steps": owner.get("total_steps"),
        "logged_at": folder.metrics.stat().st_mtime if history else None,
        "config": {key: json.dumps(value, ensure_ascii=False, default=str) for key, value in flatten(config).items()},
        "findings": _findings(health),
        "resumes": [_resume(resume) for resume in folder.resumes()] if owner else [],
        "seconds": _total_seconds(history),
        "constants": _constants(history),
        "recorded": {kind: [step for _, step in own] for kind, own in groupby(files, lambda file: file[0])},
        **_curves(history, _MAX_POINTS // num_runs),
        **_groups(folder, files, _MAX_ROLLOUT_BYTES // num_runs),
    }


def _resume(resume: Resume) -> Json:
    changes = [[key, abridged(change, _MAX_CHANGE_CHARS)] for key, change in resume.changes.items()]
    return resume._asdict() | {"changes": changes}


def _findings(health: Health) -> list[Json]:
    return [
        {
            "stands": health.is_active(finding),
            "step": finding.step,
            "first": finding.first,
            "last": finding.last,
            "count": finding.count,
            **finding.symptom._asdict(),
        }
        for finding in health.findings.values()
    ]


def _total_seconds(history: list[Json]) -> dict[str, float]:
    """Return the sum of each `time/` metric over the run."""
    totals: dict[str, float] = defaultdict(float)
    for row in history:
        for key, value in row.items():
            if key.startswith("time/") and value:
                totals[key.removeprefix("time/")] += value
    return totals


def _constants(history: list[Json]) -> dict[str, float]:
    """Return the metrics that have only ever had one value. A curve cannot tell, as its points are rounded means."""
    first: Json = {}
    changed: set[str] = set()
    for row in history:
        changed.update(key for key, value in row.items() if first.setdefault(key, value) != value)
    return {key: value for key, value in first.items() if key not in changed and _number(value) is not None}


def _number(value: Any) -> float | None:
    """Return a number to five digits, or None for all that is not a finite number."""
    return float(f"{value:.5g}") if isinstance(value, int | float) and math.isfinite(value) else None


def _curves(history: list[Json], max_points: int) -> Json:
    """Return every metric's curve. Past `max_points` in all, each point is the mean of several steps."""
    keys = [key for key in dict.fromkeys(key for row in history for key in row) if key != "step"]
    stride = max(1, math.ceil(len(history) * len(keys) / max_points))
    spans = [history[start : start + stride] for start in range(0, len(history), stride)]

    def mean(key: str, span: list[Json]) -> float | None:
        values = [row[key] for row in span if isinstance(row.get(key), int | float) and math.isfinite(row[key])]
        return float(f"{fmean(values):.5g}") if values else None

    return {
        "stride": stride,
        "steps": [span[-1]["step"] for span in spans],
        "curves": {key: [mean(key, span) for span in spans] for key in keys},
    }


def _groups(folder: RunFolder, files: list[tuple[str, int]], max_bytes: int) -> Json:
    """Return the groups of rollouts in these files, each given by its kind and step, and whether that is all of them.

    If they do not all fit in `max_bytes`, the first groups of steps from all over the run are taken.
    """
    paths = [folder.rows_at(kind, step) for kind, step in files]
    if sum(path.stat().st_size for path in paths if path.exists()) <= max_bytes:
        bytes_per_file = max_bytes
    else:
        bytes_per_file = max_bytes // min(len(files), _MAX_SAMPLED_STEPS)

    groups: list[Json] = []
    is_whole = True
    total_bytes = 0
    for kind, step in _in_order_of_interest(files):
        file_bytes = 0
        for number, rows in groupby(folder.read_rows(kind, step), lambda row: row.get("group")):
            if file_bytes >= bytes_per_file:
                is_whole = False
                break
            group = {"kind": kind, "step": step, "group": number} | _group(list(rows), folder)
            size = len(encode(group).encode(errors="replace"))
            if total_bytes + size > max_bytes:
                return {"groups": groups, "whole": False}
            groups.append(group)
            file_bytes += size
            total_bytes += size
    return {"groups": groups, "whole": is_whole}


def _in_order_of_interest(files: list[tuple[str, int]]) -> list[tuple[str, int]]:
    """Order the files so that any number of the first ones cover the whole run. The kinds take turns."""
    ranked: list[tuple[int, tuple[str, int]]] = []
    for kind in KINDS:
        of_this_kind = [file for file in files if file[0] == kind]
        ranked += enumerate(_coarse_to_fine(of_this_kind))
    return [file for _, file in sorted(ranked)]


def _coarse_to_fine(items: list[tuple[str, int]]) -> Iterator[tuple[str, int]]:
    """Yield the last item, the first, the middle one, those at the quarters, and so on."""
    yield from dict.fromkeys(items[-1:] + items[:1])
    spans = deque([(0, len(items) - 1)])
    while spans:
        low, high = spans.popleft()
        if high - low > 1:
            middle = (low + high) // 2
            yield items[middle]
            spans += [(low, middle), (middle, high)]


def _pictures(rows: list[Json], folder: RunFolder) -> Json:
    """Return a group's thumbnails in base64: the prompt's pictures, and those that tools returned."""
    names = list(dict.fromkeys(name for row in rows for name in row.get("media", ())))[:_MAX_PICTURES]
    paths = [folder.media / Path(name).name for name in names]
    pictures = [base64.b64encode(path.read_bytes()).decode() for path in paths if path.is_file()]
    return {"pictures": pictures} if pictures else {}


def _group(rows: list[Json], folder: RunFolder) -> Json:
    """Return a group's prompt, answer, responses and pictures."""
    group = {"prompt": _text(rows[0].get("prompt")), "answer": _text(rows[0].get("answer"))}
    return group | {"responses": [_response(row) for row in rows]} | _pictures(rows, folder)


def _response(row: Json) -> Json:
    return {
        "messages": _messages(row),
        "reward": _number(row.get("reward")),
        "advantage": _number(row.get("advantage")),
        "stop": row.get("stop_reason"),
        **{failure: True for failure in ("timed_out", "forfeited") if row.get(failure)},
    } | _reward_parts(row)


def _messages(row: Json) -> list[list[str | None]]:
    """Return each message's role and text. They stay apart, so that no reply can pass for a tool's result."""
    transcript = row.get("transcript")
    if not transcript:
        return [[None, _text(row.get("response")) or ""]]
    texts = [str(message["content"]) for message in transcript]
    limit = _MAX_TEXT_CHARS
    while limit > _MIN_MESSAGE_CHARS and sum(min(len(text), limit) for text in texts) > _MAX_TEXT_CHARS:
        limit //= 2
    return [[str(message["role"]), abridged(text, limit)] for message, text in zip(transcript, texts, strict=True)]


def _reward_parts(row: Json) -> Json:
    """Return the `parts` of a reward, each as its name, its term and its unweighted score, and any other `scores`."""
    scores = {key.removeprefix("reward/"): _number(value) for key, value in row.items() if key.startswith("reward/")}
    terms = row.get("reward_parts")
    parts = []
    if isinstance(terms, dict):
        parts = [[name, _number(term), scores.pop(name, None)] for name, term in terms.items()]
    found = {"parts": parts, "scores": list(scores.items())}
    return {name: items for name, items in found.items() if items}


def _text(value: Any) -> str | None:
    return None if value is None else abridged(str(value), _MAX_TEXT_CHARS)
