"""`nemo-rl import` on verl's corrections, engines, asynchronous trainers and distillation."""

import asyncio
from operator import attrgetter
from pathlib import Path

import pytest
import yaml

from nemo_rl.compat.reading import read_recipe
from nemo_rl.compat.translation import translate
from nemo_rl.compat.verl.classes import with_experiment_name
from nemo_rl.compat.writing import changed_values
from nemo_rl.config.load import validate
from nemo_rl.config.schema import nested

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
CORRECTION, TEACHER = "algorithm.rollout_correction", "distillation.distillation_loss"
IN_THE_LOSS = f"{ACTOR}.policy_loss.rollout_correction"
RL = f"""algorithm.adv_estimator=grpo data.train_files=t.parquet actor_rollout_ref.model.path=m {ROLLOUT}.n=4 \\
  data.train_batch_size=64 {ACTOR}.ppo_mini_batch_size=16"""
DISTILL = (
    f"distillation.enabled=True distillation.teacher_models.teacher_model.model_path=t {TEACHER}.use_task_rewards=False"
)
COMMANDS = {
    "main": f"python -m verl.trainer.main_ppo {RL}",
    "one step": f"python -m verl.experimental.one_step_off_policy.main_ppo {RL}",
    "async": f"python -m verl.experimental.fully_async_policy.fully_async_main {RL} data.train_batch_size=0 "
    "rollout.total_rollout_steps=1300",
    "distill": f"python -m verl.trainer.main_ppo {RL} {ACTOR}.ppo_mini_batch_size=64 {DISTILL}",
    "sft": "torchrun --nproc_per_node=8 -m verl.trainer.sft_trainer data.train_files=t.parquet model.path=m",
}
SAMPLED = f"{TEACHER}.loss_mode=k1 {TEACHER}.use_policy_gradient=True"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def translated(command, overrides, library="verl-0.9.1"):
    Path("run.sh").write_text(f"{COMMANDS[command]} {overrides}")
    return translate(read_recipe(Path("run.sh"), [], {}, library))


def with_verdict(translation, kind):
    return {translation.spelling(key) for key, verdict in translation.verdicts.items() if verdict.kind == kind}


