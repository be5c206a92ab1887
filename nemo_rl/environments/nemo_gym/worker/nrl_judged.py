"""Runs the resources server in the file that is its argument, and marks each episode whose judge has failed.

The mark is Gym's own. It is for a call that fails, and not for a verdict that the server cannot read.
"""

import runpy
import sys
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any

from aiohttp import ClientResponse
from nemo_gym import base_resources_server
from nemo_gym.judge import JudgeError, judge_failsafe
from nemo_gym.server_utils import ServerClient

Verify = Callable[..., Awaitable[Any]]

# Why each call for the episode that is being verified has failed. A server that tries again sends the same request.
_failures: ContextVar[dict[str, str]] = ContextVar("failures")
_post = ServerClient.post


async def _post_and_record(client: ServerClient, server_name: str, url_path: str, **options: Any) -> ClientResponse:
    """Call another server, and keep the cause if that fails."""
    failures = _failures.get({})
    request = repr(options)
    try:
        response = await _post(client, server_name, url_path, **options)
    except Exception as error:
        failures[request] = f"{server_name}: {error!r}"
        raise
    if response.ok:
        failures.pop(request, None)
    else:
        failures[request] = f"{server_name} answered with the status {response.status}: {await response.text()}"
    return response


def _with_failures_marked(verify: Verify) -> Verify:
    """Return a server's `verify`, with Gym's mark in place of a score that a failed call has gone into."""

    @wraps(verify)
    async def checked(*args: Any, **kwargs: Any) -> Any:
        failures: dict[str, str] = {}
        _failures.set(failures)
        result = await verify(*args, **kwargs)
        if failures:
            raise JudgeError(next(iter(failures.values())))
        return result

    return judge_failsafe(checked)


if __name__ == "__main__":
    ServerClient.post = _post_and_record
    base_resources_server.judge_failsafe = _with_failures_marked
    server = Path(sys.argv.pop()).resolve()
    sys.path[0] = str(server.parent)
    runpy.run_path(str(server), run_name="__main__")
