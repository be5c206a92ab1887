"""HTTP calls to judges, simulated users, retrieval servers and sandboxes, with time limits and retries."""

import asyncio
import json
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cached_property, partial
from typing import Any, TypeVar

import aiohttp

from nemo_rl.config.services import ChatServerConfig, RemoteConfig
from nemo_rl.data.task import Message
from nemo_rl.environments.calling import Background
from nemo_rl.errors import ServiceError
from nemo_rl.proxy import proxy_for

T = TypeVar("T")

_FIRST_PAUSE = 0.5  # seconds, doubled each time
_MAX_REPLY_BYTES = 64 << 20


class Transient(Exception):
    """An attempt failed, and another may succeed."""


class Server:
    """The retries, the limit on open calls and the pauses that all calls to one server share.

    Errors name the server by its key in the config, because a URL can hold a secret.
    """

    def __init__(self, key: str, options: RemoteConfig) -> None:
        self.key = key
        self._options = options
        self._semaphore = asyncio.Semaphore(options.max_concurrent)
        self._not_before = 0.0  # the time until which the server has asked for a pause

    def hold_off(self, retry_after: str | None) -> None:
        """Obey a `Retry-After` header. Every call waits, and not only the one that got it."""
        with suppress(TypeError, ValueError):
            text = str(retry_after).strip()
            until = time.time() + float(text) if text[:1].isdigit() else parsedate_to_datetime(text).timestamp()
            self._not_before = max(self._not_before, until)

    async def call(self, attempt: Callable[[], Awaitable[T]], more_seconds: float = 0) -> T:
        """Run `attempt` until it succeeds, or raise ServiceError. `more_seconds` extends each attempt's time limit."""
        options = self._options
        timeout = options.timeout + more_seconds
        for retries in range(options.max_retries + 1):
            if retries:
                backoff = _FIRST_PAUSE * 2 ** (retries - 1) * random.uniform(0.5, 1)
                await asyncio.sleep(min(options.max_wait, backoff))
            async with self._semaphore:
                await self._wait_as_asked()
                try:
                    return await asyncio.wait_for(attempt(), timeout)
                except TimeoutError:
                    problem = f"no reply within {timeout:g} seconds (remote.timeout)"
                except Transient as error:
                    problem = str(error)
        raise ServiceError(f"{self.key}: {problem}, in the last of {retries + 1} attempts")

    async def _wait_as_asked(self) -> None:
        while (wait := self._not_before - time.time()) > 0:
            if wait > self._options.max_wait:
                raise ServiceError(f"{self.key}: the server asks for a pause of {wait:.0f} seconds (remote.max_wait)")
            await asyncio.sleep(wait)


class Remote:
    """The HTTP client that all of a run's environments share."""

    def __init__(self, options: RemoteConfig, background: Background) -> None:
        self._options = options
        self._background = background
        self._servers: dict[str, Server] = {}

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        # aiohttp's own limits are off, because waiting in its queue would use up an attempt's time.
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())
        self._background.at_the_end(session.close)
        return session

    async def post(
        self, key: str, url: str, body: Any, read: Callable[[Any], T], token: str | None = None, more_seconds: float = 0
    ) -> T:
        """Post JSON, and return what `read` makes of the JSON reply. If `read` raises, the attempt has failed."""
        server = self._servers.setdefault(key, Server(key, self._options))
        attempt = partial(self._attempt, server, url, body, read, token)
        return await self._background.wait_for(server.call(attempt, more_seconds))

    async def chat(self, key: str, options: ChatServerConfig, messages: list[Message], read: Callable[[str], T]) -> T:
        """Ask a model through OpenAI's chat API, and return what `read` makes of its reply."""
        url = f"{str(options.url).rstrip('/')}/chat/completions"
        body = options.request | {"model": options.model, "messages": messages}
        return await self.post(
            f"{key}.url", url, body, lambda reply: read(reply["choices"][0]["message"]["content"]), options.api_key
        )

    async def _attempt(self, server: Server, url: str, body: Any, read: Callable[[Any], T], token: str | None) -> T:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        proxy = proxy_for(url)  # aiohttp's `trust_env` would send loopback through it, and add passwords from ~/.netrc
        if proxy and not proxy.startswith(("http://", "https://")):
            raise ServiceError(f"{server.key}: its proxy is not an HTTP proxy. Set one, or add the host to NO_PROXY.")
        try:
            async with self._session.post(
                url, json=body, headers=headers, proxy=proxy, allow_redirects=False
            ) as response:
                status = response.status
                content = await _read_limited(response)
        except aiohttp.ClientError as error:
            route = " through the proxy" if proxy else ""
            raise Transient(f"the connection{route} failed ({type(error).__name__})") from None
        if status == 200:
            try:
                return read(json.loads(content))
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise Transient(f"the reply cannot be read ({type(error).__name__}: {error!s:.200})") from None
        text = content.decode(errors="replace")
        if token:
            text = text.replace(token, "***")
        problem = f"the server answered {status}: {text!r:.200}"
        if status in (408, 429) or status >= 500:
            server.hold_off(response.headers.get("Retry-After"))
            raise Transient(problem)
        raise ServiceError(f"{server.key}: {problem}")


async def _read_limited(response: aiohttp.ClientResponse) -> bytearray:
    """Read a reply's body, unless it is too large."""
    content = bytearray()
    async for piece in response.content.iter_any():
        content += piece
        if len(content) > _MAX_REPLY_BYTES:
            raise Transient(f"the reply is larger than {_MAX_REPLY_BYTES >> 20} MiB")
    return content
