"""What we need to know of a Hugging Face model, and the ways to build one."""

import copy
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.initialization import no_init_weights

from nemo_rl.errors import UserError
from nemo_rl.models.auto_classes import class_for, is_classifier, is_decoder_only, text_auto_class
from nemo_rl.models.families import is_listed
from nemo_rl.models.forms import has_towers, is_multimodal, is_vision_model, language_config, trained_config
from nemo_rl.models.model_files import EMBEDDING, HEAD, adapter_tensors, has_own_head
from nemo_rl.models.origin import loading, locate, unpinned
from nemo_rl.models.quantized import remove_quantization
from nemo_rl.models.remote_code import config_needs_own_code, has_own_code, tokenizer_needs_own_code

_LARGE_STACK = 1 << 20  # numbers in a tensor of three dimensions; no buffer of that form has so many


def load_model_config(name: str, key: str = "policy.model_name") -> Any:
    """Return the config of the model as we hold it: dequantised, and tied only if its head is its embedding.

    A multimodal model has its family's usual form, and `in_form` asks for another.
    """
    with loading(key, name):
        origin = locate(name)
        if origin.base:
            return _with_adapter(load_model_config(origin.base, key), origin.files)
        config = stored_config(origin.files)
        remove_quantization(config)
        _unbound_time_step(config.get_text_config())
        if is_tied(config) and has_own_head(origin.files):  # transformers, too, believes the tensors
            set_tied(config, False)
        elif is_tied(config) and has_towers(config):  # the whole model and its language model each read their own
            set_tied(config, True)
        _check_is_a_language_model(config, unpinned(name))
    return config


def _unbound_time_step(config: Any) -> None:
    """JSON has no infinity, so some Mamba configs give 1e308 as the limit, at which torch's `clamp` overflows."""
    limits = getattr(config, "time_step_limit", None)
    if limits and limits[1] > torch.finfo(torch.float32).max:
        config.time_step_limit = (limits[0], torch.inf)


def _check_is_a_language_model(config: Any, name: str) -> None:
    if is_vision_model(config) or has_towers(config):
        return
    # A model's own code may have a classifier and nothing else.
    auto_class = text_auto_class(config) if has_own_code(config) else AutoModelForCausalLM
    if class_for(config, auto_class) and is_decoder_only(config):
        return
    problem = f"{name} is a {config.model_type} model, not a causal language model"
    if is_multimodal(config) and not config.is_encoder_decoder:
        problem += f", and transformers has no causal class for the {config.get_text_config().model_type} model in it"
    raise UserError(problem)


def stored_config(files: str) -> Any:
    """Return the config as a model's files have it."""
    needs_own_code = config_needs_own_code(files)
    try:
        return AutoConfig.from_pretrained(files, trust_remote_code=needs_own_code)
    except (OSError, ValueError):  # `loading` reports these
        raise
    except Exception as error:  # the checks of a config's fields, and a model's own code, raise other kinds
        raise UserError(f"the config.json in {files} cannot be loaded: {error}") from error


def stored_tokenizer(files: str) -> Any:
    """Return the tokenizer in a model's files."""
    # Mistral's folders also have a tokenizer in its own format, which knows no chat templates.
    return AutoTokenizer.from_pretrained(files, trust_remote_code=tokenizer_needs_own_code(files), mistral_format=False)


def is_tied(config: Any) -> bool:
    return any(getattr(part, "tie_word_embeddings", False) for part in (config, config.get_text_config()))


def set_tied(config: Any, tied: bool) -> None:
    config.tie_word_embeddings = tied
    config.get_text_config().tie_word_embeddings = tied


def _with_adapter(config: Any, files: str) -> Any:
    """Adjust a base's config for a peft adapter's resized embeddings, untied head or scalar head."""
    text = config.get_text_config()
    tensors = adapter_tensors(files)
    sizes = [
        tensor.shape[0]
        for name, tensor in tensors.items()
        if re.search(rf"\.({EMBEDDING}|{HEAD})(\.token_adapter)?(\.base_layer)?\.weight$", name)
    ]
    text.vocab_size = max(sizes, default=text.vocab_size)
    options = json.loads(Path(files, "adapter_config.json").read_bytes())
    for option in ("layer_replication", "num_virtual_tokens"):
        if options.get(option):
            raise UserError(f"the adapter in {files} has {option}, and only one that changes weights can be loaded")
    if is_tied(config) and _unties(options, list(tensors)):
        set_tied(config, False)
    if options.get("task_type") != "SEQ_CLS":
        return config
    if Path(files, "tokenizer_config.json").exists():  # the pad token decides which token is scored
        text.pad_token_id = stored_tokenizer(files).pad_token_id
    return make_classifier(config)


