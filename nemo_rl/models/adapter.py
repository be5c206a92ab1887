"""LoRA through peft, with rows of their own for new tokens."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

from nemo_rl.checkpoint.tensors import load_tensors, save_tensors
from nemo_rl.errors import UserError
from nemo_rl.models.recipe import Recipe
from nemo_rl.seeds import derive_seed

_NAME = "default"
_SAMPLE = "base_sample"


class Adapter:
    """Changes the model in place. Afterwards only the adapter, a scalar head and new tokens' rows need gradients."""

    def __init__(self, model: Any, recipe: Recipe) -> None:
        self._model, self._recipe = model, recipe
        # Enough of the base to notice that another has taken its place.
        self._sample = torch.cat([weight.detach().flatten()[:8] for weight in model.parameters()])
        targets = _targets(model, recipe)
        config = peft.LoraConfig(
            r=recipe.lora.rank,
            lora_alpha=recipe.lora.alpha,
            lora_dropout=recipe.lora.dropout,
            target_modules=targets,
            fan_in_fan_out=isinstance(model.get_submodule(targets[0]), Conv1D),
            task_type="SEQ_CLS" if recipe.head == "scalar" else "CAUSAL_LM",
        )
        self._peft = peft.get_peft_model(model, config).eval()
        self._layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}
        for name, layer in self._layers.items():
            _draw(layer.lora_A[_NAME].weight, recipe.lora.init_method, derive_seed(recipe.seed, "lora", name))
        self._rows = _train_rows(model, tuple(sorted({*recipe.new_tokens, *recipe.unlearned_tokens})))

    @contextmanager
    def off(self) -> Iterator[None]:
        """The model as it was at the start."""
        # peft's own switch also changes `requires_grad`, which FSDP has fixed by now.
        switched = [*self._layers.values(), *self._rows.values()]
        for module in switched:
            module._disable_adapters = True
        try:
            yield
        finally:
            for module in switched:
                module._disable_adapters = False

    @contextmanager
    def dropping_out(self, device: torch.device, *occasion: int) -> Iterator[None]:
        dropouts = nn.ModuleList(layer.lora_dropout for layer in self._layers.values()).train()
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                torch.manual_seed(derive_seed(self._recipe.seed, "dropout", *occasion))
                yield
        finally:
            dropouts.eval()

    @torch.no_grad()
    def merged(self, tensors: dict[str, Tensor], whole: Callable[[Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The weights of the plain model that computes the same, one at a time. `whole` gathers a tensor."""
        for name, tensor in tensors.items():
            owner, _, kind = name.partition(".base_layer.")
            if kind == "weight":
                a, b = (whole(tensors[f"{owner}.lora_{factor}.{_NAME}.weight"]) for factor in "AB")
                change = b @ a * self._layers[owner].scaling[_NAME]
                yield f"{owner}.weight", whole(tensor) + (change.T if self._layers[owner].fan_in_fan_out else change)
            elif (owner := name.removesuffix(".parametrizations.weight.original")) != name:
                change = whole(tensors[f"{owner}.parametrizations.weight.0.change"])
                yield f"{owner}.weight", self._rows[owner].added(whole(tensor).float(), change)
            elif ".lora_" not in name and ".parametrizations." not in name:
                yield name.replace(".base_layer.", "."), whole(tensor)

    def save(self, tensors: dict[str, Tensor], folder: Path, rank: int) -> None:
        save_tensors(_trained(tensors) | {_SAMPLE: self._sample}, folder, rank)

    def load(self, tensors: dict[str, Tensor], folder: Path) -> None:
        sample = torch.empty_like(self._sample)
        load_tensors(_trained(tensors) | {_SAMPLE: sample}, folder)
        if not torch.allclose(sample, self._sample, rtol=0, atol=1e-6):
            raise UserError(f"the adapter in {folder} was trained on other weights than {self._recipe.name} has now")

    def merge(self) -> Any:
        """The plain model. This adapter is of no use afterwards."""
        self._fix_rows()
        return self._peft.merge_and_unload()

    def export(self, folder: Path, base: str, dtype: torch.dtype) -> None:
        """Write peft's format. With new tokens it holds the whole embeddings."""
        self._fix_rows()
        self._peft.peft_config[_NAME].base_model_name_or_path = base
        self._peft.to(dtype).save_pretrained(folder, save_embedding_layers=bool(self._rows))
        (folder / "README.md").unlink(missing_ok=True)  # an empty form

    @torch.no_grad()
    def _fix_rows(self) -> None:
        layers = [self._model.get_submodule(name) for name in self._rows]
        weights = [layer.weight for layer in layers]  # all before any changes, as two may be tied
        for layer, weight in zip(layers, weights, strict=True):
            parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
            layer.weight.copy_(weight)


class _Rows(nn.Module):
    """A trained change to some rows of a frozen matrix."""

    def __init__(self, tokens: tuple[int, ...], weight: Tensor) -> None:
        super().__init__()
        self._tokens = tokens
        self._disable_adapters = False
        self.change = nn.Parameter(weight.new_zeros(len(tokens), weight.shape[1]))

    def forward(self, weight: Tensor) -> Tensor:
        return weight if self._disable_adapters else self.added(weight, self.change)

    def added(self, weight: Tensor, change: Tensor) -> Tensor:
        return weight.index_add(0, torch.tensor(self._tokens, device=weight.device), change.to(weight.dtype))


def _train_rows(model: Any, tokens: tuple[int, ...]) -> dict[str, _Rows]:
    ends = (model.get_input_embeddings(), model.get_output_embeddings()) if tokens else ()
    layers = {name: layer for name, layer in model.named_modules() if any(layer is end for end in ends)}
    by_weight = {id(layer.weight): _Rows(tokens, layer.weight) for layer in layers.values()}  # one if they are tied
    rows = {name: by_weight[id(layer.weight)] for name, layer in layers.items()}
    for name, layer in layers.items():
        parametrize.register_parametrization(layer, "weight", rows[name], unsafe=True)
    return rows


def _targets(model: Any, recipe: Recipe) -> list[str]:
    """Each name that the user gives must match, which peft does not check."""
    body = set(model.base_model.modules())
    linear = [name for name, layer in model.named_modules() if layer in body and isinstance(layer, nn.Linear | Conv1D)]
    section = recipe.key.removesuffix("model_name") + "lora"

    def matching(option: str) -> set[str]:
        patterns, found = getattr(recipe.lora, option) or [], set()
        for pattern in patterns.split(",") if isinstance(patterns, str) else patterns:
            names = [n for n in linear if pattern == "all-linear" or fnmatchcase(f".{n}", f"*.{pattern.strip()}")]
            if not names:
                kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linear))
                raise UserError(f"{section}.{option}: {pattern!r} matches none of the body's linear layers: {kinds}")
            found.update(names)
        return found

    if targets := sorted(matching("target_modules") - matching("exclude_modules")):
        return targets
    raise UserError(f"{section}.exclude_modules leaves no layer to adapt")


@torch.no_grad()
def _draw(factor: Tensor, method: str, seed: int) -> None:
    if factor.is_meta:
        return
    generator = torch.Generator().manual_seed(seed)
    if method == "kaiming":
        nn.init.kaiming_uniform_(factor, a=math.sqrt(5), generator=generator)
    elif method == "xavier":
        nn.init.xavier_normal_(factor, generator=generator)
    else:
        nn.init.normal_(factor, std=1 / len(factor), generator=generator)


def _trained(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
