"""A response that is being sampled. It may span several engine requests and several versions of the weights."""

from array import array
from asyncio import Future
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nemo_rl.data.media import payloads
from nemo_rl.errors import RunError
from nemo_rl.models.generation.interface import Completion, Request, Sampling, StopReason
from nemo_rl.models.generation.report import Report
from nemo_rl.models.generation.trace import TraceBuilder
from nemo_rl.seeds import derive_seed

Decode = Callable[[Sequence[int]], str]
# Gets an unfinished response, as if it had been cut off there. It must copy what it keeps, since the arrays grow on.
Listener = Callable[[Completion], None]

_MAX_RESTARTS = 3


@dataclass(eq=False)
class Response:
    """The tokens of one response so far, and the future that gets its `Completion`."""

    prompt: "array[int]"
    sampling: Sampling
    seed: int
    decode: Decode
    result: Future[Completion]
    expendable: bool = False  # the run does not wait for it, and its failure does not stop the run
    listener: Listener | None = None
    retries: int = 0
    _restarts: int = 0

    def __post_init__(self) -> None:
        self.restart()

    def request(self, key: int) -> Request:
        """Return an engine request for the rest of the response."""
        sampling = self.sampling
        done = len(self._tokens)
        rest = replace(
            sampling,
            max_new_tokens=sampling.max_new_tokens - done,
            min_new_tokens=max(0, min(sampling.min_new_tokens, sampling.max_new_tokens) - done),
            first_token=None,
        )
        if sampling.first_token and not done:
            temperature, top_k = sampling.first_token
            least = min(1, rest.min_new_tokens)
            rest = replace(rest, temperature=temperature, top_k=top_k, max_new_tokens=1, min_new_tokens=least)
            rest = replace(rest, traced=False)  # the trainer scores this token under its own distribution
        self._trace.begin_request()
        # With the original seed, the continuation would reuse the random numbers of the first tokens.
        seed = derive_seed(self.seed, done) if done else self.seed
        prompt = np.asarray(self.prompt)
        return Request(key, self.prompt + self._tokens, rest, seed, payloads(prompt[prompt < 0].tolist()))

    def interrupt(self) -> None:
        """Prepare to continue in a new request.

        The tokens so far become part of that request's prompt. Presence and frequency penalties ignore the prompt, so a
        response with one of them starts again instead.
        """
        if self.sampling.presence_penalty or self.sampling.frequency_penalty:
            self._restarts += 1
            self.restart()
            if self.expendable and self._restarts >= _MAX_RESTARTS:
                self.fail(RunError("new weights kept interrupting a response with a presence or frequency penalty"))

    def restart(self) -> None:
        """Discard the tokens so far."""
        # A step can have a hundred million tokens in flight, and lists would take four times the memory.
        self._tokens = array("i")
        self._logprobs = array("d")
        self._versions = array("i")
        self._trace = TraceBuilder()

    def fail(self, error: Exception) -> None:
        if not self.result.done():
            self.result.set_exception(error)

    def extend(self, report: Report, version: int) -> None:
        """Append new tokens, and set the result if they end the response."""
        old_length = len(self._tokens)
        self._tokens += report.tokens
        self._logprobs += report.logprobs
        self._versions += array("i", [version]) * len(report.tokens)
        self._trace.extend(old_length, report.num_kept, report.kept_tokens, report.routes)
        end = self._stop_string_end(old_length)
        has_stopped = end or (report.finished and self._tokens[-1] in self.sampling.stop_tokens)
        is_after_opening = self.sampling.first_token and len(self._tokens) == 1 < self.sampling.max_new_tokens
        if has_stopped or (report.finished and not is_after_opening):
            reason: StopReason = "stop" if has_stopped else "length"
            if end:
                del self._tokens[end:], self._logprobs[end:], self._versions[end:]
            trace = self._trace.build().of_first(len(self._tokens))
            completion = Completion(self._tokens, self._logprobs, reason, self._versions, self.retries, trace)
            self.restart()  # the arrays are the completion's now
            self.result.set_result(completion)
        elif self.listener and report.tokens:
            self.listener(Completion(self._tokens, self._logprobs, "length", self._versions))

    def _stop_string_end(self, old_length: int) -> int | None:
        """Return the response's length at the first new token that completes a stop string, or None if none does."""
        strings = self.sampling.stop_strings
        if not strings:
            return None
        first = max(old_length, self.sampling.min_new_tokens)
        reach = max(len(string.encode()) for string in strings)  # tokens to look back, as each has at least one byte

        def count(start: int, end: int) -> int:
            text = self.decode(self._tokens[max(0, start - reach) : end].tolist())
            return sum(text.count(string) for string in strings)

        if not count(first, len(self._tokens)):
            return None
        for index in range(first, len(self._tokens)):
            if count(index, index + 1) > count(index, index):
                return index + 1
        return None
