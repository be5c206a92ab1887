"""Policies in any layout, and the plain transformers computation that they must equal."""

import math
import random
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
from nemo_rl.batch import Batch, Sample
from nemo_rl.checkpoint.tensors import open_shards
from nemo_rl.config.generation import GenerationConfig
from nemo_rl.config.parallel import DTensorConfig, Layout, MegatronConfig
from nemo_rl.config.rl import GRPOConfig
from nemo_rl.distributed.buckets import plan_buckets
from nemo_rl.distributed.channels import Direct
from nemo_rl.distributed.colocation import Colocation
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.virtual_cluster import open_clusters
from nemo_rl.distributed.worker_group import WorkerGroup, gather
from nemo_rl.models.frozen_adapter import merged
from nemo_rl.models.generation.adapter import ReceivedAdapter
from nemo_rl.models.generation.interface import EngineSpec
from nemo_rl.models.policy.interface import ModelSpec, OptimizerSpec
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.weights import open_role
from tests.support.models import EOS, VOCAB
from tests.support.workers import OpenPolicyWorker

CPU = torch.device("cpu")
TEMPERATURE = 0.7
FULL_LOSS = PolicyGradientLoss.from_config(GRPOConfig(kl_coeff=0.3, entropy_coeff=0.1))
PLAIN_LOSS = PolicyGradientLoss.from_config(GRPOConfig())
KEEPS_GRADIENT = OptimizerSpec(betas=(0.0, 0.999))  # its first moment is the last gradient
MEGATRON_ON_CPU = "nemo_rl.cpu_kernels.megatron"


class Site(NamedTuple):
    workers: WorkerGroup
    layout: Layout


def layout_of(backend, tp=1, cp=1, pp=1, ep=1, **options):
    kind = MegatronConfig if backend == "megatron" else DTensorConfig
    return kind(**dict(zip(kind.size_keys, (tp, cp, pp, ep), strict=False)), **options)


@contextmanager
def start_workers(count, backend, device="cpu", plugins=()):
    if device == "cuda" and torch.cuda.device_count() < count:
        pytest.skip(f"it takes {count} GPUs")
    plugins = [*plugins, *[MEGATRON_ON_CPU] * (backend == "megatron" and device == "cpu")]
    shape = ClusterShape(1, count, torch.device(device, 0) if device == "cuda" else CPU)
    with open_clusters(shape, plugins=plugins, needs_processes=bool(plugins)) as (cluster,):
        yield cluster.start("policy", OpenPolicyWorker, collective=True)


def make_policy(site, model, budget=None, optimizer=KEEPS_GRADIENT, precision="fp32", role="policy", **settings):
    recipe = model if isinstance(model, Recipe) else Recipe(model)
    spec = ModelSpec(recipe, precision, TEMPERATURE, optimizer=optimizer, layout=site.layout, **settings)
    return Policy(site.workers, role, spec, budget or Budget(1000), Colocation())


def make_samples(seed=0, sizes=(4, 2, 3)):
    """Ragged groups with shared prompts, a repeated response, untrained gaps, and NaN wherever nothing is trained."""
    rng, samples = random.Random(seed), []
    for group, size in enumerate(sizes):
        prompt = [2, 3, *rng.choices(range(VOCAB), k=rng.randint(1, 9))]
        responses = [[*rng.choices(range(8, 11), k=rng.randint(0, 8)), EOS] for _ in range(size)]
        responses[-1] = responses[0]
        for response in responses:
            trained = [False] * len(prompt) + [index not in (2, 3) for index in range(len(response))]
            advantage = rng.gauss(0, 1)
            draws = {
                "advantages": lambda advantage=advantage: advantage,
                "old_logprobs": lambda: rng.gauss(-math.log(VOCAB), 0.3),
                "reference_logprobs": lambda: rng.gauss(-math.log(VOCAB), 0.3),
            }
            columns = {name: [draw() if t else math.nan for t in trained] for name, draw in draws.items()}
            samples.append(Sample(prompt + response, trained, group, len(samples), columns))
    rng.shuffle(samples)
    return samples


def plain_pass(model, samples, loss):
    """The loss, written out on padded tensors. Returns it with the trained tokens' log-probs and entropies."""

    def padded(rows):
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)

    tokens, trained = padded(s.tokens for s in samples), padded(s.trained for s in samples)[:, 1:]
    logits = model(tokens, attention_mask=padded([1] * len(s.tokens) for s in samples)).logits[:, :-1]
    distribution = torch.distributions.Categorical(logits=logits[trained] / TEMPERATURE)
    logprobs, entropy = distribution.log_prob(tokens[:, 1:][trained]), distribution.entropy()
    advantages, old, reference = (
        padded(s.columns[name] for s in samples)[:, 1:][trained]
        for name in ("advantages", "old_logprobs", "reference_logprobs")
    )
    ratio = (logprobs - old).exp()
    objective = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    kl = ((reference - logprobs).exp() - (reference - logprobs) - 1).clamp(max=10)
    penalties = 0.3 * kl - 0.1 * entropy if loss is FULL_LOSS else 0
    return (-objective + penalties).mean(), logprobs, entropy


def read_saved(folder, shapes):
    return {name: tensor.whole().clone() for name, tensor in open_shards(folder, shapes).items()}


def saved(policy, folder, model, part, prefix=""):
    """What a checkpoint holds for each of the model's trained tensors."""
    policy.save(folder)
    shapes = {prefix + plain_name(name): p.shape for name, p in model.named_parameters() if p.requires_grad}
    return {name.removeprefix(prefix): tensor for name, tensor in read_saved(folder / part, shapes).items()}


def plain_name(name):
    """Without what peft adds."""
    return name.removeprefix("base_model.model.").replace(".default.", ".")


def exported(policy):
    """The weights as an engine gets them, with any adapter merged in."""
    policy.workers.workers[0].call("open_channel", Direct).result()
    buckets = plan_buckets(policy.begin_export(), 1 << 16)
    weights = {name: t.cpu() for bucket in buckets for name, t in bucket.views(gather(policy.send(bucket))[0]).items()}
    policy.end_export()
    spec = EngineSpec("builtin", policy.recipe, "fp32", 128, GenerationConfig())
    adapter = ReceivedAdapter(spec)
    return adapter.merged_into(adapter.keep_own(weights), torch.float32, spec.adapter_ranks)


def assert_plain_gradients(policy, folder, model, samples, loss, rtol=1e-4, atol=1e-6):
    model.zero_grad()
    expected = plain_pass(model, samples, loss)[0]
    expected.backward()
    metrics = policy.train(Batch.from_samples(samples), loss, 0.0)
    assert metrics["loss"] == pytest.approx(expected.item(), rel=rtol, abs=atol)
    gradients = {plain_name(name): weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    torch.testing.assert_close(saved(policy, folder, model, "optimizer", "exp_avg."), gradients, rtol=rtol, atol=atol)
    return metrics


def with_saved_weights(model, folder):
    """The plain model with the weights in a role's folder, and any adapter merged in as an export does."""
    weights, lora = open_role(folder)
    for name, weight in merged(lora.freeze(weights) if lora else weights, model).items():
        model.get_parameter(name).data.copy_(weight.whole())
    return model
