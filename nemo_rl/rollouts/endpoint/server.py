"""The endpoint's HTTP server: its socket, its routes, authentication and error responses."""

import hmac
import json
import socket
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from nemo_rl.config.endpoint import EndpointConfig, is_loopback
from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.errors import RunError, UserError
from nemo_rl.rollouts.endpoint.bodies import ChatBody, ModelRequest, TextBody
from nemo_rl.rollouts.endpoint.choices import Json
from nemo_rl.rollouts.endpoint.responses import ResponseEvents, ResponsesBody, as_response
from nemo_rl.rollouts.endpoint.service import CompletionService

MAX_BODY_BYTES = 4 << 20
MAX_OPEN_REQUESTS = 1024
ALIAS = "policy"  # a name for the model that is the same in every run
# An engine's own message is for the run's log.
_ENGINE_FAILED = "the engine failed, or new weights kept interrupting a response with a penalty"

# Takes a request's API key and host, and returns the service that answers it, or None if the key is wrong.
Authenticator = Callable[[str, str], CompletionService | None]
_AnyBody = TypeVar("_AnyBody", bound=ModelRequest)


def listen(options: EndpointConfig) -> socket.socket:
    """Open the endpoint's socket. Clients that connect before `serving` starts wait until it does."""
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        return socket.create_server((options.host, options.port), family=family)
    except OSError as error:
        raise UserError(
            f"generation.endpoint: cannot listen at {options.host}, port {options.port}: {error}"
        ) from error


def url_of(listener: socket.socket) -> str:
    """Return the base URL that OpenAI's clients take."""
    host, port = listener.getsockname()[:2]
    if ":" in host:  # IPv6
        host = f"[{host}]"
    return f"http://{host}:{port}/v1"


def authenticator(service: CompletionService, api_key: str | None) -> Authenticator:
    """Return an authenticator that asks for `api_key`. With no key, it accepts requests to a loopback address."""

    def authenticate(key: str, host: str) -> CompletionService | None:
        if api_key:
            is_right = hmac.compare_digest(key.encode(errors="replace"), api_key.encode())
            return service if is_right else None
        if not is_loopback(host):  # a web page can point a name of its own at this machine
            raise web.HTTPForbidden(text="without an API key, the endpoint answers only to a loopback address")
        return service

    return authenticate


@contextmanager
def serving(
    listener: socket.socket, loop: EventLoop, authenticate: Authenticator, max_open: int | None = MAX_OPEN_REQUESTS
) -> Iterator[None]:
    """Serve the endpoint on this socket during the block. Past `max_open` requests at a time, more are refused."""

    async def start() -> web.AppRunner:
        app = _Server(authenticate, max_open).app
        # A client that leaves cancels its samples, and one that is still waiting does not hold up the run's end.
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=4096).start()
        return runner

    runner = loop.run(start())
    try:
        yield
    finally:
        loop.run(runner.cleanup())


