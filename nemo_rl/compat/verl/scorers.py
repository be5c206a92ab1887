"""Rewards that read the answer formats and give the scores of verl's built-in ones."""

import re
import string
from contextlib import ExitStack
from functools import cache
from typing import Any

from nemo_rl.data.chat.reasoning import reasoning_and_content

_TAIL = 300  # characters in which GSM8K's and DAPO's answers are looked for
_MATH_SETS = ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500")
_CODE_SETS = ("codecontests", "apps", "codeforces", "taco")
_UNITS = (
    "square ways integers dollars mph inches hours km units sue points feet minutes digits cents degrees cm gm pounds "
    "meters meals edges students childrentickets multiples"
)
# Pairs of a pattern and its replacement, in order: the spellings that Minerva's and MATH's graders take as the same.
_MINERVA = (
    (r"(?s).*=|an? |\.(?=\$)|\\\$|\\? ", ""),
    (r"^[^$]*\$([^$]*)\$.*|\$", r"\1"),
    ("mbox", "text"),
    (r",?\\text\{and\}", ","),
    ("|".join(_UNITS.split()), ""),
    (r'\\l?dots|\\text\{[ms.]?\}(\^[23])?|\\mathrm\{th\}|\^\\circ|\^\{\\circ\}|\\;|,\\!|\{,\}|"', ""),
    (r"\\(?:text|textbf|overline)\{(.*?)\}", r"\1"),
    (r"\\boxed\{(.*)\}", r"\1"),
    (r"frac([^{])(.)", r"frac{\1}{\2}"),
    (r"sqrt([^{])", r"sqrt{\1}"),
    (r"^[\d,]+$", lambda number: number[0].replace(",", "")),
)
_HENDRYCKS = (
    (r"\n|\\!", ""),
    (r"\\\\", r"\\"),
    ("[td]frac", "frac"),
    (r"\\left|\\right|\^\{\\circ\}|\^\\circ|\\[$%]|\\text\{ .*", ""),
    (r"(^|[ {])\.", r"\g<1>0."),
    (r"^[^=]{0,2}=(?=[^=]*$)", ""),
    (r"\\sqrt([^{])", r"\\sqrt{\1}"),
    (" ", ""),
    (r"\\frac([^{])(?:([^{])|(?=\{))", lambda parts: rf"\frac{{{parts[1]}}}" + (f"{{{parts[2]}}}" if parts[2] else "")),
    (r"^0\.5$", "1/2"),
    (r"^(-?[1-9]\d*|0)/(-?[1-9]\d*)$", r"\\frac{\1}{\2}"),
)


async def by_data_source(
    data_source: str, solution_str: str, ground_truth: Any, sandbox: dict[str, Any] | None = None
) -> dict[str, float]:
    """Score a response with the scorer that verl has for the row's `data_source`.

    Beside `score`, the result has `acc`, which says whether the answer is right whatever the scale.
    """
    if data_source in ("math", "math_dapo", "math_dapo_reasoning") or data_source.startswith("aime"):
        return dapo(solution_str, ground_truth)
    if data_source == "openai/gsm8k":
        score = gsm8k(solution_str, ground_truth)
    elif data_source in _MATH_SETS:
        score = boxed(solution_str, ground_truth)
    elif data_source.startswith("numina_"):
        score = _equivalent(solution_str, ground_truth)
    elif data_source.startswith("searchR1_"):
        score = search(solution_str, ground_truth)
    elif data_source == "hiyouga/geometry3k":
        is_right = _equivalent(rf"\boxed{{{_last_box(solution_str) or ''}}}", ground_truth)
        is_in_form = bool(re.fullmatch(r"(?s)<think>.*</think>.*\\boxed\{.*\}.*", solution_str))
        return {"score": 0.9 * is_right + 0.1 * is_in_form, "acc": is_right}
    elif data_source in _CODE_SETS:
        score = await _share_of_tests(solution_str, ground_truth, sandbox or {})
    else:
        raise ValueError(
            f"verl has no scorer for the data_source {data_source!r}. Set env.reward to `math` or to your own."
        )
    return {"score": score, "acc": float(score == 1)}


