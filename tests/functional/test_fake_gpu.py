"""Training, weight sync and sampling on a fake GPU, which refuses a tensor on the wrong device.

The fake changes torch for good, so this file runs itself as a script, once for all its tests.
"""

import json
import os
import re
import subprocess
import sys
import traceback
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from unittest.mock import patch

import pytest

from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
from nemo_rl.batch import Batch
from nemo_rl.config.generation import GenerationConfig
from nemo_rl.config.policy import LoraConfig
from nemo_rl.config.rl import GRPOConfig
from nemo_rl.distributed.colocation import Colocation
from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.distributed.virtual_cluster import InProcessCluster
from nemo_rl.models.generation.builtin.graph import GraphedStep
from nemo_rl.models.generation.generation import Generation
from nemo_rl.models.generation.interface import EngineSpec, Sampling
from nemo_rl.models.generation.worker import EngineWorker
from nemo_rl.models.policy.interface import ModelSpec, OptimizerSpec
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.policy.row import RowMaker
from nemo_rl.models.policy.worker import PolicyWorker
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.weight_sync import WeightSync
from tests.support.engines import GPU, PROMPTS, TOKENIZER, begin
from tests.support.fake_cuda import fake_gpu
from tests.support.policies import FULL_LOSS, make_samples

SHORT = Sampling(2, temperature=0.7, top_k=9, top_p=0.9, min_p=0.01, repetition_penalty=1.1)
LONG = Sampling(4, temperature=0.0, stop_tokens=frozenset({20}), min_new_tokens=1)


def rl_step(folder, rank=0, precision="bf16", trains=True, optimizer="adamw", **lora):
    """Compute log-probs, train, send the weights and sample, with the trainer and the engine on one GPU."""
    cluster, colocation = InProcessCluster(GPU), Colocation()
    recipe = Recipe(folder, lora=LoraConfig(rank=rank, **lora))
    engine = EngineSpec("builtin", recipe, precision, 128, GenerationConfig())
    model = ModelSpec(recipe, precision, optimizer=OptimizerSpec(max_grad_norm=0.5, name=optimizer))
    with EventLoop() as loop:
        engines = cluster.start("generation", EngineWorker, engine)
        generation = Generation(engines, engine, TOKENIZER.decode, colocation, loop)
        policy = Policy(cluster.start("policy", PolicyWorker), "policy", model, Budget(1000), colocation)
        if trains:
            batch = Batch.from_samples(make_samples(sizes=(3,)))
            policy.forward(batch, "logprobs", adapted=False)
            policy.train(batch, FULL_LOSS, 1e-3)
        WeightSync(policy, generation, 1 << 16).publish(1)
        # The first response ends early, so the second moves up in the cache.
        for response in [begin(generation, PROMPTS[1:2], SHORT), begin(generation, PROMPTS[2:3], LONG)]:
            loop.wait(response)


def update(folder, budget):
    """Train all weights, and then an adapter with an exact KL. Small micro-batches keep the prompts between them."""
    exact_kl = PolicyGradientLoss.from_config(GRPOConfig(kl_coeff=0.1, kl_estimator="full"))
    adapted = Recipe(folder, lora=LoraConfig(rank=2), unlearned_tokens=(2, 3))
    by_sequence = PolicyGradientLoss.from_config(GRPOConfig(loss={"name": "gspo"}))
    for recipe, loss in [(Recipe(folder), FULL_LOSS), (Recipe(folder), by_sequence), (adapted, exact_kl)]:
        model = ModelSpec(recipe, "bf16", optimizer=OptimizerSpec(max_grad_norm=0.5))
        policy = Policy(InProcessCluster(GPU).start("policy", PolicyWorker), "policy", model, budget, Colocation())
        policy.compare("kl", policy)
        policy.train(Batch.from_samples(make_samples(sizes=(3, 2))), loss, 1e-3)


def with_targets_left_on_the_cpu(folder):
    make_row = RowMaker.__call__

    def faulty(*args):
        row = make_row(*args)
        return replace(row, targets=row.targets.cpu())

    with patch.object(RowMaker, "__call__", faulty):
        rl_step(folder)


def with_a_graph_that_copies_from_the_cpu(folder):
    call = GraphedStep.__call__

    def faulty(graphed, step, shape, table):
        return call(graphed, lambda shape, _: step(shape, table.to(GPU)), shape, table)

    with patch.object(GraphedStep, "__call__", faulty):
        rl_step(folder, trains=False)


RUNS = {"all weights": rl_step, "lora": partial(rl_step, rank=2), "fp32": partial(rl_step, precision="fp32")}
RUNS["muon"] = partial(rl_step, optimizer="muon")
UPDATES = {"whole": partial(update, budget=Budget(1000)), "in pieces": partial(update, budget=Budget(1, "samples"))}
if find_spec("bitsandbytes"):
    RUNS["qlora"] = partial(rl_step, rank=2, load_in_4bit=True)
    RUNS["adamw_8bit"] = partial(rl_step, optimizer="adamw_8bit")
FAULTS = {
    with_targets_left_on_the_cpu: r"(?s)vocabulary\.py.*two (different )?devices",
    with_a_graph_that_copies_from_the_cpu: r"(?s)graph\.py.*a CUDA graph cannot capture it",
}


@pytest.fixture(scope="module")
def outcomes(tiny_model):
    command = [sys.executable, __file__, tiny_model("qwen3", num_hidden_layers=1)]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(printed.splitlines()[-1])


@pytest.mark.parametrize("run", RUNS)
def test_every_tensor_is_on_the_right_device(outcomes, run):
    assert not outcomes[run]["error"], outcomes[run]["error"]
    expected = {"aten._fused_adamw_", "aten.searchsorted", "replay"}
    if run != "fp32":
        expected |= {"aten._flash_attention_forward", "aten._flash_attention_backward"}
    assert expected <= set(outcomes[run]["operators"])


def test_no_micro_batch_waits_for_the_gpu(outcomes):
    whole, in_pieces = (outcomes[name] for name in UPDATES)
    assert not in_pieces["error"], in_pieces["error"]
    assert in_pieces["operators"]["aten.embedding"] > 5 * whole["operators"]["aten.embedding"]
    assert in_pieces["operators"]["waits"] == whole["operators"]["waits"]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_tensor_on_the_wrong_device_is_found(outcomes, fault):
    assert re.search(FAULTS[fault], outcomes[fault.__name__]["error"])


def attempt(run, folder):
    error = ""
    with fake_gpu() as operators:
        try:
            run(folder)
        except Exception:
            error = traceback.format_exc()
    return {"error": error, "operators": dict(operators)}


if __name__ == "__main__":
    runs = RUNS | UPDATES | {fault.__name__: fault for fault in FAULTS}
    print(json.dumps({name: attempt(run, sys.argv[1]) for name, run in runs.items()}))
