"""HTTP calls to judges, simulated users, retrieval servers and sandboxes, with time limits and retries."""

import asyncio
import json
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

from nemo_rl.config.services import ChatServerConfig, RemoteConfig
from nemo_rl.data.task import Message
from nemo_rl.environments.calling import Background
from nemo_rl.errors import ServiceError
from nemo_rl.http_client import BadStatus, HttpClient, RequestFailed, read_body, redact
from nemo_rl.proxy import proxy_for

if TYPE_CHECKING:
    from aiohttp import ClientWebSocketResponse

T = TypeVar("T")

_FIRST_BACKOFF_SECONDS = 0.5  # it doubles with each retry


class RetryableError(Exception):
    """An attempt failed, and another may succeed."""


class NoSuchRoute(ServiceError):
    """The server does not have, or does not implement, what a URL asks for."""


class Retrier:
    """Retries the calls to one server, limits how many are open, and pauses them all when the server asks for it.

    Errors name the server by its key in the config, because a URL can hold a secret.
    """

    def __init__(self, key: str, options: RemoteConfig) -> None:
        self.key = key
        self._options = options
        self._semaphore = asyncio.Semaphore(options.max_concurrent)
        self._not_before = 0.0  # the time until which the server has asked for a pause

    def obey_retry_after(self, retry_after: str | None) -> None:
        """Obey a `Retry-After` header. All calls wait, not only the one that got it."""
        if retry_after is None:
            return
        with suppress(TypeError, ValueError):  # a malformed header leaves the usual backoff
            self._not_before = max(self._not_before, _end_of_pause(retry_after.strip()))

    async def call(self, attempt: Callable[[], Awaitable[T]], more_seconds: float = 0) -> T:
        """Run `attempt` until it succeeds, or raise ServiceError. `more_seconds` extends each attempt's time limit."""
        options = self._options
        timeout = options.timeout + more_seconds
        for retries in range(options.max_retries + 1):
            if retries:
                backoff = _FIRST_BACKOFF_SECONDS * 2 ** (retries - 1) * random.uniform(0.5, 1)
                await asyncio.sleep(min(options.max_wait, backoff))
            async with self._semaphore:
                await self._wait_for_retry_after()
                try:
                    return await asyncio.wait_for(attempt(), timeout)
                except TimeoutError:
                    problem = f"no reply within {timeout:g} seconds (remote.timeout)"
                except RetryableError as error:
                    problem = str(error)
        raise ServiceError(f"{self.key}: {problem}, in the last of {retries + 1} attempts")

    async def _wait_for_retry_after(self) -> None:
        """Sleep until the pause that the server asked for is over. Another call may extend it meanwhile."""
        while (wait := self._not_before - time.time()) > 0:
            if wait > self._options.max_wait:
                raise ServiceError(
                    f"{self.key}: the server asks for a pause of {wait:.0f} seconds, which is more than remote.max_wait"
                )
            await asyncio.sleep(wait)


class ServiceClient:
    """Makes the HTTP calls of all of a run's environments, through the user's proxy and with retries."""

    def __init__(self, options: RemoteConfig, background: Background) -> None:
        self._options = options
        self._background = background
        self._servers: dict[str, Retrier] = {}

    @cached_property
    def _client(self) -> HttpClient:
        client = HttpClient()
        self._background.at_the_end(client.close)
        return client

    async def post(
        self, key: str, url: str, body: Any, read: Callable[[Any], T], token: str | None = None, more_seconds: float = 0
    ) -> T:
        """Post JSON, and return `read(reply)`.

        Args:
            key: The config key that holds the URL, for error messages.
            url: Where to post.
            body: What to send as JSON.
            read: Extracts the result from the parsed reply. If it cannot, the request is retried.
            token: The API key, if the server needs one.
            more_seconds: Time to allow on top of `remote.timeout`, for a request that is known to be slow.
        """
        server = self._servers.setdefault(key, Retrier(key, self._options))
        attempt = partial(self._attempt, server, "POST", url, body, read, token)
        return await self._background.wait_for(server.call(attempt, more_seconds))

    async def get(self, key: str, url: str, read: Callable[[Any], T], token: str | None = None) -> T:
        """Get JSON, and return `read(reply)`. The arguments are those of `post`."""
        server = self._servers.setdefault(key, Retrier(key, self._options))
        attempt = partial(self._attempt, server, "GET", url, None, read, token)
        return await self._background.wait_for(server.call(attempt))

    async def websocket(self, key: str, url: str, token: str | None = None) -> "ClientWebSocketResponse":
        """Try once to open a WebSocket, on the background loop. Raise `RetryableError` if that fails."""
        try:
            return await self._client.websocket(url, key=token, proxy=_http_proxy_for(url, key))
        except RequestFailed as error:
            raise RetryableError(f"the WebSocket did not open ({error.summary})") from None

    async def chat(self, key: str, options: ChatServerConfig, messages: list[Message], read: Callable[[str], T]) -> T:
        """Ask a model through OpenAI's chat API, and return `read(text)` for the text of its reply."""

        def read_reply(reply: Any) -> T:
            return read(reply["choices"][0]["message"]["content"])

        url = f"{str(options.url).rstrip('/')}/chat/completions"
        body = options.request | {"model": options.model, "messages": messages}
        return await self.post(f"{key}.url", url, body, read_reply, token=options.api_key)

    async def _attempt(
        self, server: Retrier, method: str, url: str, body: Any, read: Callable[[Any], T], token: str | None
    ) -> T:
        """Ask once. Raise `RetryableError` if a retry may succeed, and `ServiceError` if it cannot."""
        proxy = _http_proxy_for(url, server.key)
        try:
            async with self._client.request(method, url, body, key=token, proxy=proxy) as response:
                content = await read_body(response)
        except RequestFailed as error:
            route = " through the proxy" if proxy else ""
            # The details are left out, because they may quote a URL that holds a secret.
            raise RetryableError(f"the request{route} failed ({error.summary})") from None
        except BadStatus as error:
            problem = f"the server answered {error.status}: {error.text!r:.200}"
            if method == "GET" and error.status in (404, 501):
                raise NoSuchRoute(f"{server.key}: {problem}") from None
            if error.status in (408, 429) or error.status >= 500:
                server.obey_retry_after(error.retry_after)
                raise RetryableError(problem) from None
            raise ServiceError(f"{server.key}: {problem}") from None
        try:
            return read(json.loads(content))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            reason = redact(str(error), [token])
            raise RetryableError(f"the reply cannot be read ({type(error).__name__}: {reason:.200})") from None


def _http_proxy_for(url: str, key: str) -> str | None:
    """Return the user's proxy for a URL, if there is one, and refuse a kind that the client cannot use."""
    proxy = proxy_for(url)
    if proxy and not proxy.startswith(("http://", "https://")):
        raise ServiceError(f"{key}: its proxy is not an HTTP proxy. Set one, or add the host to NO_PROXY.")
    return proxy


def _end_of_pause(retry_after: str) -> float:
    """Return the time that a `Retry-After` header names, as a number of seconds from now or as a date."""
    if retry_after[:1].isdigit():
        return time.time() + float(retry_after)
    return parsedate_to_datetime(retry_after).timestamp()
