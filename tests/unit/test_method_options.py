"""Options of the RL methods that are refused, or have no effect, before anything loads."""

from pathlib import Path

import pytest
import torch

from nemo_rl import UserError, load_config
from nemo_rl.config.meaning import why_unused
from nemo_rl.config.schema import changed_keys
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.runtime.plan.notices import run_facts
from nemo_rl.runtime.plan.planning import make_objective
from tests.support.runs import RECIPES

TEACHER = "distill.teacher.model_name=t"


def load(algorithm, *overrides):
    return load_config(algorithm, None, ["policy.model_name=m", "data.dataset_name=d", *overrides])


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["grpo.advantage.name=gae"], "needs a critic"),
        (["ppo.advantage.name=rloo"], "would not read the critic"),
        (["grpo.advantage.name=RLO"], r"choose from grpo, .* Did you mean rloo\?"),
        (["grpo.num_generations_per_prompt=1"], "grpo compares the responses"),
        (["ppo.dynamic_sampling.mode=filter"], "dynamic_sampling compares the responses"),
        (["ppo.shaping.mask_equal_groups=true"], "mask_equal_groups compares the responses"),
        (["ppo.advantage={lam: 0.9, lam_by_length: 0.05}"], "not both"),
        (["grpo.dynamic_sampling={mode: filter, prompts_per_round: 3, max_rounds: 2}"], "cannot fill a step"),
        (["grpo.advantage.name=remax", "grpo.env.reward_scope=group"], "greedy response on its own"),
        (["grpo.loss.aggregation=constant"], "normalizer or generation.max_new_tokens"),
        (["grpo.loss.cov_min=6"], "must be below cov_max"),
        (["grpo.shaping.overlong_buffer=9", "generation.max_new_tokens=8"], "at least that"),
        (["grpo.shaping.mask_truncated=true", "generation.ignore_eos=true"], "every response is cut off"),
        (["grpo.fire.enabled=true", "generation.presence_penalty=1"], "would not count"),
        (["grpo.fire.enabled=true", "generation={backend: vllm, urls: ['http://127.0.0.1:1']}"], "at most 2"),
        (["grpo={kl_coeff: 1, kl_estimator: full}", "grpo.reference.cluster.workers_per_node=1"], "share the policy's"),
        (["grpo.kl_reward.estimator=k3+"], "grpo.kl_reward.estimator"),
        (["grpo.env={reward: math, rewards: {a: {weight: 2}}}"], "reward or rewards, not both"),
        (["grpo.env.rewards.a.wieght=2"], r"grpo.env.rewards.a.wieght: unknown key"),
        (["grpo.env.rewards.a.weight=much"], r"grpo.env.rewards.a.weight: .*number"),
        (["grpo.env.rewards={a: {reward: 'model:a'}, b: {reward: 'model:b'}}"], "one reward model"),
        (["grpo.env.rewards.a={reward: 'model:a', reward_scope: group}"], "is for a function"),
        (["grpo.env.reward=null"], "learns from a reward"),
        (["distill.max_num_steps=1"], "distill.teacher.model_name: this key is required"),
        ([TEACHER, "distill.dynamic_sampling.mode=filter"], "has no reward"),
        ([TEACHER, "distill.teacher={estimator: full, cluster: {workers_per_node: 1}}"], "share the policy's"),
    ],
)
def test_options_that_cannot_go_together_are_refused_with_the_reason(overrides, reason):
    with pytest.raises(UserError, match=reason):
        load(overrides[0].replace("=", ".").partition(".")[0], *overrides)


def unused(config):
    method, shapes = make_objective(config), {"policy": ClusterShape(1, 1, torch.device("cpu"))}
    size = config.rl.global_batch_size or config.rl.samples_per_step
    facts = run_facts(config, shapes, estimator=method.estimator, loss=method.loss, update_size=size)
    keys = [key for key in changed_keys(config) if key.startswith("grpo.")]
    return {key.removeprefix("grpo.") for key in keys if why_unused(key, config, facts)}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("advantage: {name: rloo, normalize: false, gamma: 0.9, max: 3}", {"advantage.normalize", "advantage.gamma"}),
        ("loss: {name: sapo, tau_pos: 2, max_ratio: 2}, clip_ratio: 0.1", {"loss.max_ratio", "clip_ratio"}),
        ("loss: {name: clip_cov, cov_min: 2, cov_kl_coeff: 1, clip_low: 0.1}", {"loss.cov_kl_coeff"}),
        ("loss: {name: kl_cov}, global_batch_size: null", {"loss.name"}),
        ("kl_estimator: k2, fire: {top_k: 3}, loss: {kwargs: {a: 1}}", {"kl_estimator", "fire.top_k", "loss.kwargs"}),
    ],
)
def test_options_that_the_chosen_parts_do_not_read(options, expected):
    assert unused(load("grpo", "grpo.global_batch_size=8", f"grpo={{{options}}}")) == expected


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_key_of_a_recipe_takes_effect(recipe):
    assert not unused(load_config("grpo", Path(__file__).parents[2] / f"examples/configs/{recipe}.yaml"))


def test_several_rewards_survive_a_saved_config_without_their_secrets(tmp_path):
    config = load("grpo", "grpo.env.rewards.a={weight: 2, data_source: x}", "grpo.env.reward_scale=3")
    (tmp_path / "saved.yaml").write_text(config.to_yaml())
    assert load_config("grpo", tmp_path / "saved.yaml").grpo.model_dump() == config.grpo.model_dump()
    assert config.grpo.shaping.scale == 3
    secrets = ["grpo.env.rewards.a.reward_kwargs.api_key=hunter2", "grpo.loss.kwargs.token=hunter2"]
    assert "hunter2" not in load("grpo", *secrets).to_yaml()
