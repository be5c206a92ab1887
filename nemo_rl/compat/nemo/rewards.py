"""Rewards that read the answer formats and give the scores of NeMo RL's math environments."""

import re
from typing import Any

from nemo_rl.compat.verl.scorers import dapo
from nemo_rl.environments.math_reward import math_reward

_TAIL = 300  # characters in which DAPO's answer is looked for

# "Answer" in the languages of MMLU's translations. Of a phrase such as Arabic's "the final answer", the last word.
_WORDS_FOR_ANSWER = (
    "answer antwort jawaban jibu réponse resposta respuesta risposta idahun ìdáhùn idáhùn àdáhùn àmọ̀nà ànúgọ àṣàyàn "
    "答案 答复 答曰 答 答え 回答 解答 답 답변 उत्तर উত্তর إجابة الجواب النهائية النهائي الصحيحة هي"
)
_ENGLISH_LABEL = re.compile(r"answer[\s*]*:", re.IGNORECASE)
_LABEL = re.compile(rf"(?:{'|'.join(_WORDS_FOR_ANSWER.split())})[\s*]*[:：ঃ]", re.IGNORECASE)  # noqa: RUF001
_COPULA = re.compile("(?<=[A-DＡ-Ｄ])(?:です|입니다)")  # noqa: RUF001 (the "is" that Japanese and Korean join to a letter)
# A to D as Arabic, Bengali and Japanese responses may write them.
_LETTERS = dict(zip("أبجد" + "অবডঢ" + "ＡＢＣＤ", "ABCD" * 3, strict=True))  # noqa: RUF001
_FOREIGN_LETTER = re.compile(rf"(?<!\w)[{''.join(_LETTERS)}](?![\w\u0980-\u09ff])")  # Bengali's vowel signs are no \w


def dapo_reward(response: str, answer: Any) -> float:
    """Score 1 if the last `Answer:` line is right. A box alone does not count."""
    if not re.search(r"(?i)answer\s*:\s*.", response[-_TAIL:]):
        return 0.0
    return dapo(response, answer)["acc"]


def choice_reward(content: str, answer: str, right_option: str = "") -> float:
    """Score 1 if the last `Answer:` gives the right letter, and no other. `right_option` is that letter's text."""
    return _score_choice(_after_the_last(_ENGLISH_LABEL, content), answer, right_option)


def multilingual_choice_reward(content: str, answer: str, right_option: str = "") -> float:
    """Score as `choice_reward` does, with the word for `Answer` and the letter in any of MMLU's languages."""
    stated = _COPULA.sub("", _after_the_last(_LABEL, content))
    stated = _FOREIGN_LETTER.sub(lambda letter: _LETTERS[letter[0]], stated)
    return _score_choice(stated, answer, right_option)


def _after_the_last(label: re.Pattern[str], content: str) -> str:
    """Return the text after the last of these labels, or nothing if there is none."""
    _, *rest = label.split(content)
    return rest[-1] if rest else ""


def _score_choice(stated: str, answer: str, right_option: str) -> float:
    line = stated.lstrip("* \n").partition("\n")[0]  # an explanation may follow
    if not line:
        return 0.0
    if right_option:  # quoted after its letter, an option such as "Both A and C" is no second answer
        quoted = rf"(?<={re.escape(answer)})[).:,]?[ -]+(\({re.escape(right_option)}\)|{re.escape(right_option)})"
        line = re.sub(quoted, ")", line, count=1)
    return math_reward(f"Answer: {line}", answer)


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
