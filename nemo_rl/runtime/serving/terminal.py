"""The terminal of `nemo-rl chat`: reading messages and commands, and showing replies.

Standard output gets the answers alone. Reasoning, the prompt for input and all notices go to standard error.
"""

import re
import sys
from contextlib import redirect_stdout, suppress
from typing import TextIO

from nemo_rl.errors import RunError, UserError
from nemo_rl.rollouts.endpoint.bodies import ContextFull
from nemo_rl.runtime.serving.conversation import Conversation
from nemo_rl.tracking.text import printable

HELP = """\
/reset  start a new conversation
/undo   forget your last message and its reply
/quit   leave, as Ctrl-D does
Ctrl-C stops a reply. A line that ends with \\ goes on in the next."""

_COMMAND = re.compile(r"/[a-z]+")
_DIM = "\x1b[2m{}\x1b[0m"


class Terminal:
    """Holds a conversation on standard input and `output`. Input that is no terminal has a message on each line."""

    def __init__(self, conversation: Conversation, output: TextIO) -> None:
        self._conversation = conversation
        self._output = output
        self._is_interactive = sys.stdin.isatty()
        self._open_line: TextIO | None = None  # the stream on which a reply has begun a line

    def run(self) -> None:
        """Answer messages until the input ends or the user quits."""
        if self._is_interactive:
            with suppress(ImportError):
                import readline  # noqa: F401 (it gives `input` line editing and a history)
            self._tell("Type a message, or /help.")
        while True:
            try:
                text = self._read()
                if text is None or text.strip() in ("/quit", "/exit"):
                    return
                if _COMMAND.fullmatch(text.strip()):
                    self._obey(text.strip())
                elif text.strip():
                    self._answer(text)
            except (UserError, RunError, KeyboardInterrupt) as error:
                if not self._is_interactive:  # the later lines were written for a chat that has this one
                    raise
                is_ctrl_c = isinstance(error, KeyboardInterrupt)
                self._tell("\nCtrl-D or /quit leaves the chat." if is_ctrl_c else f"error: {error}")

    def _read(self) -> str | None:
        """Return the next message or command, or None at the end of the input."""
        lines: list[str] = []
        while True:
            try:
                line = self._read_line("... " if lines else ">>> ")
            except EOFError:
                if self._is_interactive:
                    self._tell("")
                return "\n".join(lines) if lines else None
            except UnicodeDecodeError as error:
                raise UserError(f"the input is not text in {error.encoding}") from error
            lines.append(line.removesuffix("\\"))
            if not line.endswith("\\"):
                return "\n".join(lines)

    def _read_line(self, prompt: str) -> str:
        if not self._is_interactive:
            return input().removeprefix("\N{BYTE ORDER MARK}").removesuffix("\r")
        # `input` edits a line only if it can write to the terminal through standard output.
        with redirect_stdout(self._output if self._output.isatty() else sys.stderr):
            return input(prompt)

    def _obey(self, command: str) -> None:
        if command == "/reset":
            self._conversation.reset()
            self._tell("This is a new conversation.")
        elif command == "/undo":
            self._tell("Your last message is forgotten." if self._conversation.undo() else "There is nothing to undo.")
        elif command == "/help":
            self._tell(HELP)
        else:
            raise UserError(f"{command} is no command. There are /reset, /undo, /help and /quit.")

    def _answer(self, text: str) -> None:
        limit = f"{self._conversation.max_tokens} tokens (policy.max_seq_len)"
        remedy = "/reset starts a new conversation, and /undo forgets the last message."
        try:
            ending = self._conversation.ask(text, self._show)
        except ContextFull:
            raise UserError(f"the context is full, so this message was not sent. It holds {limit}. {remedy}") from None
        finally:
            has_answered = self._open_line is self._output
            self._end_line()
        if not (has_answered or self._is_interactive):  # so that each message has its line
            _write(self._output, "\n")
        if ending == "interrupted" and not self._is_interactive:
            raise KeyboardInterrupt
        if ending == "interrupted":
            self._tell("The reply was stopped.")
        elif ending == "length":
            self._tell("The reply was cut off at generation.max_new_tokens.")
        elif ending == "context":
            self._tell(f"The reply was cut off, because the context is full. It holds {limit}. {remedy}")

    def _show(self, field: str, text: str) -> None:
        """Show the new text of a reply's reasoning or content."""
        stream = self._output if field == "content" else sys.stderr
        if stream is not self._open_line:
            self._end_line()
        self._open_line = stream
        is_dim = field == "reasoning_content" and stream.isatty()
        _write(stream, _DIM.format(printable(text)) if is_dim else printable(text))

    def _end_line(self) -> None:
        if self._open_line:
            _write(self._open_line, "\n")
            self._open_line = None

    def _tell(self, text: str) -> None:
        _write(sys.stderr, f"{printable(text)}\n")


def _write(stream: TextIO, text: str) -> None:
    """Write at once. A character that the locale lacks must not end the chat."""
    stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
    stream.flush()