def _unties(options: dict[str, Any], tensor_names: list[str]) -> bool:
    """Return whether an adapter changes the embedding or the head without changing the other alike."""
    for name in tensor_names:
        match = re.fullmatch(rf"(.*\.(?:{EMBEDDING}|{HEAD}))\.(.+)", name)
        if not match or "token_adapter" in name or "trainable_tokens" in name:  # peft keeps trainable tokens tied
            continue
        layer, tensor = match.groups()
        if tensor not in ("weight", "bias"):  # the adapter wraps the layer
            return True
        is_copied = layer.endswith(tuple(options.get("modules_to_save") or ()))
        if is_copied and not options.get("ensure_weight_tying"):
            return True
    return False


def load_generation_config(name: str, config: Any) -> Any:
    """Load a model's generation config, or else its base's, or else derive one from `config`."""
    origin = locate(name)
    try:
        return GenerationConfig.from_pretrained(origin.files)
    except OSError:  # the file is optional
        return (
            load_generation_config(origin.base, config) if origin.base else GenerationConfig.from_model_config(config)
        )


def text_model(model: Any) -> Any:
    """Return the part of a model that has its decoder layers, and no tower."""
    return model.get_decoder() if is_multimodal(model.config) else model


def text_body(model: Any) -> Any:
    """Return the module that turns a model's tokens or input embeddings into its final hidden states."""
    return text_model(model).base_model


def make_classifier(config: Any) -> Any:
    """Return the config of the same body with one score for a head. The given config may be changed.

    If only a multimodal model's language model has a classifier, the result is that one's, without towers.
    """
    if has_towers(config) and not class_for(config, AutoModelForSequenceClassification):
        config = language_config(config)
    classifier = class_for(config, AutoModelForSequenceClassification)
    if not classifier:
        raise UserError(f"transformers has no sequence classifier for {config.model_type} models")
    config.num_labels = 1
    config.architectures = [classifier.__name__]
    return config


def blank_model(config: Any, dtype: torch.dtype, device: torch.device | str, *, whole: bool = False) -> Any:
    """The model with its weights unset. With `whole` it includes any towers that we do not train."""
    auto_class = text_auto_class(config)
    if has_towers(config) and not whole:
        config = trained_config(config)
    elif is_multimodal(config) and not is_classifier(config):
        auto_class = AutoModelForImageTextToText
    with torch.device(device), no_init_weights():
        model = auto_class.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=has_own_code(config))
    if model.base_model is model and hasattr(model, "model"):  # Llama 4's prefix names a module that it does not have
        model.base_model_prefix = "model"
    model.tie_weights()
    return model.eval().requires_grad_(False)


def skeleton(config: Any, *, whole: bool = False) -> Any:
    """The model with its parameters on the meta device. Buffers, which no file holds, have their values."""

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    try:
        with nn.modules.module.register_module_parameter_registration_hook(on_meta), _StacksOnMeta():
            return blank_model(config, torch.float32, "cpu", whole=whole)
    except Exception as error:  # a model's constructor can raise anything, as when it needs another package
        raise UserError(f"a {config.model_type} model cannot be built from its config: {error}") from error


class _StacksOnMeta(TorchFunctionMode):
    """Creates a layer's stacked experts on the meta device.

    Any other parameter is allocated for a moment before it moves there. A stack can be larger than the host's memory,
    and some models fill it with zeros.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros) and args:
            shape = args[0] if isinstance(args[0], tuple | list) else args
            if len(shape) == 3 and shape[0] > 1 and math.prod(shape) > _LARGE_STACK:
                kwargs = kwargs | {"device": "meta"}
        return func(*args, **kwargs)


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and saved buffers by their names in transformers. A tied one appears once."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def shapes_of(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in named_weights(model).items()}


def vocabulary_weights(model: Any) -> list[str]:
    """The names of those with a row for each token, the embedding first."""
    ends = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
    names = {id(tensor): name for name, tensor in named_weights(model).items()}
    return list(dict.fromkeys(names[id(parameter)] for end in ends for parameter in end.parameters()))


def decoder_layers(model: Any) -> list[nn.Module]:
    text = text_model(model)
    return [module for module in text.modules() if type(module).__name__ in (text._no_split_modules or ())]


def can_pack(config: Any) -> bool:
    """Return whether a `TokenMixer` can compute all that passes between the model's tokens, so that packing is exact.

    That holds for every listed family, and for any other model that has only plain softmax attention.
    """
    text = language_config(config).get_text_config()
    if is_listed(text):
        return True
    kind = class_for(text, text_auto_class(text)) or class_for(config, text_auto_class(config))
    return (
        kind._supports_attention_backend
        and kind._supports_sdpa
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
        logits = logits.float()
        scale = self.scale
        if self.cap:
            logits = torch.tanh(logits * (scale / self.cap))
            scale = self.cap
        return logits if scale == temperature else logits * (scale / temperature)

    def derivative(self, result: Tensor, temperature: float) -> Tensor | float:
        """Return the transform's derivative at the logits for which it gave `result`."""
        return self.scale / temperature * (1 - (result * (temperature / self.cap)).square() if self.cap else 1)
