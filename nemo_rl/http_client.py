"""The HTTP client behind the environments' calls to services and the engines' calls to their servers.

It follows no redirect, and uses a proxy only if the caller names one, so a key or a model's weights go only where the
caller sends them. Retries are in `environments/remote.py`, and streaming is in `models/generation/remote/http.py`.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from nemo_rl.config.credentials import HIDDEN

if TYPE_CHECKING:  # most runs call no server, so it is imported at the first request
    import aiohttp

_MAX_BODY_BYTES = 64 << 20
_MAX_ERROR_CHARACTERS = 500


class BadStatus(Exception):
    """The server answered with a status other than 200. `text` is the start of its answer, with the keys hidden."""

    def __init__(self, status: int, text: str, retry_after: str | None) -> None:
        super().__init__(status, text)
        self.status = status
        self.text = text
        self.retry_after = retry_after  # the `Retry-After` header, if there was one


class RequestFailed(Exception):
    """No usable answer arrived: the connection failed or timed out, or the body was malformed or too large.

    `summary` is always safe to show. `details` has the keys hidden, but may quote the URL of the server or the proxy.
    """

    def __init__(self, summary: str, details: str = "") -> None:
        super().__init__(summary)
        self.summary = summary
        self.details = details or summary


class HttpClient:
    """A pool of connections for JSON requests. Use it on one event loop only, and close it there.

    Args:
        keepalive_seconds: How long an idle connection is kept for another request.
    """

    def __init__(self, keepalive_seconds: float = 15) -> None:
        self._keepalive_seconds = keepalive_seconds
        self._session: aiohttp.ClientSession | None = None

    @asynccontextmanager
    async def request(
        self,
        method: str,
        url: str,
        body: Any,
        *,
        key: str | None,
        proxy: str | None,
        timeout: aiohttp.ClientTimeout | None = None,
        other_keys: Iterable[str | None] = (),
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a request, and yield its response for the block to read.

        Args:
            method: The HTTP method, such as `"POST"`.
            url: The full address.
            body: What to send as JSON, or None.
            key: The API key to send as a bearer token, or None.
            proxy: The URL of an HTTP proxy, or None to connect directly.
            timeout: aiohttp's time limits. By default there are none.
            other_keys: Other keys that the server knows, which errors must hide too.

        Raises:
            BadStatus: The status is not 200.
            RequestFailed: The request failed, or the block could not read or parse the response.
        """
        import aiohttp

        if timeout is None:
            timeout = aiohttp.ClientTimeout()
        keys = [key, *other_keys]
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            async with self._open_session().request(
                method, url, json=body, headers=headers, proxy=proxy, timeout=timeout, allow_redirects=False
            ) as response:
                if response.status != 200:
                    content = await _read_until_limit(response)
                    text = redact(content.decode(errors="replace"), keys)
                    raise BadStatus(response.status, text, response.headers.get("Retry-After"))
                yield response
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            # The error is not chained, because aiohttp's errors carry the request's headers.
            raise RequestFailed(type(error).__name__, redact(str(error), keys)) from None

    async def websocket(self, url: str, *, key: str | None, proxy: str | None) -> aiohttp.ClientWebSocketResponse:
        """Open a WebSocket, which the caller must close. Raise `RequestFailed` if that is not possible."""
        import aiohttp

        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            return await self._open_session().ws_connect(
                url, headers=headers, proxy=proxy, max_msg_size=_MAX_BODY_BYTES
            )
        except aiohttp.WSServerHandshakeError as error:
            raise RequestFailed(f"status {error.status}") from None
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise RequestFailed(type(error).__name__, redact(str(error), [key])) from None

    async def close(self) -> None:
        """Close all connections."""
        if self._session is not None:
            await self._session.close()

    def _open_session(self) -> aiohttp.ClientSession:
        """Return the session. The first request creates it, because aiohttp needs a running event loop for that."""
        import aiohttp

        if self._session is None:
            # Connections are not limited, because waiting in aiohttp's queue would use up a request's time.
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=self._keepalive_seconds)
            # `trust_env` would send loopback traffic through the user's proxy, and add passwords from ~/.netrc.
            self._session = aiohttp.ClientSession(connector=connector, trust_env=False)
        return self._session


async def read_body(response: aiohttp.ClientResponse) -> bytearray:
    """Return a response's whole body, or raise `RequestFailed` as soon as it passes the size limit."""
    content = await _read_until_limit(response)
    if len(content) > _MAX_BODY_BYTES:
        raise RequestFailed(f"the reply is larger than {_MAX_BODY_BYTES >> 20} MiB")
    return content


def redact(text: str, keys: Iterable[str | None]) -> str:
    """Hide API keys in a server's text, and shorten it for an error message."""
    # The longest goes first, or a key that contains another would be hidden only in part.
    for key in sorted(filter(None, keys), key=len, reverse=True):
        text = text.replace(key, HIDDEN)
    return text[:_MAX_ERROR_CHARACTERS]


async def _read_until_limit(response: aiohttp.ClientResponse) -> bytearray:
    """Read a body until it ends or has passed the size limit."""
    content = bytearray()
    async for chunk in response.content.iter_any():
        content += chunk
        if len(content) > _MAX_BODY_BYTES:
            break
    return content
