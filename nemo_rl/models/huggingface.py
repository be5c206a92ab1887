"""What we need to know of a Hugging Face model, and the ways to build one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.initialization import no_init_weights
from transformers.models.auto import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils import logging as transformers_logging

from nemo_rl.errors import UserError


@contextmanager
def loading(key: str, name: str) -> Iterator[None]:
    """Report a failure to load `name` as the user's mistake in `key`."""
    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise UserError(f"{key}: there is no folder {name}")
    transformers_logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(f"{key}: cannot load {name!r} from a folder or from the Hub: {error}") from error


def load_model_config(name: str) -> Any:
    with loading("policy.model_name", name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise UserError(f"policy.model_name: {name} is a {config.model_type} model, not a causal language model")
    return config


def load_generation_config(name: str, config: Any) -> Any:
    try:
        return GenerationConfig.from_pretrained(name)
    except OSError:  # the file is optional
        return GenerationConfig.from_model_config(config)


def load_model(name: str, dtype: torch.dtype) -> Any:
    """The pretrained model on the CPU, with dropout off."""
    with loading("policy.model_name", name):
        model, report = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"policy.model_name: {name} has no weights for {', '.join(missing[:5])}")
    return model.eval()


def blank_model(config: Any, dtype: torch.dtype, device: torch.device | str) -> Any:
    """The model with its weights unset."""
    with torch.device(device), no_init_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.tie_weights()
    return model.eval().requires_grad_(False)


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and saved buffers by their names in transformers. A tied one appears once."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def decoder_layers(model: Any) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]


def can_pack(config: Any) -> bool:
    """Whether tokens meet only in plain softmax attention, which we can replace. If not, packing is not exact."""
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    text = config.get_text_config()
    return (
        model_class._supports_attention_backend
        and model_class._supports_sdpa
        and set(getattr(text, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        and not hasattr(text, "layers_block_type")  # how some hybrids name their recurrent layers
        and not getattr(text, "attn_logit_softcapping", None)
    )


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits after the output projection."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        text = config.get_text_config()
        scale = (getattr(text, "logit_scale", None) or 1.0) / (getattr(text, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(text, "final_logit_softcapping", None))

    def __call__(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        logits, scale = logits.float(), self.scale
        if self.cap:
            logits, scale = torch.tanh(logits * (scale / self.cap)), self.cap
        return logits if scale == temperature else logits * (scale / temperature)
