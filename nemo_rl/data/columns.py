"""Finding the prompt and the answer among a row's columns."""

import math
import re
from collections.abc import Iterable
from typing import Any

from nemo_rl.data.files import Row
from nemo_rl.data.task import Message
from nemo_rl.errors import UserError

# The first that has a value wins, so vague names and worked solutions come last.
PROMPT_KEYS = ("prompt", "messages", "question", "problem", "query", "instruction", "input")
ANSWER_KEYS = (
    "answer",
    "final_answer",
    "expected_answer",
    "ground_truth",
    "reward_model.ground_truth",
    "reward_spec.ground_truth",
    "target",
    "solution",
)
ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_ABSENT = object()
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def lookup(row: Row, dotted_key: str) -> Any:
    """The value of a column that the user named. A dot reaches into a nested column."""
    value = _get(row.values, dotted_key)
    if value is _ABSENT:
        raise UserError(f"{row.location}: there is no column {dotted_key!r}. The row has {list(row.values)}.")
    return value


def find_messages(row: Row, key: str | None) -> list[Message] | None:
    """The prompt as a chat that awaits the assistant's reply, or None if the row has none."""
    key, prompt = _find(row, key, PROMPT_KEYS)
    if prompt is None:
        return None
    where = f"{row.location}, column {key!r}"
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list):
        raise UserError(f"{where}: a prompt is text or a list of messages, not {prompt!r:.60}")
    messages = [_message(item, where) for item in prompt]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return None if all(_is_blank(message["content"]) for message in messages) else messages


def find_answer(row: Row, key: str | None) -> Any | None:
    """The reference answer, or None if the row has none. A worked solution that ends in `#### 72` gives "72"."""
    _, answer = _find(row, key, ANSWER_KEYS)
    if not isinstance(answer, str) or "####" not in answer:
        return answer
    final = answer.rpartition("####")[2].strip()
    if not final or "\n" in final:  # a Markdown heading
        return answer
    return final.replace(",", "") if re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d+)?", final) else final


def _find(row: Row, key: str | None, usual_keys: Iterable[str]) -> tuple[str | None, Any]:
    if key is not None:
        value = lookup(row, key)
        return key, None if _is_blank(value) else value
    for key in usual_keys:
        if not _is_blank(value := _get(row.values, key)):
            return key, _with_input(value, row) if key == "instruction" else value
    return None, None


def _with_input(instruction: Any, row: Row) -> Any:
    """Alpaca rows keep the text that the instruction is about in a column of its own."""
    text = _get(row.values, "input")
    return instruction if _is_blank(text) or not isinstance(instruction, str) else f"{instruction}\n\n{text}"


def _get(values: Any, key: str) -> Any:
    if not isinstance(values, dict):
        return _ABSENT
    if key in values:
        return values[key]
    folded = key.lower()
    for name in values:
        if name.strip().lower() == folded:
            return values[name]
    head, dot, rest = key.partition(".")
    return _get(_get(values, head), rest) if dot else _ABSENT


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value is _ABSENT or (isinstance(value, float) and math.isnan(value))


def _message(item: Any, where: str) -> Message:
    role, content = _get(item, "role"), _get(item, "content")
    if _is_blank(content) and isinstance(_get(item, "tool_calls"), list):
        content = ""
    if isinstance(content, list) and all(isinstance(_get(part, "text"), str) for part in content):
        content = "".join(_get(part, "text") for part in content)  # OpenAI's parts, which few templates take
    if not isinstance(role, str) or not isinstance(content, str):
        raise UserError(f"{where}: a message needs a `role` and a `content` that are text, unlike {item!r:.80}")
    if (role := role.strip().lower()) not in ROLES:  # many templates would skip the message without a word
        raise UserError(f"{where}: the role {role!r} is none of {', '.join(ROLES)}")
    if half := _SURROGATE.search(content):
        raise UserError(f"{where}: the text holds {half[0]!a}, half of a character, which no tokenizer accepts")
    # Parquet gives each message the keys of all the others, as nulls, and templates test for a key's presence.
    extras = {key: value for key, value in item.items() if value is not None and key.lower() not in ("role", "content")}
    return {"role": role, "content": content, **extras}