class _Server:
    """The aiohttp application and its handlers."""

    def __init__(self, authenticate: Authenticator, max_open: int | None) -> None:
        self._authenticate = authenticate
        self._max_open = max_open
        self._started = int(time.time())
        self._open_requests = 0
        self.app = web.Application(middlewares=[self._middleware], client_max_size=MAX_BODY_BYTES)
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_post("/v1/chat/completions", partial(self._complete, ChatBody))
        self.app.router.add_post("/v1/completions", partial(self._complete, TextBody))
        self.app.router.add_post("/v1/responses", self._respond)

    @web.middleware
    async def _middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Limit the number of open requests, and turn errors into OpenAI's error responses."""
        if self._max_open is not None and self._open_requests >= self._max_open:
            return _error_response(429, f"{self._max_open} requests are open already")
        self._open_requests += 1
        try:
            return await handler(request)
        except web.HTTPClientError as error:
            return _error_response(error.status, error.text or error.reason)
        except web.RequestPayloadError:
            return _error_response(400, "the body is not encoded as its headers say")
        except ValidationError as error:
            return _error_response(400, "; ".join(map(_describe_error, error.errors(include_input=False)[:5])))
        except UserError as error:
            return _error_response(400, str(error))
        except RunError:
            return _error_response(503, _ENGINE_FAILED)
        finally:
            self._open_requests -= 1

    def _service(self, request: web.Request) -> CompletionService:
        """Return the service that answers this request, or refuse the request."""
        scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
        key = credentials if scheme == "Bearer" else ""
        service = self._authenticate(key, _without_port(request.host))
        if service is None:
            raise web.HTTPUnauthorized(text="the API key is missing or wrong")
        return service

    async def _models(self, request: web.Request) -> web.Response:
        about = {"object": "model", "created": self._started, "owned_by": "nemo_rl"}
        names = [self._service(request).model_name, ALIAS]
        return web.json_response({"object": "list", "data": [{"id": name} | about for name in names]})

    async def _complete(self, kind: type[ChatBody | TextBody], request: web.Request) -> web.StreamResponse:
        service = self._service(request)
        body = await _read_body(kind, request, service)
        if not body.stream:
            return web.json_response(await service.reply(body))
        return await _send_stream(request, service.stream(body), _as_data, ending="data: [DONE]\n\n")

    async def _respond(self, request: web.Request) -> web.StreamResponse:
        service = self._service(request)
        body = await _read_body(ResponsesBody, request, service)
        if not body.stream:
            return web.json_response(as_response(await service.reply(body.as_chat()), body))
        events = ResponseEvents(body)

        def as_events(chunk: Json) -> str:
            own = [events.failure(chunk)] if "error" in chunk else events.of(chunk)
            return "".join(f"event: {event['type']}\n{_as_data(event)}" for event in own)

        return await _send_stream(request, service.stream(body.as_chat()), as_events)


async def _send_stream(
    request: web.Request, chunks: AsyncGenerator[Json, None], as_text: Callable[[Json], str], ending: str = ""
) -> web.StreamResponse:
    """Send each chunk as it comes, as server-sent events."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    async with aclosing(chunks):
        first = await anext(chunks)  # until there is one, an error can still be the response's status
        with suppress(ConnectionResetError):  # the client has left
            await response.prepare(request)
            await response.write(as_text(first).encode())
            try:
                async for chunk in chunks:
                    await response.write(as_text(chunk).encode())
            except UserError as error:
                ending = as_text(_error(400, str(error)))
            except RunError:
                ending = as_text(_error(503, _ENGINE_FAILED))
            await response.write_eof(ending.encode())
    return response


def _as_data(event: Json) -> str:
    return f"data: {json.dumps(event)}\n\n"


async def _read_body(kind: type[_AnyBody], request: web.Request, service: CompletionService) -> _AnyBody:
    """Read and validate a request's body."""
    if request.content_type != "application/json":  # a web page can post any other type without asking
        raise web.HTTPUnsupportedMediaType(text="the Content-Type must be application/json")
    body = kind.model_validate_json(await request.read())
    if body.model not in (service.model_name, ALIAS):
        raise web.HTTPNotFound(text=f"model: this endpoint serves {service.model_name} or {ALIAS}")
    return body


def _without_port(host: str) -> str:
    """Return the host of a Host header."""
    if host.startswith("["):  # IPv6
        return host[1:].partition("]")[0]
    return host.partition(":")[0]


def _describe_error(error: ErrorDetails) -> str:
    """Return one of pydantic's errors as "field: problem"."""
    problem = "this endpoint does not take it" if error["type"] == "extra_forbidden" else error["msg"]
    # The path of any other error may hold the names of a union's types.
    path = error["loc"] if error["type"] in ("extra_forbidden", "missing") else error["loc"][:1]
    return f"{'.'.join(map(str, path)):.80}: {problem}" if path else problem


def _error_response(status: int, message: str) -> web.Response:
    return web.json_response(_error(status, message), status=status)


def _error(status: int, message: str) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}
