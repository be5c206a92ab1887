"""The endpoint's HTTP side: where it listens, whom it lets in, and how it refuses."""

import hmac
import json
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
from nemo_rl.rollouts.endpoint.responses import ResponsesBody, as_events, as_response
from nemo_rl.rollouts.endpoint.service import Service, as_chunks

MAX_BODY_BYTES = 4 << 20
MAX_OPEN_REQUESTS = 1024
ALIAS = "policy"  # a name for the model that is the same in every run

Authenticator = Callable[[str, str], Service | None]  # from a request's key and host to who serves it
_AnyBody = TypeVar("_AnyBody", bound=ModelRequest)


def listen(options: EndpointConfig) -> socket.socket:
    """Clients that come early wait until the socket is served."""
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        return socket.create_server((options.host, options.port), family=family)
    except OSError as error:
        raise UserError(
            f"generation.endpoint: cannot listen at {options.host}, port {options.port}: {error}"
        ) from error


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def authenticator(service: Service, api_key: str | None) -> Authenticator:
    def admit(key: str, host: str) -> Service | None:
        if not (api_key or is_loopback(host)):  # a web page can point a name of its own at this machine
            raise web.HTTPForbidden(text="without an API key, the endpoint answers only to a loopback address")
        return service if not api_key or hmac.compare_digest(key.encode(errors="replace"), api_key.encode()) else None

    return admit


@contextmanager
def serving(
    listener: socket.socket, loop: EventLoop, admit: Authenticator, max_open: int | None = MAX_OPEN_REQUESTS
) -> Iterator[None]:
    async def start() -> web.AppRunner:
        app = _Server(admit, max_open).app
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
    def __init__(self, admit: Authenticator, max_open: int | None) -> None:
        self._admit, self._max_open = admit, max_open
        self._started = int(time.time())
        self._open = 0
        self.app = web.Application(middlewares=[self._guard], client_max_size=MAX_BODY_BYTES)
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_post("/v1/chat/completions", partial(self._complete, ChatBody))
        self.app.router.add_post("/v1/completions", partial(self._complete, TextBody))
        self.app.router.add_post("/v1/responses", self._respond)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._max_open is not None and self._open >= self._max_open:
            return _refusal(429, f"{self._max_open} requests are open already")
        self._open += 1
        try:
            return await handler(request)
        except web.HTTPClientError as error:
            return _refusal(error.status, error.text or error.reason)
        except web.RequestPayloadError:
            return _refusal(400, "the body is not encoded as its headers say")
        except ValidationError as error:
            return _refusal(400, "; ".join(map(_explain, error.errors(include_input=False)[:5])))
        except UserError as error:
            return _refusal(400, str(error))
        except RunError:  # an engine's own message is for the run's log
            return _refusal(503, "the engine failed, or new weights kept interrupting a response with a penalty")
        finally:
            self._open -= 1

    def _service(self, request: web.Request) -> Service:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        if not (service := self._admit(key * (scheme == "Bearer"), _name_of(request.host))):
            raise web.HTTPUnauthorized(text="the API key is missing or wrong")
        return service

    async def _models(self, request: web.Request) -> web.Response:
        about = {"object": "model", "created": self._started, "owned_by": "nemo_rl"}
        names = [self._service(request).model_name, ALIAS]
        return web.json_response({"object": "list", "data": [{"id": name} | about for name in names]})

    async def _complete(self, kind: type[ChatBody | TextBody], request: web.Request) -> web.Response:
        service = self._service(request)
        body = await _read(kind, request, service)
        reply = await service.reply(body)
        if not body.stream:
            return web.json_response(reply)
        events = [*map(json.dumps, as_chunks(reply, body)), "[DONE]"]
        return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")

    async def _respond(self, request: web.Request) -> web.Response:
        service = self._service(request)
        body = await _read(ResponsesBody, request, service)
        response = as_response(await service.reply(body.as_chat()), body)
        if not body.stream:
            return web.json_response(response)
        events = [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in as_events(response)]
        return web.Response(text="".join(events), content_type="text/event-stream")


async def _read(kind: type[_AnyBody], request: web.Request, service: Service) -> _AnyBody:
    if request.content_type != "application/json":  # a web page can post any other type without asking
        raise web.HTTPUnsupportedMediaType(text="the Content-Type must be application/json")
    body = kind.model_validate_json(await request.read())
    if body.model not in (service.model_name, ALIAS):
        raise web.HTTPNotFound(text=f"model: this endpoint serves {service.model_name} or {ALIAS}")
    return body


def _name_of(host: str) -> str:
    """A Host header without its port."""
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _explain(error: ErrorDetails) -> str:
    problem = "this endpoint does not take it" if error["type"] == "extra_forbidden" else error["msg"]
    # The path of any other error may hold the names of a union's types.
    path = error["loc"] if error["type"] in ("extra_forbidden", "missing") else error["loc"][:1]
    return f"{'.'.join(map(str, path)):.80}: {problem}" if path else problem


def _refusal(status: int, message: str) -> web.Response:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return web.json_response({"error": {"message": message, "type": kind, "param": None, "code": None}}, status=status)
