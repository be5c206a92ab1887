"""A prefix is computed once: across the trainer's micro-batches, and across the built-in engine's requests."""

import asyncio
import math
import random
from collections import defaultdict
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from nemo_rl.batch import ROUTES, Batch, Sample
from nemo_rl.config.generation import GenerationConfig
from nemo_rl.config.parallel import OffloadConfig
from nemo_rl.config.policy import LoraConfig
from nemo_rl.distributed.colocation import Colocation
from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.distributed.virtual_cluster import InProcessCluster
from nemo_rl.models.generation.builtin import caches, prefill, shared_decoder
from nemo_rl.models.generation.builtin.prefix_cache import CachedSequence, PrefixCache
from nemo_rl.models.generation.generation import Generation
from nemo_rl.models.generation.interface import EngineSpec, Sampling
from nemo_rl.models.generation.worker import EngineWorker
from nemo_rl.models.huggingface import named_weights
from nemo_rl.models.policy.interface import ModelSpec, OptimizerSpec
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.policy.worker import PolicyWorker
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.weight_sync import WeightSync
from tests.support import cuda_on_cpu
from tests.support.counting import distinct_tokens, embedded_tokens, saved_activations
from tests.support.engines import CPU, GPU, PROMPTS, TOKENIZER, assert_plain, engines, generate, publish
from tests.support.models import VOCAB, load_plain
from tests.support.policies import (
    FULL_LOSS,
    Site,
    assert_plain_gradients,
    layout_of,
    make_policy,
    make_samples,
    plain_pass,
    saved,
    start_workers,
)

ONE_SAMPLE = Budget(1, "samples")
# Full attention, a window, chunks, shared keys, the two recurrences and a convolution.
KINDS = ["llama", "gemma2", "llama4", "gemma4", "qwen3_5_moe", "nemotron_h", "lfm2"]


def text(rng, length):
    return [rng.randrange(6, VOCAB) for _ in range(length)]


def scored(rng, prompt, response, group):
    trained = [False] * len(prompt) + [True] * len(response)
    means = {"advantages": 0, "old_logprobs": -math.log(VOCAB), "reference_logprobs": -math.log(VOCAB)}
    columns = {name: [rng.gauss(mean, 0.3) for _ in trained] for name, mean in means.items()}
    return Sample(prompt + response, trained, group, columns=columns)


def nested_samples():
    """A system prompt, a group with one prompt, and an episode whose every turn is a sample with a longer prompt."""
    rng = random.Random(0)
    system, question, history = text(rng, 21), text(rng, 13), text(rng, 9)
    samples = [scored(rng, system + question, [6 + index, *text(rng, 3 + index)], 0) for index in range(4)]
    for _ in range(3):
        samples.append(scored(rng, system + history, [6, *text(rng, 4)], 1))
        history += [7, *text(rng, 6)]
    return samples


@pytest.fixture(scope="module")
def alone():
    with start_workers(1, "dtensor") as workers:
        yield Site(workers, layout_of("dtensor"))


@pytest.mark.parametrize("recomputes", [False, True], ids=["kept", "checkpointed"])
@pytest.mark.parametrize("family", KINDS)
@pytest.mark.slow_except("llama-", "qwen3_5_moe-checkpointed")
def test_micro_batches_of_one_sample_compute_each_prompt_once(alone, family_model, tmp_path, family, recomputes):
    samples, model = nested_samples(), load_plain(folder := family_model(family))
    policy, batch = (
        make_policy(alone, folder, ONE_SAMPLE, gradient_checkpointing=recomputes),
        Batch.from_samples(samples),
    )
    assert_plain_gradients(policy, tmp_path, model, samples, FULL_LOSS)
    with embedded_tokens() as counts:
        logprobs = policy.forward(batch, "logprobs")["logprobs"]
    torch.testing.assert_close(
        logprobs[batch["trained"]], plain_pass(model, samples, FULL_LOSS)[1], rtol=1e-4, atol=1e-5
    )
    lookups = 2 if family == "gemma4" else 1  # its layers have embeddings of their own
    # Each sample runs the last token of its prompt itself, because that one predicts its first trained token.
    assert sum(counts) / lookups <= distinct_tokens([sample.tokens[:-1] for sample in samples]) + len(samples)


