"""Readers for the data sets whose rows NVIDIA's NeMo RL reshapes in code. Each serves as a `data.dataset_class`."""

import random
from collections.abc import Iterable, Iterator, Sequence
from string import ascii_uppercase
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


def mmlu(path: str) -> Iterator[Row]:
    """Yield the questions in one of OpenAI's CSV files of MMLU, in any of its languages."""
    for row in (row.values for row in open_source(path).rows):
        options = [row[letter] for letter in "ABCD"]
        yield _multiple_choice(row["Question"], options, row["Answer"]) | {"subject": row["Subject"]}


def mmlu_pro(path: str) -> Iterator[Row]:
    """Yield MMLU-Pro's questions, which have up to ten options."""
    for row in _rows(path):
        yield _multiple_choice(row["question"], row["options"], row["answer"]) | {"subject": row["category"]}


def gpqa_main(path: str) -> Iterator[Row]:
    """Yield GPQA's main set of questions."""
    return map(_shuffled_gpqa, _rows(path, "gpqa_main"))


def gpqa_diamond(path: str) -> Iterator[Row]:
    """Yield GPQA's diamond set of questions."""
    return map(_shuffled_gpqa, _rows(path, "gpqa_diamond"))


def _shuffled_gpqa(row: Row) -> Row:
    """Put the right answer among the three wrong ones, in an order that the question alone decides."""
    answers = [row["Correct Answer"], *(row[f"Incorrect Answer {number}"] for number in (1, 2, 3))]
    order = random.Random(row["Question"]).sample(range(4), 4)
    return _multiple_choice(row["Question"], [answers[index] for index in order], ascii_uppercase[order.index(0)])


def _multiple_choice(question: str, options: Sequence[Any], letter: str) -> Row:
    by_letter = {label: text for label, text in zip(ascii_uppercase, options, strict=False) if text is not None}
    lines = [f"Question: {question}", "Options:", *(f"{label}) {text}" for label, text in by_letter.items())]
    return {"prompt": "\n".join(lines), "answer": letter, "right_option": str(by_letter.get(letter, "")).strip()}


def _rows(path: str, subset: str | None = None) -> Iterable[Row]:
    """Return the rows of NAME:SPLIT, where NAME is a Hub id or a folder."""
    name, _, split = path.rpartition(":")
    return (row.values for row in open_source(name, subset).splits[split])
