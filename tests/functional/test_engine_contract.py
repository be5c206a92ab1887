"""What every engine owes, checked against transformers."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from transformers import GenerationConfig

from nemo_rl import RunError, train
from nemo_rl.config.generation import GenerationConfig as Options
from nemo_rl.distributed.residency import Residency
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.virtual_cluster import InProcessCluster, open_clusters
from nemo_rl.models.generation.generation import Generation
from nemo_rl.models.generation.interface import EngineSpec, Sampling
from nemo_rl.models.generation.vllm import settings
from nemo_rl.models.generation.worker import EngineWorker
from nemo_rl.models.recipe import Recipe
from tests.support import vllm_settings
from tests.support.models import EOS, FAMILIES, load_plain, plain_logprobs, save_tiny_model
from tests.support.workers import FlakyEngineWorker

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
PROMPTS = [[0, 2, *range(7, 47), 3], [0, 2, 9, 3], [0, 2, 9, 3, 11, 12, 13], [5]]  # the first fills a block of vLLM's
SAMPLING = Sampling(12, temperature=0.7, stop_tokens=frozenset({EOS, 20, 21, 22}))


@contextmanager
def engines(backend, folder, replicas=1, device=CPU, precision="fp32"):
    shimmed = backend == "vllm" and device == CPU
    options = Options(max_num_seqs=5, vllm_cfg=vllm_settings.OPTIONS if shimmed else {})  # rows have to be refilled
    with (
        patch.dict(os.environ, vllm_settings.ENVIRONMENT if shimmed else {}),
        open_clusters(ClusterShape(1, replicas, device), needs_processes=backend == "vllm") as (cluster,),
    ):
        workers = cluster.start(
            "generation", EngineWorker, EngineSpec(backend, Recipe(folder), precision, 128, options)
        )
        yield Generation(workers, Residency())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose own generation config would change every sample, if it leaked in."""
    folder = save_tiny_model(tmp_path_factory.mktemp("model"))
    leaky = GenerationConfig(do_sample=True, top_k=2, repetition_penalty=3.0, temperature=0.1, eos_token_id=[EOS, 30])
    leaky.save_pretrained(folder)
    return folder


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("builtin", 1, CPU), id="builtin"),
        pytest.param(("builtin", 2, CPU), id="2 builtin"),
        pytest.param(("vllm", 1, CPU), id="vllm", marks=pytest.mark.vllm),
        pytest.param(("builtin", 1, GPU), id="builtin on a gpu", marks=pytest.mark.gpu),
        pytest.param(("vllm", 1, GPU), id="vllm on a gpu", marks=[pytest.mark.gpu, pytest.mark.vllm]),
    ],
)
def generation(request, folder):
    backend, replicas, device = request.param
    with engines(backend, folder, replicas, device) as generation:
        yield generation


@pytest.fixture
def model(generation, folder):
    return publish(generation, load_plain(folder))


def publish(generation, model, version=0):
    generation.load_weights(({name: weight.detach().clone()} for name, weight in model.named_parameters()), version)
    return model


def generate(generation, prompts, sampling=SAMPLING, first_seed=0):
    async def everything():
        calls = (generation.generate(prompt, sampling, first_seed + i, i) for i, prompt in enumerate(prompts))
        return await asyncio.gather(*calls)

    return asyncio.run(everything())


def assert_plain(model, prompts, completions, temperature=SAMPLING.temperature):
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = plain_logprobs(model, prompt, completion.tokens, temperature)
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, rtol=0, atol=1e-4)


def test_log_probs_and_stops_follow_our_settings_alone(generation, model):
    completions = generate(generation, PROMPTS * 8)
    assert_plain(model, PROMPTS * 8, completions)
    for completion in completions:
        assert not SAMPLING.stop_tokens & set(completion.tokens[:-1])
        stopped = completion.tokens[-1] in SAMPLING.stop_tokens
        assert completion.stop_reason == ("stop" if stopped else "length")
        assert stopped or len(completion.tokens) == 12
    assert len({completion.tokens[-1] for completion in completions if completion.stop_reason == "stop"}) > 1
    assert any(30 in completion.tokens[:-1] for completion in completions)


def test_temperature_0_takes_the_likeliest_token(generation, model):
    completions = generate(generation, PROMPTS, Sampling(6, temperature=0))
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        logits = model(torch.tensor([prompt + completion.tokens])).logits[0, len(prompt) - 1 : -1]
        assert completion.tokens == logits.argmax(-1).tolist()
    assert_plain(model, PROMPTS, completions, temperature=1.0)


@pytest.mark.parametrize("cut", [{"top_k": 3}, {"top_p": 0.3}, {"top_k": 5, "top_p": 0.7}])
def test_cut_offs_sample_and_report_the_distribution_that_is_left(generation, model, cut):
    probabilities, tokens = (model(torch.tensor([PROMPTS[1]])).logits[0, -1] / 0.3).softmax(-1).sort(descending=True)
    probabilities = probabilities[: cut.get("top_k")] / probabilities[: cut.get("top_k")].sum()
    probabilities = probabilities[: int((probabilities.cumsum(0) < cut.get("top_p", 2)).sum()) + 1]
    expected = dict(zip(tokens.tolist(), (probabilities / probabilities.sum()).log().tolist(), strict=False))
    for completion in generate(generation, [PROMPTS[1]] * 10, Sampling(1, temperature=0.3, **cut)):
        assert completion.logprobs[0] == pytest.approx(expected[completion.tokens[0]], abs=1e-4)


