"""Sums of two numbers: a task that a small model learns in minutes, with nothing to download."""

from itertools import product

from nemo_rl.data.files import Row
from nemo_rl.seeds import derive_seed

NAME = "generated:arithmetic"
OPERANDS = range(10, 60)
TEST_SIZE = 200


def arithmetic_splits() -> dict[str, list[Row]]:
    """The same questions in every run. If `a + b` is tested, neither it nor `b + a` is trained on."""
    tested: dict[frozenset[int], tuple[int, int]] = {}
    trained = []
    for a, b in sorted(product(OPERANDS, OPERANDS), key=lambda pair: derive_seed(NAME, *pair)):
        operands = frozenset((a, b))
        if len(tested) < TEST_SIZE:
            tested.setdefault(operands, (a, b))
        elif operands not in tested:
            trained.append((a, b))
    return {"train": _rows(trained, "train"), "test": _rows(list(tested.values()), "test")}


def _rows(pairs: list[tuple[int, int]], split: str) -> list[Row]:
    return [
        Row({"question": f"What is {a} + {b}?", "answer": str(a + b)}, f"{NAME} ({split}), row {number}")
        for number, (a, b) in enumerate(pairs, 1)
    ]
