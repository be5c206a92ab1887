"""An HTTP client for one engine server. It runs on its own thread, so that streams are read between engine steps."""

import json
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import aiohttp

from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.errors import RunError

T = TypeVar("T")

# The read timeout is long because a queued request sends nothing until those before it are done.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=3600)
_MAX_ERROR_CHARACTERS = 500


class ServerError(RunError):
    """The server refused a request, or did not answer it."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # the HTTP status, or None if there was no answer


class Http:
    """A client for one server.

    It follows no redirect and uses no proxy, so keys and weights go only to this address. That is why it is not the
    client of `environments/remote.py`, which goes through the user's proxy, retries, and limits a reply's size.
    """

    def __init__(self, name: str, url: str, key: str | None, admin_key: str | None = None) -> None:
        self.name = f"{name} at {url}"
        self._url = url.rstrip("/")
        self._keys = {False: key, True: admin_key or key}  # by whether the call needs admin rights
        self._loop = EventLoop(background=True)
        self._session = self.wait(_new_session())
        weakref.finalize(self, _close, self._loop, self._session)

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the client's thread, and return its result."""
        return self._loop.run(work)

    def get(self, path: str, seconds: float = 60) -> Any:
        return self.wait(self.call("GET", path, seconds=seconds))

    def command(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """POST a request that changes the server's state, with the admin key."""
        return self.wait(self.call("POST", path, body or {}, admin=True))

    async def call(self, method: str, path: str, body: Any = None, admin: bool = False, seconds: float = 3600) -> Any:
        async with self._open(method, path, body, admin, aiohttp.ClientTimeout(seconds, sock_connect=30)) as response:
            text = await response.text(errors="replace")
            return json.loads(text) if response.content_type == "application/json" else text

    async def events(self, path: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        """POST a request, and yield the JSON objects of its server-sent events."""
        async with self._open("POST", path, body, False, _TIMEOUT) as response:
            rest = b""
            async for chunk in response.content.iter_any():  # aiohttp's line reader limits a line's length
                *lines, rest = (rest + chunk).split(b"\n")
                for event in (json.loads(line[5:]) for line in lines if line.startswith(b"data: {")):
                    if "error" in event:
                        raise ServerError(f"{self.name} refused a request: {self._redact(str(event['error']))}", 400)
                    yield event

    @asynccontextmanager
    async def _open(
        self, method: str, path: str, body: Any, admin: bool, timeout: aiohttp.ClientTimeout
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        key = self._keys[admin]
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            async with self._session.request(
                method, self._url + path, json=body, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                if response.status != 200:
                    answer = self._redact(await response.text(errors="replace"))
                    raise ServerError(f"{self.name} answered {path} with {response.status}: {answer}", response.status)
                yield response
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            # Not chained, as aiohttp's errors carry the request's headers.
            reason = self._redact(str(error) or type(error).__name__)
            raise ServerError(f"{self.name} did not answer {path}: {reason}") from None

    def _redact(self, text: str) -> str:
        """Hide the API keys in a server's text, and shorten it for an error message."""
        for key in filter(None, self._keys.values()):
            text = text.replace(key, "<hidden>")
        return text[:_MAX_ERROR_CHARACTERS]


async def _new_session() -> aiohttp.ClientSession:
    # Both servers close a connection after 5 idle seconds, so drop ours sooner instead of reusing a closing one.
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1))


def _close(loop: EventLoop, session: aiohttp.ClientSession) -> None:
    loop.close_after(session.close())
