"""What every engine owes, checked against transformers."""

import asyncio
import os
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import transformers
from transformers import GenerationConfig

from nemo_rl import RunError
from nemo_rl.batch import Batch
from nemo_rl.config.data import DataConfig
from nemo_rl.config.environment import EnvConfig
from nemo_rl.data.chat.replies import ReplyReader
from nemo_rl.data.prompts import PromptRenderer
from nemo_rl.data.template import Template
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.virtual_cluster import open_clusters
from nemo_rl.environments.calling import gather_or_cancel
from nemo_rl.environments.catalog import Environments
from nemo_rl.models.generation.interface import Request, Sampling
from nemo_rl.models.policy.interface import OptimizerSpec
from nemo_rl.models.policy.worker import PolicyWorker
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.weight_sync import WeightSync
from nemo_rl.rollouts.episode import batch_from_episodes
from nemo_rl.rollouts.episode_builder import RolloutContext
from nemo_rl.rollouts.runner import EpisodeRunner
from tests.support.engines import (
    CPU,
    GPU,
    PROMPTS,
    SAMPLING,
    TOKENIZER,
    assert_plain,
    begin,
    engines,
    generate,
    publish,
)
from tests.support.models import EOS, TEMPLATE, VOCAB, load_plain, plain_logprobs, save_tiny_model, tiny_tokenizer
from tests.support.policies import FULL_LOSS, Site, layout_of, make_policy, make_samples, with_saved_weights
from tests.support.scripted import task
from tests.support.servers import KEYS, running

