"""A response as a row that SFT can train on: the data's own columns, and `response`."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from nemo_rl.config.data import DataConfig
from nemo_rl.config.masking import mask_record
from nemo_rl.data.chat.reasoning import reasoning_of
from nemo_rl.data.chat.structure import with_reasoning_apart
from nemo_rl.data.chat_builder import offered_tools
from nemo_rl.data.files import RawRow
from nemo_rl.data.media import markers_in, payload, without_markers
from nemo_rl.data.media_rows import media_columns
from nemo_rl.data.own_columns import as_json, own_columns
from nemo_rl.data.parsing import DroppedRow, RowParser
from nemo_rl.data.reply_labels import may_be_a_verdict
from nemo_rl.data.row_variables import TEMPLATE_VARIABLES, read_template_variables
from nemo_rl.data.sampled_chat import SAMPLED_CHAT
from nemo_rl.data.task import Chat, Message, Task
from nemo_rl.data.template import Template
from nemo_rl.errors import UserError
from nemo_rl.rollouts.episode import Episode

Row = dict[str, Any]

# A column of one of these names would seem to describe the new response.
_OF_A_RESPONSE = ("response", "stop_reason", SAMPLED_CHAT)
# The run folder's readers look for these, though not every row has them.
_OF_A_RECORD = ("transcript", "media", "advantage", "staleness", "parsed_answer", "metrics")
_OF_A_SCORE = ("reward", "reward_parts", "timed_out", "forfeited")  # and each `reward/NAME`
_DEFAULTS = DataConfig()


def verdict_columns(tasks: Iterable[Task]) -> frozenset[str]:
    """Return the columns that KTO would read as a verdict on the new response.

    One such value decides for all rows, so that a column has the same name in each.
    """
    columns = set()
    for task in tasks:
        for name, value in task.row.items():
            folded = name.strip().lower()
            if folded == "kto_tag" or (folded == "label" and may_be_a_verdict(value)):
                columns.add(name)
    return frozenset(columns)


def generated_row(
    episode: Episode, task: Task, template: Template, *, with_reward: bool, verdicts: Collection[str] = ()
) -> Row:
    """Return a line of `generate`. `task` is the episode's task as it was read, and `verdicts` `verdict_columns`."""
    added: Row = {"response": episode.response, "stop_reason": episode.stop_reason}
    if with_reward:
        added["reward"] = as_json(episode.reward)
    older_scores = _score_columns(task) if "response" in task.row else []
    return _row(episode, task, template, added, reserved=[*verdicts, *older_scores])


def evaluated_row(episode: Episode, task: Task, template: Template, record: Row, verdicts: Collection[str] = ()) -> Row:
    """Return a line of an evaluation's file. `record` is the episode as a training run would save it."""
    added = dict(record)
    added["rendered_prompt"] = added.pop("prompt")
    answer = as_json(added.pop("answer"))
    if "answer" not in task.row:
        added["answer"] = answer
    elif as_json(task.row["answer"]) != answer:
        added["parsed_answer"] = answer
    return _row(episode, task, template, added, reserved=[*verdicts, *_OF_A_RECORD, *_score_columns(task)])


def _score_columns(task: Task) -> list[str]:
    """Return the row's own columns that would seem to say how the new response was scored."""
    return [name for name in task.row if name in _OF_A_SCORE or name.startswith("reward/")]


def _row(episode: Episode, task: Task, template: Template, added: Row, reserved: Collection[str]) -> Row:
    """Join the row's own columns and the added ones, and add the sampled chat if SFT needs it."""
    if episode.ranks_last:  # its reward is no score, and a filter must be able to tell
        added = added | {"timed_out" if episode.has_timed_out else "forfeited": True}
    if asked := episode.agent_prompt:  # an agent may have sent anything in place of the task's prompt
        messages = list(map(mask_record, asked.messages))
        variables = (task.variables or {}) | mask_record(asked.variables or {})
        played = replace(episode.task, messages=messages, tools=asked.tools, variables=variables or None)
        episode = replace(episode, task=played)
    taken = {*_OF_A_RESPONSE, *reserved, *added}
    if not _has_these_variables(task.row, episode.task):
        added = added | {TEMPLATE_VARIABLES: as_json(episode.task.variables)}
        taken.add(TEMPLATE_VARIABLES)
    if not _has_these_tools(task.row, episode.task):
        added = added | {"tools": episode.task.tools}
        taken |= {"tools", "functions"}
    row = _renamed(own_columns(task), taken) | added

    with_markers = RawRow(_renamed(as_json(task.row), taken) | added, task.location)
    context = _context(episode)
    is_plain = not (episode.earlier or _needs_its_fields(episode, template))
    if is_plain and _reads_as_sampled(with_markers, episode, template):
        return row
    if _needs_its_fields(episode, template):
        context.append(episode.message)
    return row | {SAMPLED_CHAT: as_json(_with_media(context, with_markers))}


