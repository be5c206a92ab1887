"""Megatron's router, made to choose experts as transformers does, or as the sampler did."""

import copy
from typing import Any

import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from nemo_rl.models.experts.routing import Routing
from nemo_rl.models.policy.megatron.layers import RowParams

_SCORED_PER_GROUP = 2  # a group of experts is judged by its best two. Megatron takes top k / chosen groups of them.


class Router(TopKRouter):
    """A router whose choice of experts passes through the row's `Routing`. Scores and gradients are Megatron's.

    Args:
        original: transformers' router of this layer.
        number: The index of this layer among the layers with experts.
    """

    def __init__(self, original: Any, number: int, *, config: Any, **options: Any) -> None:
        own_config = copy.copy(config)
        own_config.add_bias_linear = getattr(original, "bias", None) is not None
        super().__init__(config=own_config, **options)
        self._number = number
        self._is_sigmoid = config.moe_router_score_function == "sigmoid"
        self._may_fuse = config.moe_router_fusion and not self._is_sigmoid
        if self._is_sigmoid:
            self._normalises = original.norm_topk_prob
            # With `moe_router_enable_expert_bias`, Megatron would also change this bias after every step.
            del self.expert_bias
            self.register_buffer("expert_bias", torch.zeros(config.num_moe_experts, dtype=torch.float32))

    def routing(self, logits: Tensor, *, packed_seq_params: RowParams, **options: Any) -> tuple[Tensor, Tensor]:
        """Return each token's weight for every expert, and which experts it goes to."""
        routing = packed_seq_params.routing
        choice = _Choice(routing, self._number)
        self.config.moe_router_fusion = self._may_fuse and routing is None  # the fused kernel chooses by itself
        self.router_replay: _Choice | None = choice
        try:
            weights, routing_map = super().routing(logits, packed_seq_params=packed_seq_params, **options)
        finally:
            self.router_replay = None
        # Megatron normalises sigmoid scores whenever a token has several experts, and transformers if its config says.
        if self._is_sigmoid and self._normalises != (self.topk > 1):
            total = logits.flatten(0, 1).gather(1, choice.experts).sigmoid().sum(1, keepdim=True)
            weights = weights / total if self._normalises else weights * total
        return weights, routing_map


class _Choice:
    """Takes the place of Megatron's `RouterReplay` for one call of a router."""

    experts: Tensor

    def __init__(self, routing: Routing | None, layer: int) -> None:
        self._routing = routing
        self._layer = layer

    def get_replay_topk(
        self, scores: Tensor, count: int, groups: int | None, chosen_groups: int | None, unused: Any
    ) -> tuple[Tensor, Tensor]:
        """Return the scores of each token's experts, and those experts."""
        candidates = scores.detach()
        if groups and chosen_groups and chosen_groups < groups:
            candidates = _in_best_groups(candidates, groups, chosen_groups)
        self.experts = candidates.topk(count).indices
        if self._routing:
            self.experts = self._routing.choose(self._layer, self.experts)
        return scores.gather(1, self.experts), self.experts


def _in_best_groups(scores: Tensor, groups: int, chosen_groups: int) -> Tensor:
    """Return the scores, with -inf for the experts outside each token's best groups."""
    by_group = scores.unflatten(1, (groups, -1))
    group_scores = by_group.topk(_SCORED_PER_GROUP).values.sum(2)
    best = group_scores.topk(chosen_groups).indices
    is_left_out = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, best, False)
    return by_group.masked_fill(is_left_out[..., None], -torch.inf).flatten(1)
