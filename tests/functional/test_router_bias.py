"""Updates of the routers' biases follow the loads that plain transformers gives, one sample at a time."""

import json
import math
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import transformers

import nemo_rl
from nemo_rl import UserError
from nemo_rl.batch import Batch
from nemo_rl.cli import main
from nemo_rl.models.experts.balancing import router_biases
from nemo_rl.models.huggingface import skeleton
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.recipe import Recipe
from nemo_rl.runtime.plan.planning import ModelConfigs, make_plan
from tests.support.families import change_tensors, tensors_of
from tests.support.family_cases import CONFIGS, family_config, save_family
from tests.support.models import load_plain
from tests.support.policies import (
    FULL_LOSS,
    PLAIN_LOSS,
    Site,
    assert_plain_gradients,
    exported,
    layout_of,
    make_policy,
    make_samples,
    plain_pass,
    read_saved,
    start_workers,
)
from tests.support.routes import with_random_routes
from tests.support.runs import stage_overrides

RATE = 0.001
ON = f"policy.router_bias_update_rate={RATE}"
WITH_A_BIAS = ["deepseek_v3", "glm4_moe", "nemotron_h", "lfm2_moe"]
LAYOUTS = {
    "dp2": {},
    "tp2": {"tp": 2},
    "tp2 on whole sequences": {"tp": 2, "sequence_parallel": False},
    "cp2": {"cp": 2},
    "pp2": {"pp": 2},
    "ep2": {"ep": 2},
}


def biases_in(tensors):
    return {name: tensor for name, tensor in tensors.items() if name.endswith(("correction_bias", "expert_bias"))}


