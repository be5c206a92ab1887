"""Streaming: following replies while they are sampled, and cutting each into the chunks of OpenAI's API."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial
from typing import NamedTuple

from nemo_rl.data.template import Template
from nemo_rl.environments.calling import Job, gather_or_cancel
from nemo_rl.rollouts.dialogue import Prompt
from nemo_rl.rollouts.endpoint.bodies import ChatBody, TextBody
from nemo_rl.rollouts.endpoint.choices import Json, token_fields
from nemo_rl.rollouts.endpoint.drafts import ChatDraft, TextDraft
from nemo_rl.rollouts.reply import Reply, ReplyListener


class Update(NamedTuple):
    """The newest state of one choice's reply."""

    choice: int
    reply: Reply
    is_finished: bool


async def updates_of(samplers: Sequence[Callable[[ReplyListener], Job[Reply]]]) -> AsyncGenerator[Update, None]:
    """Sample each choice, and yield its reply whenever that has grown. Closing the generator stops the sampling.

    Only the newest state of a reply is kept, so a client that reads slowly gets longer chunks and holds nothing up.
    """
    unread: dict[int, Update] = {}
    has_news = asyncio.Event()

    def note(choice: int, reply: Reply, *, is_finished: bool = False) -> None:
        unread[choice] = Update(choice, reply, is_finished)
        has_news.set()

    async def sample(choice: int) -> None:
        note(choice, await samplers[choice](partial(note, choice)), is_finished=True)

    sampling = asyncio.create_task(gather_or_cancel(map(sample, range(len(samplers)))))
    sampling.add_done_callback(lambda _: has_news.set())
    try:
        while not sampling.done():
            await has_news.wait()
            has_news.clear()
            while unread:
                yield unread.pop(next(iter(unread)))
        sampling.result()
    finally:
        sampling.cancel()
        await asyncio.gather(sampling, return_exceptions=True)


class ChoiceStream:
    """Remembers what has been sent of one choice, and returns the rest as the choice of a chunk."""

    def __init__(
        self, body: ChatBody | TextBody, template: Template, prompt: Prompt, draft: ChatDraft | TextDraft
    ) -> None:
        self._body = body
        self._template = template
        self._prompt = prompt
        self._draft = draft
        self._has_begun = False
        self._sent_tokens = 0
        self._sent_texts: dict[str, str] = {}  # by field

    def advance(self, reply: Reply) -> Json | None:
        """Return what is new in an unfinished reply, or None if there is nothing to send yet."""
        new_texts = self._new_texts(self._draft.read(reply))
        if not (new_texts or self._body.wants_tokens):
            return None
        return self._piece(reply, new_texts, finish_reason=None)

    def finish(self, reply: Reply, choice: Json) -> Json:
        """Return the rest of the finished `choice`, which is the one that a request without a stream would get."""
        delta: Json = self._new_texts(self._draft.finish(reply, choice))
        message = choice.get("message", {})
        if "tool_calls" in message:  # clients put a stream's calls together by their numbers
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(message["tool_calls"])]
        return self._piece(reply, delta, choice["finish_reason"])

    def _new_texts(self, texts: dict[str, str]) -> dict[str, str]:
        """Return what each field has beyond what was sent, and count that as sent."""
        new_texts = {}
        for field, text in texts.items():
            if new := text[len(self._sent_texts.get(field, "")) :]:
                new_texts[field] = new
                self._sent_texts[field] = text
        return new_texts

    def _piece(self, reply: Reply, new: Json, finish_reason: str | None) -> Json:
        piece = {"finish_reason": finish_reason} | token_fields(self._body, self._template, reply, self._sent_tokens)
        if isinstance(self._body, TextBody):
            piece["text"] = new.get("text", "")
        else:
            piece["delta"] = new if self._has_begun else {"role": "assistant", "content": ""} | new
        if self._body.return_token_ids and not self._has_begun:
            piece["prompt_token_ids"] = self._prompt.context.tokens.tolist()
        self._has_begun = True
        self._sent_tokens = len(reply.tokens)
        return piece
