"""From a request's body to its reply, through the same engines that the run samples with."""

import asyncio
import json
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from nemo_rl.config.data import MediaConfig
from nemo_rl.config.environment import EpisodeConfig
from nemo_rl.data.media_files import MediaReader
from nemo_rl.data.messages import checked_text, to_messages, to_tools
from nemo_rl.data.prompts import rendering
from nemo_rl.environments.calling import together
from nemo_rl.errors import UserError
from nemo_rl.models.generation.interface import Completion, Sampling
from nemo_rl.rollouts.attempt import Stage
from nemo_rl.rollouts.dialogue import Context, Dialogue, Prompt
from nemo_rl.rollouts.endpoint.bodies import MAX_CHOICES, Body, ChatBody, TextBody
from nemo_rl.seeds import derive_seed

Json = dict[str, Any]


class Session(Protocol):
    """The requests that belong together."""

    dialogue: Dialogue
    sampling: Sampling

    async def sample(self, prompt: Prompt, body: Body, index: int, group: int) -> Completion:
        """The choice `index` of a request, for its prompt `group`."""


class Visit:
    """One request, which is not trained on."""

    def __init__(self, stage: Stage, sampling: Sampling, seats: asyncio.Semaphore) -> None:
        """`seats` are those in the engines, which must keep room for the run's own samples."""
        self._stage, self.sampling, self._seats, self._seed = stage, sampling, seats, secrets.randbits(63)
        self.dialogue = Dialogue(stage.renderer, stage.calls, EpisodeConfig())

    async def sample(self, prompt: Prompt, body: Body, index: int, group: int) -> Completion:
        stage, tokens = self._stage, prompt.context.tokens
        sampling = body.sampling(self.sampling, stage.max_seq_len - len(tokens), stage.vocabulary)
        seed = derive_seed(self._seed if body.seed is None else body.seed, index)
        async with self._seats:
            return await stage.generation.generate(tokens, sampling, seed, (self._seed, group), expendable=True)


@dataclass(frozen=True)
class Service:
    stage: Stage
    model_name: str
    session: Callable[[], Session]

    async def reply(self, body: ChatBody | TextBody) -> Json:
        session = self.session()
        prompts = await asyncio.to_thread(self._prompts, body, session)  # a long one must not hold up the rollouts
        owners = [group for group in range(len(prompts)) for _ in range(body.n)]
        completions = await together(session.sample(prompts[own], body, i, own) for i, own in enumerate(owners))
        choices = [
            {"index": index} | self._choice(body, session, prompts[group], completion)
            for index, (group, completion) in enumerate(zip(owners, completions, strict=True))
        ]
        read, written = sum(len(p.context.tokens) for p in prompts), sum(len(each.tokens) for each in completions)
        is_chat = isinstance(body, ChatBody)
        return {
            "id": f"{'chat' * is_chat}cmpl-{secrets.token_hex(12)}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": self.model_name,
            "system_fingerprint": f"step_{min(completion.versions[0] for completion in completions)}",
            "choices": choices,
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        }

    def _prompts(self, body: ChatBody | TextBody, session: Session) -> list[Prompt]:
        if isinstance(body, ChatBody):
            tools = to_tools(body.tools, "tools") if body.tool_choice == "auto" else None
            checked_text(json.dumps([body.messages, tools], ensure_ascii=False), "messages")
            sees, reader = self.stage.renderer.template.processor, MediaReader(MediaConfig(), "messages", ())
            messages = to_messages(reader.with_markers(body.messages) if sees else body.messages, "user", "messages")
            with rendering("messages"):
                if tools:
                    self.stage.calls.require()
                return [session.dialogue.prompt(messages, tools)]
        if len(body.prompts) * body.n > MAX_CHOICES:
            raise UserError(f"n: a request can have {MAX_CHOICES} choices over all its prompts")
        prompts = [self._encode(prompt) if isinstance(prompt, str) else prompt for prompt in body.prompts]
        if not all(prompt and max(prompt) < self.stage.vocabulary for prompt in prompts):
            raise UserError(f"prompt: it needs at least one token, and only tokens below {self.stage.vocabulary}")
        return [Prompt([], None, Context("", tuple(prompt))) for prompt in prompts]

    def _encode(self, text: str) -> list[int]:
        template = self.stage.renderer.template
        return template.opening_tokens + template.encode([checked_text(text, "prompt")])[0]

    def _choice(self, body: ChatBody | TextBody, session: Session, prompt: Prompt, completion: Completion) -> Json:
        text, choice = self._text(body, completion, session.sampling), Json(finish_reason=completion.stop_reason)
        if body.return_token_ids:
            choice |= {"prompt_token_ids": prompt.context.tokens, "token_ids": completion.tokens}
        pieces = (self.stage.renderer.text([token], special_tokens=True) for token in completion.tokens)
        if isinstance(body, TextBody):
            scores = None if body.logprobs is None else {"tokens": list(pieces), "token_logprobs": completion.logprobs}
            return choice | {"text": text, "logprobs": scores}
        message = session.dialogue.message(prompt, completion, session.sampling)
        if calls := message.get("tool_calls"):
            choice["finish_reason"] = "tool_calls"
            served = message | {"tool_calls": [_in_json(index, call) for index, call in enumerate(calls)]}
        else:
            served = message = {"role": "assistant", "content": text}
        session.dialogue.remember(prompt, completion, session.sampling, message)
        entries: Iterator[Json] = (
            {"token": piece, "logprob": logprob, "bytes": None, "top_logprobs": []}
            for piece, logprob in zip(pieces, completion.logprobs, strict=True)
        )
        return choice | {"message": served, "logprobs": {"content": list(entries)} if body.logprobs else None}

    def _text(self, body: Body, completion: Completion, sampling: Sampling) -> str:
        """OpenAI leaves out the stop string, which ends in the last token."""
        tokens, decode = completion.spoken(sampling), self.stage.renderer.template.tokenizer.decode
        text: str = decode(tokens, skip_special_tokens=True)
        if completion.stop_reason == "length" or tokens != completion.tokens:
            return text
        before = len(decode(tokens[:-1], skip_special_tokens=True).rstrip("\N{REPLACEMENT CHARACTER}"))
        starts = [text.find(stop, max(0, before - len(stop) + 1)) for stop in body.stops]
        return text[: min((start for start in starts if start >= 0), default=None)]


def _in_json(index: int, call: Json) -> Json:
    """A stream's clients need the index."""
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"index": index, "function": call["function"] | {"arguments": arguments}}


def as_chunks(reply: Json, body: Body) -> Iterator[Json]:
    """A finished reply in the form of a stream."""
    head = {name: value for name, value in reply.items() if name not in ("choices", "usage")}
    if isinstance(body, ChatBody):
        head["object"] = "chat.completion.chunk"
    for choice in reply["choices"]:
        yield head | {"choices": [{"delta" if name == "message" else name: value for name, value in choice.items()}]}
    if body.stream_options.get("include_usage"):
        yield head | {"choices": [], "usage": reply["usage"]}