def test_training_counts_the_flops_of_a_prefix_once(alone, tiny_model):
    batch, flops = Batch.from_samples(nested_samples()), []
    for budget in (ONE_SAMPLE, Budget(1000), Budget(1, "samples", overhead=1000)):
        policy = make_policy(alone, tiny_model(), budget)
        policy.train(batch, FULL_LOSS, 0.0)
        flops.append(policy.flops)
    assert flops[1] <= flops[0] < 1.1 * flops[1] < 0.5 * flops[2]


def test_a_kept_prefix_serves_flash_attention(alone, family_model, tmp_path):
    for family in ("mistral", "llama4"):
        with cuda_on_cpu.flash_attention() as calls:
            policy = make_policy(alone, family_model(family), Budget(45))
            assert_plain_gradients(
                policy, tmp_path / family, load_plain(family_model(family)), nested_samples(), FULL_LOSS
            )
        assert calls


def test_in_bf16_a_kept_prefix_is_as_accurate_as_one_micro_batch(alone, tiny_model, tmp_path):
    samples, model = nested_samples(), load_plain(tiny_model())
    plain_pass(model, samples, FULL_LOSS)[0].backward()
    errors = []
    for budget in (ONE_SAMPLE, Budget(1000)):
        policy = make_policy(alone, tiny_model(), budget, precision="bf16")
        policy.train(Batch.from_samples(samples), FULL_LOSS, 0.0)
        gradients = saved(policy, tmp_path / str(budget.limit), model, "optimizer", "exp_avg.")
        errors.append(sum((gradients[name] - weight.grad).square().sum() for name, weight in model.named_parameters()))
    assert errors[0].sqrt() < 1.5 * errors[1].sqrt()


@pytest.mark.parametrize(
    ("backend", "layouts"),
    [
        pytest.param("dtensor", [{}, dict(tp=2), dict(cp=2)], marks=pytest.mark.extended),
        pytest.param("megatron", [{}, dict(tp=2), dict(cp=2)], marks=[pytest.mark.megatron, pytest.mark.slow]),
    ],
)
def test_ranks_with_different_prefixes_stay_in_step(family_model, tmp_path, backend, layouts):
    samples = [*nested_samples(), *make_samples()]
    with start_workers(2, backend) as workers:
        for family in ("qwen3", "qwen3_5"):
            folder = family_model(family)
            for index, layout in enumerate(layouts):
                site = Site(workers, layout_of(backend, **layout))
                policy = make_policy(site, folder, ONE_SAMPLE, gradient_checkpointing=index != 1)
                assert any(micro.span.depth for micro in policy._plan(Batch.from_samples(samples), None, False)[0])
                assert_plain_gradients(policy, tmp_path / f"{family}{index}", load_plain(folder), samples, FULL_LOSS)


