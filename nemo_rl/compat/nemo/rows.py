"""Readers for the data sets whose rows NVIDIA's NeMo RL reshapes in code. Each serves as a `data.dataset_class`."""

from collections.abc import Iterable, Iterator
from typing import Any

from nemo_rl.data.sources import open_source

Row = dict[str, Any]


def squad(path: str) -> Iterator[Row]:
    """Yield SQuAD's rows as demonstrations, with the passage as the system prompt."""
    for row in _rows(path):
        yield {"system": row["context"], "prompt": row["question"], "response": row["answers"]["text"][0]}


def helpsteer3(path: str) -> Iterator[Row]:
    """Yield HelpSteer3's rows as pairs. A tie has the first response on both sides, and so no gradient."""
    for row in _rows(path, "preference"):
        first = row["response1"]
        second = row["response2"]
        preference = row["overall_preference"]
        yield {
            "prompt": row["context"],
            "chosen": second if preference > 0 else first,
            "rejected": second if preference < 0 else first,
        }


def ranked(path: str) -> Iterator[Row]:
    """Yield rows of two ranked completions as pairs."""
    source = open_source(path)
    for row in (row.values for row in source.splits.get("train", source.rows)):
        best, worst = sorted(row["completions"], key=lambda completion: completion["rank"])
        if best["rank"] == worst["rank"]:
            raise ValueError("two completions have the same rank")
        yield {"prompt": row["context"], "chosen": best["completion"], "rejected": worst["completion"]}


def _rows(path: str, subset: str | None = None) -> Iterable[Row]:
    """Return the rows of NAME:SPLIT, where NAME is a Hub id or a folder."""
    name, _, split = path.rpartition(":")
    return (row.values for row in open_source(name, subset).splits[split])
