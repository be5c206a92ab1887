"""Rewards that read the answer formats and give the scores of NeMo RL's math environments."""

import re
from typing import Any

from nemo_rl.compat.verl.scorers import dapo

_TAIL = 300  # characters in which DAPO's answer is looked for


def dapo_reward(response: str, answer: Any) -> float:
    """Score 1 if the last `Answer:` line is right. A box alone does not count."""
    if not re.search(r"(?i)answer\s*:\s*.", response[-_TAIL:]):
        return 0.0
    return dapo(response, answer)["acc"]


def correctness_reward(response: str, answer: Any) -> float:
    """Score 1 if the text in the last `<answer>` tag is the answer, letter for letter."""
    return float(_tagged_answer(response) == str(answer))


def integer_reward(response: str) -> float:
    """Score 1 if the text in the last `<answer>` tag is made of digits."""
    return float(_tagged_answer(response).isdigit())


def format_reward(response: str) -> float:
    """Score 1 if the response is a `<think>` block and then, on a new line, its only `<answer>` block."""
    thought, _, tagged = response.removesuffix("\n").partition("</think>\n<answer>")
    has_one_answer = response.count("<answer>") == response.count("</answer>") == 1
    return float(has_one_answer and thought.startswith("<think>") and tagged.endswith("</answer>"))


def _tagged_answer(response: str) -> str:
    return response.rpartition("<answer>")[2].partition("</answer>")[0].strip()