def play(generation, model, prompts, turns, rng):
    """Run episodes in which a tool's result follows each response. Return what the model has had to read."""
    computed = []
    for turn in range(turns):
        completions = generate(generation, prompts, Sampling(5, temperature=0.7), first_seed=100 * turn)
        computed += [[*prompt, *each.tokens[:-1]] for prompt, each in zip(prompts, completions, strict=True)]
        yield prompts, completions, computed
        prompts = [[*prompt, *each.tokens, *text(rng, 3)] for prompt, each in zip(prompts, completions, strict=True)]


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.slow_except("[llama]", "qwen3_5_moe")
def test_the_engine_computes_a_system_prompt_and_each_turn_once(family_model, family):
    rng, model = random.Random(0), load_plain(folder := family_model(family))
    system = text(rng, 70)
    # The sixth prompt waits for a free row, and so comes in a later pass.
    prompts = [system + task for task in (text(rng, 4), text(rng, 5), text(rng, 6)) for _ in range(2)]
    prompts[-1] = system + text(rng, 3)
    with engines("builtin", folder) as rig:
        publish(rig.generation, model)
        with embedded_tokens() as counts:
            turns = [(*turn[:2], list(turn[2])) for turn in play(rig.generation, model, prompts, 4, rng)]
    for prompts, completions, _ in turns:
        assert_plain(model, prompts, completions)
    lookups = 2 if family == "gemma4" else 1
    assert sum(counts) / lookups <= 1.05 * distinct_tokens(turns[-1][2])


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_many_more_episodes_than_rows_keep_their_turns_in_the_cache(tiny_model, replicas):
    rng, model = random.Random(0), load_plain(tiny_model())
    contexts, used = [], defaultdict(set)

    async def episode(generation, index):
        context = text(rng, 20)
        for turn in range(4):
            pending = asyncio.ensure_future(generation.generate(context, Sampling(rng.randint(2, 6)), turn, index))
            await asyncio.sleep(0)
            used[index].add(generation._replica_of[index])
            context = [*context, *(await pending).tokens, *text(rng, 2)]
        contexts.append(context[:-3])

    async def everything(generation):
        await asyncio.gather(*(episode(generation, index) for index in range(30)))

    with (
        patch.object(caches, "_LEAST_CACHED_TOKENS", 400),
        engines("builtin", tiny_model(), replicas, max_num_seqs=3) as rig,
    ):
        publish(rig.generation, model)
        with embedded_tokens() as counts:
            rig.generation.loop.run(everything(rig.generation))
    assert all(len(own) == 1 for own in used.values())
    assert len(set().union(*used.values())) == replicas
    if replicas == 1:  # the others are in processes of their own
        assert 0 < sum(counts) <= 1.05 * distinct_tokens(contexts)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow_except("0-")
