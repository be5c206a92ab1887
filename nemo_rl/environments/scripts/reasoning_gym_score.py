"""A reasoning-gym task's own verdict. This file runs on its own, as a reward or in the sandbox."""

import json
from functools import cache
from typing import Any

import reasoning_gym


@cache
def _dataset(name: str, options: str) -> Any:
    return reasoning_gym.create_dataset(name, size=1, seed=0, **json.loads(options))


def score(response: str, entry: dict[str, Any], options: dict[str, Any]) -> float:
    metadata = entry["metadata"]
    dataset = _dataset(metadata["source_dataset"], json.dumps(options))
    if metadata["source_dataset"] in ("arc_agi", "rearc"):  # they compare with tuples, which a row cannot hold
        entry = entry | {"metadata": metadata | {"output": tuple(map(tuple, metadata["output"]))}}
    try:
        return float(dataset.score_answer(response, entry))
    except (ArithmeticError, AttributeError, LookupError, RecursionError, SyntaxError, TypeError, ValueError):
        return 0.0  # some do not expect a malformed answer, and the right one has been tried
