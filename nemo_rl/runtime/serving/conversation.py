"""A chat with a served model, whose replies are streamed as the endpoint's are."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import aclosing, suppress
from itertools import count
from typing import Literal

from nemo_rl.data.chat.replies import without_control_marks
from nemo_rl.data.task import Message
from nemo_rl.rollouts.endpoint.bodies import ChatBody
from nemo_rl.rollouts.endpoint.server import ALIAS
from nemo_rl.runtime.lifecycle.stopping import handling
from nemo_rl.runtime.serving.launch import ServedModel
from nemo_rl.seeds import derive_seed

# Why a reply has ended: the model ended it, it reached `max_new_tokens`, it filled the context, or Ctrl-C stopped it.
Ending = Literal["stop", "length", "context", "interrupted"]
Show = Callable[[str, str], None]  # takes a message's field, `reasoning_content` or `content`, and its new text


class Conversation:
    """Keeps the messages of a chat. Each prompt continues the tokens before it, so the engine computes them once."""

    def __init__(self, model: ServedModel, system_prompt: str | None, seed: int) -> None:
        self._model = model
        self._opening: list[Message] = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._seeds = (derive_seed(seed, "chat", index) for index in count())
        self.reset()

    @property
    def max_tokens(self) -> int:
        """The most tokens that the whole chat may have."""
        return self._model.stage.max_seq_len

    def reset(self) -> None:
        """Forget all but the system prompt."""
        self._turns: list[Message] = []
        self._session = self._model.new_session()

    def undo(self) -> bool:
        """Forget the last message and its reply, and return whether there was one."""
        has_turns = bool(self._turns)
        del self._turns[-2:]
        return has_turns

    def ask(self, text: str, show: Show) -> Ending:
        """Add a message, and show the reply while it is sampled. After an error the chat is as it was.

        Ctrl-C ends the reply, which stays in the chat as far as it got. Without any answer, the message is dropped too.
        """
        self._model.make_ready()
        asked: Message = {"role": "user", "content": text}
        reply: Message = {"role": "assistant", "content": ""}

        def add(field: str, new_text: str) -> None:
            reply[field] = reply.get(field, "") + new_text
            show(field, new_text)

        ending = self._model.loop.run(self._interruptible_reply([*self._opening, *self._turns, asked], add))
        if ending == "interrupted":  # the session knows only finished replies, so the template gets this one as text
            reply = {"role": "assistant", "content": without_control_marks(reply["content"])}
        if ending != "interrupted" or reply["content"]:
            self._turns += [asked, reply]
        return ending

    async def _interruptible_reply(self, messages: list[Message], show: Show) -> Ending:
        loop = asyncio.get_running_loop()
        task = asyncio.create_task(self._reply(messages, show))

        def interrupt(_: signal.Signals) -> None:
            # A KeyboardInterrupt could strike within the engine's step, and would cost it its caches.
            loop.call_soon_threadsafe(task.cancel)

        with handling(interrupt, signal.SIGINT), suppress(asyncio.CancelledError):
            return await task
        return "interrupted"

    async def _reply(self, messages: list[Message], show: Show) -> Ending:
        body = ChatBody(model=ALIAS, messages=messages, seed=next(self._seeds), stream_options={"include_usage": True})
        ending: Ending = "stop"
        async with aclosing(self._model.service(lambda: self._session).stream(body)) as chunks:
            async for chunk in chunks:
                for choice in chunk["choices"]:
                    for field in ("reasoning_content", "content"):
                        if new_text := choice["delta"].get(field):
                            show(field, new_text)
                    ending = choice["finish_reason"] or ending
                if ending == "length" and "usage" in chunk and chunk["usage"]["total_tokens"] >= self.max_tokens:
                    ending = "context"
        return ending
