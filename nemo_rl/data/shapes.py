"""Recognising a row as a task, a demonstration or a preference pair."""

from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any

from nemo_rl.config.data import DataConfig
from nemo_rl.data.columns import ANSWER_KEYS, find, find_answer, is_blank
from nemo_rl.data.files import Row
from nemo_rl.data.messages import checked_text, to_messages, to_tools
from nemo_rl.data.task import Chat, Example, Message, Task, Text
from nemo_rl.errors import UserError

CHAT_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", *CHAT_KEYS, "question", "problem", "query", "instruction", "input")
REPLY_KEYS = ("response", "completion", "output", "chosen")
SOLUTION_KEYS = ("solution", "answer", "extra_info.answer", *ANSWER_KEYS)


def find_messages(row: Row, key: str | None) -> list[Message] | None:
    """The prompt as a chat that awaits the assistant's reply, or None if the row has none."""
    messages = _conversation(row, key, PROMPT_KEYS)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return None if all(is_blank(message["content"]) for message in messages) else messages


@dataclass(frozen=True)
class Shapes:
    """Each public method reads a row in one way."""

    config: DataConfig
    used: set[str] = field(default_factory=set)  # options that took effect

    def task(self, row: Row, dataset: str) -> Task:
        messages = find_messages(row, self.config.prompt_key)
        if messages is None:
            raise _unknown(row, "the prompt is missing or empty", "data.prompt_key says which column holds the prompt")
        answer = find_answer(row, self.config.answer_key)
        if answer is None and self.config.answer_key is None:  # a demonstration's answer is its last reply
            last = (_reply(row, *find(row, None, REPLY_KEYS)) or _conversation(row, None, CHAT_KEYS) or messages)[-1]
            answer = last["content"] or None if last["role"] == "assistant" else None
        chat = self._chat(row, messages, [])
        return Task(chat.messages, answer, row.values, dataset, row.location, chat.tools)

    def demonstration(self, row: Row, dataset: str) -> Example:
        config = self.config
        side: Chat | Text | None = None
        if not config.text_key:
            side = self._demonstrated_chat(row)
        if side is None and not (config.prompt_key or config.response_key):
            key, text = find(row, config.text_key, ("text",))
            side = Text("", checked_text(text, _where(row, key))) if isinstance(text, str) else None
        if side is None:
            raise _unknown(
                row,
                "there is no reply to train on",
                "set data.prompt_key and data.response_key to the columns of a prompt and its response, "
                "data.prompt_key alone to that of a conversation, or data.text_key to that of plain text",
            )
        return Example((side,), row.values, dataset, row.location)

    def pair(self, row: Row, dataset: str) -> Example:
        cells = [find(row, self.config.chosen_key, ("chosen",)), find(row, self.config.rejected_key, ("rejected",))]
        advice = "set data.prompt_key, data.chosen_key and data.rejected_key to the columns of a pair"
        if any(value is None for _, value in cells):
            raise _unknown(row, "the chosen or the rejected response is missing or empty", advice)
        replies = [_reply(row, *cell) for cell in cells]
        prompt = find_messages(row, self.config.prompt_key)
        if all(map(_is_whole_chat, replies)):  # the prompt is what they have in common
            shared = next((i for i, (a, b) in enumerate(zip(*replies, strict=False)) if a != b), 0)
            chats = [self._chat(row, reply[:shared], reply[shared:]) for reply in replies]
        elif prompt:
            chats = [self._chat(row, prompt, reply) for reply in replies]
        elif all(len(reply) == 1 for reply in replies) and (texts := _fork([r[0]["content"] for r in replies])):
            return Example(texts, row.values, dataset, row.location)
        else:
            raise _unknown(row, "the prompt is missing or empty", advice)
        if not all(chat.turns for chat in chats):
            raise _unknown(row, "chosen and rejected must each have an assistant's reply after what they share", advice)
        return Example(tuple(chats), row.values, dataset, row.location)

    def _demonstrated_chat(self, row: Row) -> Chat | None:
        config = self.config
        messages = _conversation(row, config.prompt_key, (*CHAT_KEYS, *PROMPT_KEYS))
        is_whole = bool(messages) and messages[-1]["role"] == "assistant" and not config.response_key
        reply = [] if is_whole else _reply(row, *find(row, config.response_key, (*REPLY_KEYS, *SOLUTION_KEYS)))
        if _is_whole_chat(reply):
            messages, reply = reply, []
        if not messages or (config.response_key and not reply and messages[-1]["role"] != "assistant"):
            return None
        while reply and messages and messages[-1]["role"] == "assistant":  # the named response takes its place
            messages.pop()
        chat = self._chat(row, messages, reply) if reply else self._chat(row, [], messages)
        return chat if chat.turns else None

    def _chat(self, row: Row, context: list[Message], rest: list[Message]) -> Chat:
        chat = Chat([*context, *rest], len(context), to_tools(find(row, None, ("tools",))[1], _where(row, "tools")))
        if any(message["role"] == "system" for message in chat.messages):
            return chat
        key, system = find(row, None, ("system", "system_prompt"))
        if system is None and self.config.system_prompt is not None:
            system = self.config.system_prompt
            self.used.add("system_prompt")
        opening = [] if system is None else to_messages(system, "system", _where(row, key))
        return replace(chat, messages=opening + chat.messages, start=chat.start + len(opening))


def _conversation(row: Row, key: str | None, usual_keys: tuple[str, ...]) -> list[Message]:
    found, value = find(row, key, usual_keys)
    if value is None:
        return []
    if key is not None or found != "instruction" or not isinstance(value, str):
        return to_messages(value, "user", _where(row, found))
    # Alpaca's rows keep what the instruction is about, and earlier turns, in columns of their own.
    about, history = find(row, None, ("input",))[1], find(row, None, ("history",))[1] or []
    if not (isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history)):
        raise UserError(f"{_where(row, 'history')}: this must be a list of [prompt, response] pairs")
    texts = [*(text for turn in history for text in turn), value if about is None else f"{value}\n\n{about}"]
    where = _where(row, found)
    return [m for index, text in enumerate(texts) for m in to_messages(text, ("user", "assistant")[index % 2], where)]


def _reply(row: Row, key: str, value: Any) -> list[Message]:
    if type(value) in (int, float):  # a spreadsheet's or a table's 14.0 is the answer 14
        value = str(value).removesuffix(".0")
    return [] if value is None else to_messages(value, "assistant", _where(row, key))


def _is_whole_chat(reply: list[Message]) -> bool:
    return bool(reply) and reply[0]["role"] != "assistant"


def _fork(texts: list[str]) -> tuple[Text, ...]:
    """Two texts as what they begin with, up to a word's end, and their own endings."""
    shared = commonprefix(texts)  # noqa: RUF071 (of characters, on purpose)
    context = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip() or shared
    return tuple(Text(context, text[len(context) :]) for text in texts) if context else ()


def _where(row: Row, key: str) -> str:
    return f"{row.location}, column {key!r}"


def _unknown(row: Row, problem: str, advice: str) -> UserError:
    return UserError(f"{row.location}: {problem}. The row has {list(row.values)}; {advice}.")
