"""The independent side of each comparison: transformers' own model in fp32, on one sample at a time."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.checkpoint.shards import Weights
from nemo_rl.checkpoint.tensors import open_shards
from nemo_rl.data.media import Media, payload
from nemo_rl.data.processing import Processor, frames_of
from nemo_rl.models import frozen_adapter
from nemo_rl.models.adapted_linear import matrix_of
from nemo_rl.models.experts.routing import layers_with_experts
from nemo_rl.models.four_bit.layers import quantizable_layers
from nemo_rl.models.four_bit.settings import starts_in_four_bits
from nemo_rl.models.huggingface import blank_model, named_weights, shapes_of, skeleton, vocabulary_weights
from nemo_rl.models.lora import Lora, rows_of
from nemo_rl.models.policy.interface import Loss, Outputs
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.unused_tensors import some_of
from nemo_rl.models.vision import KINDS
from nemo_rl.models.weights import initial_weights
from nemo_rl.runtime.rehearsal.checklist import Mismatch
from nemo_rl.runtime.rehearsal.quantizing import as_four_bits


class PlainModel:
    """A transformers model with eager attention, which knows nothing of packing, shared prompts or layouts."""

    def __init__(self, model: Any, recipe: Recipe, temperature: float) -> None:
        model.set_attn_implementation("eager")
        self._model = model.eval()
        self._processor = recipe.processor()
        self._temperature = temperature
        self._lora: Lora | None = None
        self._adapter: Weights = {}

    @classmethod
    def from_folder(cls, folder: Path, recipe: Recipe, temperature: float) -> "PlainModel":
        """Load a folder with transformers' own loader, and require that it holds the recipe's whole model."""
        kind = type(skeleton(recipe.config(), whole=True))
        model, report = kind.from_pretrained(folder, dtype=torch.float32, use_kernels=False, output_loading_info=True)
        if report["missing_keys"]:
            raise Mismatch(f"transformers finds no weights for {some_of(list(report['missing_keys']))}")
        if report["unexpected_keys"]:
            raise Mismatch(f"transformers has no place for {some_of(list(report['unexpected_keys']))}")
        return cls(model, recipe, temperature)

    @classmethod
    def before_training(cls, folder: Path, recipe: Recipe, temperature: float) -> "PlainModel":
        """Load the folder that a recipe starts from. Only the rows of any new tokens are taken from our own loader."""
        plain = cls.from_folder(folder, recipe, temperature)
        if recipe.quantizes and not starts_in_four_bits(recipe):
            for layer in quantizable_layers(plain._model).values():
                matrix = matrix_of(layer).detach()
                _, rounded = as_four_bits(matrix, {"bnb_4bit_quant_type": "nf4"})
                matrix.copy_(rounded)
        if not recipe.new_tokens:
            return plain
        model = plain._model
        ours = skeleton(recipe.config())
        model.resize_token_embeddings(ours.config.get_text_config().vocab_size, mean_resizing=False)
        weights = initial_weights(recipe)
        tokens = list(recipe.new_tokens)
        for own_name, name in zip(vocabulary_weights(ours), vocabulary_weights(model), strict=True):
            model.get_parameter(name).data[tokens] = weights[own_name].whole()[tokens].float()
        return plain

    @classmethod
    def from_checkpoint(cls, folder: Path, recipe: Recipe, temperature: float) -> "PlainModel":
        """Build the model from one role's folder in a checkpoint, with any adapter merged in."""
        model = blank_model(recipe.config(), torch.float32, "cpu")
        plain = cls(model, recipe, temperature)
        weights = open_shards(folder / "weights", trained_shapes(recipe))
        if recipe.lora.rank:
            plain._lora = Lora(recipe, model)
            plain._adapter = weights
            weights = frozen_adapter.merged(plain._lora.freeze(initial_weights(recipe) | weights), model)
        for name, tensor in named_weights(model).items():
            tensor.data.copy_(weights[name].whole())
        return plain

    @torch.no_grad()
    def outputs(self, batch: Batch, needs: Collection[str]) -> Outputs:
        """Return the named outputs at the batch's trained tokens."""
        by_sample = [outputs for _, outputs in self._each_sample(batch, needs)]
        return {name: torch.cat([outputs[name] for outputs in by_sample]) for name in needs}

    def gradients(self, batch: Batch, loss: Loss) -> dict[str, Tensor]:
        """Return the gradient of a loss that is a mean over the trained tokens, by the names of the trained tensors."""
        self._model.requires_grad_(True)
        tokens = int(batch["trained"].sum())
        for sample, outputs in self._each_sample(batch, loss.needs):
            total = loss.terms(sample.trained_only(), outputs)["loss"].sum()
            (total / tokens).backward()
        gradients = {}
        for name, weight in self._model.named_parameters():
            gradients[name] = torch.zeros_like(weight) if weight.grad is None else weight.grad
        return self._of_the_adapter(gradients) if self._lora else gradients

    def expert_loads(self, batch: Batch, needs: Collection[str]) -> list[Tensor]:
        """Return for each layer with experts how many of the batch's tokens each gets."""
        all_experts = [block.experts for block in layers_with_experts(self._model).values()]
        loads = {experts: torch.zeros(len(experts.down_proj), dtype=torch.int64) for experts in all_experts}

        def count(experts: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
            _, chosen, _ = *args, *kwargs.values()  # the hidden states, the experts and their weights
            run = chosen if "scores" in needs else chosen[:-1]  # the last token predicts nothing
            loads[experts] += run.flatten().bincount(minlength=len(loads[experts]))

        with ExitStack() as hooks, torch.no_grad():
            for experts in all_experts:
                hooks.enter_context(experts.register_forward_pre_hook(count, with_kwargs=True))
            for index in range(len(batch)):
                self._run(batch.select([index]), needs)
        return list(loads.values())

    def _of_the_adapter(self, merged: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the adapter's gradients from those of the merged weights, which are W + scaling * B @ A."""
        lora = self._lora
        assert lora
        gradients = {name: gradient for name, gradient in merged.items() if name in lora.shapes}
        for layer in lora.targets:
            a = self._adapter[f"{layer}.lora_A.weight"].whole()
            b = self._adapter[f"{layer}.lora_B.weight"].whole()
            gradient = merged[f"{layer}.weight"] * lora.scaling
            if not isinstance(self._model.get_submodule(layer), torch.nn.Linear):  # GPT-2 stores the transpose
                gradient = gradient.T
            gradients[f"{layer}.lora_A.weight"] = b.T @ gradient
            gradients[f"{layer}.lora_B.weight"] = gradient @ a.T
        for name, gradient in merged.items():
            if name.endswith(".weight") and rows_of(name) in lora.shapes:
                gradients[rows_of(name)] = gradient[list(lora.tokens)]
        return gradients

    def _each_sample(self, batch: Batch, needs: Collection[str]) -> Iterator[tuple[Batch, Outputs]]:
        for index in range(len(batch)):
            sample = batch.select([index])
            if sample["trained"].any():
                yield sample, self._run(sample, needs)

    def _run(self, sample: Batch, needs: Collection[str]) -> Outputs:
        tokens = sample["tokens"]
        places = sample["trained"].nonzero()[:, 0]
        inputs = {"input_ids": tokens[None]}
        if self._processor and (tokens < 0).any():
            inputs = _with_media(tokens, self._processor)
        if "logprobs" not in needs:
            states = self._model.base_model(**inputs, use_cache=False).last_hidden_state[0]
            scalars = self._model.score(states)[:, 0]
            return {"values": scalars[places - 1], "scores": scalars[places]}
        logits = self._model(**inputs, use_cache=False, logits_to_keep=places - 1).logits[0]
        logprobs = (logits / self._temperature).log_softmax(-1)
        outputs = {"logprobs": logprobs.gather(1, tokens[places, None])[:, 0]}
        if "entropy" in needs:
            outputs["entropy"] = -(logprobs.exp() * logprobs).sum(-1)
        return outputs


def trained_shapes(recipe: Recipe) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the tensors that a checkpoint holds for a recipe's model."""
    model = skeleton(recipe.config())
    return Lora(recipe, model).shapes if recipe.lora.rank else shapes_of(model)


def _with_media(tokens: Tensor, processor: Processor) -> dict[str, Tensor]:
    """Return a model's inputs for a sample with images or videos, as transformers' processor would give them."""
    input_ids = tokens.clone()
    kinds = torch.zeros_like(tokens)
    in_order: list[Media] = []
    patches_left = 0  # of the image or video that the walk is in
    for place in (tokens < 0).nonzero()[:, 0].tolist():
        token = int(tokens[place])
        media = payload(token)
        if not patches_left:
            in_order.append(media)
            patches_left = processor.tokens(token, media).count(token)
        patches_left -= 1
        input_ids[place] = processor.patches[media.kind]
        kinds[place] = KINDS[media.kind]

    given: dict[str, Any] = defaultdict(list)
    for media in in_order:
        if media.kind == "image":
            given["images"] += media.pictures()
        else:
            frames, metadata = frames_of(media)
            given["videos"].append(frames)
            given["video_metadata"].append(metadata)
            given["do_sample_frames"] = False
    text = " ".join(processor.placeholders[media.kind] for media in in_order)
    inputs = dict(processor.own(text=[text], add_special_tokens=False, return_tensors="pt", **given))
    del inputs["attention_mask"]
    for name in inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
        inputs[name] = kinds[None]
    return inputs | {"input_ids": input_ids[None]}
