"""An MCP server: on standard input, or on a listening socket whose descriptor it is given."""

import os
import sys
from pathlib import Path

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Image
from mcp.server.mcpserver.exceptions import ToolError
from starlette.responses import Response

server = MCPServer("test", log_level="CRITICAL")
refusals = []


@server.tool()
def divide(a: float, b: float) -> float:
    """Divide a by b."""
    if not b:
        raise ToolError("b is zero")
    return a / b


@server.tool()
def die_once(mark: str) -> str:
    if not Path(mark).exists():
        Path(mark).touch()
        os._exit(1)
    return os.environ["GREETING"]


@server.tool()
def show(path: str) -> Image:
    return Image(path=path)


@server.tool()
def be_busy() -> str:
    refusals.append(Response(status_code=429, headers={"Retry-After": "2"}))
    return "soon"


def guarded(app):
    async def guard(scope, receive, send):
        if scope["type"] == "http" and (b"authorization", b"Bearer s3cret") not in scope["headers"]:
            return await Response(status_code=401)(scope, receive, send)
        return await (refusals.pop() if refusals else app)(scope, receive, send)

    return guard


if __name__ == "__main__":
    if len(sys.argv) > 1:
        uvicorn.run(guarded(server.streamable_http_app()), fd=int(sys.argv[1]), log_level="critical")
    else:
        server.run()
