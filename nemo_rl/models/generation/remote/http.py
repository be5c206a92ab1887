"""Calls and streams to one server. They run on a thread of their own, so that streams are read between steps."""

import asyncio
import json
import threading
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import aiohttp

from nemo_rl.errors import RunError

T = TypeVar("T")

# A queued request says nothing for as long as those before it take.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=3600)
_SHOWN = 500  # characters of a refusal


class ServerError(RunError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # None without an answer


class Http:
    """Follows no redirect and uses no proxy, so keys and weights go to this address alone."""

    def __init__(self, name: str, url: str, key: str | None, admin_key: str | None = None) -> None:
        self.name = f"{name} at {url}"
        self._url = url.rstrip("/")
        self._keys = {False: key, True: admin_key or key}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_serve, args=(self._loop,), name="nemo_rl http", daemon=True).start()
        self._session = self.wait(_new_session())
        weakref.finalize(self, _close, self._loop, self._session)

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def get(self, path: str, seconds: float = 60) -> Any:
        return self.wait(self.call("GET", path, seconds=seconds))

    def command(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """A call that changes the server."""
        return self.wait(self.call("POST", path, body or {}, admin=True))

    async def call(self, method: str, path: str, body: Any = None, admin: bool = False, seconds: float = 3600) -> Any:
        async with self._open(method, path, body, admin, aiohttp.ClientTimeout(seconds, sock_connect=30)) as response:
            text = await response.text(errors="replace")
            return json.loads(text) if response.content_type == "application/json" else text

    async def events(self, path: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        """The objects of a stream of server-sent events."""
        async with self._open("POST", path, body, False, _TIMEOUT) as response:
            rest = b""
            async for chunk in response.content.iter_any():  # aiohttp's own lines have a limit on their length
                *lines, rest = (rest + chunk).split(b"\n")
                for event in (json.loads(line[5:]) for line in lines if line.startswith(b"data: {")):
                    if "error" in event:
                        raise ServerError(f"{self.name} refused a request: {self._shown(str(event['error']))}", 400)
                    yield event

    @asynccontextmanager
    async def _open(
        self, method: str, path: str, body: Any, admin: bool, timeout: aiohttp.ClientTimeout
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {"Authorization": f"Bearer {key}"} if (key := self._keys[admin]) else {}
        try:
            async with self._session.request(
                method, self._url + path, json=body, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                if response.status != 200:
                    answer = self._shown(await response.text(errors="replace"))
                    raise ServerError(f"{self.name} answered {path} with {response.status}: {answer}", response.status)
                yield response
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            # Not chained, as aiohttp's errors carry the request's headers.
            reason = self._shown(str(error) or type(error).__name__)
            raise ServerError(f"{self.name} did not answer {path}: {reason}") from None

    def _shown(self, text: str) -> str:
        for key in filter(None, self._keys.values()):
            text = text.replace(key, "<hidden>")
        return text[:_SHOWN]


async def _new_session() -> aiohttp.ClientSession:
    # Both servers drop a connection after 5 idle seconds, which must not happen as we reuse it.
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1))


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


def _close(loop: asyncio.AbstractEventLoop, session: aiohttp.ClientSession) -> None:
    closing = asyncio.run_coroutine_threadsafe(session.close(), loop)
    closing.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
