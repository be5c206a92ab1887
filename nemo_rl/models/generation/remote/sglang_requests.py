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
from nemo_rl.models.generation.remote.http import ServerClient, ServerError
from nemo_rl.models.generation.remote.streams import Tokens


class _FromSource:
    """Unpickles as our logits processor. SGLang wants a pickled class, and source works across Python versions."""

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, ("exec(source, globals()) or LogitsProcessor", {"source": inspect.getsource(sglang_logits)})


_PROCESSOR = json.dumps({"callable": pickle.dumps(_FromSource()).hex()})


class Sampler:
    """Streams the tokens of a request from an SGLang server."""

    def __init__(self, http: ServerClient, adapter: str | None) -> None:
        self._http = http
        self._adapter = {"lora_path": adapter} if adapter else {}
        self._gate = _GreedyGate()

    async def __call__(self, request: Request) -> Tokens:
        sampling = request.sampling
        generated: list[int] = []
        async with self._gate.take(greedy=sampling.temperature == 0):
            # SGLang also stops at the model's end tokens, even if they are not our stop tokens. We then continue the
            # request, which is safe because its random numbers depend on the position.
            while True:
                before = len(generated)
                reason = None
                async with aclosing(self._events(_body(request, generated) | self._adapter)) as events:
                    async for event in events:
                        reason = self._finish_reason(event["meta_info"]["finish_reason"])
                        tokens, logprobs = _new_tokens(event["meta_info"], len(generated) - before)
                        if tokens:
                            generated += tokens
                            yield tokens, logprobs
                if (
                    reason != "stop"
                    or generated[-1] in sampling.stop_tokens
                    or len(generated) >= sampling.max_new_tokens
                ):
                    return

    async def _events(self, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        try:
            async with aclosing(self._http.events("/generate", body)) as events:
                async for event in events:
                    yield event
        except (asyncio.CancelledError, GeneratorExit):
            with suppress(ServerError):  # otherwise SGLang notices the closed stream only seconds later
                await self._http.call("POST", "/abort_request", {"rid": body["rid"]}, admin=True, seconds=30)
            raise

    def _finish_reason(self, finish: dict[str, Any] | None) -> str | None:
        """Return why a request finished, or None if it has not. Raise if SGLang aborted it."""
        if finish and (finish["type"] == "abort" or isinstance(finish.get("matched"), str)):
            raise RunError(f"{self._http.name} gave up a request: {finish.get('message') or finish.get('matched')}")
        return finish["type"] if finish else None


class _GreedyGate:
    """Keeps greedy and sampled requests out of the same batch, where one greedy row changes what the others draw."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._empty = asyncio.Event()
        self._greedy = False
        self._active = 0

    @asynccontextmanager
    async def take(self, greedy: bool) -> AsyncIterator[None]:
        async with self._lock:
            if self._active and greedy != self._greedy:
                await self._empty.wait()
            self._empty.clear()
            self._greedy = greedy
            self._active = self._active + 1
        try:
            yield
        finally:
            self._active -= 1
            if not self._active:
                self._empty.set()


def _new_tokens(event: dict[str, Any], seen: int) -> tuple[list[int], list[float]]:
    """Return the tokens and log-probs of an event that come after the first `seen`.

    With --incremental-streaming-output, an event has only the new tokens. Without it, an event has all tokens so far,
    and sometimes later ones.
    """
    entries = event["output_token_logprobs"]
    count = event["completion_tokens"]
    entries = entries[seen:count] if len(entries) >= count else entries
    if not all(logprob is not None and math.isfinite(logprob) for logprob, _, _ in entries):
        raise FloatingPointError("the model's logits are not finite")
    return [token for _, token, _ in entries], [logprob for logprob, _, _ in entries]


def _body(request: Request, generated: list[int]) -> dict[str, Any]:
    """Build the JSON body that continues a request after the tokens that it already has."""
    sampling = request.sampling
    parameters = {
        "max_new_tokens": sampling.max_new_tokens - len(generated),
        "temperature": sampling.temperature,
        "sampling_seed": request.seed,
        "stop_token_ids": sorted(sampling.stop_tokens),
        "ignore_eos": not sampling.stop_tokens,  # this also ignores the request's own stop tokens
    }
    body = {
        "rid": uuid.uuid4().hex,
        "input_ids": [*request.tokens, *generated],
        "sampling_params": parameters,
        "return_logprob": True,
        "stream": True,
    }
    plain = Sampling(sampling.max_new_tokens, sampling.temperature, stop_tokens=sampling.stop_tokens)
    # Our logits processor slows SGLang down, so send it only if a penalty or truncation is set.
    if replace(sampling, stop_strings=(), traced=False, asks_for_routes=False, streamed=False) != plain:
        ours = {"stop_tokens": sorted(sampling.stop_tokens), "prompt_length": len(request.tokens)}
        parameters["custom_params"] = asdict(sampling) | ours
        body["custom_logit_processor"] = _PROCESSOR
    return body
