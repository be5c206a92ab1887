"""Samples with routes, and a plain transformers model that follows them."""

import random
from dataclasses import replace

import numpy as np
import torch


def with_random_routes(samples, layers):
    """A prefix has the same routes in every sample, but for the prompt of the first."""

    def routes(index, sample):
        seeds = [str((sample.tokens[: place + 1], index == 0)) for place in range(len(sample.tokens))]
        draws = map(random.Random, seeds)
        return np.array([[each.sample(range(1, 5), 2) for _ in range(layers)] for each in draws], np.uint8)

    return [replace(s, columns=s.columns | {"routes": routes(index, s)}) for index, s in enumerate(samples)]


def routed_by_hand(model, samples):
    """Make plain transformers follow the samples' routes, with each family's own formula for the weights."""
    routes = torch.nn.utils.rnn.pad_sequence([torch.tensor(s.columns["routes"]) for s in samples], batch_first=True)
    is_run = routes[..., 0, 0].flatten() > 0
    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    differences = []

    def follow(router, inputs, outputs):
        logits, _, own = outputs
        chosen = (routes.flatten(0, 1)[:, routers.index(router)].long() - 1).clamp(min=0)
        differences.append((own.sort().values != chosen.sort().values).any(1)[is_run])
        if model.config.model_type == "deepseek_v3":
            weights = logits.sigmoid().gather(1, chosen)
            return logits, weights / weights.sum(1, keepdim=True) * model.config.routed_scaling_factor, chosen
        if model.config.model_type == "gpt_oss":
            return logits, logits.gather(1, chosen).softmax(1), chosen
        return logits, logits.softmax(1).gather(1, chosen), chosen

    for router in routers:
        router.register_forward_hook(follow)
    return differences
