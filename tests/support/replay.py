"""What the tests of replayed routes and cut-offs share."""

from pathlib import Path

import torch

import nemo_rl
from tests.support.models import load_plain, save_tiny_model

CUT_OFFS = ("generation.top_p=0.8", "generation.top_k=40")
# The weights stay as they are, so that stale samples add nothing to the gap. Syncs still interrupt the responses.
ASYNCHRONOUS_TURNS = (
    *CUT_OFFS,
    f"grpo.env={{name: {Path(__file__).parents[2]}/examples/agents/guess.py:Guess, max_turns: 3}}",
    "grpo={max_staleness: 1, max_num_steps: 3, learning_rate: 0}",
    "generation={max_new_tokens: 40, stop_strings: [a, b, c, d, e, f, g, h]}",
    "policy.max_seq_len=256",
)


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


def assert_replayed_exactly(metrics):
    """In fp32 the trainer chooses the same experts, so routes that are out of place would show in both figures."""
    steps = [row for row in metrics if "train/loss" in row]
    print([(row["train/logprob_error"], row["train/rerouted"], row["train/turns"]) for row in steps])
    assert max(row["train/logprob_error"] for row in steps) < 1e-4
    assert max(row["train/rerouted"] for row in steps) < 1e-3
    assert min(row["train/turns"] for row in steps) > 1
    assert max(row["train/staleness_max"] for row in steps) == 1
