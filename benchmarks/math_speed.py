"""Time the `math` reward beside math-verify's own `parse` and `verify`: python benchmarks/math_speed.py"""

import random
import statistics
import time
from collections.abc import Callable

from math_verify import parse, verify

from nemo_rl.environments.math_reward import math_reward, warm_up

PAIRS = 200  # of each kind; the numbers are drawn afresh, so that no cache helps
SOLUTION = "We add the two amounts, and then divide by the number of days. " * 15
# For each kind, a right answer and another way to write it.
KINDS = {
    "whole number": ("{a}{b}", "{a}{b}.0"),
    "quantity": ("{a} (meters)", r"{a} \text{{ m}}"),
    "fraction": ("{a}/{b}", r"\frac{{{a}}}{{{b}}}"),
    "tuple": ("({a},{b})", r"\left({a}, {b}.0\right)"),
    "radical": (r"{a}\sqrt{{{b}}}", r"\sqrt{{{b}}} \cdot {a}"),
    "polynomial": ("{a}x^2 + {b}x", "x({a}x + {b})"),
}


def math_verify_reward(response: str, answer: str) -> float:
    return float(verify(parse(f"${answer}$"), parse(response)))


def draw(right: str, stated: str, rng: random.Random) -> list[tuple[str, str]]:
    """Return responses and their right answers. Every second response is wrong."""
    pairs = []
    for index in range(PAIRS):
        a = rng.randint(2, 999)
        b = rng.randint(2, 999)
        response = rf"{SOLUTION}So it is $\boxed{{{stated.format(a=a + index % 2, b=b)}}}$."
        pairs.append((response, right.format(a=a, b=b)))
    return pairs


def milliseconds(reward: Callable[[str, str], float], pairs: list[tuple[str, str]]) -> float:
    """Return the mean processor time of a call."""
    times = []
    for response, answer in pairs:
        start = time.process_time()
        reward(response, answer)
        times.append(time.process_time() - start)
    return 1000 * statistics.fmean(times)


def main() -> None:
    warm_up()
    math_verify_reward(r"\boxed{x^2}", "x^2")
    rng = random.Random(0)
    print("| Answer | `math` | math-verify |\n|---|---|---|")
    for kind, (right, stated) in KINDS.items():
        ours = milliseconds(math_reward, draw(right, stated, rng))
        theirs = milliseconds(math_verify_reward, draw(right, stated, rng))
        print(f"| {kind} | {ours:.1f} ms | {theirs:.1f} ms |")


if __name__ == "__main__":
    main()
