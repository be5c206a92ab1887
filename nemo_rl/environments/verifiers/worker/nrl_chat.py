"""verifiers' `null` harness, a chat with the task's tools, run in this process.

verifiers would install that program's packages, and start it anew for each turn with a key on its command line.
"""

from argparse import Namespace
from contextlib import AsyncExitStack
from functools import cache
from typing import Any

import httpx
from nrl_worker import describe
from openai import AsyncOpenAI
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.null import NullHarness
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.runtimes import ProgramResult

__all__ = ["ChatHarness"]  # by which verifiers finds it

# The program's modules know each other only in this bundle.
_program: dict[str, Any] = {"__name__": "chat_program"}
exec(CHAT_PROGRAM_SOURCE, _program)


@cache
def _clients() -> tuple[httpx.AsyncClient, AsyncOpenAI]:
    """Return the clients that all episodes share. A retry or a timeout here would sample a turn twice."""
    http = httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_connections=None), trust_env=False)
    return http, AsyncOpenAI(api_key="unset", max_retries=0, timeout=None, http_client=http)


class ChatHarness(NullHarness):
    """Calls the loop of verifiers' own chat program."""

    async def setup(self, runtime: Any) -> None:
        """Install nothing."""

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> ProgramResult:
        system_prompt, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
        if isinstance(prompt, str):
            messages.append({"role": "user", "content": prompt})
        else:
            messages.extend(map(message_to_wire, prompt or ()))
        http, shared = _clients()
        client = shared.with_options(base_url=endpoint, api_key=secret)
        servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        options = Namespace(
            api_key=secret, tool_interception_url=tool_interception_url, bash=False, edit=False, search=False
        )
        try:
            async with AsyncExitStack() as stack:
                tools, dispatch, connections = await _program["connect_mcp"]({"mcpServers": servers}, stack)
                chat = _program["Compactor"](client, ctx.model, tools, enabled=False, threshold=None)
                await _program["run_chat_loop"](options, chat, messages, dispatch, connections, http)
        except (Exception, SystemExit) as error:  # verifiers decides if that is a failure or one of the task's stops
            return ProgramResult(exit_code=1, stdout="", stderr=describe(error))
        return ProgramResult(exit_code=0, stdout="", stderr="")