vllm, sglang, gpu, slow = pytest.mark.vllm, pytest.mark.sglang, pytest.mark.gpu, pytest.mark.slow
TP2, PP2 = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
BY_URL = {"urls": None}
IN_FP32 = {"enforce_eager": True, "engine_kwargs": {"attention_backend": "torch_native"}}  # the others take 16 bits
ENGINES = [
    pytest.param(("builtin", 2, CPU, {}), id="2 builtin"),
    pytest.param(("vllm", 1, CPU, {}), id="vllm", marks=[vllm, slow]),
    pytest.param(("vllm", 2, CPU, TP2), id="vllm tp2", marks=vllm),
    pytest.param(("vllm", 2, CPU, PP2), id="vllm pp2", marks=[vllm, slow]),
    pytest.param(("vllm", 4, CPU, TP2), id="2 vllm tp2", marks=[vllm, slow]),
    pytest.param(("vllm", 4, CPU, TP2 | PP2), id="vllm tp2 pp2", marks=[vllm, slow]),
    pytest.param(("sglang", 1, CPU, {}), id="sglang", marks=sglang),
    pytest.param(("sglang", 2, CPU, TP2), id="sglang tp2", marks=[sglang, slow]),
    pytest.param(("sglang", 2, CPU, PP2), id="sglang pp2", marks=[sglang, slow]),
    pytest.param(("sglang", 1, CPU, BY_URL), id="sglang by url", marks=[sglang, slow]),
    pytest.param(("vllm", 1, CPU, BY_URL), id="vllm by url", marks=[vllm, slow]),
    pytest.param(("builtin", 1, GPU, {}), id="builtin on a gpu", marks=gpu),
    pytest.param(("vllm", 1, GPU, {}), id="vllm on a gpu", marks=[gpu, vllm]),
    pytest.param(("vllm", 2, GPU, TP2), id="vllm tp2 on gpus", marks=[gpu, vllm]),
    pytest.param(("vllm", 2, GPU, PP2), id="vllm pp2 on gpus", marks=[gpu, vllm]),
    pytest.param(("sglang", 1, GPU, IN_FP32), id="sglang on a gpu", marks=[gpu, sglang]),
    pytest.param(("sglang", 2, GPU, IN_FP32 | TP2), id="sglang tp2 on gpus", marks=[gpu, sglang]),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose own generation config would change every sample, if it leaked in."""
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), distinct=True)
    leaky = GenerationConfig(do_sample=True, top_k=2, repetition_penalty=3.0, temperature=0.1, eos_token_id=[EOS, 30])
    leaky.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=ENGINES)
def rig(request, folder):
    backend, workers, device, options = request.param
    with ExitStack() as stack:
        if options is BY_URL:
            stack.enter_context(patch.dict(os.environ, KEYS))
            options = {"urls": [stack.enter_context(running(backend, folder))]}
        yield stack.enter_context(engines(backend, folder, workers, device, trainers=True, **options))


@pytest.fixture
def generation(rig):
    return rig.generation


@pytest.fixture
def model(generation, folder):
    return publish(generation, load_plain(folder))


def test_log_probs_and_stops_follow_our_settings_alone(generation, model):
    completions = generate(generation, PROMPTS * 5)
    assert_plain(model, PROMPTS * 5, completions)
    for completion in completions:
        assert not SAMPLING.stop_tokens & set(completion.tokens[:-1])
        stopped = completion.tokens[-1] in SAMPLING.stop_tokens
        assert completion.stop_reason == ("stop" if stopped else "length")
        assert stopped or len(completion.tokens) == 12
    assert len({completion.tokens[-1] for completion in completions if completion.stop_reason == "stop"}) > 1


def test_the_model_s_own_end_tokens_stop_nothing(generation, model):
    model.model.embed_tokens.weight.data *= 30  # this tied model then repeats its last token
    publish(generation, model)
    completions = generate(generation, [[EOS], [30]], Sampling(3, temperature=0))
    assert [(c.tokens, c.stop_reason) for c in completions] == [([EOS] * 3, "length"), ([30] * 3, "length")]


def test_an_opening_draws_the_first_token_alone_at_its_own_temperature(generation, model, request):
    prompts, hottest = PROMPTS[:1] * 12, 2.0 if "vllm by url" in request.node.name else 30.0
    completions = generate(generation, prompts, Sampling(3, temperature=0, first_token=(hottest, 3)))
    likeliest = model(torch.tensor(prompts[:1])).logits[0, -1].topk(3).indices.tolist()
    assert len(firsts := {completion.tokens[0] for completion in completions}) > 1 and firsts <= set(likeliest)
    for completion in completions:
        logits = model(torch.tensor([prompts[0] + completion.tokens])).logits[0, len(prompts[0]) : -1]
        assert (completion.tokens[1:], completion.stop_reason) == (logits.argmax(-1).tolist(), "length")


def test_temperature_0_takes_the_likeliest_token(generation, model):
    completions = generate(generation, PROMPTS, Sampling(6, temperature=0))
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        logits = model(torch.tensor([prompt + completion.tokens])).logits[0, len(prompt) - 1 : -1]
        assert completion.tokens == logits.argmax(-1).tolist()
    assert_plain(model, PROMPTS, completions, temperature=1.0)


@torch.no_grad()
def reshaped_logprobs(model, prompt, response, sampling):
    """The next token's, by transformers' own processors and by OpenAI's definition of its two penalties."""
    tokens = torch.tensor([prompt + response])
    logits = transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(
        tokens, model(tokens).logits[:, -1]
    )
    for token, count in Counter(response).items():
        logits[0, token] -= sampling.presence_penalty + count * sampling.frequency_penalty
    if len(response) < sampling.min_new_tokens:
        logits[0, list(sampling.stop_tokens)] = -torch.inf
    warpers = [
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.MinPLogitsWarper(sampling.min_p),
        transformers.TopKLogitsWarper(sampling.top_k or logits.shape[1]),
        transformers.TopPLogitsWarper(sampling.top_p),
    ]
    return transformers.LogitsProcessorList(warpers)(tokens, logits).log_softmax(-1)[0]


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 3},
        {"top_p": 0.3},
        {"top_k": 5, "top_p": 0.7},
        {"min_p": 0.2},
        {"repetition_penalty": 1.7},
        {"presence_penalty": -0.6, "frequency_penalty": -0.3},
        {"min_new_tokens": 3, "stop_tokens": frozenset(range(48))},
    ],
    ids=" ".join,
)
def test_an_option_samples_and_reports_the_distribution_that_it_defines(generation, model, options):
    sampling = Sampling(4, temperature=0.3, **options)
    for completion in generate(generation, [PROMPTS[2]] * 4, sampling):
        assert len(completion.tokens) == 4
        for index, (token, logprob) in enumerate(zip(completion.tokens, completion.logprobs, strict=True)):
            expected = reshaped_logprobs(model, PROMPTS[2], completion.tokens[:index], sampling)[token]
            assert logprob == pytest.approx(float(expected), abs=1e-4)