def test_a_cache_that_keeps_dropping_sequences_gives_the_same_log_probs(family_model, family, seed):
    rng, model = random.Random(seed), load_plain(folder := family_model(family))
    known = [text(rng, 12)]
    with (
        patch.multiple(caches, _LEAST_CACHED_TOKENS=40, _LEAST_CACHED_SEQUENCES=1),
        patch.multiple(prefill, PREFILL_TOKENS=16, _LEAST_FOR_A_STATE=3),
        engines("builtin", folder, max_num_seqs=3) as rig,
    ):
        publish(rig.generation, model)
        for turn in range(8):
            starts = [rng.choice(known[-8:]) for _ in range(rng.randint(1, 6))]
            prompts = [
                each[: rng.choice([60, rng.randint(1, 60)])] + text(rng, rng.choice([0, 1, 9])) for each in starts
            ]
            sampling = Sampling(6, temperature=0.7, stop_tokens=frozenset(range(6, 6 + VOCAB // 5)))
            completions = generate(rig.generation, prompts, sampling, first_seed=10 * turn)
            assert not any(completion.retries for completion in completions)
            assert_plain(model, prompts, completions)
            known += [[*prompt, *each.tokens] for prompt, each in zip(prompts, completions, strict=True)]
            cache = decoder_of(rig.generation)._prefixes
            assert cache._users.sum() == sum(len(sequence.cells) for sequence in cache._sequences.values())


@pytest.mark.parametrize(("precision", "rank"), [("fp32", 0), ("bf16", 0), ("bf16", 2)])
def test_the_engine_in_the_trainer_s_process_samples_from_its_very_weights(tiny_model, precision, rank):
    cluster, colocation = InProcessCluster(CPU), Colocation()
    recipe = Recipe(tiny_model("qwen2"), lora=LoraConfig(rank=rank))
    spec = EngineSpec("builtin", recipe, precision, 128, GenerationConfig())
    with EventLoop() as loop:
        generation = Generation(
            cluster.start("generation", EngineWorker, spec), spec, TOKENIZER.decode, colocation, loop
        )
        trained = ModelSpec(recipe, precision, 0.7, optimizer=OptimizerSpec())
        policy = Policy(cluster.start("policy", PolicyWorker), "policy", trained, Budget(1000), colocation)
        sync = WeightSync(policy, generation, 1 << 16)
        for version in range(2):
            policy.train(Batch.from_samples(make_samples()), FULL_LOSS, 0.03)
            sync.publish(version)
            completions = generate(generation, PROMPTS)
            sampled = Batch.from_samples(
                [
                    Sample(prompt + list(each.tokens), [False] * len(prompt) + [True] * len(each.tokens))
                    for prompt, each in zip(PROMPTS, completions, strict=True)
                ]
            )
            theirs = generation.workers.workers[0]._instance._engine.weights()
            ours = named_weights(policy.workers.workers[0]._instance._trainers["policy"]._model)
            base = [name for name in theirs if "lora" not in name]
            assert base and all(theirs[name].data_ptr() == ours[name].data_ptr() for name in base)
            expected = policy.forward(sampled, "logprobs")["logprobs"][sampled["trained"]]
            actual = torch.tensor([logprob for each in completions for logprob in each.logprobs])
            torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 if precision == "fp32" else 0.05)


def test_a_teacher_that_cannot_keep_a_prefix_gives_the_same_divergence(alone, tiny_model):
    batch, divergences = Batch.from_samples(nested_samples()), []
    for attention in (None, "eager"):  # with transformers' own attention, rows are padded
        policy = make_policy(alone, tiny_model(), ONE_SAMPLE)
        recipe = Recipe(tiny_model("qwen2"), overrides={"attn_implementation": attention} if attention else {})
        policy.compare("teacher_kl", make_policy(alone, recipe, optimizer=None, role="teacher"))
        divergences.append(policy.forward(batch, "teacher_kl")["teacher_kl"])
    assert divergences[0][batch["trained"]].all()
    torch.testing.assert_close(*divergences)


def test_prefixes_within_each_other_hold_no_copies_of_their_keys(alone, tiny_model):
    rng, history, samples = random.Random(0), [], []
    for _ in range(12):
        history += text(rng, 8)
        samples.append(scored(rng, history, [2, 3], 0))
    peaks = []
    for budget in (Budget(1000), ONE_SAMPLE):
        policy = make_policy(alone, tiny_model(), budget)
        with saved_activations() as sizes:
            policy.train(Batch.from_samples(samples), FULL_LOSS, 0.0)
        peaks.append(max(sizes))
    assert peaks[1] < peaks[0]


def decoder_of(generation):
    return generation.workers.workers[0]._instance._engine._decoder


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_responses_share_a_prompt_that_the_cache_had_dropped(tiny_model, family):
    rng, model = random.Random(0), load_plain(folder := tiny_model(family))
    prompts = [prompt for prompt in (text(rng, 50), text(rng, 50)) for _ in range(4)]
    with (
        patch.object(caches, "_LEAST_CACHED_TOKENS", 50),
        patch.object(prefill, "PREFILL_TOKENS", 50),
        engines("builtin", folder, max_num_seqs=8) as rig,
    ):
        publish(rig.generation, model)
        with embedded_tokens() as counts:
            turns = [(*turn[:2], list(turn[2])) for turn in play(rig.generation, model, prompts, 2, rng)]
        assert len(decoder_of(rig.generation)._prefixes._users) < 6 * 50
    for prompts, completions, _ in turns:
        assert_plain(model, prompts, completions)
    assert sum(counts) <= 1.05 * distinct_tokens(turns[-1][2])


def test_a_system_prompt_does_not_widen_the_products_of_unrelated_prompts(tiny_model):
    rng, model = random.Random(0), load_plain(folder := tiny_model())
    system = text(rng, 20)
    prompts = [*([*system, 6 + index] for index in range(8)), text(rng, 9), text(rng, 9)]
    with patch.object(shared_decoder, "_MOST_ROWS_IN_A_SLOT", 3), engines("builtin", folder, max_num_seqs=10) as rig:
        publish(rig.generation, model)
        with patch.object(shared_decoder, "StepMixer", wraps=shared_decoder.StepMixer) as mixer:
            assert_plain(model, prompts, generate(rig.generation, prompts))
    assert {call.args[1].lanes for call in mixer.call_args_list} <= {1, 2, 3}


def assert_the_same_updates(site, recipe, batch, **settings):
    """With kept prefixes and with whole samples. It takes two, as the first gives an adapter's A no gradient."""
    results = []
    for budget in (ONE_SAMPLE, Budget(1000)):
        policy, metrics = make_policy(site, recipe, budget, **settings), []
        for _ in range(2):
            metrics.append(policy.train(batch, FULL_LOSS, 0.001))
            policy.release()
        results.append(torch.tensor([[each["loss"], each["grad_norm"]] for each in metrics]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=0)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.extended)])
