"""Reward functions that were written for TRL's `GRPOTrainer`: `def reward(prompts, completions, **columns)`."""

from typing import Any

import numpy as np

from nemo_rl.config.environment import Scope
from nemo_rl.data.media import without_markers
from nemo_rl.data.task import Message, Task
from nemo_rl.environments.interface import Exchange, text_of
from nemo_rl.environments.reward_function import Signature

TRL_LOGGERS = ("log_metric", "log_extra")  # these two are made in the reward's process

_OUR_NAMES = {"response", "responses", "solution_str", "solution_strs", "response_ids", "response_tokens"}
_OWN_COLUMNS = ("prompt", "completion", "completion_ids")  # which TRL does not pass on


def has_trl_signature(signature: Signature, scope: Scope) -> bool:
    """Whether a function is written for TRL. If it also names the response in our way, `completions` is a column."""
    names = set(signature.names)
    if names & _OUR_NAMES:
        return False
    if names & {"completions", "completion_ids"}:
        return True
    # A function of ours that scores a group or a batch can ask for `prompts` too.
    return "prompts" in names and signature.takes_kwargs and scope == "response"


def trl_arguments(exchange: Exchange) -> dict[str, Any]:
    """Return one response's item of each list that TRL passes."""
    task = exchange.task
    arguments = {name: value for name, value in task.row.items() if name not in _OWN_COLUMNS}
    if _is_conversational(task):
        arguments["prompts"] = task.messages
        arguments["completions"] = [_as_trl_message(message) for message in exchange.transcript]
    else:
        prompt = task.row.get("prompt")
        arguments["prompts"] = without_markers(prompt) if isinstance(prompt, str) else task.question
        arguments["completions"] = without_markers(exchange.text)
    if exchange.ids is not None:
        arguments["completion_ids"] = np.asarray(exchange.ids).tolist()
    return arguments


def trl_columns(task: Task) -> list[str]:
    """Return the names of the row's columns that TRL passes."""
    return [name for name in task.row if name not in _OWN_COLUMNS]


def _is_conversational(task: Task) -> bool:
    """Whether the row gives its prompt as messages, and not as text."""
    if task.row.get("prompt") is not None:
        return isinstance(task.row["prompt"], list)
    return any(map(_is_chat, task.row.values()))


def _is_chat(value: Any) -> bool:
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    return "role" in value[0] or "from" in value[0]


def _as_trl_message(message: Message) -> Message:
    if message.get("tool_calls"):
        keys = ("role", "content", "reasoning_content", "tool_calls")
        return {key: message[key] for key in keys if key in message}
    # The content keeps the reasoning and its tags, which TRL's format rewards look for.
    names = {key: message[key] for key in ("role", "name") if key in message}
    return names | {"content": without_markers(text_of(message))}
