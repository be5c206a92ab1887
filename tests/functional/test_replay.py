"""The trainer replays the sampler's choices: the experts of each token, and what a cut-off left of the vocabulary."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import nemo_rl
from nemo_rl.batch import Batch, Sample
from nemo_rl.models.experts.routing import RouteReplay, use_routing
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


def test_an_expert_outside_the_routers_own_groups_keeps_its_weight(tiny_model):
    experts = dict(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, first_k_dense_replace=0)
    groups = dict(topk_method="group_limited_greedy", n_group=2, topk_group=1)
    limited = load_plain(tiny_model("deepseek_v2", num_key_value_heads=4, **experts, **groups))
    use_routing(limited)
    weights = []
    limited.model.layers[0].mlp.gate.register_forward_hook(lambda _, inputs, outputs: weights.extend(outputs[:2]))
    one_of_each_group = torch.tensor([1, 3]).expand(3, 2, 2)
    limited(torch.tensor([[5, 6, 7]]), routing=RouteReplay(one_of_each_group))
    logits, replayed = weights
    torch.testing.assert_close(replayed, logits.softmax(1)[:, [0, 2]] * limited.config.routed_scaling_factor)


def test_the_exact_kl_compares_the_same_tokens_when_routes_split_a_prompt(site, family_model):
    folder, samples = family_model("qwen3_moe"), with_random_routes(make_samples(), layers=2)
    site = site._replace(layout=layout_of(site.layout.backend, cp=2))
    policy = make_policy(site, folder)
    policy.compare("kl", make_policy(site, folder, optimizer=None, role="reference"))
    batch = Batch.from_samples(samples)

    routed = load_plain(folder)
    routed_by_hand(routed, samples)
    tokens = torch.nn.utils.rnn.pad_sequence(batch.split("tokens"), batch_first=True)
    trained = torch.nn.utils.rnn.pad_sequence(batch.split("trained"), batch_first=True)
    logits = [model(tokens).logits[:, :-1][trained[:, 1:]] / TEMPERATURE for model in (routed, load_plain(folder))]
    expected = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=each) for each in logits))
    torch.testing.assert_close(policy.forward(batch, "kl")["kl"][batch["trained"]], expected, rtol=1e-4, atol=2e-6)


def test_fine_tuning_on_samples_ignores_their_cut_off(site, tiny_model):
    policy, loss = make_policy(site, tiny_model()), nemo_rl.NegativeLogLikelihood()
    columns = {"num_kept": np.array([0, 1], np.int32)}
    batch = Batch.from_samples([Sample([5, 6], [False, True], columns=columns, kept_tokens=np.array([6]))])
    expected = -(load_plain(tiny_model())(torch.tensor([[5]])).logits[0, 0] / TEMPERATURE).log_softmax(0)[6].item()
    assert policy.evaluate(batch, loss)["loss"] == pytest.approx(expected, rel=1e-4)
    assert policy.train(batch, loss, 0.0)["loss"] == pytest.approx(expected, rel=1e-4)


def test_the_samplers_choices_do_not_outlive_its_tokens():
    columns = {"routes": np.ones((2, 1, 1), np.uint8), "num_kept": np.array([0, 2], np.int32)}
    batch = Batch.from_samples([Sample([5, 6], [False, True], columns=columns, kept_tokens=np.array([6, 7]))])
    assert batch.with_columns(tokens=torch.tensor([5, 6])).kept_tokens.tolist() == [6, 7]
    edited = batch.with_columns(tokens=torch.tensor([5, 9]))
    assert edited.kept_tokens is None and set(edited.columns) == {"tokens", "trained"}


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
