"""Gym's model server for vLLM, made to call the run's endpoint.

An episode's turns must reach the endpoint with its own API key. Gym's agents pass on the `model` of a row's request,
so that is where an episode's name travels.
"""

import json
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import orjson
import uvicorn
from fastapi import Request
from nemo_gym.server_utils import ServerClient, raise_for_status
from nrl_worker import LIMIT_REACHED, Json
from omegaconf import DictConfig, OmegaConf
from responses_api_models.vllm_model.app import VLLMModel, VLLMModelConfig

# The endpoint keeps the tokens and their log-probs itself, and renders the chat.
_FIXED = {"entrypoint": "", "return_token_id_information": False, "use_completions_api": False}


@dataclass
class Caller:
    """An episode, or all else that calls the policy: its endpoint, and what has become of its requests."""

    endpoint: Json
    ignored: set[str] = field(default_factory=set)  # the options that the chat template lacks
    refusal: str = ""  # the endpoint's last, which Gym's servers would bury in their own errors


@dataclass(frozen=True)
class Client:
    """Takes the place of Gym's OpenAI client, which would sample a turn again after an error.

    Gym's configs and rows are written for vLLM's server, so this behaves as that does where the endpoint is stricter.
    """

    http: aiohttp.ClientSession
    caller: Caller
    template_options: frozenset[str]
    separates_reasoning: bool

    async def create_chat_completion(self, **body: Any) -> Json:
        # With this false, the endpoint would end a reply at its first call, and the end token would never be trained.
        allows_several_calls = body.pop("parallel_tool_calls", True)
        completion = await self._post(self._with_known_options(body))
        message = completion["choices"][0]["message"]
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [_forwardable(call) for call in (calls if allows_several_calls else calls[:1])]
        if not self.separates_reasoning and (reasoning := message.pop("reasoning_content", None)):
            message["content"] = f"<think>{reasoning}</think>{message.get('content') or ''}"
        return completion

    def _with_known_options(self, body: Json) -> Json:
        """Return a request without the options that the chat template lacks."""
        options = dict(body.get("chat_template_kwargs") or {})
        if effort := body.pop("reasoning_effort", None):
            options.setdefault("reasoning_effort", effort)
        self.caller.ignored |= options.keys() - self.template_options
        return body | {"chat_template_kwargs": {name: options[name] for name in options.keys() & self.template_options}}

    async def _post(self, body: Json) -> Json:
        endpoint = self.caller.endpoint
        url = f"{endpoint['base_url']}/chat/completions"
        headers = {"Authorization": f"Bearer {endpoint['api_key']}"}
        async with self.http.post(url, json=body | {"model": endpoint["model"]}, headers=headers) as response:
            try:
                await raise_for_status(response)
            except aiohttp.ClientResponseError as error:
                self.caller.refusal = vars(error)["response_content"].decode()
                raise
            return await response.json()


def _forwardable(call: Json) -> Json:
    """Return a call, with arguments that are no JSON if Gym could not send them on, such as an integer of 70 bits.

    An agent then tells the policy that the call is invalid. Otherwise it would fail, and the episode be played again.
    """
    function = call["function"]
    try:
        orjson.dumps(json.loads(function["arguments"]))
    except ValueError:  # they are no JSON already
        return call
    except TypeError:
        return call | {"function": function | {"arguments": f"out of range: {function['arguments']}"}}
    return call


class PolicyServer(VLLMModel):
    """Answers each request with the client that `client_for` returns for its `model`."""

    client_for: Callable[[str | None], Client]

    async def chat_completions(self, request: Request, body: Any) -> Any:
        request.state.client = self.client_for(body.model)
        try:
            return await super().chat_completions(request, body)
        except aiohttp.ClientResponseError:
            if LIMIT_REACHED not in request.state.client.caller.refusal:
                raise
        # This is Gym's answer when the context is full. The agent then stops, and has the episode scored.
        completion = self._create_empty_chat_completion()
        completion.choices[0].finish_reason = "length"
        return completion

    def _resolve_client(self, request: Request) -> Client:
        return request.state.client


async def serve_policy(
    name: str, settings: DictConfig, listener: socket.socket, gym: ServerClient, client_for: Callable[..., Client]
) -> None:
    """Serve one of the policy's servers on a socket, until this is cancelled."""
    given: Any = OmegaConf.to_container(settings, resolve=True)
    config = VLLMModelConfig.model_validate(given | _FIXED | {"name": name})
    server = PolicyServer(config=config, server_client=gym, client_for=client_for)
    app = server.setup_webserver()
    server.setup_liveness(app)
    server.setup_exception_middleware(app)
    # Gym's clients keep an idle connection for 15 seconds.
    await uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=30)).serve([listener])
