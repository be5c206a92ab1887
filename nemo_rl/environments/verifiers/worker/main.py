"""The program that runs in verifiers' Python. It answers lines of JSON from standard input, until that ends.

The files of this folder import each other and verifiers, and nothing of `nemo_rl`.
"""

import asyncio
import importlib
import importlib.metadata
import importlib.util
import json
import logging
import os
import random
import sys
from pathlib import Path
from typing import IO, Any

from nrl_common import Json, Refusal, describe


def load(settings: Json) -> Any:
    """Return the player of the environment, in whichever of verifiers' two forms it is written."""
    try:
        version = importlib.metadata.version("verifiers")
    except importlib.metadata.PackageNotFoundError:
        raise Refusal(".python: verifiers is not installed there") from None
    if not version.startswith(("0.3.", "0.4.")):
        raise Refusal(f".python: it has verifiers {version}, and 0.3 or 0.4 is needed")
    # verifiers' own rule: `owner/my-env@1.0` is the module `my_env`.
    name = settings["id"].rpartition("/")[2].partition("@")[0].replace("-", "_").lower()
    spec = importlib.util.find_spec(name)
    if version.startswith("0.3.") and spec:
        module = importlib.import_module(name)
        if not hasattr(module, "load_environment"):
            raise Refusal(f".id: `{name}` has no `load_environment`. A task set needs verifiers 0.4, not {version}.")
        from nrl_classic import ClassicPlayer

        return ClassicPlayer(module, settings)
    if not (spec or importlib.util.find_spec(f"verifiers.v1.tasksets.{name}")):
        raise Refusal(
            f".id: `{name}` is not installed. List its package in `packages`, or give the path of its module."
        )
    if spec and spec.origin and _is_classic(Path(spec.origin)):
        raise Refusal(
            f".id: verifiers {version} no longer runs a `load_environment`. Add 'verifiers<0.4' to `packages`."
        )
    from nrl_tasksets import TasksetPlayer

    return TasksetPlayer(settings)


def _is_classic(file: Path) -> bool:
    source = file.read_bytes()
    return b"load_environment" in source and b"verifiers.v1" not in source


class Worker:
    """Answers the requests, each as soon as it is done."""

    def __init__(self, requests: IO[str], replies: IO[str]) -> None:
        self._requests = requests
        self._replies = replies
        self._running: dict[int, asyncio.Task[None]] = {}

    def run(self) -> None:
        first = json.loads(self._requests.readline())
        try:
            random.seed(0)  # an environment that draws its tasks must draw the same when a run resumes
            player = load(first["arguments"])  # outside the event loop, because some environments run one to load
            random.seed()
            asyncio.run(self._serve(player, first["number"]))
        except Refusal as refusal:
            self._reply(first["number"], refusal=str(refusal))
        except Exception as error:
            self._reply(first["number"], refusal=f": loading `{first['arguments']['id']}` raised {describe(error)}")

    async def _serve(self, player: Any, first_number: int) -> None:
        async with player.serving():
            self._reply(first_number, result={"sizes": player.sizes, "notices": player.notices})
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


def main() -> None:
    # The pipes move aside, so that what an environment prints or reads cannot mix with the requests.
    requests = os.fdopen(os.dup(0))
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.path.append(sys.path.pop(0))  # this folder must not hide a module of the user's
    logging.basicConfig(level=logging.WARNING, format="verifiers: %(message)s")
    Worker(requests, replies).run()


if __name__ == "__main__":
    main()
