"""From a request's body to its reply, through the same engines that the run samples with."""

import asyncio
import secrets
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from nemo_rl.data.messages import checked_text, to_messages
from nemo_rl.data.prompts import rendering
from nemo_rl.data.template import Template
from nemo_rl.errors import UserError
from nemo_rl.models.generation.generation import Generation
from nemo_rl.models.generation.interface import Completion, Sampling
from nemo_rl.rollouts.endpoint.bodies import MAX_CHOICES, Body, ChatBody, TextBody
from nemo_rl.seeds import derive_seed

Json = dict[str, Any]


@dataclass(frozen=True)
class Service:
    generation: Generation
    template: Template
    sampling: Sampling
    model_name: str
    max_seq_len: int
    vocabulary: int
    seats: asyncio.Semaphore  # in the engines, which must keep room for the run's own samples

    async def reply(self, body: ChatBody | TextBody) -> Json:
        prompts = await asyncio.to_thread(self._prompts, body)  # a long one must not hold up the rollouts
        key, seed = secrets.token_hex(12), secrets.randbits(63) if body.seed is None else body.seed
        samplings = [body.sampling(self.sampling, self.max_seq_len - len(p), self.vocabulary) for p in prompts]
        owners = [group for group in range(len(prompts)) for _ in range(body.n)]
        completions = await self._sample([(prompts[group], samplings[group], (key, group)) for group in owners], seed)
        choices = [
            {"index": index, "finish_reason": completion.stop_reason}
            | self._content(body, completion)
            | ({"prompt_token_ids": prompts[group], "token_ids": completion.tokens} if body.return_token_ids else {})
            for index, (group, completion) in enumerate(zip(owners, completions, strict=True))
        ]
        read, written = sum(map(len, prompts)), sum(len(completion.tokens) for completion in completions)
        is_chat = isinstance(body, ChatBody)
        return {
            "id": f"{'chat' * is_chat}cmpl-{key}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": self.model_name,
            "system_fingerprint": f"step_{min(completion.versions[0] for completion in completions)}",
            "choices": choices,
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        }

    async def _sample(self, asked: list[tuple[list[int], Sampling, Hashable]], seed: int) -> list[Completion]:
        async def one(index: int, prompt: list[int], sampling: Sampling, group: Hashable) -> Completion:
            async with self.seats:
                return await self.generation.generate(
                    prompt, sampling, derive_seed(seed, index), group, expendable=True
                )

        async with asyncio.TaskGroup() as samples:  # one that fails cancels the others
            tasks = [samples.create_task(one(index, *each)) for index, each in enumerate(asked)]
        return [task.result() for task in tasks]

    def _prompts(self, body: ChatBody | TextBody) -> list[list[int]]:
        if isinstance(body, ChatBody):
            with rendering("messages"):
                text = self.template.render(to_messages(body.messages, "user", "messages"), cue=True)
            return self.template.encode([checked_text(text, "messages")])
        if len(body.prompts) * body.n > MAX_CHOICES:
            raise UserError(f"n: a request can have {MAX_CHOICES} choices over all its prompts")
        prompts = [self._encode(prompt) if isinstance(prompt, str) else prompt for prompt in body.prompts]
        if not all(prompt and max(prompt) < self.vocabulary for prompt in prompts):
            raise UserError(f"prompt: it needs at least one token, and only tokens below {self.vocabulary}")
        return prompts

    def _encode(self, text: str) -> list[int]:
        return self.template.opening_tokens + self.template.encode([checked_text(text, "prompt")])[0]

    def _content(self, body: ChatBody | TextBody, completion: Completion) -> Json:
        text, decode = self._text(body, completion), self.template.tokenizer.decode
        pieces = (decode([token]) for token in completion.tokens)
        if isinstance(body, TextBody):
            scores = None if body.logprobs is None else {"tokens": list(pieces), "token_logprobs": completion.logprobs}
            return {"text": text, "logprobs": scores}
        entries: Iterator[Json] = (
            {"token": piece, "logprob": logprob, "bytes": None, "top_logprobs": []}
            for piece, logprob in zip(pieces, completion.logprobs, strict=True)
        )
        return {
            "message": {"role": "assistant", "content": text},
            "logprobs": {"content": list(entries)} if body.logprobs else None,
        }

    def _text(self, body: Body, completion: Completion) -> str:
        """OpenAI leaves out the stop string, which ends in the last token."""
        tokens, decode = completion.spoken(self.sampling), self.template.tokenizer.decode
        text: str = decode(tokens, skip_special_tokens=True)
        if completion.stop_reason == "length" or tokens != completion.tokens:
            return text
        before = len(decode(tokens[:-1], skip_special_tokens=True).rstrip("\N{REPLACEMENT CHARACTER}"))
        starts = [text.find(stop, max(0, before - len(stop) + 1)) for stop in body.stops]
        return text[: min((start for start in starts if start >= 0), default=None)]


def as_chunks(reply: Json, body: Body) -> Iterator[Json]:
    """A finished reply in the form of a stream."""
    head = {name: value for name, value in reply.items() if name not in ("choices", "usage")}
    if isinstance(body, ChatBody):
        head["object"] = "chat.completion.chunk"
    for choice in reply["choices"]:
        yield head | {"choices": [{"delta" if name == "message" else name: value for name, value in choice.items()}]}
    if body.stream_options.get("include_usage"):
        yield head | {"choices": [], "usage": reply["usage"]}