def gsm8k(solution_str: str, ground_truth: Any) -> float:
    """Score 1 if the last `#### NUMBER` is the answer, compared as text."""
    numbers = re.findall(r"#### (-?[0-9.,]+)", solution_str[-_TAIL:])
    return float(bool(numbers) and numbers[-1].replace(",", "") == str(ground_truth))


def boxed(solution_str: str, ground_truth: Any) -> float:
    """Score 1 if the last boxed expression is the answer, once both are normalised as for the MATH data set."""
    _, unbraced, rest = solution_str.rpartition("\\boxed ")
    answer = rest.partition("$")[0] if unbraced else _last_box(solution_str)
    return float(answer is not None and _normalize(answer, _HENDRYCKS) == _normalize(str(ground_truth), _HENDRYCKS))


def dapo(solution_str: str, ground_truth: Any, wrong: float = -1.0) -> dict[str, float]:
    """Score the last `Answer:` line, or else a box at the very end: 1 if it is right, and otherwise `wrong`."""
    if lines := re.findall(r"(?i)answer\s*:\s*(.+)", solution_str[-_TAIL:]):
        is_right = _normalize(lines[-1], _MINERVA).strip() == _normalize(str(ground_truth), _MINERVA).strip()
    else:
        is_right = _last_box(solution_str[-100:]) == str(ground_truth)
    return {"score": 1.0 if is_right else wrong, "acc": float(is_right)}


def search(solution_str: str, ground_truth: dict[str, Any]) -> float:
    """Score 1 if the last `<answer>` matches a target, or 0.25 if it does and there are over ten such tags."""

    def words(text: str) -> list[str]:
        without_punctuation = text.lower().translate(str.maketrans("", "", string.punctuation))
        return re.sub(r"\b(an?|the)\b", " ", without_punctuation).split()

    answers = re.findall(r"(?s)<answer>(.*?)</answer>", solution_str)
    targets = ground_truth["target"]
    if isinstance(targets, str):
        targets = [targets]
    if not answers or words(answers[-1]) not in map(words, targets):
        return 0.0
    return 0.25 if max(solution_str.count("<answer>"), solution_str.count("</answer>")) > 10 else 1.0


def _normalize(text: str, rules: tuple[tuple[str, Any], ...]) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def _last_box(text: str) -> str | None:
    """Return the contents of the last box, or None if there is none or it never closes."""
    _, found, rest = text.rpartition("\\boxed{")
    if not found:
        return None
    depth = 1
    for brace in re.finditer("[{}]", rest):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return rest[: brace.start()]
    return None


def _equivalent(response: str, answer: Any) -> float:
    from nemo_rl.environments.math_reward import math_reward

    return math_reward(reasoning_and_content(response)[1], answer)


async def _share_of_tests(response: str, tests: Any, sandbox: dict[str, Any]) -> float:
    """Score code by the share of the first ten tests that it passes."""
    from nemo_rl.data.task import Task
    from nemo_rl.environments.standard.code import run_test
    from nemo_rl.environments.standard.code_tests import tests_of
    from nemo_rl.environments.standard.reading import last_block

    code = last_block(reasoning_and_content(response)[1], "python") or response
    passed: list[bool] = []
    for test in tests_of(Task([], tests, location="the ground truth")):
        if len(passed) >= 10 and not all(passed):
            break
        passed.append(await run_test(_sandbox(**sandbox), code, test) == "passed")
    return sum(passed[:10]) / len(passed[:10])


@cache
def _sandbox(**options: Any) -> Any:
    """Return the sandbox with these options, which lasts as long as the reward's process."""
    from nemo_rl.config.environment import EnvConfig
    from nemo_rl.environments.services import Services

    return Services(EnvConfig.model_validate({"sandbox": options}), "env.reward_kwargs", (), ExitStack()).sandbox