@pytest.mark.parametrize(
    ("command", "theirs", "ours"),
    [
        ("main", f"{ACTOR}.policy_loss.loss_mode=dppo_kl", "grpo.loss.divergence=kl grpo.loss.ratio_cap=3"),
        ("main", f"{ACTOR}.policy_loss.loss_mode=dppo_tv {ACTOR}.clip_ratio_c=20", "grpo.loss.ratio_cap=20"),
        (
            "main",
            f"{ACTOR}.policy_loss.loss_mode=geo_mean {ACTOR}.use_kl_loss=True",
            "grpo.loss.name=gmpo grpo.loss.aggregation=auto grpo.loss.penalty_aggregation=token_mean",
        ),
        ("main", f"{ROLLOUT}.n=1", "grpo.advantage.name=reinforce++ grpo.advantage.whiten=false"),
        (
            "main",
            "algorithm.adv_estimator=gdpo algorithm.gdpo_reward_keys=[a,b] algorithm.gdpo_reward_weights=[1,2]",
            "grpo.advantage.parts={a:1,b:2}",
        ),
        (
            "main",
            f"{CORRECTION}.rollout_rs=token_k1,seq_max_k2 {CORRECTION}.rollout_rs_threshold=0.8_2,2.5",
            "grpo.rejection.token_ratio=[0.5,1.25] grpo.rejection.max_kl={max_k2:2.5} grpo.rejection.drops=loss",
        ),
        (
            "main",
            f"{CORRECTION}.rollout_rs=seq_sum_k1 {CORRECTION}.rollout_rs_threshold=2 trainer.use_v1=False",
            "grpo.rejection.sequence_ratio=[0.5,2] grpo.rejection.drops=batch",
        ),
        (
            "main",
            f"{CORRECTION}.rollout_is=token {CORRECTION}.rollout_is_threshold=0.5_4.0",
            "grpo.importance_sampling.mode=mask grpo.importance_sampling.min=0.5 grpo.importance_sampling.max=4",
        ),
        (
            "main",
            f"{CORRECTION}.bypass_mode=True {CORRECTION}.rollout_is=token {CORRECTION}.rollout_rs=token_k2",
            "grpo.loss.anchor=sampler grpo.corrects_for_the_sampler=false grpo.rejection.is_on=false",
        ),
        (
            "main",
            f"{CORRECTION}.bypass_mode=True {ACTOR}.policy_loss.loss_mode=bypass_mode "
            f"{IN_THE_LOSS}.loss_type=reinforce {IN_THE_LOSS}.rollout_is=sequence",
            "grpo.loss.name=policy_gradient grpo.importance_sampling.numerator=current",
        ),
        (
            "main",
            f"model_engine=veomni {ACTOR}.veomni.expert_parallel_size=4 {ACTOR}.optim.lr_warmup_steps=5",
            "policy.dtensor_cfg.expert_parallel_size=4 grpo.lr_schedule=cosine grpo.warmup_steps=0",
        ),
        (
            "main",
            f"{ACTOR}.strategy=fsdp_turbo {ACTOR}.fsdp_config.turbo_config.distributed.expert_parallel_size=8",
            "policy.dtensor_cfg.expert_parallel_size=8",
        ),
        (
            "main",
            f"model_engine=megatron {ACTOR}.optim.betas=[0.8,0.9] "
            f"{ACTOR}.megatron.override_transformer_config.moe_aux_loss_coeff=0.01",
            "grpo.adam_betas=[0.9,0.999] policy.megatron_cfg.transformer_config_kwargs={}",
        ),
        ("main", "", "grpo.router_replay=false"),
        (
            "main",
            f"{ROLLOUT}.name=sglang "
            f"+{ROLLOUT}.engine_kwargs.sglang={{disable_radix_cache:True,enable_memory_saver:True}}",
            "generation.sglang_cfg.enable_prefix_caching=false generation.sglang_cfg.engine_kwargs={}",
        ),
        ("sft", "trainer.test_freq=after_each_epoch trainer.total_epochs=1", "sft.val_period=null"),
        ("main", f"model_engine=megatron {ACTOR}.megatron.router_replay.mode=R3", "grpo.router_replay=true"),
        ("main", f"{ACTOR}.veomni.router_replay.mode=R2 {ACTOR}.ppo_mini_batch_size=64", "grpo.router_replay=false"),
        ("main", "critic.megatron.router_replay.mode=R3", "grpo.router_replay=false"),
        ("one step", "", "grpo.max_staleness=1 grpo.loss.anchor=sampler"),
        (
            "async",
            f"async_training.require_batches=2 {ACTOR}.optim.lr_warmup_steps=12",
            "grpo.num_prompts_per_step=128 grpo.global_batch_size=64 grpo.max_num_steps=10 grpo.warmup_steps=3 "
            "grpo.max_staleness=0.1 grpo.loss.anchor=sampler generation.cluster.gpus_per_node=8",
        ),
        (
            "async",
            f"async_training.staleness_threshold=1.5 {CORRECTION}.bypass_mode=False {ACTOR}.use_rollout_log_probs=True",
            "grpo.max_staleness=1.5 grpo.loss.anchor=old grpo.corrects_for_the_sampler=false",
        ),
        (
            "distill",
            f"{SAMPLED} {TEACHER}.loss_max_clamp=10 {ACTOR}.use_kl_loss=True distillation.nnodes=2",
            "distill.teacher.estimator=k1 distill.teacher.clip=10 distill.kl_coeff=0 distill.env.has_a_reward=false "
            "distill.teacher.cluster.num_nodes=2",
        ),
        (
            "distill",
            f"{TEACHER}.loss_mode=forward_kl_topk {TEACHER}.use_task_rewards=True {TEACHER}.distillation_loss_coef=0.5",
            "distill.teacher.top_k=32 distill.teacher.other_tokens=drop distill.teacher.coeff=0.5 "
            "distill.env.has_a_reward=true",
        ),
        (
            "sft",
            "engine=megatron engine.tensor_model_parallel_size=2 optim=megatron optim.min_lr=1e-4",
            "policy.megatron_cfg.enabled=true policy.megatron_cfg.tensor_model_parallel_size=2 sft.min_lr_ratio=0.1",
        ),
        (
            "sft",
            "engine=automodel engine.ep_size=8 optim=automodel optim.weight_decay=0",
            "policy.dtensor_cfg.expert_parallel_size=8 sft.learning_rate=1.0e-5 sft.lr_schedule=cosine",
        ),
    ],
    ids=lambda value: value[-40:],
)
def test_what_a_recipe_means(command, theirs, ours):
    translation = translated(command, theirs)
    assert not (with_verdict(translation, "unsupported") or translation.missing)
    config = validate(translation.algorithm, nested(changed_values(translation)))
    for key, _, text in (setting.partition("=") for setting in ours.split()):
        found = attrgetter(key)(config)
        assert (list(found) if isinstance(found, tuple) else found) == yaml.safe_load(text.replace(":", ": ")), key


