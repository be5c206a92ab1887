"""The trainer replays the sampler's choices: the experts of each token, and what a cut-off left of the vocabulary."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import nemo_rl
from nemo_rl.batch import Batch
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.policy.sharing import sharing_keys
from tests.support.models import VOCAB, load_plain
from tests.support.policies import (
    FULL_LOSS,
    TEMPERATURE,
    Site,
    assert_plain_gradients,
    layout_of,
    make_policy,
    make_samples,
    saved,
    start_workers,
)
from tests.support.replay import (
    ASYNCHRONOUS_TURNS,
    CUT_OFFS,
    LikelihoodWithEntropy,
    assert_replayed_exactly,
    save_model_whose_routing_flips,
)
from tests.support.routes import routed_by_hand, with_random_routes

LAYOUTS = {"dp2": {}, "tp2": {"tp": 2}, "cp2": {"cp": 2}, "pp2": {"pp": 2}, "ep2": {"ep": 2}}


@pytest.fixture(
    scope="module", params=["dtensor", pytest.param("megatron", marks=[pytest.mark.megatron, pytest.mark.slow])]
)
def site(request):
    with start_workers(2, request.param) as workers:
        yield Site(workers, layout_of(request.param))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("family", "layers"), [("qwen3_moe", 2), ("gpt_oss", 2), ("deepseek_v3", 1)])
def test_replayed_routes_give_the_gradients_of_those_routes(site, family_model, tmp_path, family, layers, layout):
    folder, samples = family_model(family), with_random_routes(make_samples(), layers)
    model = load_plain(folder)
    differences = routed_by_hand(model, samples)
    site = site._replace(layout=layout_of(site.layout.backend, **LAYOUTS[layout]))
    policy = make_policy(site, folder, Budget(40), gradient_checkpointing=True)
    metrics = assert_plain_gradients(policy, tmp_path, model, samples, FULL_LOSS)
    assert all(weight.grad.any() for name, weight in model.named_parameters() if "gate.w" in name or "router" in name)
    # Here a shared prompt counts for each of its samples, and there once.
    assert metrics["rerouted"] == pytest.approx(torch.cat(differences).float().mean().item(), abs=0.1)


def test_samples_share_a_prompt_only_as_far_as_its_routes_agree():
    samples = with_random_routes([replace(make_samples()[0], episode=index) for index in range(3)], layers=2)
    samples[2].columns["routes"][:] = samples[2].columns["routes"][..., ::-1].copy()
    other, first, reordered = sharing_keys(Batch.from_samples(samples))
    assert torch.equal(first, reordered) and not torch.equal(first, other)


@pytest.mark.parametrize("layout", ["dp2", "tp2", "cp2"])
def test_the_gradient_under_a_cut_off_is_that_of_the_renormalised_distribution(site, tiny_model, tmp_path, layout):
    folder, rng = tiny_model(vocab_size=20 * VOCAB), random.Random(0)
    model, samples, terms = load_plain(folder), [], []
    for sample in make_samples():
        logits = model(torch.tensor([sample.tokens])).logits[0] / TEMPERATURE
        kept = []
        for place, (token, is_trained) in enumerate(zip(sample.tokens, sample.trained, strict=True)):
            size = rng.choice([0, 1, 5, 40]) if is_trained else 0  # 0 is the whole vocabulary
            kept.append(sorted({token, *rng.sample(range(20 * VOCAB), size - 1)}) if size else [])
            if is_trained:
                logprobs = logits[place - 1] - logits[place - 1, kept[-1] or slice(None)].logsumexp(0)
                inside = logprobs[kept[-1] or slice(None)]
                terms.append(-logprobs[token] + 0.1 * (inside.exp() * inside).sum())
        columns = {"num_kept": np.array([len(each) for each in kept], np.int32)}
        samples.append(replace(sample, columns=columns, kept_tokens=np.concatenate(kept).astype(np.int32)))
    expected = torch.stack(terms).mean()
    expected.backward()

    policy = make_policy(Site(site.workers, layout_of(site.layout.backend, **LAYOUTS[layout])), folder, Budget(24))
    metrics = policy.train(Batch.from_samples(samples), LikelihoodWithEntropy(), 0.0)
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-4)
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(saved(policy, tmp_path, model, "optimizer", "exp_avg."), gradients, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        CUT_OFFS,
        ("generation.min_p=0.7", "grpo.kl_coeff=0.1", "grpo.importance_sampling.level=token"),
        (*CUT_OFFS, "grpo.fire.enabled=true", "generation.stop_strings=[a, b, c]"),
    ],
    ids=["top_p and top_k", "min_p", "a first token of its own, and stop strings"],
)
def test_a_run_with_a_cut_off_has_no_log_prob_gap(toy, options):
    result = nemo_rl.train(toy(*options, "grpo.max_num_steps=2"))
    steps = [row for row in result.metrics if "train/loss" in row]
    assert max(row["train/logprob_error"] for row in steps) < 1e-5
    assert steps[0].get("train/kl", 0) < 1e-8


@pytest.mark.slow
def test_both_are_replayed_in_an_asynchronous_run_of_several_turns(toy, family_model):
    config = toy(f"policy.model_name={family_model('glm4_moe')}", *ASYNCHRONOUS_TURNS)
    assert_replayed_exactly(nemo_rl.train(config).metrics)


def test_in_bf16_replay_lowers_the_gap_to_that_of_a_dense_model(toy, tmp_path, tiny_model):
    gaps, rerouted = {}, {}
    folder = save_model_whose_routing_flips(tmp_path / "moe")
    dense = tiny_model("qwen3", num_hidden_layers=4)
    for name, model, replay in [("dense", dense, True), ("replayed", folder, True), ("own routes", folder, False)]:
        options = [f"policy.model_name={model}", "policy.precision=bf16", f"logger.log_dir={tmp_path / name}"]
        options += ["grpo.max_num_steps=1", "generation.max_new_tokens=24", "generation.ignore_eos=true"]
        row = nemo_rl.train(toy(*options, *["grpo.router_replay=false"] * (not replay))).metrics[-1]
        gaps[name], rerouted[name] = row["train/logprob_error"], row.get("train/rerouted")
    print(gaps, rerouted)
    assert rerouted["replayed"] > 0.01 and rerouted["dense"] is rerouted["own routes"] is None
    assert gaps["replayed"] < 1.5 * gaps["dense"] and gaps["own routes"] > 3 * gaps["replayed"]
