"""An SGLang server as an engine."""

import os
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from nemo_rl.errors import RunError, UserError
from nemo_rl.models.generation.engine_model import EngineModel
from nemo_rl.models.generation.interface import EngineSpec
from nemo_rl.models.generation.remote import sglang_tensors
from nemo_rl.models.generation.remote.http import ServerClient, ServerError
from nemo_rl.models.generation.remote.probing import check_length, dtype_named, probing
from nemo_rl.models.generation.remote.sglang_requests import Sampler
from nemo_rl.models.generation.remote.streams import Streams

# The server arguments that must have these values. Any other changes what is sampled, or breaks weight updates.
NEUTRAL = {
    "dp_size": 1,
    "quantization": None,
    "speculative_algorithm": None,
    "preferred_sampling_params": None,
    "allow_auto_truncate": False,
}

_ADAPTER = "policy"  # its name on the server


def send_weights(model: EngineModel, weights: dict[str, Tensor], deliver: Callable[[str], None]) -> None:
    """Encode the trainer's weights in the pieces that SGLang takes, and call `deliver` with each."""
    for piece in sglang_tensors.pieces(model.as_in_files(weights)):
        deliver(sglang_tensors.encode(piece))


class SglangClient(Streams):
    """An `Engine` that samples from an SGLang server, and updates its weights over HTTP."""

    def __init__(
        self, model: EngineModel, http: ServerClient, ranks: int, dtype: torch.dtype, has_adapter: bool = False
    ) -> None:
        super().__init__(http, Sampler(http, _ADAPTER if has_adapter else None))
        self.dtype = dtype
        self._holds_adapter = False
        self._model = model
        self._ranks = ranks

    def begin_load(self) -> None:
        self.flush()
        try:
            self._http.command("/begin_weight_update")
        except ServerError as error:
            if error.status != 400:
                raise
            with suppress(ServerError):  # an earlier update is still open, because it failed or was killed
                self.end_load()
            self._http.command("/begin_weight_update")

    def load(self, weights: dict[str, Tensor]) -> None:
        send_weights(self._model, weights, lambda piece: self.update([piece] * self._ranks))

    def update(self, pieces: list[str]) -> None:
        """Load the same tensors on every rank of the server. `pieces` has one payload for each rank."""
        self._http.command("/update_weights_from_tensor", {"serialized_named_tensors": pieces, "flush_cache": False})

    def replace_adapter(self, tensors: dict[str, Tensor], peft_config: dict[str, object]) -> None:
        if self._holds_adapter:
            self._http.command("/unload_lora_adapter", {"lora_name": _ADAPTER})
            self._holds_adapter = False
        payloads = [sglang_tensors.encode_adapter(tensors)] * self._ranks
        body = {"lora_name": _ADAPTER, "config_dict": peft_config, "serialized_named_tensors": payloads}
        self._http.command("/load_lora_adapter_from_tensors", body)
        self._holds_adapter = True

    def finish_load(self, version: int) -> None:
        self.end_load()
        self.publish(version)

    def end_load(self) -> None:
        self._http.command("/end_weight_update")

    def publish(self, version: int) -> None:
        """Empty the prefix cache, set the weights' version, and check that the server reports it."""
        self.flush()
        self._http.command("/update_weight_version", {"new_version": str(version)})
        confirmed = self._http.get("/model_info")["weight_version"]
        if confirmed != str(version):
            raise RunError(f"{self._http.name} has version {confirmed} of the weights, not {version}")

    def flush(self) -> None:
        """Empty the prefix cache, once aborted requests have left the server."""
        self._http.command("/flush_cache?timeout=120")

    def sleep(self) -> None:
        """Do nothing, because no other model shares the devices of a server that we did not start."""


def connect(spec: EngineSpec, url: str) -> SglangClient:
    """Check a running SGLang server against the run, and return its client."""
    http = ServerClient("SGLang", url, os.environ.get("SGLANG_API_KEY"), os.environ.get("SGLANG_ADMIN_API_KEY"))
    config = spec.recipe.config()
    ours = config.model_type
    language_model = EngineModel(config, with_towers=False)
    with probing(spec, http, "sglang serve --admin-api-key KEY"):
        server = http.get("/server_info")
        model = http.get("/model_info")
        if model["model_type"] not in (ours, language_model.skeleton.config.model_type):
            raise UserError(f"runs a {model['model_type']} model, and the policy is a {ours} model")
        check_length(spec, server["max_req_input_len"] + 1, "--context-length")
        for name, neutral in NEUTRAL.items():
            if server[name] != neutral:
                raise UserError(f"must run without --{name.replace('_', '-')}")
        if spec.options.reshaping and not server["enable_custom_logit_processor"]:
            raise UserError(f"needs --enable-custom-logit-processor for {', '.join(spec.options.reshaping)}")
        # This call changes nothing. It only tests the admin key.
        http.command("/update_weight_version", {"new_version": model["weight_version"], "abort_all_requests": False})
        dtype = _dtype_of(server["dtype"], spec)
    served = EngineModel(config) if model["model_type"] == ours else language_model
    return SglangClient(served, http, server["tp_size"] * server["pp_size"], dtype)


def _dtype_of(argument: str, spec: EngineSpec) -> torch.dtype:
    """Return the dtype that SGLang computes in, given its `--dtype` argument."""
    if argument != "auto":
        return dtype_named(argument)
    return torch.bfloat16 if spec.recipe.config().dtype == torch.bfloat16 else torch.float16