def test_seeds_decide_the_samples(generation, model):
    def sampled(count, first_seed):
        return [tuple(c.tokens) for c in generate(generation, [PROMPTS[1]] * count, Sampling(8), first_seed)]

    first = sampled(8, 2**62)
    assert len(set(first)) == 8
    assert sampled(8, 2**62) == first
    assert sampled(1, 2**62 + 5) == first[5:6]  # whatever its neighbours and its replica


def test_nothing_cached_outlives_the_weights(generation, model, tiny_model):
    generate(generation, PROMPTS)
    other = publish(generation, load_plain(tiny_model(seed=1)), version=7)
    completions = generate(generation, PROMPTS)
    assert_plain(other, PROMPTS, completions)
    assert {completion.version for completion in completions} == {7}


def test_it_wakes_with_new_weights_and_not_without(generation, model):
    generation.release()
    with pytest.raises(RunError, match="before it had a whole set of weights"):
        generate(generation, PROMPTS)
    publish(generation, model)
    assert_plain(model, PROMPTS, generate(generation, PROMPTS))


def test_a_cancelled_request_leaves_the_others_alone(generation, model):
    async def scenario():
        doomed = asyncio.create_task(generation.generate(PROMPTS[0], Sampling(80), 1, 0))
        survivor = asyncio.create_task(generation.generate(PROMPTS[2], Sampling(24), 2, 0))
        await generation.generate(PROMPTS[1], Sampling(2), 3, 0)
        assert doomed.cancel()
        return await survivor

    assert_plain(model, PROMPTS[2:3], [asyncio.run(scenario())], temperature=1.0)


def test_a_sync_that_misses_a_tensor_names_it(generation, model):
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    with pytest.raises(RunError, match=r"missed model\.layers\.1\.self_attn\.k_proj\.weight"):
        generation.load_weights([{k: w for k, w in weights.items() if "1.self_attn.k_proj" not in k}], 1)
    with pytest.raises(RunError, match="before it had a whole set of weights"):
        generate(generation, PROMPTS)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_builtin_engine_runs_every_family(tiny_model, family):
    with engines("builtin", tiny_model(family)) as generation:
        model = publish(generation, load_plain(tiny_model(family)))
        assert_plain(model, PROMPTS * 3, generate(generation, PROMPTS * 3))


def test_the_builtin_engine_bears_attention_scores_that_overflow_half_precision(tiny_model):
    model = load_plain(tiny_model("qwen2"))
    for layer in model.model.layers:
        layer.self_attn.q_proj.bias.data.fill_(300)
        layer.self_attn.k_proj.bias.data.fill_(300)
    with engines("builtin", tiny_model("qwen2"), precision="fp16") as generation:
        publish(generation, model)
        (completion,) = generate(generation, PROMPTS[2:3], Sampling(6))
    expected = plain_logprobs(model, PROMPTS[2], completion.tokens)
    torch.testing.assert_close(torch.tensor(completion.logprobs), expected, rtol=0, atol=0.01)


@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gpt2", "gemma3_text", "qwen3_moe"])
def test_vllm_takes_the_weights_of_other_families(tiny_model, family):
    with engines("vllm", tiny_model(family)) as generation:
        model = publish(generation, load_plain(tiny_model(family)))
        assert_plain(model, PROMPTS, generate(generation, PROMPTS))


@pytest.mark.slow
@pytest.mark.vllm
def test_vllm_loads_an_export(toy):
    folder = train(toy("checkpoint.export_final=true")).model
    options = vllm_settings.OPTIONS["engine_kwargs"] | {"enforce_eager": True, "dtype": "float32"}
    script = (
        f"import vllm; llm = vllm.LLM({str(folder)!r}, gpu_memory_utilization=0.05, **{options!r});"
        "greedy = vllm.SamplingParams(temperature=0, max_tokens=5, ignore_eos=True);"
        f"print('tokens', list(llm.generate({{'prompt_token_ids': {PROMPTS[1]}}}, greedy)[0].outputs[0].token_ids))"
    )
    env = os.environ | vllm_settings.ENVIRONMENT | settings.ENVIRONMENT | {"VLLM_HOST_IP": "127.0.0.1"}
    printed = subprocess.run([sys.executable, "-c", script], env=env, check=True, stdout=subprocess.PIPE, text=True)
    tokens = json.loads(next(line[7:] for line in printed.stdout.splitlines() if line.startswith("tokens ")))
    logits = load_plain(folder)(torch.tensor([PROMPTS[1] + tokens])).logits[0, len(PROMPTS[1]) - 1 : -1]
    assert tokens == logits.argmax(-1).tolist()


def test_an_engine_s_error_is_retried_and_counted_and_a_lasting_one_stops_the_run(folder):
    def run(last_failure):
        spec = EngineSpec("builtin", Recipe(folder), "fp32", 128, Options())
        generation = Generation(InProcessCluster(CPU).start("", FlakyEngineWorker, spec, last_failure), Residency())
        publish(generation, load_plain(folder))
        completions = generate(generation, PROMPTS, replace(SAMPLING, max_new_tokens=40))
        return [c.tokens for c in completions], sum(c.retries for c in completions)

    (unbroken, none), (retried, some) = run(0), run(3)
    assert retried == unbroken
    assert none == 0 < some
    with pytest.raises(RunError, match="failed 3 times in a row: the device hiccuped"):
        run(99)
