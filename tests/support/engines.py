"""Real engines of any kind and layout, and ways to give them weights and requests."""

import asyncio
import functools
import importlib
import os
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch

from nemo_rl.config.generation import GenerationConfig
from nemo_rl.cpu_kernels import vllm_settings
from nemo_rl.distributed.buckets import Entry, plan_buckets
from nemo_rl.distributed.channels import Direct
from nemo_rl.distributed.colocation import Colocation
from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.virtual_cluster import open_clusters
from nemo_rl.models.generation.generation import Generation
from nemo_rl.models.generation.interface import EngineSpec, Sampling
from nemo_rl.models.generation.worker import EngineWorker
from nemo_rl.models.huggingface import named_weights
from nemo_rl.models.recipe import Recipe
from tests.support import sglang_settings
from tests.support.models import EOS, plain_logprobs, tiny_tokenizer
from tests.support.policies import MEGATRON_ON_CPU
from tests.support.workers import OpenPolicyWorker

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
PROMPTS = [[0, 2, *range(7, 47), 3], [0, 2, 9, 3], [0, 2, 9, 3, 11, 12, 13], [5]]  # the first fills a block of vLLM's
SAMPLING = Sampling(12, temperature=0.7, stop_tokens=frozenset({EOS, 20, 21, 22}))
TOKENIZER = tiny_tokenizer()
# Each has the ENVIRONMENT and the OPTIONS that its engine needs there.
ON_CPU = {"vllm": vllm_settings, "sglang": sglang_settings}


class Rig(NamedTuple):
    generation: Generation
    trainers: Callable  # from a backend to two workers on the CPU, apart from the engines


def _policy_worker(slot, backend):
    if backend == "megatron":
        importlib.import_module(MEGATRON_ON_CPU)
    return OpenPolicyWorker(slot)


@contextmanager
def engines(
    backend,
    folder,
    workers=1,
    device=CPU,
    precision="fp32",
    *,
    trainers=False,
    background=False,
    in_process=False,
    kind=EngineWorker,
    address=None,
    max_seq_len=128,
    processor_kwargs=None,
    recipe=None,
    reports=False,
    **options,
):
    """`options` are those of `generation`, or else of the backend's own section. At an `address`, workers are nodes."""
    if device == GPU and torch.cuda.device_count() < workers:
        pytest.skip(f"it takes {workers} GPUs")
    shim = ON_CPU.get(backend) if device == CPU and "urls" not in options else None
    own = {name: options.pop(name) for name in list(options) if name not in GenerationConfig.model_fields}
    if backend != "builtin":
        options[f"{backend}_cfg"] = (shim.OPTIONS if shim else {}) | own
    options = GenerationConfig(**{"backend": backend, "max_num_seqs": 5} | options)  # rows have to be refilled
    recipe = recipe or Recipe(folder, processor_kwargs=processor_kwargs or {})
    spec = EngineSpec(backend, recipe, precision, max_seq_len, options, reports_routes=reports, reports_kept=reports)
    shape = ClusterShape(workers, 1, device, address) if address else ClusterShape(1, workers, device)
    shapes = [shape, *[ClusterShape(1, 2, CPU)] * trainers]
    with (
        patch.dict(os.environ, shim.ENVIRONMENT if shim else {}),
        open_clusters(*shapes, needs_processes=backend != "builtin" and not in_process) as clusters,
        EventLoop(background=background) as loop,
    ):
        replicas = workers // spec.workers_per_replica
        group = clusters[0].start("generation", kind, spec, collective=True, replicas=replicas)
        start = functools.cache(lambda backend: clusters[1].start("policy", _policy_worker, backend, collective=True))
        yield Rig(Generation(group, spec, TOKENIZER.decode, Colocation(), loop), start)


def publish(generation, model, version=0, leave_out=None, adapter=None):
    """A plain model's weights, and any adapter's tensors, with no trainer."""
    weights = dict(adapter or {})
    if generation.needs_base:
        weights |= {name: weight.detach() for name, weight in named_weights(model).items() if name != leave_out}
    generation.workers.call("open_channel", Direct)
    with generation.updating(version):
        for bucket in plan_buckets([Entry(name, tuple(w.shape), w.dtype) for name, w in weights.items()], 1 << 16):
            buffer = bucket.allocate(CPU)
            for name, view in bucket.views(buffer).items():
                view.copy_(weights[name])
            generation.workers.call("load", bucket, buffer)
    return model


def begin(generation, prompts, sampling=SAMPLING, first_seed=0):
    async def everything():
        calls = (generation.generate(prompt, sampling, first_seed + i, i) for i, prompt in enumerate(prompts))
        return list(map(_with_lists, await asyncio.gather(*calls)))

    return generation.loop.start(everything())


def _with_lists(completion):
    """A completion's arrays as lists, which can be compared with others and added to a prompt."""
    return replace(completion, **{name: list(getattr(completion, name)) for name in ("tokens", "logprobs", "versions")})


def generate(generation, *arguments, **options):
    return generation.loop.wait(begin(generation, *arguments, **options))


def assert_plain(model, prompts, completions, temperature=SAMPLING.temperature):
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = plain_logprobs(model, prompt, list(completion.tokens), temperature)
        torch.testing.assert_close(torch.tensor(list(completion.logprobs)), expected, rtol=0, atol=1e-4)