def test_min_new_tokens_holds_back_our_stop_tokens_alone(request, generation, model):
    if "vllm by url" in request.node.name:
        pytest.skip("a run refuses such stop tokens for a vLLM server")
    sampling = Sampling(1, min_new_tokens=1, stop_tokens=frozenset({20, 21}))
    (completion,) = generate(generation, PROMPTS[2:3], sampling)
    expected = reshaped_logprobs(model, PROMPTS[2], [], sampling)[completion.tokens[0]]
    assert completion.logprobs[0] == pytest.approx(float(expected), abs=1e-4)


def test_a_stop_string_ends_a_response_with_its_last_token(generation, model):
    (whole,) = generate(generation, PROMPTS[1:2], Sampling(10))
    string = TOKENIZER.decode(whole.tokens[3:6])
    (cut,) = generate(generation, PROMPTS[1:2], Sampling(10, stop_strings=("never", string)))
    assert (cut.tokens, cut.stop_reason, len(cut.logprobs)) == (whole.tokens[:6], "stop", 6)


def test_seeds_decide_the_samples(generation, model):
    def sampled(count, first_seed):
        return [tuple(c.tokens) for c in generate(generation, [PROMPTS[1]] * count, Sampling(6), first_seed)]

    first = sampled(8, 2**62)
    assert len(set(first)) == 8
    assert sampled(8, 2**62) == first
    assert sampled(1, 2**62 + 5) == first[5:6]  # whatever its neighbours and its replica


def test_nothing_cached_outlives_the_weights(generation, model, tiny_model):
    generate(generation, PROMPTS)
    other = publish(generation, load_plain(tiny_model(seed=1)), version=7)
    completions = generate(generation, PROMPTS)
    assert_plain(other, PROMPTS, completions)
    assert {version for completion in completions for version in completion.versions} == {7}


def test_a_response_in_flight_goes_on_with_new_weights(generation, model, tiny_model):
    async def short():
        return await generation.generate(PROMPTS[1], Sampling(2), 0, 0)

    begun = begin(generation, PROMPTS[:1], Sampling(80))
    generation.loop.run(short())
    other = publish(generation, load_plain(tiny_model(seed=1)), version=1)
    (completion,) = generation.loop.wait(begun)
    early = completion.versions.count(0)
    assert 0 < early < 80
    assert completion.versions == [0] * early + [1] * (80 - early)
    old, new = (plain_logprobs(each, PROMPTS[0], completion.tokens) for each in (model, other))
    expected = torch.cat([old[:early], new[early:]])
    torch.testing.assert_close(torch.tensor(completion.logprobs), expected, rtol=0, atol=1e-4)


def test_an_interruption_returns_the_tokens_that_waited_for_a_report(generation, model):
    if generation.spec.backend == "sglang" or generation.spec.options.urls:
        pytest.skip("a server may have answered nothing yet")
    workers = generation.workers
    key = 10**6
    assert workers.call("advance", [Request(key, tuple(PROMPTS[1]), Sampling(120), key)], set(), 0.0)[0] == {}
    for _ in range(6):
        assert workers.call("advance", [], set(), 0.0)[0] == {}
    held_back = workers.call("interrupt")[0][key]
    assert len(held_back.tokens) > 1  # vLLM reports only the first by itself
    assert_plain(model, PROMPTS[1:2], [held_back], temperature=1.0)


def test_it_wakes_with_new_weights_and_not_without(generation, model):
    generation.release()
    with pytest.raises(RunError, match="before it had a whole set of weights"):
        generation.workers.call("advance", [], set(), 0.1)
    begun = begin(generation, PROMPTS)
    generation.loop.run(asyncio.sleep(0.2))
    assert not begun.done()
    publish(generation, model)
    assert_plain(model, PROMPTS, generation.loop.wait(begun))


