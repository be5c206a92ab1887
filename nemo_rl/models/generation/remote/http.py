"""Calls to one engine server. They run on a thread of their own, so that streams are read between engine steps."""

import json
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import aiohttp

from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.errors import RunError
from nemo_rl.http_client import BadStatus, HttpClient, RequestFailed, read_body, redact

T = TypeVar("T")

_CONNECT_SECONDS = 30
# The read timeout is long because a queued request sends nothing until those before it are done.
_STREAM_TIMEOUT = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=3600)


class ServerError(RunError):
    """The server refused a request, or did not answer it."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # the HTTP status, or None if there was no answer


class ServerClient:
    """A client for one vLLM or SGLang server. It never uses a proxy, so keys and weights go only to this address.

    Args:
        name: What error messages call the server.
        url: The server's address.
        key: The API key, if the server needs one.
        admin_key: The key for requests that change the server's state. It defaults to `key`.
    """

    def __init__(self, name: str, url: str, key: str | None, admin_key: str | None = None) -> None:
        self.name = f"{name} at {url}"
        self._url = url.rstrip("/")
        self._key = key
        self._admin_key = admin_key or key
        self._all_keys = (key, admin_key)
        self._loop = EventLoop(background=True)
        # Both servers close a connection after 5 idle seconds, so drop ours sooner instead of reusing a closing one.
        self._client = HttpClient(keepalive_seconds=1)
        weakref.finalize(self, _close, self._loop, self._client)

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the client's thread, and return its result."""
        return self._loop.run(work)

    def get(self, path: str, seconds: float = 60) -> Any:
        """GET a path, and wait for the reply."""
        return self.wait(self.call("GET", path, seconds=seconds))

    def command(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """POST a request that changes the server's state, with the admin key, and wait for the reply."""
        return self.wait(self.call("POST", path, body or {}, admin=True))

    async def call(self, method: str, path: str, body: Any = None, admin: bool = False, seconds: float = 3600) -> Any:
        """Send a request and return the reply: parsed if it is JSON, and as text otherwise."""
        key = self._admin_key if admin else self._key
        timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS)
        async with self._request(method, path, body, key, timeout) as response:
            content = await read_body(response)
            text = content.decode(errors="replace")
            if response.content_type == "application/json":
                return json.loads(text)
            return text

    async def events(self, path: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        """POST a request, and yield the JSON objects of its server-sent events."""
        async with self._request("POST", path, body, self._key, _STREAM_TIMEOUT) as response:
            unfinished_line = b""
            async for chunk in response.content.iter_any():  # aiohttp's line reader limits a line's length
                *lines, unfinished_line = (unfinished_line + chunk).split(b"\n")
                for line in lines:
                    if not line.startswith(b"data: {"):
                        continue
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        reason = redact(str(event["error"]), self._all_keys)
                        raise ServerError(f"{self.name} refused a request: {reason}", status=400)
                    yield event

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: Any, key: str | None, timeout: aiohttp.ClientTimeout
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a request's response. Any failure becomes a `ServerError` that names the server and the path."""
        try:
            async with self._client.request(
                method, self._url + path, body, key=key, proxy=None, timeout=timeout, other_keys=self._all_keys
            ) as response:
                yield response
        except BadStatus as error:
            raise ServerError(f"{self.name} answered {path} with {error.status}: {error.text}", error.status) from None
        except RequestFailed as error:
            raise ServerError(f"{self.name} did not answer {path}: {error.details}") from None


def _close(loop: EventLoop, client: HttpClient) -> None:
    loop.close_after(client.close())
