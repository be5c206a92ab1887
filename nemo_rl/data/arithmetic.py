"""Sums of two numbers: a task that a small model learns in minutes, with nothing to download."""

from itertools import product
from random import Random

from nemo_rl.data.files import RawRow
from nemo_rl.seeds import derive_seed

NAME = "generated:arithmetic"
SETS = (NAME, f"{NAME}-replies", f"{NAME}-preferences")
OPERANDS = range(10, 60)
TEST_SIZE = 200


def splits(name: str) -> dict[str, list[RawRow]]:
    """Return the train and test rows of one of `SETS`, which are the same in every run.

    If `a + b` is in the test split, neither it nor `b + a` is in the train split.
    """
    test_pairs: dict[frozenset[int], tuple[int, int]] = {}
    train_pairs = []
    for a, b in sorted(product(OPERANDS, OPERANDS), key=lambda pair: derive_seed(NAME, *pair)):
        operands = frozenset((a, b))
        if len(test_pairs) < TEST_SIZE:
            test_pairs.setdefault(operands, (a, b))
        elif operands not in test_pairs:
            train_pairs.append((a, b))
    rows: dict[str, list[RawRow]] = {}
    for split, pairs in (("train", train_pairs), ("test", list(test_pairs.values()))):
        rows[split] = []
        for number, (a, b) in enumerate(pairs, 1):
            rows[split].append(RawRow(_values(name, a, b), f"{name} ({split}), row {number}"))
    return rows


def _values(name: str, a: int, b: int) -> dict[str, str]:
    """Return a row's columns: a task for RL, a demonstration for SFT, or a preference pair, as `name` says."""
    question = f"What is {a} + {b}?"
    reply = "The answer is {}."
    if name == NAME:
        return {"question": question, "answer": str(a + b)}
    if name.endswith("replies"):
        return {"question": question, "response": reply.format(a + b), "answer": str(a + b)}
    wrong = Random(derive_seed(name, a, b)).choice([abs(a - b), a * b, 100 * a + b, a + b - 10])
    return {"question": question, "chosen": reply.format(a + b), "rejected": reply.format(wrong)}
