"""Sessions on an OpenEnv server. Each is a WebSocket, behind which the server keeps an environment of its own.

All of this runs on the background loop.
"""

import asyncio
import json
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from nemo_rl.environments.openenv.actions import Json
from nemo_rl.environments.remote import Retrier, RetryableError
from nemo_rl.environments.services import Services
from nemo_rl.errors import ServiceError
from nemo_rl.http_client import redact

if TYPE_CHECKING:
    from aiohttp import ClientWebSocketResponse

_POLL_SECONDS = 0.5  # between two attempts at a server that other clients share
_CLOSE_SECONDS = 10.0


class ServerError(ServiceError):
    """The server has answered a message with an error. `details` has its `code` and its `message`."""

    def __init__(self, problem: str, details: Json) -> None:
        super().__init__(problem)
        self.code = details.get("code")
        self.details = details


class _Full(Exception):
    """The server has no room for a session until one of the run's own ends."""


class Places:
    """Admits as many sessions at a time as the server takes. It tells its limit only when it refuses one."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._free = asyncio.Semaphore(limit)
        self.surplus = 0  # places beyond the server's limit, which are dropped as they are given back
        self.open_sessions = 0

    async def take(self) -> None:
        await self._free.acquire()

    def give_back(self) -> None:
        if self.surplus:
            self.surplus -= 1
        else:
            self._free.release()

    def lower_limit(self, limit: int) -> None:
        if 0 < limit < self._limit:
            self.surplus += self._limit - limit
            self._limit = limit


class Session:
    """One episode's session. Call `close` however `open` has ended."""

    def __init__(self, services: Services, places: Places, retrier: Retrier) -> None:
        self._services = services
        self._options = services.options.openenv
        self._places = places
        self._retrier = retrier
        self._has_a_place = False
        self._is_open = False
        self._socket: ClientWebSocketResponse | None = None
        self._reader: asyncio.Task[None]
        self._replies: asyncio.Queue[str | None]  # None marks the end of the connection

    async def open(self, kind: str, data: Json) -> Json:
        """Wait for a place, connect, and return the answer to a first message. That may safely be retried."""
        while True:
            await self._places.take()
            self._has_a_place = True
            try:
                return await self._retrier.call(partial(self._try_to_open, kind, data))
            except _Full:
                is_shared = not self._places.surplus
                await self.close()
            if is_shared:
                await asyncio.sleep(_POLL_SECONDS)

    async def step(self, action: Json) -> Json:
        """Return the server's `observation`, `reward` and `done`. A step changes the state, so it is never retried."""
        seconds = self._services.options.remote.timeout
        try:
            return await asyncio.wait_for(self._ask("step", action), seconds)
        except TimeoutError:
            raise ServiceError(f"{self._retrier.key}: no reply within {seconds:g} seconds (remote.timeout)") from None
        except RetryableError as error:
            raise ServiceError(f"{self._retrier.key}: {error}") from None

    async def close(self) -> None:
        """End the session, and give its place to the next."""
        try:
            await self._disconnect()
        finally:
            self._places.open_sessions -= self._is_open
            self._is_open = False
            if self._has_a_place:
                self._has_a_place = False
                self._places.give_back()

    async def _try_to_open(self, kind: str, data: Json) -> Json:
        await self._disconnect()  # of an earlier attempt
        url = f"{str(self._options.url).rstrip('/')}/ws"
        self._socket = await self._services.remote.websocket(self._retrier.key, url, self._options.api_key)
        self._replies = asyncio.Queue()
        self._reader = asyncio.create_task(_read(self._socket, self._replies))
        try:
            reply = await self._ask(kind, data)
        except ServerError as error:
            if error.code not in ("CAPACITY_REACHED", "FACTORY_ERROR", "SESSION_ERROR"):
                raise
            if error.code == "CAPACITY_REACHED":
                self._places.lower_limit(error.details.get("max_sessions", 0))
                if self._places.surplus or self._places.open_sessions:
                    raise _Full from None
            raise RetryableError(str(error).removeprefix(f"{self._retrier.key}: ")) from None
        self._is_open = True
        self._places.open_sessions += 1
        return reply

    async def _ask(self, kind: str, data: Json) -> Json:
        """Send a message, and return the data of the observation that answers it."""
        assert self._socket is not None
        with suppress(ConnectionError):  # a server that is full says so and hangs up, before it has read anything
            await self._socket.send_json({"type": kind, "data": data})
        text = await self._replies.get()
        if text is None:
            raise RetryableError("the connection was lost")
        try:
            reply = json.loads(text)
        except (ValueError, RecursionError):
            reply = None
        match reply:
            case {"type": "observation", "data": {"observation": dict()} as result}:
                return result
            case {"type": "error", "data": dict(details)}:
                problem = redact(f"{details.get('code')}: {details.get('message')!r}", [self._options.api_key])
                raise ServerError(f"{self._retrier.key}: the server answered `{kind}` with {problem}", details)
        raise RetryableError("the reply is not one of OpenEnv's")

    async def _disconnect(self) -> None:
        socket = self._socket
        if socket is None:
            return
        self._socket = None
        try:
            # The server hangs up once it has freed the session, so the next one finds room.
            with suppress(ConnectionError, TimeoutError):
                await socket.send_json({"type": "close"})
                await asyncio.wait_for(self._reader, _CLOSE_SECONDS)
        finally:
            self._reader.cancel()
            await socket.close()


async def _read(socket: "ClientWebSocketResponse", replies: asyncio.Queue[str | None]) -> None:
    """Queue the server's messages. Only reading answers its pings, so this goes on while the policy samples."""
    try:
        with suppress(ConnectionError):
            async for message in socket:
                if isinstance(message.data, str):
                    replies.put_nowait(message.data)
    finally:
        replies.put_nowait(None)
