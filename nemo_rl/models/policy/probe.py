"""Trying our forward pass on a model's architecture, before any of its weights is read."""

import copy
from typing import Any

import torch
from torch import nn

from nemo_rl.batch import Batch, Sample
from nemo_rl.errors import UserError
from nemo_rl.models.attention.hook import use_our_attention
from nemo_rl.models.huggingface import LogitTransform, is_classifier, skeleton, vocabulary_weights
from nemo_rl.models.policy.dtensor.stage import Stage
from nemo_rl.models.policy.head import Head
from nemo_rl.models.policy.row import RowMaker
from nemo_rl.models.recipe import Recipe

_SMALL = 32  # tokens, and units of a feed-forward block


@torch.no_grad()
def probe(recipe: Recipe) -> None:
    """Refuse a model for which our attention and head do not give its own outputs."""
    model, rows = _with_random_weights(recipe.config()), torch.tensor([[5, 6, 7, 8], [5, 6, 9, 3]])
    if is_scalar := is_classifier(model.config):
        expected = model.score(model.base_model(input_ids=rows, use_cache=False)[0])[:, :-1]
    else:
        expected = model(input_ids=rows, use_cache=False)[0][:, :-1].log_softmax(-1).gather(2, rows[:, 1:, None])
    if recipe.packs():
        use_our_attention(model)
    batch = Batch.from_samples([Sample(row.tolist(), [False, True, True, True]) for row in rows])
    row = RowMaker(rows.device, recipe.packs())(batch, frozenset(["values" if is_scalar else "logprobs"]))
    head = Head(LogitTransform.of(model.config), 1.0, None if is_scalar else range(_SMALL))
    (actual,) = Stage(model, head)(row).values()
    if not (actual - expected.flatten()).norm() <= 1e-2 * (expected - expected.mean()).norm() + 1e-5:
        raise UserError(
            f"{recipe.key}: models of type {model.config.model_type} are not supported: "
            "the library's forward pass does not reproduce their outputs"
        )


def _with_random_weights(config: Any) -> Any:
    """All matrices are views of one, so that even a large model takes little memory."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for name in ("intermediate_size", "moe_intermediate_size"):
        if isinstance(getattr(text, name, None), int):
            setattr(text, name, _SMALL)
    model = skeleton(config)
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
