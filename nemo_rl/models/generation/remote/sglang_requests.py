"""Sampling through SGLang's `/generate`."""

import asyncio
import inspect
import json
import math
import pickle
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

from nemo_rl.errors import RunError
from nemo_rl.models.generation.interface import Request, Sampling
from nemo_rl.models.generation.remote import sglang_logits
from nemo_rl.models.generation.remote.http import Http, ServerError
from nemo_rl.models.generation.remote.streams import Tokens


class _FromSource:
    """SGLang takes a processor as a pickled class. Ours travels as text, since bytecode fits one Python only."""

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, ("exec(source, globals()) or Reshape", {"source": inspect.getsource(sglang_logits)})


_PROCESSOR = json.dumps({"callable": pickle.dumps(_FromSource()).hex()})


class Sampler:
    def __init__(self, http: Http, adapter: str | None) -> None:
        self._http = http
        self._adapter = {"lora_path": adapter} if adapter else {}
        self._turns = _Turns()

    async def __call__(self, request: Request) -> Tokens:
        sampling, so_far = request.sampling, list[int]()
        async with self._turns.take(greedy=sampling.temperature == 0):
            # SGLang also stops at the model's end tokens, ours or not. Its draws go by position, so we can go on.
            while True:
                before, reason = len(so_far), None
                async with aclosing(self._events(_body(request, so_far) | self._adapter)) as events:
                    async for event in events:
                        reason = self._checked(event["meta_info"]["finish_reason"])
                        tokens, logprobs = _news(event["meta_info"], len(so_far) - before)
                        if tokens:
                            so_far += tokens
                            yield tokens, logprobs
                if reason != "stop" or so_far[-1] in sampling.stop_tokens or len(so_far) >= sampling.max_new_tokens:
                    return

    async def _events(self, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        try:
            async with aclosing(self._http.events("/generate", body)) as events:
                async for event in events:
                    yield event
        except (asyncio.CancelledError, GeneratorExit):
            with suppress(ServerError):  # left to itself, it notices the closed stream seconds later
                await self._http.call("POST", "/abort_request", {"rid": body["rid"]}, admin=True, seconds=30)
            raise

    def _checked(self, finish: dict[str, Any] | None) -> str | None:
        if finish and (finish["type"] == "abort" or isinstance(finish.get("matched"), str)):
            raise RunError(f"{self._http.name} gave up a request: {finish.get('message') or finish.get('matched')}")
        return finish["type"] if finish else None


class _Turns:
    """Keeps greedy requests and the others apart: one greedy row changes what the rest of its batch draws."""

    def __init__(self) -> None:
        self._door, self._empty = asyncio.Lock(), asyncio.Event()
        self._greedy, self._inside = False, 0

    @asynccontextmanager
    async def take(self, greedy: bool) -> AsyncIterator[None]:
        async with self._door:
            if self._inside and greedy != self._greedy:
                await self._empty.wait()
            self._empty.clear()
            self._greedy, self._inside = greedy, self._inside + 1
        try:
            yield
        finally:
            self._inside -= 1
            if not self._inside:
                self._empty.set()


def _news(event: dict[str, Any], seen: int) -> tuple[list[int], list[float]]:
    """An event has the new tokens with --incremental-streaming-output. Without, it has all, and maybe later ones."""
    entries, count = event["output_token_logprobs"], event["completion_tokens"]
    entries = entries[seen:count] if len(entries) >= count else entries
    if not all(logprob is not None and math.isfinite(logprob) for logprob, _, _ in entries):
        raise FloatingPointError("the model's logits are not finite")
    return [token for _, token, _ in entries], [logprob for logprob, _, _ in entries]


def _body(request: Request, so_far: list[int]) -> dict[str, Any]:
    sampling = request.sampling
    parameters = {
        "max_new_tokens": sampling.max_new_tokens - len(so_far),
        "temperature": sampling.temperature,
        "sampling_seed": request.seed,
        "stop_token_ids": sorted(sampling.stop_tokens),
        "ignore_eos": not sampling.stop_tokens,  # which ignores the request's own too
    }
    body = {
        "rid": uuid.uuid4().hex,
        "input_ids": [*request.tokens, *so_far],
        "sampling_params": parameters,
        "return_logprob": True,
        "stream": True,
    }
    plain = Sampling(sampling.max_new_tokens, sampling.temperature, stop_tokens=sampling.stop_tokens)
    if replace(sampling, stop_strings=()) != plain:
        ours = {"stop_tokens": sorted(sampling.stop_tokens), "prompt_length": len(request.tokens)}
        parameters["custom_params"] = asdict(sampling) | ours
        body["custom_logit_processor"] = _PROCESSOR
    return body
