"""Loading weights, and giving a model its head, its new tokens and its adapter. All of it is in fp32 on the CPU."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from nemo_rl.checkpoint.tensors import load_tensors
from nemo_rl.errors import UserError
from nemo_rl.models.huggingface import (
    blank_model,
    is_classifier,
    load_model_config,
    make_classifier,
    model_class,
    named_weights,
)
from nemo_rl.models.origin import loading, locate
from nemo_rl.models.recipe import Recipe

if TYPE_CHECKING:
    from nemo_rl.models.adapter import Adapter


def assemble(recipe: Recipe) -> tuple[Any, "Adapter | None"]:
    """The model with dropout off, and its adapter if it has one."""
    model = _with_head(load_pretrained(recipe.name, recipe.key), recipe)
    _add_tokens(model, recipe.new_tokens)
    return model, adapt(model.requires_grad_(), recipe)


def adapt(model: Any, recipe: Recipe) -> "Adapter | None":
    if not recipe.lora.rank:
        return None
    from nemo_rl.models.adapter import Adapter  # peft takes a second to import

    return Adapter(model, recipe)


def load_pretrained(name: str, key: str) -> Any:
    """A plain transformers model. An adapter that it was trained with is merged in."""
    with loading(key, name):
        origin = locate(name)
        if origin.checkpoint:
            model, adapter = load_checkpoint(origin.checkpoint / "policy")
            return adapter.merge() if adapter else model
        config = load_model_config(name, key)
        if origin.base:
            return _merge_peft_folder(origin.files, origin.base, config, key)
        model, report = model_class(config).from_pretrained(
            origin.files, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"{name} has no weights for {', '.join(missing[:5])}")
    return model.eval()


def load_checkpoint(folder: Path) -> tuple[Any, "Adapter | None"]:
    """One role's folder in a checkpoint. With LoRA it holds only the adapter, and names its base."""
    recipe = Recipe.load(folder)
    if not recipe.lora.rank:
        model = blank_model(load_model_config(str(folder / "huggingface")), torch.float32, "cpu")
        load_tensors(named_weights(model), folder / "weights")
        return model, None
    try:
        model, adapter = assemble(recipe)
    except UserError as error:
        raise UserError(f"{folder.parent} holds an adapter for {recipe.name}, which does not load ({error})") from error
    assert adapter
    adapter.load(named_weights(model), folder / "weights")
    return model, adapter


def _merge_peft_folder(folder: str, base: str, config: Any, key: str) -> Any:
    from peft import PeftModel

    model = load_pretrained(base, key)
    model = _with_head(model, Recipe(base, key, "scalar" if is_classifier(config) else "tokens"))
    _add_tokens(model, tuple(range(model.get_input_embeddings().num_embeddings, config.get_text_config().vocab_size)))
    return PeftModel.from_pretrained(model, folder, torch_device="cpu").merge_and_unload().eval()


def _with_head(model: Any, recipe: Recipe) -> Any:
    """A language model's body gets a scalar head of zeros: no seed, and a first loss that is known."""
    if recipe.head == "tokens" or is_classifier(model.config):
        return model
    scalar = blank_model(make_classifier(model.config), torch.float32, "meta")
    setattr(scalar, scalar.base_model_prefix, model.base_model)
    scalar.config = model.config  # which the body's layers read
    scalar.score.to_empty(device="cpu")
    for parameter in scalar.score.parameters():
        nn.init.zeros_(parameter)
    return scalar


@torch.no_grad()
def _add_tokens(model: Any, tokens: tuple[int, ...]) -> None:
    """New tokens start as the mean of the old ones, which barely changes what the model predicts."""
    if not tokens:
        return
    size = model.get_input_embeddings().num_embeddings
    rows = sorted({*tokens, *range(size, max(tokens))})  # a tokenizer may have had tokens without a row
    if rows[-1] >= size:
        model.resize_token_embeddings(rows[-1] + 1, mean_resizing=False)
    for layer in filter(None, [model.get_input_embeddings(), model.get_output_embeddings()]):
        for parameter in layer.parameters():
            parameter[rows] = parameter[: rows[0]].mean(0)