def test_kept_prefixes_with_offloading_frozen_weights_adapters_and_replayed_routes(tiny_model, ranks):
    batch = Batch.from_samples([*nested_samples(), *make_samples(sizes=(1, 1, 2))])
    dense, experts = Recipe(tiny_model("qwen2")), Recipe(tiny_model("qwen3_moe"))
    some_layers = LoraConfig(rank=2, target_modules=["v_proj", "layers.1.mlp.down_proj"])
    first_experts = batch["tokens"][:, None, None].expand(-1, 2, 1) % 3
    routes = (first_experts + torch.tensor([1, 2])).to(torch.int16)
    routes[27] = torch.tensor([1, 4])  # the first sample's prompt is routed otherwise from here on
    routed = replace(batch, columns=dict(batch.columns) | {ROUTES: routes})
    with start_workers(ranks, "dtensor") as workers:
        site = Site(workers, layout_of("dtensor"))
        assert_the_same_updates(site, dense, batch, offload=OffloadConfig(activations=True, parameters=True))
        assert_the_same_updates(site, dense, batch, frozen=("*embed_tokens*", "*layers.0.*", "*k_proj*", "*up_proj*"))
        for recomputes in (False, True):
            assert_the_same_updates(site, replace(dense, lora=some_layers), batch, gradient_checkpointing=recomputes)
            site_of_experts = Site(workers, layout_of("dtensor", ep=ranks))
            assert_the_same_updates(site_of_experts, experts, routed, gradient_checkpointing=recomputes)


def test_a_scalar_head_reads_kept_prefixes(alone, tiny_model, tmp_path):
    batch = Batch.from_samples(nested_samples())
    AutoModelForSequenceClassification.from_pretrained(tiny_model(), num_labels=1).save_pretrained(tmp_path)
    recipe = Recipe(str(tmp_path), head="scalar")
    for output in ("scores", "values"):
        results = [make_policy(alone, recipe, budget).forward(batch, output) for budget in (ONE_SAMPLE, Budget(1000))]
        assert results[0][output][batch["trained"]].all()
        torch.testing.assert_close(*results)


def test_cuda_graphs_follow_the_caches_through_the_turns(tiny_model):
    rng, model = random.Random(0), load_plain(folder := tiny_model())
    system = text(rng, 50)
    prompts = [*(system + text(rng, length) for length in (1, 2, 9, 30)), text(rng, 3), text(rng, 70)]
    with (
        cuda_on_cpu.cuda_graphs() as graphs,
        patch("nemo_rl.models.generation.builtin.engine.can_be_graphed", return_value=True),
        engines("builtin", folder) as rig,
    ):
        publish(rig.generation, model)
        turns = [turn[:2] for turn in play(rig.generation, model, prompts, 3, rng)]
    assert len(graphs) > 1
    for prompts, completions in turns:
        assert_plain(model, prompts, completions)


def test_responses_share_no_cells_that_other_experts_have_computed():
    cache, tokens, routes = PrefixCache(100, 10), np.arange(6), np.zeros((6, 2, 2), dtype=np.int16)
    cache.add(CachedSequence(tokens, cache.allocate(6), {}, routes))
    others = routes.copy()
    others[3, 1, 0] = 1
    assert len(cache.cells_of_the_start(tokens[:5], routes[:5])) == 5
    assert len(cache.cells_of_the_start(tokens, others)) == 3


def test_a_gpu_before_ampere_keeps_bf16_keys_in_fp32():
    """Its `bmm` refuses bf16 factors with a result in fp32."""
    with patch.object(torch.cuda, "is_bf16_supported", lambda including_emulation: False):
        assert caches.key_dtype(torch.bfloat16, GPU) == torch.float32
        assert caches.key_dtype(torch.float16, GPU) == torch.float16
