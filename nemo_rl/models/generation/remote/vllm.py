"""A vLLM server as an engine. Its HTTP API cannot carry tensors, so weights go through a folder that it can read."""

import json
import os
import tempfile
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl.errors import RunError, UserError
from nemo_rl.models.generation.engine_model import EngineModel
from nemo_rl.models.generation.interface import EngineSpec, Request
from nemo_rl.models.generation.remote.http import ServerClient, ServerError
from nemo_rl.models.generation.remote.probing import check_length, dtype_named, probing
from nemo_rl.models.generation.remote.streams import Streams, Tokens
from nemo_rl.models.generation.vllm.settings import generation_config_settings
from nemo_rl.remote import cache_folder

# The sampling settings that have the same name in vLLM.
_SAME_NAMES = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


class VllmClient(Streams):
    """An `Engine` that samples from a running vLLM server, and has it reload weights from files."""

    def __init__(self, spec: EngineSpec, http: ServerClient, dtype: torch.dtype) -> None:
        super().__init__(http, partial(_sample, http))
        self.dtype = dtype
        self._model = EngineModel(spec.recipe.config())
        self._shared = Path(os.environ.get("NRL_SHARED_DIR") or cache_folder("weights")).expanduser().absolute()
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._files = 0

    def begin_load(self) -> None:
        if self._folder:
            self._folder.cleanup()
        try:
            self._shared.mkdir(parents=True, exist_ok=True)
            self._folder = tempfile.TemporaryDirectory(prefix="weights_", dir=self._shared)
        except OSError as error:
            raise UserError(f"NRL_SHARED_DIR: cannot write weights for {self._http.name}: {error}") from error

    def load(self, weights: dict[str, Tensor]) -> None:
        assert self._folder
        named = self._model.as_in_files(weights)
        self._files += 1
        copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in named.items()}
        save_file(copies, Path(self._folder.name, f"part_{self._files}.safetensors"))

    def finish_load(self, version: int) -> None:
        assert self._folder
        http = self._http
        with self._folder as folder:
            try:
                http.command("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}})
            except ServerError as error:
                advice = f"It must be able to read {self._shared}, and NRL_SHARED_DIR names another folder."
                raise RunError(f"{error}\n{advice}") from None
        if not http.command("/reset_prefix_cache?reset_running_requests=true")["success"]:
            raise RunError(f"{http.name} did not clear its prefix cache after the weight update")
        http.command("/update_weight_version", {"new_version": str(version)})
        confirmed = http.get("/weight_info")["weight_version"]
        if confirmed != str(version):
            raise RunError(f"{http.name} has version {confirmed} of the weights, not {version}")

    def sleep(self) -> None:
        """Do nothing, because no other model shares the devices of a server that we did not start."""


async def _sample(http: ServerClient, request: Request) -> Tokens:
    """Stream a request's tokens. vLLM aborts the request when the stream is closed."""
    sampling = request.sampling
    parameters = {name: getattr(sampling, name) for name in _SAME_NAMES} | {
        "max_tokens": sampling.max_new_tokens,
        "min_tokens": sampling.min_new_tokens,
        "top_k": sampling.top_k or 0,
        "seed": request.seed,
        "stop_token_ids": sorted(sampling.stop_tokens),
        "ignore_eos": True,  # only our stop tokens stop it
        "logprobs": 0,
        "detokenize": False,
    }
    body = {"token_ids": list(request.tokens), "sampling_params": parameters, "stream": True}
    async with aclosing(http.events("/inference/v1/generate", body)) as events:
        async for event in events:
            for choice in event["choices"]:
                if choice["token_ids"]:
                    yield choice["token_ids"], [token["logprob"] for token in choice["logprobs"]["content"]]


def connect(spec: EngineSpec, url: str) -> VllmClient:
    """Check a running vLLM server against the run, and return its client."""
    http = ServerClient("vLLM", url, os.environ.get("VLLM_API_KEY"))
    with probing(spec, http, "VLLM_SERVER_DEV_MODE=1 vllm serve --logprobs-mode processed_logprobs"):
        http.get("/v1/models")  # this route tests the API key
        server = http.get("/server_info?config_format=json", seconds=300)["vllm_config"]
        _check_server(spec, server)
        dtype = dtype_named(server["model_config"]["dtype"])
    return VllmClient(spec, http, dtype)


def _check_server(spec: EngineSpec, server: dict[str, Any]) -> None:
    model = server["model_config"]
    check_length(spec, model["max_model_len"], "--max-model-len")
    if model["logprobs_mode"] != "processed_logprobs":
        raise UserError("needs --logprobs-mode processed_logprobs, or its log-probs ignore the temperature")
    if server["load_config"]["load_format"] not in ("auto", "hf", "safetensors"):
        raise UserError("must run without --load-format, so that it reads the policy's weights")
    for name in ("quantization", "logits_processors", "masked_token_ids"):
        if model[name]:
            raise UserError(f"must run without {name}, which changes what is sampled")
    needed = generation_config_settings(spec.recipe.config())
    if not needed.items() <= model["override_generation_config"].items():
        raise UserError(f"needs --override-generation-config '{json.dumps(needed)}' to compute what the policy does")