@pytest.mark.parametrize(
    ("command", "theirs", "key"),
    [
        (
            "main",
            "model_engine=megatron actor_rollout_ref.model.mtp.enable_train=True",
            "actor_rollout_ref.model.mtp.enable=True",
        ),
        ("main", f"{ACTOR}.engine.ep=8", f"actor@{ACTOR}=mlite_actor"),
        (
            "main",
            f"{CORRECTION}.rollout_rs_threshold=2 algorithm.adv_estimator=opo",
            f"{CORRECTION}.rollout_rs=token_k1",
        ),
        ("main", "algorithm.adv_estimator=optimal_token_baseline", f"{CORRECTION}.rollout_is=token"),
        ("async", f"{ACTOR}.ppo_epochs=2", "async_training.trigger_parameter_sync_step=2"),
        ("async", "async_training.partial_rollout=False", "async_training.staleness_threshold=1"),
        ("distill", "", f"{TEACHER}.loss_mode=k3"),
        ("distill", f"{SAMPLED} {ACTOR}.ppo_mini_batch_size=16", f"{TEACHER}.loss_mode=k1"),
    ],
    ids=lambda value: value[-40:],
)
def test_what_would_be_another_experiment_names_its_key(command, theirs, key):
    assert with_verdict(translated(command, f"{theirs} {key}"), "unsupported") == {key.partition("=")[0]}


def test_speed_features_are_replaced():
    mtp = "actor_rollout_ref.model.mtp"
    theirs = f"{mtp}.enable=True {mtp}.enable_train=True {mtp}.detach_encoder=True {ROLLOUT}.quantization=fp8"
    expected = {f"{mtp}.enable", f"{ROLLOUT}.quantization"}
    assert with_verdict(translated("async", theirs), "replaced") == expected


def test_gspo_s_aggregation_depends_on_the_release():
    Path(".git").mkdir()  # so that no pin above this folder gives the release
    gspo = f"{ACTOR}.policy_loss.loss_mode=gspo"
    assert translated("main", gspo).values["grpo.loss.aggregation"] == "token_mean"
    assert "grpo.loss.aggregation" not in translated("main", gspo, "verl-0.9.0").values
    assert "--from verl-0.9.0 or --from verl-0.9.1" in "".join(translated("main", gspo, "verl").missing.values())
    assert not translated("main", f"{gspo} {ACTOR}.loss_agg_mode=seq-mean-token-mean", "verl").missing


def test_the_gdpo_manager_tells_a_reward_the_run_s_name():
    Path("mine.py").write_text("def compute_score(solution_str, extra_info):\n    return [solution_str, extra_info]")
    theirs = "reward.reward_manager.name=gdpo reward.custom_reward_function.path=mine.py trainer.experiment_name=x"
    options = nested(translated("main", theirs).values)["grpo"]["env"]["reward_kwargs"]
    result = asyncio.run(with_experiment_name("source", "text", "truth", {"row": 1}, **options))
    assert result == ["text", {"row": 1, "experiment_name": "x"}]


@pytest.mark.parametrize(
    ("command", "more", "library", "filters"),
    [
        ("main", "", "verl-0.9.1", True),
        ("main", "trainer.use_v1=False", "verl-0.9.1", False),
        ("main", "", "verl-0.7", False),
        ("one step", "", "verl-0.9.1", False),
        ("async", "", "verl-0.9.1", False),
    ],
)
def test_groups_are_filtered_only_where_verl_filters_them(command, more, library, filters):
    keys = "algorithm.filter_groups.enable=True algorithm.filter_groups.metric=acc data.gen_batch_size=128"
    values = translated(command, f"{keys} {more}", library).values
    assert any("dynamic_sampling" in key for key in values) == filters
