"""Gym's model server for vLLM, made to call the run's endpoint.

An episode's turns must reach the endpoint with its own API key. Gym's agents pass on the `model` of a row's request,
so that is where an episode's name travels.
"""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import aiohttp
import uvicorn
from fastapi import Request
from nemo_gym.server_utils import ServerClient, raise_for_status
from nrl_worker import LIMIT_REACHED, Json
from omegaconf import DictConfig, OmegaConf
from responses_api_models.vllm_model.app import VLLMModel, VLLMModelConfig

# The endpoint keeps the tokens and their log-probs itself, and renders the chat.
_FIXED = {"entrypoint": "", "return_token_id_information": False, "use_completions_api": False}


@dataclass(frozen=True)
class Client:
    """Takes the place of Gym's OpenAI client, which would sample a turn again after an error."""

    http: aiohttp.ClientSession
    endpoint: Json
    template_options: frozenset[str]
    separates_reasoning: bool

    async def create_chat_completion(self, **body: Any) -> Json:
        given = body.get("chat_template_kwargs") or {}
        body["chat_template_kwargs"] = {name: value for name, value in given.items() if name in self.template_options}
        body["model"] = self.endpoint["model"]
        url = f"{self.endpoint['base_url']}/chat/completions"
        headers = {"Authorization": f"Bearer {self.endpoint['api_key']}"}
        async with self.http.post(url, json=body, headers=headers) as response:
            await raise_for_status(response)
            completion = await response.json()
        message = completion["choices"][0]["message"]
        if not self.separates_reasoning and (reasoning := message.pop("reasoning_content", None)):
            message["content"] = f"<think>{reasoning}</think>{message.get('content') or ''}"
        return completion


class PolicyServer(VLLMModel):
    """Answers each request with the client that `client_for` returns for its `model`."""

    client_for: Callable[[str | None], Client]

    async def chat_completions(self, request: Request, body: Any) -> Any:
        request.state.client = self.client_for(body.model)
        try:
            return await super().chat_completions(request, body)
        except aiohttp.ClientResponseError as error:
            if LIMIT_REACHED not in getattr(error, "response_content", b"").decode():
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
