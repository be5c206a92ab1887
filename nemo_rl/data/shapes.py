"""Recognising a row as a task, a demonstration or a preference pair."""

import logging
from os.path import commonprefix
from typing import Any

from nemo_rl.config.data import DataConfig
from nemo_rl.data.columns import ANSWER_KEYS, find, find_answer, has_column, is_blank
from nemo_rl.data.files import Row
from nemo_rl.data.media_rows import media_columns, placed, with_markers
from nemo_rl.data.messages import checked_text, to_messages, to_tools
from nemo_rl.data.task import Chat, Example, Message, Task, Text
from nemo_rl.errors import UserError

log = logging.getLogger("nemo_rl")

CHAT_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", *CHAT_KEYS, "question", "problem", "query", "instruction", "input")
REPLY_KEYS = ("response", "completion", "output", "chosen")
SOLUTION_KEYS = ("solution", "answer", "extra_info.answer", *ANSWER_KEYS)


class EmptyRow(Exception):
    """A row of a known shape with nothing where it matters. It is dropped and counted."""


def find_messages(row: Row, key: str | None) -> list[Message] | None:
    """The prompt as a chat that awaits the assistant's reply, or None if the row has none."""
    messages = _conversation(row, key, PROMPT_KEYS)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return None if all(is_blank(message["content"]) for message in messages) else messages


class Shapes:
    """Each public method reads a row in one way."""

    def __init__(self, config: DataConfig, sees: bool) -> None:
        """`sees` is whether the model takes images."""
        self.config, self.sees = config, sees
        self.used: set[str] = set()  # options that took effect
        self._has_warned_of_media = False

    def prepared(self, row: Row) -> Row:
        """For the other methods. A picture alone is a prompt too."""
        if not self.sees:
            return row
        row, key = with_markers(row, self.config), self.config.prompt_key
        alone = "".join(f"<{kind}>" * len(own) for kind, (_, own) in media_columns(row, self.config).items())
        is_empty = has_column(row, key, PROMPT_KEYS) and find(row, key, PROMPT_KEYS)[1] is None
        return Row(row.values | {key or "prompt": alone}, row.location) if alone and is_empty else row

    def task(self, row: Row, dataset: str) -> Task:
        config, messages = self.config, find_messages(row, self.config.prompt_key)
        if messages is None:
            if has_column(row, config.prompt_key, PROMPT_KEYS):
                raise EmptyRow("the prompt is empty")
            raise _unknown(row, "there is no prompt", "data.prompt_key says which column holds it")
        answer = find_answer(row, config.answer_key)
        if answer is None and config.answer_key is None:
            answer = _demonstrated_answer(row, config.prompt_key, messages)
        chat = self._chat(row, messages, [])
        return Task(chat.messages, answer, row.values, dataset, row.location, chat.tools)

    def demonstration(self, row: Row, dataset: str) -> Example:
        config = self.config
        if not config.text_key:
            if chat := self._demonstrated_chat(row):
                return Example((chat,), row.values, dataset, row.location)
            has_reply = has_column(row, config.response_key, (*CHAT_KEYS, *REPLY_KEYS, *SOLUTION_KEYS))
            if has_reply and has_column(row, config.prompt_key, PROMPT_KEYS):
                raise EmptyRow("the prompt or the response is empty")
        if not (config.prompt_key or config.response_key):
            key, text = find(row, config.text_key, ("text",))
            if isinstance(text, str):
                return self._plain((Text("", checked_text(text, _where(row, key))),), row, dataset)
            if text is None and has_column(row, config.text_key, ("text",)):
                raise EmptyRow("the text is empty")
        raise _unknown(
            row,
            "there is no reply to train on",
            "set data.prompt_key and data.response_key to the columns of a prompt and its response, "
            "data.prompt_key alone to that of a conversation, or data.text_key to that of plain text",
        )

    def pair(self, row: Row, dataset: str) -> Example:
        config, advice = self.config, "set data.prompt_key, data.chosen_key and data.rejected_key to a pair's columns"
        columns = [(config.chosen_key, ("chosen",)), (config.rejected_key, ("rejected",))]
        replies = [_reply(row, *find(row, *column)) for column in columns]
        if not all(has_column(row, *column) for column in columns):
            raise _unknown(row, "there is no chosen or no rejected response", advice)
        if not all(replies):
            raise EmptyRow("the chosen or the rejected response is empty")
        if all(map(_is_whole_chat, replies)):  # the prompt is what they have in common
            shared = next((i for i, (a, b) in enumerate(zip(*replies, strict=False)) if a != b), 0)
            chats = [self._chat(row, reply[:shared], reply[shared:]) for reply in replies]
        elif prompt := find_messages(row, config.prompt_key):
            chats = [self._chat(row, prompt, reply) for reply in replies]
        elif has_column(row, config.prompt_key, PROMPT_KEYS):
            raise EmptyRow("the prompt is empty")
        elif all(len(reply) == 1 for reply in replies) and (texts := _fork([r[0]["content"] for r in replies])):
            return self._plain(texts, row, dataset)
        else:
            raise _unknown(row, "there is no prompt, and the two texts do not begin with one", advice)
        if not all(chat.turns for chat in chats):
            raise EmptyRow("chosen or rejected has no reply of its own")
        return Example(tuple(chats), row.values, dataset, row.location)

    def question(self, row: Row, record: Task | Example) -> Any:
        """What a row asks, however it is read. Every algorithm then holds out the same rows."""
        side = record.sides[0] if isinstance(record, Example) else Chat(record.messages)
        if isinstance(side, Text):
            return side.context or side.continuation
        messages = _conversation(row, self.config.prompt_key, (*CHAT_KEYS, *PROMPT_KEYS))
        messages = messages or [message for message in side.messages if message["role"] != "system"]
        media = [entries for _, entries in media_columns(row, self.config).values()] if self.sees else []
        return [message["content"] for message in messages if message["role"] != "assistant"] + media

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

    def _plain(self, texts: tuple[Text, ...], row: Row, dataset: str) -> Example:
        if self.sees and media_columns(row, self.config):
            raise UserError(f"{row.location}: plain text cannot hold an image or a video; give the row a prompt")
        return Example(texts, row.values, dataset, row.location)

    def _chat(self, row: Row, context: list[Message], rest: list[Message]) -> Chat:
        key, tools = find(row, None, ("tools", "functions"))
        messages = self._framed([*context, *rest])
        opening = [] if any(message["role"] == "system" for message in messages) else self._system(row)
        start = len(opening) + len(context)
        return Chat(self._with_media(opening + messages, row), start, to_tools(tools, _where(row, key)))

    def _system(self, row: Row) -> list[Message]:
        key, system = find(row, None, ("system", "system_prompt"))
        if system is None and self.config.system_prompt is not None:
            system = self.config.system_prompt
            self.used.add("system_prompt")
        return [] if system is None else to_messages(system, "system", _where(row, key))

    def _with_media(self, messages: list[Message], row: Row) -> list[Message]:
        columns = media_columns(row, self.config)
        self.used.update(f"{kind}_key" for kind in columns)
        if self.sees:
            return placed(messages, row, self.config)
        for kind, (name, _) in columns.items():
            if getattr(self.config, f"{kind}_key") or any(f"<{kind}>" in message["content"] for message in messages):
                raise UserError(f"{_where(row, name)}: this holds the prompt's {kind}s, and the model reads only text")
            if not self._has_warned_of_media:
                self._has_warned_of_media = True
                log.warning("%s is not read: the model reads only text.", _where(row, name))
        return messages

    def _framed(self, messages: list[Message]) -> list[Message]:
        at = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
        if (template := self.config.prompt_template) and at is not None:
            self.used.add("prompt_template")
            messages[at] = messages[at] | {"content": template.replace("{prompt}", messages[at]["content"])}
        return messages