def _renamed(columns: Row, taken: set[str]) -> Row:
    """Put `row_` before the name of each column that is taken."""
    renamed = {}
    for name, value in columns.items():
        if name in taken:
            name = f"row_{name}"
            while name in columns:
                name = f"row_{name}"
        renamed[name] = value
    return renamed


def _has_these_tools(columns: Row, task: Task) -> bool:
    """Whether a row's own columns offer the tools of this task."""
    try:
        return offered_tools(RawRow(columns, task.location))[1] == task.tools
    except UserError:  # the column is one that `data.ignore_columns` names
        return False


def _has_these_variables(columns: Row, task: Task) -> bool:
    """Whether a row's own columns give the chat template the variables of this task."""
    try:
        return read_template_variables(RawRow(columns, task.location)) == task.variables
    except UserError:  # the column is one that `data.ignore_columns` names
        return False


def _context(episode: Episode) -> list[Message]:
    """Return the messages before the episode's last reply. Only the policy's own turns among them are to be trained."""
    context = []
    for message in episode.task.messages:
        context.append(message | {"weight": 0} if message["role"] == "assistant" else message)
    for message in episode.earlier:
        saved = {key: value for key, value in message.items() if key != "response"}
        if message["role"] == "assistant" and "response" not in message:  # an agent or an environment wrote it
            saved["weight"] = 0
        context.append(mask_record(saved))
    return context


def _needs_its_fields(episode: Episode, template: Template) -> bool:
    """Whether the reply has calls, or reasoning or content that would not be found again in its text."""
    from_text = with_reasoning_apart({"role": "assistant", "content": episode.response}, template.form)
    if "tool_calls" in episode.message or reasoning_of(from_text).strip() != reasoning_of(episode.message):
        return True
    return from_text["content"].strip() != episode.content.strip()  # as behind the header of a channel


def _reads_as_sampled(row: RawRow, episode: Episode, template: Template) -> bool:
    """Whether SFT, with no options, trains exactly the response from this row, behind the prompt that it had."""
    parser = RowParser(_DEFAULTS, is_vision_model=bool(template.processor))
    try:
        if parser.has_choices(row):  # whether a number names a choice depends on the other rows
            return False
        (chat,) = parser.demonstration(row, "").alternatives
    except (DroppedRow, UserError):
        return False
    prompt = episode.task.messages
    messages = [*prompt, {"role": "assistant", "content": episode.response}]
    return isinstance(chat, Chat) and chat.messages == messages and chat.turns == [len(prompt)]


def _with_media(messages: list[Message], row: RawRow) -> list[Message]:
    """Replace the markers in a chat: by placeholders if the row's columns have just these, and else by the media."""
    markers = [match[0] for message in messages for match in markers_in(message["content"])]
    if not markers:
        return messages
    if markers == [marker for _, entries in media_columns(row, _DEFAULTS).values() for marker in entries]:
        return [message | {"content": without_markers(message["content"])} for message in messages]
    return [message | {"content": _as_parts(message["content"])} for message in messages]


def _as_parts(text: str) -> list[dict[str, Any]]:
    """Return a text as OpenAI's content parts, with the bytes of the images and videos that its markers stand for."""
    parts: list[dict[str, Any]] = []
    end = 0
    for match in markers_in(text):
        media = payload(int(match[2]))
        parts.append({"type": "text", "text": text[end : match.start()]})
        if media.kind == "image":
            parts.append({"type": "image", "image": media.frames[0]})
        else:
            parts.append({"type": "video", "video": media.frames, "fps": media.fps})
        end = match.end()
    return [*parts, {"type": "text", "text": text[end:]}]
