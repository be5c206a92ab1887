"""Completing a row's messages with the prompt template, the system message, the images and videos, and the tools."""

from nemo_rl.config.data import DataConfig
from nemo_rl.data.columns import find, top_column, where
from nemo_rl.data.files import RawRow
from nemo_rl.data.media_rows import media_columns, place_markers
from nemo_rl.data.messages import to_messages, to_tools
from nemo_rl.data.prompt_columns import Prompt, PromptBuilder
from nemo_rl.data.row_variables import TEMPLATE_VARIABLES, read_template_variables
from nemo_rl.data.task import Chat, Message, Tool
from nemo_rl.errors import UserError

_SYSTEM_KEYS = ("system", "system_prompt")
_TOOL_KEYS = ("tools", "functions")


def offered_tools(row: RawRow) -> tuple[str, list[Tool] | None]:
    """Return the name of the row's column of tools, and those tools."""
    key, tools = find(row, None, _TOOL_KEYS)
    return key, to_tools(tools, where(row, key))


def _as_chat(messages: list[Message], row: RawRow, prompt: Prompt, start: int = 0) -> Chat:
    """Return these messages with the row's tools and its variables for the template."""
    key, tools = offered_tools(row)
    prompt.columns |= {key, TEMPLATE_VARIABLES}
    return Chat(messages, start, tools, read_template_variables(row))


class ChatBuilder:
    """Makes the `Chat` that the model sees from the messages that were found in a row."""

    def __init__(
        self, config: DataConfig, prompts: PromptBuilder, is_vision_model: bool, used_options: set[str]
    ) -> None:
        """Create a builder that adds the name of each `data` option to `used_options` when it takes effect."""
        self._config = config
        self._prompts = prompts
        self._is_vision_model = is_vision_model
        self._used_options = used_options

    def build(self, row: RawRow, prompt: Prompt, *, context: list[Message], trained: list[Message]) -> Chat:
        """Return the chat of `context` followed by `trained`. Only the assistant's turns in the latter are trained.

        Each column that is read here is added to `prompt.columns`.
        """
        messages = [*context, *trained]
        wrapped = self._prompts.wrap(messages, row, prompt.history_length)
        if wrapped:
            messages = wrapped
        if wrapped or (self._prompts.is_all_template and prompt.messages):
            self._used_options.add("prompt_template")

        system = self._system_messages(messages, row, prompt)
        messages = self._with_media([*system, *messages], row, prompt)
        return _as_chat(messages, row, prompt, start=len(system) + len(context))

    def complete(self, row: RawRow, prompt: Prompt, messages: list[Message]) -> Chat:
        """Return a chat that was sampled, with the row's tools, and the images that it has placeholders for.

        It has been through the prompt template, and has the row's own system message if the model saw that.
        """
        messages = [*self._system_messages(messages, RawRow({}, row.location), prompt), *messages]
        asked = "".join(message["content"] for message in messages if message["role"] != "assistant")
        if "<image>" in asked or "<video>" in asked:
            messages = self._with_media(messages, row, prompt)
        return _as_chat(messages, row, prompt)

    def _system_messages(self, messages: list[Message], row: RawRow, prompt: Prompt) -> list[Message]:
        """Return the system message that these lack, from the row's own column or else from `data.system_prompt`."""
        if any(message["role"] == "system" for message in messages):
            return []
        key, system = find(row, None, _SYSTEM_KEYS)
        prompt.columns.add(key)
        if system is None:
            if self._config.system_prompt is None:
                return []
            system = self._config.system_prompt
            self._used_options.add("system_prompt")
        return to_messages(system, "system", where(row, key))

    def _with_media(self, messages: list[Message], row: RawRow, prompt: Prompt) -> list[Message]:
        """Put the row's images and videos into its messages, or refuse them if the model reads only text."""
        columns = media_columns(row, self._config)
        for kind, (name, _) in columns.items():
            self._used_options.add(f"{kind}_key")
            prompt.columns.add(top_column(row, name))
        if self._is_vision_model:
            return place_markers(messages, row, self._config)

        for kind, (name, _) in columns.items():
            problem = f"{where(row, name)}: this holds the prompt's {kind}s, and the model reads only text"
            has_placeholder = any(f"<{kind}>" in message["content"] for message in messages)
            if has_placeholder or getattr(self._config, f"{kind}_key"):
                raise UserError(problem)
            raise UserError(f"{problem}. To do without them, set data.ignore_columns=[{top_column(row, name)}].")
        return messages
