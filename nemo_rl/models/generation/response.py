"""A response in the making. It can outlast the weights, and the engine's request, that it began with."""

from array import array
from asyncio import Future
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nemo_rl.data.media import payloads
from nemo_rl.errors import RunError
from nemo_rl.models.generation.interface import Completion, Progress, Request, Sampling, StopReason
from nemo_rl.seeds import derive_seed

Decode = Callable[[Sequence[int]], str]

_MAX_RESTARTS = 3


@dataclass(eq=False)
class Response:
    prompt: tuple[int, ...]
    sampling: Sampling
    seed: int
    decode: Decode
    result: Future[Completion]
    expendable: bool = False  # the run does not wait for it, and must not suffer from it
    retries: int = 0
    _restarts: int = 0

    def __post_init__(self) -> None:
        self.restart()

    def request(self, key: int) -> Request:
        """For what is still missing."""
        sampling, done = self.sampling, len(self._tokens)
        rest = replace(
            sampling,
            max_new_tokens=sampling.max_new_tokens - done,
            min_new_tokens=max(0, min(sampling.min_new_tokens, sampling.max_new_tokens) - done),
            opening=None,
        )
        if sampling.opening and not done:
            temperature, top_k = sampling.opening
            least = min(1, rest.min_new_tokens)
            rest = replace(rest, temperature=temperature, top_k=top_k, max_new_tokens=1, min_new_tokens=least)
        # With the same seed, the rest would reuse the random numbers of the start.
        seed = derive_seed(self.seed, done) if done else self.seed
        return Request(key, (*self.prompt, *self._tokens), rest, seed, payloads(self.prompt))

    def interrupt(self) -> None:
        """It keeps its tokens, unless it has a penalty that would not see them in the next request's prompt."""
        if self.sampling.presence_penalty or self.sampling.frequency_penalty:
            self._restarts += 1
            self.restart()
            if self.expendable and self._restarts >= _MAX_RESTARTS:
                self.fail(RunError("new weights kept interrupting a response with a presence or frequency penalty"))

    def restart(self) -> None:
        # A step can have a hundred million tokens in flight, and lists would take four times the memory.
        self._tokens, self._logprobs, self._versions = array("i"), array("d"), array("i")

    def fail(self, error: Exception) -> None:
        if not self.result.done():
            self.result.set_exception(error)

    def extend(self, progress: Progress, version: int) -> None:
        """Take new tokens, and set the result if they end the response."""
        known = len(self._tokens)
        self._tokens.fromlist(progress.tokens)
        self._logprobs.fromlist(progress.logprobs)
        self._versions += array("i", [version]) * len(progress.tokens)
        end = self._end_of_a_stop_string(known)
        has_stopped = end or (progress.finished and self._tokens[-1] in self.sampling.stop_tokens)
        has_only_opened = self.sampling.opening and len(self._tokens) == 1 < self.sampling.max_new_tokens
        if has_stopped or (progress.finished and not has_only_opened):
            reason: StopReason = "stop" if has_stopped else "length"
            tokens, logprobs, versions = self._tokens[:end], self._logprobs[:end], self._versions[:end]
            self.result.set_result(
                Completion(tokens.tolist(), logprobs.tolist(), reason, versions.tolist(), self.retries)
            )

    def _end_of_a_stop_string(self, known: int) -> int | None:
        """The length at which a new token has completed one."""
        if not (strings := self.sampling.stop_strings):
            return None
        first = max(known, self.sampling.min_new_tokens)
        reach = max(len(string.encode()) for string in strings)  # a token has at least one byte

        def count(start: int, end: int) -> int:
            text = self.decode(self._tokens[max(0, start - reach) : end].tolist())
            return sum(text.count(string) for string in strings)

        if not count(first, len(self._tokens)):
            return None
        return next((i + 1 for i in range(first, len(self._tokens)) if count(i, i + 1) > count(i, i)), None)
