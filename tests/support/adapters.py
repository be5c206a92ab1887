"""Adapters that peft has trained, and how much of their effect reaches a sampler."""

import copy

import peft
import torch

from tests.support.models import plain_logprobs

RANK, ALPHA = 8, 16


def trained_adapter(base, sequences, seed=0, **options):
    """A peft model in fp32, after a step on each of the sequences."""
    torch.manual_seed(seed)
    options = dict(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM") | options
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**options))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-4)
    for sequence in sequences:
        tokens = torch.tensor([sequence])
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


@torch.no_grad()
def scaled_to(model, steps):
    """Scale the adapter so that the median change of a weight is so many of bf16's steps at that weight."""
    layers = [layer for layer in model.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)]
    sizes = []
    for layer in layers:
        weight = layer.get_base_layer().weight.bfloat16().abs()
        step = torch.nextafter(weight, torch.full_like(weight, torch.inf)).float() - weight
        sizes.append((layer.get_delta_weight("default").abs() / step).median())
    for layer in layers:
        layer.lora_B["default"].weight.mul_(steps / torch.stack(sizes).median())
    return model


def factors_of(model):
    """The adapter's tensors, by their names in a sync."""
    tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    return {name.removeprefix("base_model.model."): tensor for name, tensor in tensors.items()}


def merged_in_bf16(model):
    """The plain model that a merge into bf16 weights gives, computing in fp32."""
    return copy.deepcopy(model).merge_and_unload().bfloat16().float()


def logprobs_of(model, prompts, responses):
    return torch.cat([plain_logprobs(model, *pair) for pair in zip(prompts, responses, strict=True)])


def share_of_effect(logprobs, base, adapted, prompts, responses):
    """The slope of (`logprobs` - the base's) on (the adapted model's - the base's), both of which are in fp32."""
    before = logprobs_of(base, prompts, responses)
    effect = logprobs_of(adapted, prompts, responses) - before
    return float((logprobs - before) @ effect / (effect @ effect))