@torch.no_grad()
def plain_loads(model, samples):
    """For each layer with experts, the tokens that each gets. A sample's last token predicts nothing."""
    all_experts = [module for name, module in model.named_modules() if name.endswith(".experts")]
    chosen = {experts: [] for experts in all_experts}
    hooks = [each.register_forward_pre_hook(lambda own, args: chosen[own].append(args[1])) for each in all_experts]
    for sample in samples:
        model(torch.tensor([sample.tokens[:-1]]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return [torch.cat(chosen[each]).flatten().bincount(minlength=len(each.down_proj)) for each in all_experts]


def assert_follows(loads, policy, before, metrics, rate=RATE):
    assert all(len(load.unique()) > 2 for load in loads), "the tokens all go the same way, whichever are counted"
    pairs = zip(biases_in(before).items(), loads, strict=True)
    expected = {name: bias + rate * (load.double().mean() - load).sign().float() for (name, bias), load in pairs}
    torch.testing.assert_close(biases_in(exported(policy)), expected, rtol=0, atol=0)
    busiest = [float(load.max() / load.double().mean()) for load in loads]
    assert metrics["expert_imbalance"] == pytest.approx(sum(busiest) / len(busiest), rel=1e-9)
    return expected


def with_long_prompts(samples):
    """A system prompt and the groups' prompts are then kept for several micro-batches. A third have no advantage."""
    result = []
    for index, sample in enumerate(samples):
        front = [*range(12, 19), *[20 + sample.group] * 5]
        columns = {name: [math.nan] * len(front) + list(column) for name, column in sample.columns.items()}
        if index % 3 == 0:
            columns["advantages"] = [0 * value for value in columns["advantages"]]
        trained = [False] * len(front) + sample.trained
        result.append(replace(sample, tokens=front + sample.tokens, trained=trained, columns=columns))
    return result


def save_mixture(folder, family, **changes):
    """With the usual biases and groups, a tiny model's tokens all go the same way, and a miscount would not show."""
    groups = {"n_group": 1} if "n_group" in CONFIGS[family] else {}
    save_family(folder, family, **groups, **changes)
    change_tensors(folder, {name: bias / 20 for name, bias in biases_in(tensors_of(folder)).items()})
    return str(folder)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A dense layer and three with experts, so that both pipeline stages have routers."""
    return save_mixture(tmp_path_factory.mktemp("deep"), "glm4_moe", num_hidden_layers=4, attention_bias=False)


@pytest.fixture(scope="module")
def alone():
    with start_workers(1, "dtensor") as workers:
        yield Site(workers, layout_of("dtensor"))


def test_the_biases_of_every_family_are_found():
    found = {model_type: router_biases(skeleton(family_config(model_type))) for model_type in CONFIGS}
    assert {model_type for model_type, biases in found.items() if biases} == set(WITH_A_BIAS)
    assert all(list(biases.values()) == list(range(len(biases))) for biases in found.values())
    assert not router_biases(skeleton(family_config("lfm2_moe", use_expert_bias=False)))


@pytest.mark.parametrize(
    ("family", "budget"),
    [*((family, Budget(30)) for family in WITH_A_BIAS), ("glm4_moe", Budget(1, "samples")), ("glm4_moe", Budget(1000))],
)
def test_every_sample_counts_once(alone, tmp_path, family, budget):
    folder = save_mixture(tmp_path / "model", family)
    model, samples = load_plain(folder), with_long_prompts(make_samples())
    policy = make_policy(alone, folder, budget, router_bias_update_rate=RATE)
    policy.forward(Batch.from_samples(samples[:2]), "logprobs")
    metrics = assert_plain_gradients(policy, tmp_path, model, samples, PLAIN_LOSS)
    assert metrics["skipped_samples"] == 3
    moved = assert_follows(plain_loads(model, samples), policy, model.state_dict(), metrics)

    model.load_state_dict(moved, strict=False)
    others = make_samples(seed=1)
    metrics = policy.train(Batch.from_samples(others), FULL_LOSS, 0.0)
    assert_follows(plain_loads(model, others), policy, model.state_dict(), metrics)


def test_padding_does_not_count(alone, deep):
    model, samples = load_plain(deep), make_samples()
    unpacked = Recipe(deep, overrides={"attn_implementation": "eager"})
    assert not unpacked.packs()
    policy = make_policy(alone, unpacked, router_bias_update_rate=RATE)
    metrics = policy.train(Batch.from_samples(samples), FULL_LOSS, 0.0)
    assert_follows(plain_loads(model, samples), policy, model.state_dict(), metrics)


def test_replayed_routes_count_as_replayed(alone, deep):
    samples = with_random_routes(with_long_prompts(make_samples()), layers=3)
    routes = torch.cat([torch.tensor(sample.columns["routes"][:-1]) for sample in samples]).long() - 1
    policy = make_policy(alone, deep, Budget(30), router_bias_update_rate=RATE)
    metrics = policy.train(Batch.from_samples(samples), PLAIN_LOSS, 0.0)
    loads = [layer.flatten().bincount() for layer in routes.unbind(1)]
    assert_follows(loads, policy, load_plain(deep).state_dict(), metrics)
    assert metrics["rerouted"] > 0.5


def test_an_update_that_is_left_out_and_a_frozen_bias_move_nothing(alone, deep):
    model, samples = load_plain(deep), make_samples()
    before = biases_in(model.state_dict())
    policy = make_policy(alone, deep, router_bias_update_rate=RATE, frozen=("*.1.mlp.gate.*", "*.gate.weight"))
    batch = Batch.from_samples(samples)
    assert policy.train(batch.with_columns(advantages=batch["advantages"] * math.nan), FULL_LOSS)["skipped_updates"]
    torch.testing.assert_close(biases_in(exported(policy)), before, rtol=0, atol=0)

    metrics = policy.train(batch, FULL_LOSS, 0.0)
    after = biases_in(exported(policy))
    assert [torch.equal(after[name], bias) for name, bias in before.items()] == [True, False, False]
    busiest = [float(load.max() / load.double().mean()) for load in plain_loads(model, samples)[1:]]
    assert metrics["expert_imbalance"] == pytest.approx(sum(busiest) / 2)


@pytest.mark.parametrize(
    "backend", ["dtensor", pytest.param("megatron", marks=[pytest.mark.megatron, pytest.mark.slow])]
)
def test_the_layout_changes_nothing(deep, backend):
    model, samples = load_plain(deep), with_long_prompts(make_samples())
    batch = Batch.from_samples(samples)
    loads = plain_loads(model, samples)
    with start_workers(2, backend) as workers:
        for name, sizes in LAYOUTS.items():
            if (backend, name) == ("megatron", "tp2 on whole sequences"):  # which it refuses for experts
                continue
            site = Site(workers, layout_of(backend, **sizes))
            policy = make_policy(site, deep, Budget(30), gradient_checkpointing=True, router_bias_update_rate=0.5)
            metrics = policy.train(batch, PLAIN_LOSS, 0.0)
            moved = assert_follows(loads, policy, model.state_dict(), metrics, rate=0.5)
            # Each rank's own copy has moved, not only the one that is exported.
            after = load_plain(deep)
            after.load_state_dict(moved, strict=False)
            expected = plain_pass(after, samples, PLAIN_LOSS)[1]
            actual = policy.forward(batch, "logprobs")["logprobs"][batch["trained"]]
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6, msg=name)


@pytest.mark.megatron
@pytest.mark.slow
def test_the_rule_is_megatron_cores(alone, deep):
    from megatron.core.transformer.moe.moe_utils import get_updated_expert_bias

    model, samples = load_plain(deep), make_samples()
    policy = make_policy(alone, deep, router_bias_update_rate=RATE)
    policy.train(Batch.from_samples(samples), FULL_LOSS, 0.0)
    before = torch.stack(list(biases_in(model.state_dict()).values()))
    with patch("torch.distributed.all_reduce"):  # there is one rank
        expected = get_updated_expert_bias(torch.stack(plain_loads(model, samples)), before, RATE, "alone")
    assert torch.equal(torch.stack(list(biases_in(exported(policy)).values())), expected)


def save_minimax(folder):
    """Unlike the listed families, MiniMax-M2 creates its bias in the dtype that the model is built in."""
    sizes = CONFIGS["qwen3"] | {"num_hidden_layers": 1, "num_local_experts": 4, "num_experts_per_tok": 2}
    return save_family(folder, "minimax_m2", transformers.AutoConfig.for_model("minimax_m2", **sizes))


@pytest.mark.parametrize("family", ["deepseek_v3", "minimax_m2"])
def test_in_bf16_a_small_step_reaches_the_engine_the_checkpoint_and_the_export(toy, family_model, tmp_path, family):
    folder = family_model(family) if family in CONFIGS else save_minimax(tmp_path / "model")
    ((name, before),) = biases_in(load_plain(folder).state_dict()).items()
    options = [f"policy.model_name={folder}", "policy.router_bias_update_rate=1e-6", "policy.precision=bf16"]
    with nemo_rl.start(toy(*options, "grpo.max_num_steps=1", "data.val_dataset_name=null")) as run:
        for _ in run.steps():
            batch = run.add_advantages(run.sample(), run.estimator)
            run.log(run.policy.train(batch, run.loss))
            run.sync_weights()
            sampled_with = (
                run._workload.rollouts.generation.workers.workers[0]._instance._engine.weights()[name].clone()
            )
    saved = read_saved(tmp_path / "run/checkpoints/step_1/policy/weights", {name: before.shape})[name]
    assert ((saved - before).abs() / 1e-6).round().max() == 1
    assert torch.equal(sampled_with, saved)
    export = nemo_rl.export(tmp_path / "run", tmp_path / "export", "bf16")
    (in_the_export,) = biases_in(tensors_of(export)).values()
    assert torch.equal(in_the_export, saved)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "rm"])
def test_a_rehearsal_checks_the_biases(family_model, tmp_path, capsys, algorithm):
    overrides = [
        *stage_overrides(algorithm, tmp_path, family_model("deepseek_v3")),
        "policy.router_bias_update_rate=0.05",
    ]
    if algorithm == "ppo":
        overrides += ["ppo.critic.router_bias_update_rate=0.02", "ppo.kl_coeff=0.1"]
    assert main(["rehearse", algorithm, *overrides]) == 0
    said = "".join(capsys.readouterr())
    assert "policy's router bias: " in said and "resume: " in said
    assert ("critic's router bias: " in said) == (algorithm == "ppo")


def planned_rates(config):
    return {
        role.name: role.spec.router_bias_update_rate for role in make_plan(config, ModelConfigs(with_gpus=False)).roles
    }


def test_only_a_trained_model_that_asks_for_it_has_a_rate(stage, family_model):
    options = [f"policy.model_name={family_model('deepseek_v3')}", "ppo.kl_coeff=0.1"]
    assert planned_rates(stage("ppo", *options, ON)) == {"policy": RATE, "reference": 0, "critic": 0}
    by_type = "ppo.critic.router_bias_update_rate={default: 1, deepseek_v3: 0.5}"
    assert planned_rates(stage("ppo", *options, by_type)) == {"policy": 0, "reference": 0, "critic": 0.5}


@pytest.mark.parametrize(
    ("family", "option", "reason"),
    [
        ("qwen3_moe", "policy.lora.rank=2", "this qwen3_moe model has no router with a bias"),
        ("glm4_moe", "policy.frozen=['*.gate.*']", "policy.frozen matches every router's bias"),
        ("glm4_moe", "policy.router_bias_update_rate={deepseek_v3: 0.1}", "its rate for a glm4_moe model is 0"),
    ],
)
def test_the_plan_says_why_it_has_no_effect(stage, family_model, caplog, family, option, reason):
    assert planned_rates(stage("sft", f"policy.model_name={family_model(family)}", ON, option)) == {"policy": 0}
    assert f"policy.router_bias_update_rate has no effect: {reason}" in caplog.text


def test_the_plan_refuses_a_bias_that_it_cannot_keep(stage, family_model, tmp_path):
    with pytest.raises(UserError, match=r"router_bias_update_rate: .* policy\.lora\.rank to 0"):
        planned_rates(stage("sft", f"policy.model_name={family_model('glm4_moe')}", ON, "policy.lora.rank=2"))
    sizes = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2, vocab_size=64)
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": "ernie4_5_moe"}))
    with pytest.raises(UserError, match="e_score_correction_bias cannot be updated"):
        planned_rates(stage("sft", f"policy.model_name={tmp_path}", ON))
