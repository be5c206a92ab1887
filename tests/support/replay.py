"""What the tests of replayed routes and cut-offs share."""

import torch

import nemo_rl
from tests.support.models import load_plain, save_tiny_model


class LikelihoodWithEntropy(nemo_rl.Loss):
    needs = frozenset({"logprobs", "entropy"})

    def terms(self, batch, outputs):
        return {"loss": -outputs["logprobs"] - 0.1 * outputs["entropy"]}


@torch.no_grad()
def save_model_whose_routing_flips(folder):
    """A mixture of experts whose routers score all experts nearly alike, so that rounding decides among them."""
    sizes = dict(num_hidden_layers=4, num_experts=16, moe_intermediate_size=96, norm_topk_prob=True)
    model = load_plain(save_tiny_model(folder, "qwen3_moe", **sizes))
    for layer in model.model.layers:
        router = layer.mlp.gate.weight
        router.copy_(router[0] + 0.01 * router)
    model.save_pretrained(folder)
    return str(folder)
