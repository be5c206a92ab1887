"""The worker's side of a harness's process. It answers lines of JSON from standard input, until that ends.

This runs in the harness's own Python, so it imports nothing of `nemo_rl`. The prefix keeps it apart from the modules of
an environment.
"""

import asyncio
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

Json = dict[str, Any]

LIMIT_REACHED = "the episode has reached its limit of"  # the endpoint's words


class Refusal(Exception):
    """The environment cannot be run as it is configured. The message follows the key of the harness's section."""


class Failure(Exception):
    """An episode has no score, and the policy is not to blame."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, the one that caused it, and so on."""
    while error:
        yield error
        error = error.__cause__


def describe(error: BaseException) -> str:
    """Return an error with its causes, since many have no message of their own."""
    if isinstance(error, Failure):
        return str(error)[:1000]
    return ", from ".join(f"{type(each).__name__}: {each}".removesuffix(": ") for each in causes(error))[:1000]


def serve(load: Callable[[Json], Any]) -> None:
    """Answer the requests with the methods of a player, which `load` makes from the first request.

    A player also has a `description`, which answers that request, and the asynchronous context manager `serving`.
    """
    # The pipes move aside, so that what an environment prints or reads cannot mix with the requests.
    requests = os.fdopen(os.dup(0))
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.path.append(sys.path.pop(0))  # the script's folder must not hide a module of the user's
    _Worker(requests, replies).run(load)


class _Worker:
    """Answers the requests, each as soon as it is done."""

    def __init__(self, requests: IO[str], replies: IO[str]) -> None:
        self._requests = requests
        self._replies = replies
        self._running: dict[int, asyncio.Task[None]] = {}

    def run(self, load: Callable[[Json], Any]) -> None:
        first = json.loads(self._requests.readline())
        try:
            player = load(first["arguments"])  # outside the event loop, because some environments run one to load
            asyncio.run(self._serve(player, first["number"]))
        except Refusal as refusal:
            self._reply(first["number"], refusal=str(refusal))
        except Exception as error:
            self._reply(first["number"], refusal=f": loading `{first['arguments']['id']}` raised {describe(error)}")

    async def _serve(self, player: Any, first_number: int) -> None:
        async with player.serving():
            self._reply(first_number, result=player.description)
            while line := await asyncio.to_thread(self._requests.readline):
                request = json.loads(line)
                number = request["number"]
                if request["method"] != "cancel":
                    self._running[number] = asyncio.create_task(self._answer(player, request))
                elif number in self._running:
                    self._running[number].cancel()
            for task in self._running.values():
                task.cancel()
            await asyncio.gather(*self._running.values(), return_exceptions=True)

    async def _answer(self, player: Any, request: Json) -> None:
        number = request["number"]
        try:
            self._reply(number, result=await getattr(player, request["method"])(**request["arguments"]))
        except Refusal as refusal:
            self._reply(number, refusal=str(refusal))
        except Exception as error:
            self._reply(number, failure=describe(error))
        finally:
            del self._running[number]

    def _reply(self, number: int, **outcome: Any) -> None:
        self._replies.write(json.dumps({"number": number, **outcome}, default=str) + "\n")
        self._replies.flush()
