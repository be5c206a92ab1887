"""The `math` reward: find the answer that a response states, and compare it with the right one.

Whatever cannot be read for certain scores 0. Refusing a right answer wastes a sample, but paying a wrong one trains it.
"""

from nemo_rl.environments.math_reward.kinds import Answer, accepted_answers

__all__ = ["math_reward", "warm_up"]


def math_reward(content: str, answer: Answer) -> float:
    r"""Return 1 if the response's final answer is right, and otherwise 0.

    Args:
        content: The part of the response that follows its reasoning.
        answer: A number, text, LaTeX, a worked solution with a box or a marker, or a list of accepted answers.

    Raises:
        ValueError: If no response could give `answer`, as when its box is empty.

    >>> math_reward(r"So it is \boxed{2.5 \times 10^{7}}.", "25 million")
    1.0
    """
    return float(any(right.is_given_by(content) for right in accepted_answers(answer)))


def warm_up() -> None:
    """Build the LaTeX parser now, so that the first response's time limit does not pay for it."""
    math_reward(r"\boxed{(x + 1)^2 \sqrt{4}}", r"\frac{4 x^2 + 8 x + 4}{2}")
