"""The built-in engine with and without CUDA graphs: its speed, and its log-probs against transformers'."""

import asyncio
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from gpu_parts.job import Job
from gpu_parts.stand_ins import cuda_stand_ins
from gpu_parts.timing import now
from gpu_parts.workload import SPECIAL, grpo_workload, load_plain_model, model_config, model_folders
from nemo_rl.config.generation import GenerationConfig
from nemo_rl.distributed.colocation import Colocation
from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.distributed.virtual_cluster import InProcessCluster
from nemo_rl.models.generation.generation import Generation
from nemo_rl.models.generation.interface import Completion, EngineSpec, Sampling
from nemo_rl.models.generation.worker import EngineWorker
from nemo_rl.models.policy.interface import ModelSpec
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.policy.worker import PolicyWorker
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.weight_sync import WeightSync

MOST_ERROR = 0.05  # of a response's log-probs on average, in bf16
CHECKED_RESPONSES = 16

Request = tuple[list[int], int]  # a prompt, and the length of its response


def decode(job: Job) -> None:
    if job.rehearse:
        job.not_exercised("CUDA's capture and replay. A stand-in repeated the same operators on the same memory")
    plain, requests = load_plain_model(job), _make_requests(job)
    steps = max(length for _, length in requests)
    for cuda_graphs in (False, True):  # in this order, since a capture that fails can leave the GPU unusable
        with cuda_stand_ins(job), _noting_replays() as replays, _open_engine(job, cuda_graphs) as generation:
            generation.loop.run(_sample(generation, [(prompt, 4) for prompt, _ in requests]))  # a warm-up
            replays.clear()
            start = now(job)
            completions = generation.loop.run(_sample(generation, requests))
            seconds = now(job) - start

        checked = list(zip(requests, completions, strict=True))[:: max(1, len(requests) // CHECKED_RESPONSES)]
        errors = [_error(plain, prompt, completion) for (prompt, _), completion in checked]
        retries = sum(completion.retries for completion in completions)  # which would hide the engine's errors
        figures = {
            "tokens/s": sum(length for _, length in requests) / seconds,
            "ms per step": 1000 * seconds / steps,
            "steps": steps,
            "replays": len(replays),
            "retries": retries,
            "log-prob error": max(errors),
        }
        ok = all(error < MOST_ERROR for error in errors) and bool(replays) == cuda_graphs and not retries
        job.report(f"{len(requests)} responses {'with' if cuda_graphs else 'without'} graphs", figures, ok)


def turns(job: Job) -> None:
    """Run episodes of six turns after one long system prompt, each of which continues from the engine's cache."""
    rng, plain = random.Random(0), load_plain_model(job)
    words = range(len(SPECIAL), model_config(job).vocab_size)
    episodes, system_length, turn_length = (3, 20, 4) if job.rehearse else (64, 2000, 32)
    system = rng.choices(words, k=system_length)
    prompts = [system + rng.choices(words, k=turn_length) for _ in range(episodes)]
    with cuda_stand_ins(job), _open_engine(job, cuda_graphs=True) as generation:
        start = now(job)
        for _ in range(6):
            requests = [(prompt, turn_length) for prompt in prompts]
            completions = generation.loop.run(_sample(generation, requests))
            prompts = [
                [*prompt, *completion.tokens, *rng.choices(words, k=turn_length)]
                for prompt, completion in zip(prompts, completions, strict=True)
            ]
        seconds = now(job) - start
    error = max(_error(plain, prompt, each) for (prompt, _), each in zip(requests[:4], completions, strict=False))
    retries = sum(completion.retries for completion in completions)
    figures = {"seconds": seconds, "retries": retries, "log-prob error in the last turn": error}
    job.report(f"{episodes} episodes of 6 turns", figures, error < MOST_ERROR and not retries)


@contextmanager
def _open_engine(job: Job, cuda_graphs: bool) -> Iterator[Generation]:
    """Start the built-in engine in this process, and give it the model's weights as a run does."""
    cluster, colocation = InProcessCluster(torch.device(job.device)), Colocation()
    recipe, options = Recipe(model_folders(job)[0]), GenerationConfig(cuda_graphs=cuda_graphs)
    spec = EngineSpec("builtin", recipe, "bf16", 4096, options)
    with EventLoop() as loop:
        generation = Generation(cluster.start("generation", EngineWorker, spec), spec, str, colocation, loop)
        trainers = cluster.start("policy", PolicyWorker)
        policy = Policy(trainers, "policy", ModelSpec(recipe, "bf16"), Budget(1024), colocation)
        WeightSync(policy, generation, options.sync_bucket_bytes).publish(0)
        yield generation


def _make_requests(job: Job) -> list[Request]:
    """Return a GRPO step's requests. They end at different times, so rows move and the graph is captured again."""
    rng, workload = random.Random(0), grpo_workload(job)
    words, longest = range(len(SPECIAL), model_config(job).vocab_size), 16 if job.rehearse else 128
    prompts = [rng.choices(words, k=rng.randint(*workload.prompt_words)) for _ in range(workload.rows_per_step)]
    return [(prompt, rng.randint(longest // 2, longest)) for prompt in prompts for _ in range(workload.responses)]


async def _sample(generation: Generation, requests: list[Request]) -> list[Completion]:
    calls = [
        generation.generate(prompt, Sampling(length), seed, group=tuple(prompt))
        for seed, (prompt, length) in enumerate(requests)
    ]
    return await asyncio.gather(*calls)


@contextmanager
def _noting_replays() -> Iterator[list[int]]:
    """Yield a list that gets a graph's id each time that it is replayed."""
    replays, replay = [], torch.cuda.CUDAGraph.replay

    def noted(graph: Any) -> None:
        replays.append(id(graph))
        replay(graph)

    with patch.object(torch.cuda.CUDAGraph, "replay", noted):
        yield replays


@torch.no_grad()
def _error(plain: Any, prompt: list[int], completion: Completion) -> float:
    tokens = torch.tensor([*prompt, *completion.tokens], device=plain.device)
    logits = plain(tokens[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1).gather(1, tokens[len(prompt) :, None])[:, 0]
    return float((expected.cpu() - torch.tensor(completion.logprobs)).abs().mean())
