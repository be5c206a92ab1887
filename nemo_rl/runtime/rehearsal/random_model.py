"""Writing a shrunken model with random weights, in the form in which the real one is published."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nemo_rl.errors import UserError
from nemo_rl.models.huggingface import blank_model, load_model_config, skeleton, stored_config
from nemo_rl.models.overrides import apply_overrides
from nemo_rl.models.quantized import quantization_of
from nemo_rl.models.recipe import Recipe
from nemo_rl.runtime.rehearsal.checklist import Checklist
from nemo_rl.runtime.rehearsal.quantizing import can_quantize, quantize
from nemo_rl.runtime.rehearsal.shrinking import shrunken
from nemo_rl.runtime.rehearsal.weightless import copy_configs

_MOST_WEIGHTS = 400_000_000
_END_PROBABILITY = 0.12  # at each token, so that responses differ in length and most end within the limit
_BISECTIONS = 12


@dataclass(frozen=True)
class Ending:
    """The token that ends a response, and the temperature at which responses are sampled."""

    token: int
    temperature: float


@dataclass(frozen=True)
class SmallModel:
    """A shrunken model on disk.

    Attributes:
        folder: The model as the job reads it.
        unquantized: The same weights as transformers can load them on any machine.
        summary: Its size, for the checklist.
    """

    folder: Path
    unquantized: Path
    summary: str


def write_small_model(
    recipe: Recipe, folder: Path, *, ranks: int, on_gpus: bool, seed: int, ending: Ending | None, checklist: Checklist
) -> SmallModel:
    """Write a shrunken copy of a recipe's weightless model, with its `hf_config_overrides` already applied."""
    real = apply_overrides(load_model_config(recipe.name, recipe.key), recipe.overrides, recipe.section)
    config = _shrunken_config(real, ranks, on_gpus, recipe.key)
    model = random_model(config, seed)
    if ending:
        _let_responses_end(model, ending)
    for weight in model.parameters():  # buffers keep their own dtypes
        weight.data = weight.data.to(real.dtype or torch.float32)
    model.save_pretrained(folder)
    small_config = (folder / "config.json").read_bytes()
    (folder / "generation_config.json").unlink(missing_ok=True)
    copy_configs(Path(recipe.name), folder)
    (folder / "config.json").write_bytes(small_config)

    text = config.get_text_config()
    summary = (
        f"{type(model).__name__} with {text.num_hidden_layers} layers of width {text.hidden_size} "
        f"({model.num_parameters() / 1e6:.3g}M weights)"
    )
    quantization = quantization_of(stored_config(recipe.name))
    if not quantization:
        return SmallModel(folder, folder, summary)
    method = quantization["quant_method"]
    if not can_quantize(quantization, text):
        checklist.add_gap(f"{recipe.key}: reading its {method} weights. The shrunken model is not quantised.")
        return SmallModel(folder, folder, summary)
    unquantized = folder.with_name(f"{folder.name}.unquantized")
    quantize(folder, quantization, unquantized)
    return SmallModel(folder, unquantized, f"{summary} in {method}")


def _shrunken_config(real: Any, ranks: int, on_gpus: bool, key: str) -> Any:
    problem = f"{key}: a {real.model_type} model cannot be shrunk for a rehearsal, which says nothing against the job"
    try:
        config = shrunken(real, ranks, on_gpus=on_gpus)
        weights = skeleton(config, whole=True).num_parameters()
    except Exception as error:  # a config's checks and a model's constructor raise all kinds
        raise UserError(f"{problem}: {type(error).__name__}: {error}") from error
    if weights > _MOST_WEIGHTS:
        raise UserError(f"{problem}: it would still have {weights / 1e6:,.0f}M weights")
    return config


@torch.no_grad()
def random_model(config: Any, seed: int) -> Any:
    """Return the whole model with weights at which a mistake in any of them shows in its outputs."""
    model = blank_model(config, torch.float32, "cpu", whole=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model.initialize_weights()  # for what is no plain matrix, such as a norm's gain or a decay rate
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # a slow decay, so that a recurrent state is felt many tokens later
                weight.uniform_(-4, 0)
            elif weight.dim() < 2 or name.endswith("bias"):  # or all norms and all biases would be alike
                weight += 0.1 * torch.randn_like(weight)
            else:
                weight.normal_(std=_inputs_of(name, weight, config) ** -0.5)
    return model


def _inputs_of(name: str, weight: torch.Tensor, config: Any) -> int:
    """Return about how many inputs each output of a weight sums over."""
    if "experts" in name:  # their tensors are stacked, and transposed in some families
        return config.get_text_config().hidden_size
    return math.prod(weight.shape[1:])


@torch.no_grad()
def _let_responses_end(model: Any, ending: Ending) -> None:
    """Make the end token likely enough that responses stop by themselves, and so reach rewards and further turns.

    All embeddings get a common part, which the final hidden states then share. The end token's row in the head is
    turned that way.
    """
    embeddings = model.get_input_embeddings().weight
    embeddings += embeddings[-1].clone()
    head = model.get_output_embeddings()
    others = torch.arange(len(embeddings))
    others = others[others != ending.token]
    tokens = others[torch.randint(len(others), (1, 32), generator=torch.Generator().manual_seed(0))]

    states = []
    hook = head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][0]))
    model(input_ids=tokens, use_cache=False)
    hook.remove()
    mean_state = states[0].mean(0)
    direction = mean_state / mean_state.square().sum()  # which gives a logit of 1 on average

    low, high = -32.0, 96.0
    for _ in range(_BISECTIONS):
        logit = (low + high) / 2
        head.weight[ending.token] = logit * direction
        logits = model(input_ids=tokens, use_cache=False).logits / ending.temperature
        if logits.softmax(-1)[..., ending.token].mean() < _END_PROBABILITY:
            low = logit
        else:
            high = logit