def test_a_cancelled_request_leaves_the_others_alone(generation, model):
    async def scenario():
        doomed = asyncio.create_task(generation.generate(PROMPTS[0], Sampling(80), 1, 0))
        survivor = asyncio.create_task(generation.generate(PROMPTS[2], Sampling(12), 2, 0))
        await generation.generate(PROMPTS[1], Sampling(2), 3, 0)
        assert doomed.cancel()
        return await survivor

    assert_plain(model, PROMPTS[2:3], [generation.loop.run(scenario())], temperature=1.0)


@pytest.mark.slow_except("[vllm tp2-megatron", " gpu")  # each pair starts two more workers
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(layout_of("dtensor", tp=2), id="dtensor tp2"),
        pytest.param(layout_of("megatron", pp=2), id="megatron pp2", marks=pytest.mark.megatron),
    ],
)
def test_the_engine_samples_from_what_the_trainer_has_learned(rig, folder, tmp_path, layout):
    recipe = Recipe(folder)
    policy = make_policy(Site(rig.trainers(layout.backend), layout), recipe, optimizer=OptimizerSpec())
    policy.train(Batch.from_samples(make_samples()), FULL_LOSS, 1e-2)
    WeightSync(policy, rig.generation, 1 << 16).publish(1)
    completions = generate(rig.generation, PROMPTS, replace(SAMPLING, max_new_tokens=4))

    policy.save(tmp_path / "policy")
    recipe.config().save_pretrained(tmp_path / "policy" / "huggingface")
    with pytest.raises(AssertionError):
        assert_plain(load_plain(folder), PROMPTS, completions)
    assert_plain(with_saved_weights(load_plain(folder), tmp_path / "policy"), PROMPTS, completions)


TALK = """
import nemo_rl
class Talk(nemo_rl.Environment):
    async def step(self, message):
        return nemo_rl.Transition(0, False, [{"role": "user", "content": f"{len(message['content'])} ab?"}])
"""
FORGETFUL = TEMPLATE.replace("m.content", "m.content[-1:] if m.role == 'assistant' else m.content")


@pytest.mark.parametrize(("template", "samples"), [(TEMPLATE, 1), (FORGETFUL, 3)], ids=["whole", "forgetful"])
def test_the_trainer_agrees_with_the_sampler_on_every_turn(generation, model, folder, tmp_path, template, samples):
    (tmp_path / "talk.py").write_text(TALK)
    tokenizer, options = tiny_tokenizer(), EnvConfig(name=f"{tmp_path}/talk.py:Talk", max_turns=3)
    tokenizer.chat_template = template
    stage = RolloutContext(
        generation, PromptRenderer(own := Template(tokenizer), 64, DataConfig()), ReplyReader(own), 128, VOCAB
    )
    sampling = Sampling(24, SAMPLING.temperature, stop_tokens=frozenset({EOS}), stop_strings=tuple("0123456789+?="))
    with Environments.open(options, "env") as environments:
        plays = [EpisodeRunner(stage, environments).play(task("ab?"), sampling, "", 0, seed) for seed in range(6)]
        episodes = generation.loop.run(gather_or_cancel(plays))
    assert max(len(episode.samples(0)) for episode in episodes) == samples
    assert max(len(episode.turns) for episode in episodes) == 3
    batch, layout = batch_from_episodes(episodes), layout_of("dtensor")
    with open_clusters(ClusterShape(1, 1, CPU)) as (cluster,):
        policy = make_policy(Site(cluster.start("policy", PolicyWorker, collective=True), layout), Recipe(folder))
        gaps = policy.forward(batch, "logprobs")["logprobs"] - batch["sampler_logprobs"]
    assert gaps[batch["trained"]].abs().max() < 1e-4


def test_a_sync_that_misses_a_tensor_names_it(generation, model):
    """This one is last, as it leaves the engine in the middle of an update."""
    with pytest.raises(RunError, match=r"missed model\.layers\.1\.self_attn\.k_proj\.weight"):
        publish(generation, model, leave_out="model.layers.1.self_attn.k_proj.weight")
    with pytest.raises(RunError, match="before it had a whole set of weights"):
        generation.workers.call("advance", [], set(), 0.1)
