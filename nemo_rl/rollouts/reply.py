"""Sampling one reply, whose opening and end a request may constrain.

The engines cannot follow a grammar. So a reply that must be a tool call has the call's opening written into it, and
the policy samples the rest. Forced tokens are context, like the prompt: they have no log-prob and are never trained.
"""

import math
from array import array
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nemo_rl.data.template import Template
from nemo_rl.models.generation.interface import Completion, Sampling, StopReason
from nemo_rl.seeds import derive_seed

Generate = Callable[[Sequence[int], Sampling, int], Awaitable[Completion]]  # takes a context and a seed


@dataclass(frozen=True)
class Constraint:
    """What is fixed about a reply. By default nothing is.

    Attributes:
        start: Tokens that are forced before anything is sampled.
        after_reasoning: Tokens that are forced after the reasoning. If there are any, the policy reasons first.
        end_mark: A text that may end the reply, such as the closing tag of a tool call.
        is_complete: Says, from the reply's tokens so far, whether the reply ends at this `end_mark`.
    """

    start: tuple[int, ...] = ()
    after_reasoning: tuple[int, ...] = ()
    end_mark: str | None = None
    is_complete: Callable[[Sequence[int]], bool] = lambda tokens: True


UNCONSTRAINED = Constraint()


class Span(NamedTuple):
    """The tokens that were sampled in one request to the engine, and all that the engine saw before them."""

    context: "array[int]"
    completion: Completion
    forced: int  # tokens at the end of the context that were forced since the span before


@dataclass
class Reply:
    """One turn of the policy. `tokens` are what a client reads, and `spans` are what can be trained."""

    tokens: "array[int]" = field(default_factory=lambda: array("i"))  # forced and sampled, with the stop token
    raw_logprobs: "array[float]" = field(default_factory=lambda: array("d"))  # NaN for a forced token
    spans: list[Span] = field(default_factory=list)
    stop_reason: StopReason = "stop"
    has_stop_token: bool = False
    text: str | None = None  # without the stop token, once a `Dialogue` has decoded it

    def logprobs(self, start: int = 0) -> list[float | None]:
        """Return the log-prob of each token from `start` on, or None for one that was forced."""
        return [None if math.isnan(logprob) else logprob for logprob in self.raw_logprobs[start:]]

    @property
    def without_stop_token(self) -> "array[int]":
        """The tokens without the stop token. A stop string stays."""
        return self.tokens[:-1] if self.has_stop_token else self.tokens

    @property
    def version(self) -> int:
        """The version of the weights that began the reply."""
        return self.spans[0].completion.versions[0]


ReplyListener = Callable[[Reply], None]  # gets an unfinished reply whenever it has grown


class ReplySampler:
    """Samples one reply. Forced tokens count towards `max_new_tokens`, which must exceed the constraint's `start`."""

    def __init__(
        self, generate: Generate, template: Template, prompt: "array[int]", sampling: Sampling, seed: int
    ) -> None:
        self._generate = generate
        self._template = template
        self._prompt = prompt
        self._sampling = sampling
        self._seed = seed
        self._reply = Reply()
        self._newly_forced = 0
        self._mark: str | None = None  # that ends the span which is being sampled

    async def sample(self, constraint: Constraint) -> Reply:
        """Sample the reply, in as many spans as the constraint needs."""
        self._force(constraint.start)
        if constraint.after_reasoning:
            await self._reason(constraint.after_reasoning)
        while self._reply.stop_reason != "length":
            has_reached_mark = await self._sample_until(constraint.end_mark, self._sampling.stop_strings)
            if not has_reached_mark or constraint.is_complete(self._reply.tokens):
                break
            if not self._room:
                self._reply.stop_reason = "length"
        return self._reply

    def so_far(self, unfinished: Completion) -> Reply | None:
        """Return the reply with the span that is being sampled, or None if some of that span will be cut off."""
        if self._mark and self._sampling.min_new_tokens and self._mark in self._template.decode(unfinished.tokens):
            return None
        reply = self._reply
        return Reply(
            tokens=reply.tokens + array("i", unfinished.tokens),
            raw_logprobs=reply.raw_logprobs + array("d", unfinished.logprobs),
            spans=[*reply.spans, Span(self._prompt + reply.tokens, unfinished, self._newly_forced)],
            stop_reason="length",
        )

    @property
    def _room(self) -> int:
        """The number of tokens that the reply may still grow by."""
        return self._sampling.max_new_tokens - len(self._reply.tokens)

    def _force(self, tokens: Sequence[int]) -> None:
        self._reply.tokens.extend(tokens)
        self._reply.raw_logprobs.extend([math.nan] * len(tokens))
        self._newly_forced += len(tokens)

    async def _reason(self, opening: tuple[int, ...]) -> None:
        """Sample the reasoning and force `opening` after it, unless the tokens run out first."""
        reply = self._reply
        marks = self._template.form.marks
        # Stop strings are meant for the answer, which would never come if they ended the reasoning.
        has_closed = await self._sample_until(marks.closer, stop_strings=())
        if reply.has_stop_token:  # it stays in its span, since it was sampled, and the reply goes on without it
            reply.tokens.pop()
            reply.raw_logprobs.pop()
            reply.has_stop_token = False
        closing = [] if has_closed else self._template.encode_after("\n", marks.padding + marks.closer)
        if len(closing) + len(opening) >= self._room:
            reply.stop_reason = "length"
        else:
            self._force([*closing, *opening])

    async def _sample_until(self, mark: str | None, stop_strings: tuple[str, ...]) -> bool:
        """Sample one span, and return whether it was the mark that ended it."""
        reply = self._reply
        self._mark = mark
        sampling = replace(
            self._sampling,
            max_new_tokens=self._room,
            min_new_tokens=max(0, self._sampling.min_new_tokens - len(reply.tokens)),
            stop_strings=(*stop_strings, mark) if mark else stop_strings,
            first_token=None if reply.spans else self._sampling.first_token,
        )
        seed = derive_seed(self._seed, "span", len(reply.spans)) if reply.spans else self._seed
        context = self._prompt + reply.tokens
        completion = await self._generate(context, sampling, seed)
        has_reached_mark = False
        if mark and mark in self._template.decode(completion.without_stop_token(sampling)):
            completion = self._cut_after(mark, completion)
            text = self._template.decode(completion.tokens)
            has_reached_mark = not any(stop in text for stop in stop_strings)
        reply.spans.append(Span(context, completion, self._newly_forced))
        self._newly_forced = 0
        reply.tokens.extend(completion.tokens)
        reply.raw_logprobs.extend(completion.logprobs)
        reply.stop_reason = completion.stop_reason
        reply.has_stop_token = completion.tokens[-1] in sampling.stop_tokens
        return has_reached_mark

    def _cut_after(self, mark: str, completion: Completion) -> Completion:
        """End a completion with the token that completes the mark. It runs past one before `min_new_tokens`."""
        tokens = completion.tokens
        end = bisect_left(range(len(tokens)), True, key=lambda length: mark in self._template.decode(tokens[:length]))
        return Completion(
            tokens[:end],
            completion.logprobs[:end],
            "stop",
            completion.versions[:end],
            completion.retries,
            completion.trace.of_first(end),
        )
