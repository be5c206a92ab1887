"""The tools of an MCP server, over one connection that all episodes share and that is made anew when it is lost."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from contextlib import asynccontextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeVar

from nemo_rl.config.data import MediaConfig
from nemo_rl.config.tools import McpServerConfig
from nemo_rl.data.media_files import MediaReader
from nemo_rl.data.task import Task
from nemo_rl.environments.remote import Retrier, RetryableError
from nemo_rl.environments.services import Services
from nemo_rl.environments.tools.tool import Json, Tool, ToolError
from nemo_rl.errors import UserError
from nemo_rl.extras import how_to_install
from nemo_rl.proxy import proxy_for

T = TypeVar("T")

_INVALID_PARAMS = -32602  # of JSON-RPC
_MAX_PAGES = 100


def _as_text(part: Any, tool: str) -> str:
    """Return one part of a tool's result as text, with a marker in the place of a picture."""
    if part.type == "image" and find_spec("PIL"):
        return MediaReader(MediaConfig(), f"the tool `{tool}`", ()).marker("image", f"data:,{part.data}")
    return part.text if part.type == "text" else f"[{part.type}]"


def from_mcp(options: McpServerConfig, services: Services, key: str) -> list[Tool]:
    """Connect to an MCP server, and return the tools that it lists."""
    try:
        import mcp
    except ImportError:
        raise UserError(f"{key}: an MCP server needs its client. {how_to_install('mcp')}") from None
    connection = _Connection(mcp, options, Retrier(key, services.options.remote))

    async def run(name: str, arguments: Json, task: Task) -> str:
        result = await services.background.wait_for(connection.ask(lambda client: client.call_tool(name, arguments)))
        text = "\n".join(_as_text(part, name) for part in result.content)
        if result.is_error:
            raise ToolError(text)
        return text or json.dumps(result.structured_content, ensure_ascii=False)

    try:
        listed = services.background.try_out(connection.ask(_list_tools))
    except ToolError as error:
        raise UserError(f"{key}: the server does not list its tools: {error}") from None
    if not listed:
        raise UserError(f"{key}: the server has no tools")
    return [Tool(each.name, each.description or "", each.input_schema, partial(run, each.name)) for each in listed]


async def _list_tools(client: Any) -> list[Any]:
    tools = []
    cursor = None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        cursor = page.next_cursor
        if not cursor:
            return tools
    raise ToolError(f"it has more than {_MAX_PAGES} pages of them")


class _Connection:
    """The connection to one MCP server. It is opened by the first request, and again after it is lost."""

    def __init__(self, mcp: Any, options: McpServerConfig, server: Retrier) -> None:
        self._mcp = mcp
        self._options = options
        self._server = server
        self._client: asyncio.Future[Any] | None = None  # gives the client, or the error that connecting raised
        self._holder: asyncio.Task[None]

    async def ask(self, request: Callable[[Any], Awaitable[T]]) -> T:
        """Call `request` with the MCP client, with the retries and limits of `env.remote`."""
        return await self._server.call(partial(self._attempt, request))

    async def _attempt(self, request: Callable[[Any], Awaitable[T]]) -> T:
        from mcp.shared import exceptions

        if self._client is None or self._holder.done():
            self._client = asyncio.Future()
            self._holder = asyncio.create_task(self._hold(self._client))
        holder = self._holder
        client = await asyncio.shield(self._client)
        if isinstance(client, BaseException):
            raise RetryableError(f"the connection failed ({self._cause(client)})")
        try:
            return await request(client)
        except exceptions.MCPError as error:
            if error.code == _INVALID_PARAMS:
                raise ToolError(error.message) from None
            is_lost = isinstance(error, exceptions.ConnectionClosedError | exceptions.SessionNotFoundError)
            if is_lost and holder is self._holder and not holder.cancelling():
                holder.cancel()
                self._client = None
            raise RetryableError(f"the server answered {error.message!r:.200}") from None
        except RuntimeError as error:  # such as a result that breaks the tool's own schema
            raise RetryableError(repr(error)[:200]) from None

    async def _hold(self, ready: asyncio.Future[Any]) -> None:
        """Keep the client open until this task is cancelled. The task that entered its context must also leave it."""
        try:
            async with self._open() as client:
                ready.set_result(client)
                await asyncio.Future()
        except Exception as error:
            if not ready.done():
                ready.set_result(error)

    def _open(self) -> Any:
        options = self._options
        if options.command:
            program = self._mcp.StdioServerParameters(command=options.command, args=options.args, env=options.env)
            # In a notebook, `sys.stderr` has no file descriptor that the server could inherit.
            return self._mcp.Client(self._mcp.stdio_client(program, sys.__stderr__))
        return self._mcp.Client(self._over_http())

    @asynccontextmanager
    async def _over_http(self) -> AsyncIterator[Any]:
        import httpx2  # MCP's client takes no other HTTP library
        from mcp.client.streamable_http import streamable_http_client

        options = self._options
        server = self._server

        class Headers(httpx2.Auth):
            """Adds the config's headers and reads `Retry-After`. No other hook sees requests and replies."""

            def auth_flow(self, request: Any) -> Generator[Any, Any, None]:
                request.headers.update(options.headers)
                response = yield request
                if response.status_code >= 400:
                    server.obey_retry_after(response.headers.get("Retry-After"))

        url = str(options.url)
        transport = httpx2.AsyncHTTPTransport(proxy=proxy_for(url))  # the client's own choice would proxy loopback
        async with (
            httpx2.AsyncClient(auth=Headers(), transport=transport, timeout=None) as http,  # `Retrier` times each call
            streamable_http_client(url, http_client=http) as streams,
        ):
            yield streams

    def _cause(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return f"{type(error).__name__}: {error}".replace(str(self._options.url), "the URL")[:200]
