"""Serving a model through OpenAI's API until a signal comes."""

import asyncio
import signal
import socket
from collections.abc import Callable

from nemo_rl.distributed.signals import STOP_SIGNALS
from nemo_rl.rollouts.endpoint.server import ALIAS, authenticator, serving, url_of
from nemo_rl.runtime.lifecycle.stopping import handling
from nemo_rl.runtime.serving.launch import ServedModel

_POLL_SECONDS = 0.1


def serve(model: ServedModel, listener: socket.socket, api_key: str | None, say: Callable[[str], None]) -> None:
    """Answer requests on a socket until Ctrl-C or a stop signal. Engines that fail are replaced."""
    received: list[signal.Signals] = []

    def note(kind: signal.Signals) -> None:
        if received and kind == signal.SIGINT:  # the engine is in a long call, and the user will not wait for it
            raise KeyboardInterrupt
        received.append(kind)

    async def until_stopped_or_failed() -> None:
        while model.is_ready and not received:
            await asyncio.sleep(_POLL_SECONDS)

    authenticate = authenticator(model.service(model.new_session), api_key)
    with handling(note, signal.SIGINT, *STOP_SIGNALS), serving(listener, model.loop, authenticate):
        say(f"Serving {model.name} as `{ALIAS}` at {url_of(listener)}. Ctrl-C stops it.")
        while not received:
            model.make_ready()
            model.loop.run(until_stopped_or_failed())
