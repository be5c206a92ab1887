"""Sums of two numbers: a task that a small model learns in minutes, with nothing to download."""

from itertools import product
from random import Random

from nemo_rl.data.files import Row
from nemo_rl.seeds import derive_seed

NAME = "generated:arithmetic"
SETS = (NAME, f"{NAME}-replies", f"{NAME}-preferences")
OPERANDS = range(10, 60)
TEST_SIZE = 200


def splits(name: str) -> dict[str, list[Row]]:
    """The same questions in every run. If `a + b` is tested, neither it nor `b + a` is trained on."""
    tested: dict[frozenset[int], tuple[int, int]] = {}
    trained = []
    for a, b in sorted(product(OPERANDS, OPERANDS), key=lambda pair: derive_seed(NAME, *pair)):
        operands = frozenset((a, b))
        if len(tested) < TEST_SIZE:
            tested.setdefault(operands, (a, b))
        elif operands not in tested:
            trained.append((a, b))
    return {
        split: [Row(_values(name, *pair), f"{name} ({split}), row {number}") for number, pair in enumerate(pairs, 1)]
        for split, pairs in (("train", trained), ("test", list(tested.values())))
    }


def _values(name: str, a: int, b: int) -> dict[str, str]:
    question, reply = f"What is {a} + {b}?", "The answer is {}."
    if name == NAME:
        return {"question": question, "answer": str(a + b)}
    if name.endswith("replies"):
        return {"question": question, "response": reply.format(a + b), "answer": str(a + b)}
    wrong = Random(derive_seed(name, a, b)).choice([abs(a - b), a * b, 100 * a + b, a + b - 10])
    return {"question": question, "chosen": reply.format(a + b), "rejected": reply.format(wrong)}
