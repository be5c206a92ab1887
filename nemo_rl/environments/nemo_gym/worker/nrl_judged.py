"""Runs the resources server in the file that is its argument, so that no default score stands in for a judge's.

An episode whose judge has failed gets Gym's own mark. That is for a call that fails, and not for a verdict that the
server cannot read.
"""

import asyncio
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
Request = tuple[object, str]  # the task that sends it, and what it says

# Why each call for the episode that is being verified has failed. A task that tries again sends the same request.
_failures: ContextVar[dict[Request, str]] = ContextVar("failures")
_post = ServerClient.post


async def _post_and_record(client: ServerClient, server_name: str, url_path: str, **options: Any) -> ClientResponse:
    """Call another server, and keep the cause if that fails."""
    failures = _failures.get({})
    request = asyncio.current_task(), repr(options)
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


async def _compare_once_all_have_come(
    server: Any, history: Any, responses: list[Any], _compared: Any, principle: str | None
) -> tuple[list[Any], list[Any]]:
    """Return the results and the pairs of a whole group's comparisons, when its last response arrives.

    `genrm_compare` would compare each response as it comes, and score the group without the comparisons that are
    still with the judge when those of the last are done.
    """
    if len(responses) < server.config.num_rollouts_per_prompt:
        return [], []
    _, _, results, pairs = await server._run_compare(history, responses, principle)
    return results, pairs


def _with_failures_marked(verify: Any) -> Verify:
    """Return a server's `verify`, with Gym's mark in place of a score that a failed call has gone into."""
    server_class = type(verify.__self__)
    if hasattr(server_class, "_run_jit_compare_using_most_recent_response_obj"):
        server_class._run_jit_compare_using_most_recent_response_obj = _compare_once_all_have_come

    @wraps(verify)
    async def checked(*args: Any, **kwargs: Any) -> Any:
        failures: dict[Request, str] = {}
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
