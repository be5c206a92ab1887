"""Checking our forward pass against a model's own, on random weights, before any real weight is read."""

import copy
import logging
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.batch import Batch, Sample
from nemo_rl.errors import UserError
from nemo_rl.models.experts.stacked import use_grouped_experts
from nemo_rl.models.families import is_listed
from nemo_rl.models.huggingface import (
    LogitTransform,
    has_towers,
    is_classifier,
    named_weights,
    skeleton,
    vocabulary_weights,
)
from nemo_rl.models.mixing.hook import use_token_mixer
from nemo_rl.models.policy.dtensor.stage import PipelineStage
from nemo_rl.models.policy.head import Head
from nemo_rl.models.policy.row import RowMaker
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.whole_model import WholeModel

_SMALL = 32  # the probe's vocabulary size and feed-forward width, and the length to which Mamba pads


@torch.no_grad()
def probe(recipe: Recipe) -> None:
    """Raise a `UserError` if our token mixing, experts and head do not reproduce the outputs of this architecture."""
    config = recipe.config()
    refusal = f"{recipe.key}: models of type {config.model_type} are not supported"
    # transformers would warn that its own forward pass lacks fast kernels, and only this check runs that pass.
    kernels_log = logging.getLogger("transformers.integrations.hub_kernels")
    was_disabled = kernels_log.disabled
    kernels_log.disabled = True
    try:
        if has_towers(config) and not is_listed(config):
            _check_language_model(config)
        actual, expected = _outputs(recipe)
    except UserError as error:
        raise UserError(f"{recipe.key}: {str(error).removeprefix(f'{recipe.key}: ')}") from error
    except Exception as error:  # a model that needs other inputs, such as sound, can raise anything
        raise UserError(f"{refusal}: on a row of tokens they raise {type(error).__name__}: {error}") from error
    finally:
        kernels_log.disabled = was_disabled
    difference = (actual - expected).norm()
    tolerance = 1e-2 * (expected - expected.mean()).norm() + 1e-5
    if not difference <= tolerance:  # written this way so that NaN fails too
        raise UserError(f"{refusal}: the library's forward pass does not reproduce their outputs")


def _check_language_model(config: Any) -> None:
    """Refuse a multimodal model that computes something else on text than its language model does alone."""
    whole = _with_random_weights(config, whole=True)
    names = WholeModel(whole.config)
    weights, _ = names.split(named_weights(whole))
    names.trained.get_input_embeddings().padding_idx = None
    inputs = {"input_ids": torch.tensor([[5, 6, 7, 8]]), "use_cache": False}
    expected = whole(**inputs).logits
    actual = torch.func.functional_call(names.trained, weights, kwargs=inputs).logits
    if not torch.allclose(actual, expected, rtol=1e-3, atol=1e-4):
        raise UserError(
            f"models of type {config.model_type} are not supported: their language model alone does not reproduce "
            "their outputs on text"
        )


def _outputs(recipe: Recipe) -> tuple[Tensor, Tensor]:
    """Return our outputs and the model's own, for two short sequences that share a prefix."""
    model = _with_random_weights(recipe.config())
    rows = torch.tensor([[5, 6, 7, 8], [5, 6, 9, 3]])
    is_scalar = is_classifier(model.config)
    if is_scalar:
        expected = model.score(model.base_model(input_ids=rows, use_cache=False)[0])[:, :-1]
    else:
        expected = model(input_ids=rows, use_cache=False)[0][:, :-1].log_softmax(-1).gather(2, rows[:, 1:, None])
    use_grouped_experts(model)
    if recipe.packs():
        use_token_mixer(model)
    batch = Batch.from_samples([Sample(row.tolist(), [False, True, True, True]) for row in rows])
    row = RowMaker(rows.device, recipe.packs())(batch, frozenset(["values" if is_scalar else "logprobs"]))
    head = Head(LogitTransform.of(model.config), 1.0, None if is_scalar else range(_SMALL))
    (actual,) = PipelineStage(model, head)(row).values()
    return actual, expected.flatten()


def _with_random_weights(config: Any, *, whole: bool = False) -> Any:
    """Build a shrunken model with random weights. They are views of one tensor, so they take little memory."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for name in ("intermediate_size", "intermediate_size_mlp", "moe_intermediate_size", "chunk_size"):
        if isinstance(getattr(text, name, None), int):
            setattr(text, name, _SMALL)
    if getattr(text, "vocab_size_per_layer_input", 0):  # Gemma 4's embeddings for each layer are its largest weight
        text.vocab_size_per_layer_input = _SMALL
        text.pad_token_id = 0
    model = skeleton(config, whole=whole)
    model.get_input_embeddings().padding_idx = None
    shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    for name in vocabulary_weights(model):
        shapes[name][0] = _SMALL
    largest = max(torch.Size(shape).numel() for shape in shapes.values())
    noise = torch.randn(largest + len(shapes), generator=torch.Generator().manual_seed(0)) * text.hidden_size**-0.5
    for start, (name, shape) in enumerate(shapes.items()):
        values = noise[start : start + torch.Size(shape).numel()].view(shape)
        is_gain = len(shape) == 1 and not name.endswith("bias")
        torch.utils.swap_tensors(model.get_parameter(name), nn.Parameter(values + 1 if is_gain else values, False))
    return model