def _conversation(row: Row, key: str | None, usual_keys: tuple[str, ...]) -> list[Message]:
    found, value = find(row, key, usual_keys)
    if value is None:
        return []
    if found.lower() != "instruction" or not isinstance(value, str):
        return to_messages(value, "user", _where(row, found))
    # Alpaca's and Dolly's rows keep what the instruction is about, and earlier turns, in columns of their own.
    about, history = find(row, None, ("input", "context"))[1], find(row, None, ("history",))[1] or []
    if not (isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history)):
        raise UserError(f"{_where(row, 'history')}: this must be a list of [prompt, response] pairs")
    texts = [*(text for turn in history for text in turn), value if about is None else f"{value}\n\n{about}"]
    where = _where(row, found)
    return [m for index, text in enumerate(texts) for m in to_messages(text, ("user", "assistant")[index % 2], where)]


def _demonstrated_answer(row: Row, key: str | None, prompt: list[Message]) -> str | None:
    """The row's own reply to this prompt."""
    reply = _reply(row, *find(row, None, REPLY_KEYS))
    if reply and not _is_whole_chat(reply):
        return reply[-1]["content"] or None
    for chat in (_conversation(row, key, PROMPT_KEYS), reply, _conversation(row, None, CHAT_KEYS)):
        at = len(prompt) if chat[: len(prompt)] == prompt else chat.index(prompt[-1]) + 1 if prompt[-1] in chat else 0
        if 0 < at < len(chat) and chat[at]["role"] == "assistant":
            return chat[at]["content"] or None
    return None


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
