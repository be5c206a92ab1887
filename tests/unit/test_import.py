"""`nemo-rl import`: from a recipe to the options that it means."""

import re
import shlex
from operator import attrgetter
from pathlib import Path

import pytest
import yaml

from nemo_rl import load_config
from nemo_rl.cli import main
from nemo_rl.compat.table import TABLES, load_table
from nemo_rl.config.run import ALGORITHMS
from nemo_rl.config.schema import options

ACTOR, ROLLOUT, ALGORITHM = "actor_rollout_ref.actor", "actor_rollout_ref.rollout", "trainer.algorithm"
VERL = f"""python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo data.train_files=t.parquet \\
  actor_rollout_ref.model.path=m {ROLLOUT}.n=4 data.train_batch_size=64 {ACTOR}.ppo_mini_batch_size=16 "$@"
"""
SKYRL = "uv run -m skyrl_train.entrypoints.main_base data.train_data=\"['t.parquet']\" $@"
NEMO = """
grpo: {num_prompts_per_step: 8, num_generations_per_prompt: 4, max_num_epochs: 1, normalize_rewards: true}
loss_fn: {reference_policy_kl_penalty: 0.01, ratio_clip_min: 0.2, ratio_clip_max: 0.2, token_level_loss: true}
policy:
  model_name: m
  max_total_sequence_length: 512
  train_global_batch_size: 16
  train_micro_batch_size: 2
  sequence_packing:
    enabled: true
    train_mb_tokens: ${mul:${policy.max_total_sequence_length}, ${..train_micro_batch_size}}
  optimizer: {name: torch.optim.AdamW, kwargs: {lr: 5e-6}}
  generation: {backend: vllm, max_new_tokens: "${policy.max_total_sequence_length}", temperature: 0.7}
data:
  max_input_seq_length: ${policy.max_total_sequence_length}
  train: {dataset_name: OpenMathInstruct-2}
"""
FILES = {"verl": ("run.sh", VERL), "skyrl": ("run.sh", SKYRL), "nemo": ("recipe.yaml", NEMO)}
MEGATRON = "policy.megatron_cfg"
OPD = "grpo.adv_estimator.name=opd on_policy_distillation.enabled=true"
TEACHERS = "on_policy_distillation.teacher_model_by_agent_name"
SCHEDULERS = "torch.optim.lr_scheduler"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def attempt(name, text, *arguments):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return main(["import", name, *arguments, "-o", "my config.yaml", "--force"])


def imported(name, text, *arguments):
    """By the command in the config's first line."""
    assert attempt(name, text, *arguments) == 0
    _, command, algorithm, flag, path = shlex.split(Path("my config.yaml").read_text().splitlines()[0])
    assert (command, flag) == ("nemo-rl", "--config")
    return load_config(algorithm, path)


@pytest.mark.parametrize(
    ("library", "theirs", "ours"),
    [
        ("verl", "", "grpo.num_prompts_per_step=64 grpo.global_batch_size=64 grpo.loss.name=dual_clip grpo.kl_coeff=0"),
        ("verl", "", "grpo.max_num_epochs=30 data.drop_last=true policy.max_seq_len=1024 logger.wandb.enabled=false"),
        ("verl", "", "data.overlong_prompts=error grpo.shuffle_updates=false checkpoint.keep_last=null"),
        ("verl", f"{ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_type=mse+", "grpo.kl_coeff=0.001 grpo.kl_estimator=k2+"),
        ("verl", f"{ACTOR}.kl_loss_coef=0.5 algorithm.kl_ctrl.kl_coef=0.5", "grpo.kl_coeff=0 grpo.kl_reward.coeff=0"),
        ("verl", "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive", "grpo.kl_reward.target=0.1"),
        ("verl", f"{ACTOR}.clip_ratio=0.3", "grpo.clip_ratio=0.2"),
        (
            "verl",
            f"{ACTOR}.clip_ratio=0.3 {ACTOR}.clip_ratio_low=null",
            "grpo.loss.clip_low=0.3 grpo.loss.clip_high=0.2",
        ),
        ("verl", f"{ACTOR}.policy_loss.loss_mode=cispo", "grpo.loss.min_ratio=0.8 grpo.loss.max_ratio=1.2"),
        (
            "verl",
            f"{ACTOR}.policy_loss.loss_mode=gspo {ACTOR}.loss_agg_mode=seq-mean-token-mean",
            "grpo.loss.name=gspo grpo.loss.aggregation=sequence_mean",
        ),
        (
            "verl",
            f"data.image_key=scan {ACTOR}.freeze_vision_tower=True",
            "data.image_key=scan policy.freeze_vision_tower=true",
        ),
        ("verl", f"{ACTOR}.optim.optimizer=AdamW8bit", "grpo.optimizer=adamw_8bit grpo.muon_scale=0.2"),
        ("verl", f"{ACTOR}.optim.optimizer=muon", "grpo.optimizer=muon grpo.muon_scale=1 grpo.muon_nesterov=false"),
        (
            "verl",
            f"{ACTOR}.optim.optimizer=muon {ACTOR}.optim.muon_match_adamw_update_rms=True "
            f"{ACTOR}.optim.betas=[0.6,0.9]",
            "grpo.muon_scale=0.5",
        ),
        ("nemo", "policy.optimizer.name=torchao.optim.AdamW8bit", "grpo.optimizer=adamw_8bit"),
        (
            "nemo",
            "policy.megatron_cfg={enabled:true,optimizer:{optimizer:dist_muon,muon_use_nesterov:true}}",
            "grpo.optimizer=muon grpo.muon_scale=1 grpo.muon_nesterov=true",
        ),
        ("verl", f"{ACTOR}.ppo_micro_batch_size=32", "grpo.micro_batch_size=4"),
        (
            "verl",
            f"{ACTOR}.use_dynamic_bsz=True {ACTOR}.ppo_micro_batch_size_per_gpu=2",
            "grpo.micro_batch_size=null policy.max_tokens_per_micro_batch=16384",
        ),
        (
            "verl",
            f"algorithm.adv_estimator=gae {ACTOR}.ppo_epochs=2 critic.optim.lr=2e-5 critic.model.path=c",
            "ppo.critic.global_batch_size=64 ppo.critic.num_epochs_per_step=2 ppo.value_learning_rate=2.0e-5",
        ),
        (
            "verl",
            f"--config-name=ppo_megatron_trainer {ACTOR}.megatron.pipeline_model_parallel_size=2",
            "policy.megatron_cfg.enabled=true policy.megatron_cfg.pipeline_model_parallel_size=2",
        ),
        ("verl", f"{ROLLOUT}.val_kwargs.temperature=0.6", "grpo.val_generation.temperature=0.6"),
        ("verl", f"{ROLLOUT}.top_p=0.9 algorithm.rollout_correction.rollout_is=token", "generation.top_p=0.9"),
        (
            "verl",
            f"{ACTOR}.router_replay.mode=R3 {ROLLOUT}.enable_rollout_routing_replay=True",
            "grpo.router_replay=true",
        ),
        ("skyrl", "trainer.policy.megatron_config.moe_enable_routing_replay=true", "grpo.router_replay=true"),
        ("verl", "algorithm.adv_estimator=gae trainer.critic_warmup=3", "ppo.critic_warmup=2"),
        ("verl", f"{ACTOR}.grad_clip=1 {ACTOR}.optim.clip_grad=0.5", "grpo.max_grad_norm=0.5"),
        ("verl", "custom_reward_function.path=null reward_model.reward_manager=batch", "grpo.env.reward_timeout=300"),
        ("skyrl", "generator.eval_sampling_params.top_p=0.9", "grpo.val_generation.temperature=0"),
        (
            "verl",
            f"trainer.val_only=True {ROLLOUT}.temperature=0.5 {ROLLOUT}.val_kwargs.n=4 data.val_files=v.parquet",
            "algorithm=eval eval.num_tests_per_prompt=4 generation.temperature=0",
        ),
        (
            "verl",
            "reward_model.reward_manager=dapo +reward_model.overlong_buffer={enable:True,len:100} "
            "algorithm.filter_groups.enable=True algorithm.filter_groups.metric=acc data.gen_batch_size=192",
            "grpo.shaping.overlong_buffer=100 grpo.dynamic_sampling.metric=acc grpo.prompts_per_round=192",
        ),
        (
            "verl",
            f"{ROLLOUT}.name=sglang +{ROLLOUT}.engine_kwargs.sglang.attention_backend=triton {ROLLOUT}.top_k=-1",
            "generation.sglang_cfg.engine_kwargs={attention_backend:\ttriton} generation.top_k=null",
        ),
        (
            "verl",
            f"'{ROLLOUT}.max_num_batched_tokens=${{data.max_prompt_length}}'",
            "generation.vllm_cfg.max_num_batched_tokens=512",
        ),
        (
            "skyrl",
            "",
            "grpo.global_batch_size=1280 grpo.kl_coeff=0 grpo.loss.name=ppo_clip cluster.gpus_per_node=4",
        ),
        (
            "skyrl",
            "generator.inference_engine.tensor_parallel_size=2 generator.gpu_memory_utilization=0.7 "
            "trainer.placement.policy_num_gpus_per_node=2",
            "generation.vllm_cfg.tensor_parallel_size=2 generation.vllm_cfg.gpu_memory_utilization=0.7",
        ),
        ("skyrl", "trainer.policy.optimizer_config.num_warmup_steps=40", "grpo.warmup_steps=10"),
        (
            "skyrl",
            f"{ALGORITHM}.loss_reduction=seq_mean_token_sum_norm {ALGORITHM}.policy_loss_type=kl_cov",
            "grpo.loss.normalizer=1536 grpo.loss.cov_fraction=0.2 grpo.loss.cov_kl_coeff=1",
        ),
        (
            "skyrl",
            "trainer.placement.colocate_all=false generator.num_inference_engines=4 trainer.fully_async.enabled=true",
            "generation.cluster.num_nodes=2 grpo.max_staleness=4 grpo.corrects_for_the_sampler=false",
        ),
        (
            "skyrl",
            "generator.max_turns=3 generator.max_input_length=4000 generator.use_conversation_multi_turn=false",
            "grpo.env.turn_format=continued grpo.env.max_input_length=4000 policy.max_seq_len=5024",
        ),
        ("skyrl", f"{ALGORITHM}.advantage_estimator=gae", "ppo.value_clip_ratio=0.2 ppo.value_learning_rate=5.0e-6"),
        ("nemo", "", "policy.max_tokens_per_micro_batch=1024 grpo.global_batch_size=16 grpo.kl_weighting=current"),
        ("nemo", "", "grpo.val_generation.temperature=0.7 data.val_fraction=0.05 generation.max_new_tokens=null"),
        (
            "nemo",
            "grpo.reward_scaling={enabled:true,source_min:0,source_max:1,target_min:-1,target_max:1}",
            "grpo.shaping.scale=2 grpo.shaping.shift=-1",
        ),
        (
            "nemo",
            "policy.generation.max_new_tokens=400 grpo.reward_shaping={enabled:true,overlong_buffer_length:50,"
            "overlong_buffer_penalty:1,max_response_length:350}",
            "grpo.shaping.overlong_buffer=100 grpo.shaping.overlong_penalty=2",
        ),
        (
            "nemo",
            f"'policy.scheduler=[{{name: {SCHEDULERS}.LinearLR, kwargs: {{start_factor: 0.1, total_iters: 10}}}}, "
            f"{{name: {SCHEDULERS}.CosineAnnealingLR, kwargs: {{T_max: 90, eta_min: 1e-6}}}}, {{milestones: [10]}}]'",
            "grpo.warmup_steps=10 grpo.warmup_start_ratio=0.1 grpo.lr_total_steps=100 grpo.min_lr_ratio=0.2",
        ),
        (
            "nemo",
            "cluster.num_nodes=4 cluster.gpus_per_node=8 "
            "policy.generation.colocated={enabled:false,resources:{num_nodes:1}}",
            "cluster.num_nodes=3 generation.cluster.gpus_per_node=8",
        ),
        (
            "nemo",
            "loss_fn={use_on_policy_kl_approximation:true,reference_policy_kl_type:k2}",
            "grpo.kl_weighting=sampler grpo.kl_estimator=k2 grpo.kl_clip=10",
        ),
        ("nemo", "loss_fn.use_kl_in_reward=true", "grpo.kl_coeff=0 grpo.kl_reward.coeff=0"),
        (
            "nemo",
            "loss_fn={force_on_policy_ratio:true,sequence_level_importance_ratios:true,token_level_loss:false}",
            "grpo.loss.name=policy_gradient grpo.loss.aggregation=sequence_mean",
        ),
        (
            "nemo",
            "loss_fn={use_importance_sampling_correction:true,truncated_importance_sampling_type:seq-mask-tis,"
            "truncated_importance_sampling_ratio:1.1,truncated_importance_sampling_ratio_min:0.9}",
            "grpo.importance_sampling.min=0 grpo.importance_sampling.max=485165195",
        ),
        ("nemo", "grpo.seq_logprob_error_threshold=2", "grpo.rejection.max_error=2 grpo.rejection.drops=batch"),
        (
            "nemo",
            "distillation={topk_logits_k:64,max_num_epochs:-1} teacher.model_name=t loss_fn.mixed_kl_weight=0.25",
            "distill.teacher.divergence=mixed_kl distill.teacher.forward_weight=0.25 distill.teacher.top_k=64 "
            "distill.teacher.other_tokens=renormalize distill.max_num_epochs=null",
        ),
        (
            "nemo",
            f"ppo.ppo_epochs=4 'policy.scheduler={{name: {SCHEDULERS}.LinearLR, kwargs: {{total_iters: 40}}}}'",
            "ppo.warmup_steps=10",
        ),
        ("nemo", "policy.generation.vllm_cfg.max_model_len=256", "policy.max_seq_len=256"),
        (
            "nemo",
            "cluster.gpus_per_node=4 policy.generation={backend:sglang,sglang_cfg:{tp_size:4},"
            "vllm_cfg:{tensor_parallel_size:2,gpu_memory_utilization:0.3}}",
            "generation.sglang_cfg.tensor_parallel_size=4 generation.sglang_cfg.gpu_memory_utilization=null",
        ),
        (
            "nemo",
            "cluster.gpus_per_node=8 policy.dtensor_cfg={expert_parallel_size:4,dp_replicate_size:2}",
            "policy.dtensor_cfg.expert_parallel_size=4 policy.dtensor_cfg.fsdp_size=4 grpo.router_replay=false",
        ),
        (
            "nemo",
            f"cluster.gpus_per_node=8 {MEGATRON}={{enabled:true,tensor_model_parallel_size:4,"
            "expert_model_parallel_size:8}",
            f"{MEGATRON}.tensor_model_parallel_size=4 {MEGATRON}.expert_model_parallel_size=2",
        ),
        (
            "nemo",
            f"ppo.seed=1 cluster.gpus_per_node=4 {MEGATRON}={{enabled:true,context_parallel_size:2}} "
            "value.megatron_cfg={enabled:true,tensor_model_parallel_size:4}",
            "ppo.critic.megatron_cfg.context_parallel_size=2 ppo.critic.megatron_cfg.tensor_model_parallel_size=1",
        ),
        (
            "nemo",
            f"policy.model_name=Qwen/Qwen3-8B {MEGATRON}={{enabled:true,freeze_moe_router:true,"
            "moe_router_load_balancing_type:aux_loss,moe_router_bias_update_rate:0.001}",
            f"policy.frozen=[] {MEGATRON}.transformer_config_kwargs={{}}",
        ),
        (
            "nemo",
            "policy.hf_config_overrides.rope_scaling={factor:4,original_max_position_embeddings:128}",
            "policy.hf_config_overrides={max_position_embeddings:\t512,"
            "rope_scaling:\t{factor:\t4,original_max_position_embeddings:\t128}}",
        ),
        (
            "nemo",
            "cluster={num_nodes:21,gpus_per_node:4} policy.generation.colocated={enabled:false,resources:{num_nodes:6}}"
            f" {MEGATRON}={{enabled:true,tensor_model_parallel_size:4,context_parallel_size:4}} "
            "env.nemo_gym.num_gpu_nodes=8",
            "cluster.num_nodes=8 generation.cluster.num_nodes=6",
        ),
        (
            "nemo",
            "checkpointing={enabled:true,save_period:8,ft_save_period:1,metric_name:train:total_reward/mean,"
            f"higher_is_better:true}} grpo.best_at_k_k=8 {MEGATRON}={{enabled:true,first_last_layers_bf16:true}}",
            "checkpoint.save_freq=8 checkpoint.best_metric=train/reward checkpoint.best_mode=null",
        ),
        (
            "nemo",
            "checkpointing={enabled:true,metric_name:val:accuracy,higher_is_better:true}",
            "checkpoint.best_metric=val/reward",
        ),
        (
            "nemo",
            "'data.train=[{dataset_name: OpenMathInstruct-2}, {dataset_name: DeepScaler}]' "
            "data.validation={dataset_name:AIME2024,repeat:16}",
            "data.val_fraction=[0.05,0] data.val_dataset_name=HuggingFaceH4/aime_2024 data.answer_key=null "
            "grpo.val_generation.num_generations_per_prompt=1",
        ),
        (
            "nemo",
            f"{OPD} {TEACHERS}={{a:t,b:t}} grpo={{advantage_clip_low:-20,advantage_clip_high:20}}",
            "distill.teacher.model_name=t distill.teacher.estimator=k1 distill.teacher.clip=20 "
            "distill.advantage.name=none distill.advantage.max=null distill.kl_coeff=0.01",
        ),
        (
            "nemo",
            f"{OPD} {TEACHERS}={{a:t,b:t}} teacher.model_name=u cluster={{num_nodes:7,gpus_per_node:8}} "
            "on_policy_distillation.non_colocated_teachers={enabled:true,default_teacher_cfg:{num_nodes:2}} "
            "policy.generation.colocated={enabled:false,resources:{num_nodes:1}}",
            "distill.teacher.model_name=u cluster.num_nodes=4",
        ),
        ("nemo", "async_rl.sampler={name:in_order,max_lookahead_versions:3}", "grpo.max_staleness=3"),
        ("nemo", "data.default.env_name=reward_model env.reward_model.model_name=r", "grpo.env.reward=model:r"),
        (
            "nemo",
            "data.default.env_name=math_multi_reward grpo.adv_estimator={name:gdpo,reward_weights:[3,2,1]}",
            "grpo.advantage.parts={correctness:\t3,format:\t2,integer:\t1} grpo.advantage.whiten_over=episodes",
        ),
    ],
    ids=lambda text: text[-30:],
)
def test_meanings(library, theirs, ours):
    name, text = FILES[library]
    config = (
        imported(name, text, *shlex.split(theirs))
        if library == "nemo"
        else imported(name, re.sub(r'"?\$@"?', theirs, text))
    )
    expected = {
        key: yaml.safe_load(value.replace("\t", " ")) for key, value in (pair.split("=") for pair in ours.split(" "))
    }
    assert {key: attrgetter(key)(config) for key in expected} == expected


def test_skyrls_defaults_are_those_of_the_scripts_release():
    text = SKYRL.replace("skyrl_train", "skyrl.train").replace("$@", "generator.inference_engine.backend=vllm")
    loss = imported("run.sh", text).grpo.loss
    assert (loss.name, loss.anchor, loss.aggregation) == ("dppo", "sampler", "prompt_mean")
    own = ["generator.eval_sampling_params.top_p=0.9", "generator.sampling_params.max_generate_length=2000"]
    validation = imported("run.sh", text, *own).grpo.val_generation
    assert (validation.temperature, validation.max_new_tokens) == (1, 1024)
    assert imported("run.sh", text, "--from", "skyrl-0.4").grpo.loss.name == "ppo_clip"


def test_dpos_false_friend_through_a_chain_of_files():
    Path("prompt.txt").write_text("Box {{it}}: {}")
    Path("base.yaml").write_text(
        "dpo: {reference_policy_kl_penalty: 0.05}\npolicy: {model_name: m}\ndata: {dataset_name: HelpSteer3, odd: 1}"
    )
    data = (
        "{_override_: true, dataset_name: BinaryPreferenceDataset, train_data_path: p.jsonl, prompt_file: prompt.txt}"
    )
    config = imported("recipe.yml", f"defaults: base.yaml\ndata: {data}")
    assert (config.dpo.beta, config.dpo.reference_policy_kl_penalty) == (0.05, 0)
    assert (config.data.dataset_name, config.data.prompt_template) == ("p.jsonl", "Box {{it}}: {prompt}")


def test_every_form_of_a_recipe_gives_the_same_config():
    overrides = VERL.replace("\\", "").split()[3:-1]
    as_yaml = {"defaults": ["ppo_trainer", "_self_"]} | {
        k: yaml.safe_load(v) for k, v in (o.split("=") for o in overrides)
    }
    expected = imported("run.sh", VERL)
    assert imported("run.sh", VERL.replace("\n", "\r\n").encode("utf-8-sig")) == expected
    assert imported("run.sh", "# a comment\r" + VERL.replace("\n", "\r")) == expected
    assert imported("overrides.txt", "# mine\n\n" + "\n".join(overrides)) == expected
    assert imported("overrides.yaml", yaml.safe_dump(overrides)) == expected
    assert imported("RUN.YAML", yaml.safe_dump(as_yaml)) == expected


def test_each_key_gets_a_verdict_and_an_unsupported_one_must_be_accepted(capsys):
    more = [f"{ACTOR}.fsdp_config.forward_prefetch=True", f"{ROLLOUT}.over_sample_rate=0.1", f"{ACTOR}.optim.lr_=1"]
    assert attempt("run.sh", VERL, *more, "--accept", f"{ROLLOUT}.over_sample_rate") == 2
    said = capsys.readouterr().err
    assert not Path("my config.yaml").exists()
    assert f"{ACTOR}.ppo_mini_batch_size -> grpo.global_batch_size=64" in said
    assert "forward_prefetch: it tunes FSDP1" in said.partition("Without effect")[2]
    assert f"the key is unknown; did you mean {ACTOR}.optim.lr?" in said.partition("Unsupported")[2]
    assert said.rstrip().endswith(f"--accept={ACTOR}.optim.lr_")
    imported("run.sh", VERL, *more, f"--accept={ROLLOUT}.over_sample_rate,{ACTOR}.optim.lr_")
    assert f"# Left out as unsupported: {ROLLOUT}.over_sample_rate" in Path("my config.yaml").read_text()


@pytest.mark.parametrize(
    ("key", "more"),
    [
        (f"{MEGATRON}.fp8_cfg.enabled=true", ""),
        (f"{MEGATRON}.mtp_num_layers=2", f"{MEGATRON}.mtp_detach_heads=true"),
        ("policy.draft.enabled=true", "policy.draft.loss_weight=1"),
        ("policy.generation.backend=trtllm", ""),
        ("policy.generation.vllm_cfg.precision=fp8", "policy.generation.vllm_cfg.is_mx=true"),
        ("policy.generation.vllm_cfg.expert_parallel_size=8", "policy.generation.vllm_cfg.tensor_parallel_size=1"),
        ("policy.generation.vllm_kwargs.speculative_config.num_speculative_tokens=3", ""),
    ],
    ids=range(7),
)
def test_a_speed_feature_is_replaced_and_leaves_the_experiment_as_it_is(key, more, capsys):
    name = key.partition("=")[0]
    expected = imported("recipe.yaml", NEMO, f"{MEGATRON}.enabled=true")
    assert "Replaced" not in capsys.readouterr().err
    assert imported("recipe.yaml", NEMO, f"{MEGATRON}.enabled=true", key, *more.split(), f"--accept={name}") == expected
    assert f"Replaced by an exact path (1):\n  {name}: " in capsys.readouterr().err
    assert f"# Replaced by an exact path: {name}\n" in Path("my config.yaml").read_text()


@pytest.mark.parametrize(
    ("base", "own", "passes"),
    [
        ("later: {speed: false, kind: none, list: [], limit: null}", "", True),
        ("later: {speed: false}", "later: {speed: true}", False),
        ("later: {speed: true}", "later: {speed: false}", False),  # it may be of something that is on here
        ("later: {speed: 0}", "", False),
        ("later: {enabled: false, size: 4}", "later: {deeper: {size: 8}}", True),
        ("later: {enabled: false, size: 4}", "later: {enabled: true}", False),
        ("env: {nemo_gym: {config_paths: [a]}}", "policy: {megatron_cfg: {enabled: false, later: 3}}", True),
        ("checkpointing: {enabled: false}", "checkpointing: {pretrained_checkpoint: {path: p}}", False),
        ("", "policy: {generation: {colocated: {enabled: false, later: 1}}}", False),
        ("checkpointing: {save_optimiser: false}", "", False),
    ],
    ids=range(10),
)
def test_an_unknown_key_passes_only_if_its_feature_is_off(base, own, passes, capsys):
    Path("base.yaml").write_text(NEMO + base)
    assert attempt("recipe.yaml", f"defaults: base.yaml\n{own}") == (0 if passes else 2)
    assert ("error: unsupported: " in capsys.readouterr().err) != passes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("policy.quant_cfg=NVFP4", "--accept=policy.quant_cfg"),
        (f"{MEGATRON}={{enabled:true,mtp_num_layers:1}}", f"--accept={MEGATRON}.mtp_num_layers"),
        (
            f"policy.model_name=zai-org/GLM-5 {MEGATRON}={{enabled:true,moe_router_bias_update_rate:0.1}} "
            f"{MEGATRON}.peft={{enabled:true,dim:8,alpha:8}}",
            "LoRA cannot change it",
        ),
        (
            f"policy.model_name=Qwen/Qwen3-30B-A3B {MEGATRON}={{enabled:true,moe_router_load_balancing_type:aux_loss}}",
            "moe_aux_loss_coeff",
        ),
        ("async_rl.sampler.name=windowed", "--accept=async_rl.sampler.name"),
        ("data.train.env_name=code_jaccard", "--accept=data.train.env_name"),
        ("loss_fn.use_kl_in_reward=true grpo.adv_estimator.name=reinforce_plus_plus", "use_kl_in_reward"),
        ("policy.model_name=/path/to/model", "Give it with policy.model_name=VALUE"),
        (f"{OPD} {TEACHERS}={{a:t,b:u}}", "this recipe has 2"),
        (f"{OPD} {TEACHERS}.a=/path/to/t", "Give it with teacher.model_name=VALUE"),
        (f"{OPD} {TEACHERS}.a=t grpo.advantage_clip_high=3", "--accept=grpo.advantage_clip_high"),
        (f"{OPD} {TEACHERS}.a=t policy.generation.top_p=0.9", "its own top_p"),
        ("policy.model_name=null", "Give it with policy.model_name=VALUE"),
        ("data.train={dataset_name:ResponseDataset,data_path:null}", "Give it with data.train.data_path=VALUE"),
        (
            "data.validation.dataset_name=ResponseDataset data.validation.data_path=/path/to/a.jsonl",
            "Give it with data.validation.data_path=VALUE",
        ),
        ("policy.train_global_batch_size=12", "must divide the 32 samples of a step"),
        (
            "cluster.gpus_per_node=4 policy.dtensor_cfg.tensor_parallel_size=3",
            "(from policy.dtensor_cfg.tensor_parallel_size)",
        ),
        (
            "cluster.gpus_per_node=4 policy.dtensor_cfg.expert_parallel_size=8",
            "(from policy.dtensor_cfg.expert_parallel_size)",
        ),
        (
            "cluster.gpus_per_node=4 policy.generation.vllm_cfg.tensor_parallel_size=8",
            "does not divide the 4 of cluster",
        ),
        ("policy.generation.vllm_kwargs.quantization=awq", "(from policy.generation.vllm_kwargs.quantization)"),
        (
            f"{MEGATRON}={{enabled:true,model_overrides:{{num_layers:2}}}}",
            f"(from {MEGATRON}.model_overrides.num_layers)",
        ),
    ],
    ids=lambda text: text[-30:],
)
def test_another_experiment_or_a_config_that_a_launch_refuses_is_not_written(arguments, message, capsys):
    assert attempt("recipe.yaml", NEMO, *arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert not Path("my config.yaml").exists()


def test_a_command_substitution_is_not_run_and_its_value_is_asked_for(capsys):
    text = "LR=$(touch ran; echo 1)\nN=`touch ran`\n" + VERL.replace('"$@"', f"{ACTOR}.optim.lr=$LR data.use_shm=$N")
    assert attempt("run.sh", text) == 2
    assert (
        f"{ACTOR}.optim.lr needs `$(touch ran; echo 1)` on line 1, and nothing is run. Give it with --set LR="
        in capsys.readouterr().err
    )
    assert imported("run.sh", text, "--set", "LR=0.5").grpo.learning_rate == 0.5
    assert imported("run.sh", text, f"{ACTOR}.optim.lr=0.25").grpo.learning_rate == 0.25
    assert not Path("ran").exists()


def test_what_hangs_on_a_command_is_not_guessed(capsys):
    text = "if nvidia-smi; then N=8; else N=2; fi\n" + VERL.replace(".n=4", ".n=$N")
    assert attempt("run.sh", text) == 2
    assert "--set N=VALUE" in capsys.readouterr().err


def test_a_sourced_file_that_is_missing_must_be_accepted(capsys):
    text = "source venv/bin/activate\n[ -f $D/my.sh ] && . $D/my.sh\nsource sizes.sh\n" + VERL
    assert attempt("run.sh", text) == 2
    assert capsys.readouterr().err.rstrip().endswith("--accept=source:sizes.sh")
    assert imported("run.sh", text, "--accept=source:sizes.sh") == imported("run.sh", VERL)


def test_secrets_stay_out_and_text_stays_text(capsys, monkeypatch):
    monkeypatch.setenv("REWARD_KWARGS_API_KEY", "from the environment")
    monkeypatch.setenv("REWARD_KWARGS_URL", "u")
    kwargs = (
        r'+custom_reward_function.reward_kwargs={api_key:hunter2,url:"http://me:hunter2@host",size:"1e5",form:"\${x}"}'
    )
    config = imported("run.sh", VERL, "custom_reward_function.path=r.py", kwargs.replace('"', "'"))
    assert config.grpo.env.reward_kwargs == {
        "api_key": "from the environment",
        "url": "u",
        "size": "1e5",
        "form": "${x}",
    }
    assert "hunter2" not in Path("my config.yaml").read_text() + capsys.readouterr().err


def test_what_a_script_reads_from_the_environment_is_written_as_its_variable(capsys, monkeypatch):
    monkeypatch.setenv("JUDGE_HOST", "judge-7.internal")
    setting = "+custom_reward_function.reward_kwargs.url=http://$JUDGE_HOST/v1"
    script = VERL.replace("main_ppo", f"main_ppo custom_reward_function.path=r.py {setting}")
    assert imported("run.sh", script).grpo.env.reward_kwargs == {"url": "http://judge-7.internal/v1"}
    written = Path("my config.yaml").read_text()
    assert "http://${oc.env:JUDGE_HOST}/v1" in written
    assert "judge-7" not in written + capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([f"{ROLLOUT}.n=1", "algorithm.adv_estimator=opo"], f"needs at least 2 (from {ROLLOUT}.n)"),
        ([f"{ROLLOUT}.n=many"], f"{ROLLOUT}.n"),
        ([f"{ACTOR}.optim.lr=fast"], f"(from {ACTOR}.optim.lr)"),
        (["data.max_prompt_length=[1]"], "data.max_prompt_length"),
        (["algorithm.adv_estimator=mine"], "'mine' is none of gae, grpo"),
        (["actor_rollout_ref.model.override_config.attention_dropout=0.1"], "dropout"),
        (["custom_reward_function.path=theirs.py"], "theirs.py imports verl.utils; docs/from_verl.md#rewards"),
        (["data.sampler={class_path:theirs.py,class_name:S}"], "docs/from_verl.md#samplers"),
        (["data.custom_cls={path:theirs.py,name:S}"], "docs/from_verl.md#data-sets"),
        (["data.max_lenght=1"], "data.max_lenght: the key is unknown"),
        (["--accept", "data.shuffle"], "is no unsupported key"),
        (
            [f"{ROLLOUT}.name=sglang", f"{ROLLOUT}.top_p=0.9", "algorithm.rollout_correction.rollout_is=token"],
            f"--accept={ROLLOUT}.top_p",
        ),
        ([f"{ACTOR}.use_kl_loss=no"], "must be true or false"),
        (["--from", "axolotl"], "choose from verl"),
    ],
)
def test_a_mistake_is_named(arguments, message, capsys):
    Path("theirs.py").write_text("open('ran', 'w')\nfrom verl.utils import reward_score")
    assert attempt("run.sh", VERL, *arguments) == 2
    assert message in capsys.readouterr().err
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 2**20 + "\n", "over 1 MiB"),
        ("defaults: recipe.yaml", "inherits from itself"),
        ("defaults: [a0.yaml, a0.yaml]", "over 64 files"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(30)),
            "not valid YAML",
        ),
        (NEMO + "a0: x\n" + "".join(f"a{i + 1}: ${{a{i}}}${{a{i}}}\n" for i in range(40)), "references"),
        ("colour: red", "no key of"),
    ],
    ids=range(6),
)
def test_a_file_past_a_limit_is_refused(text, message, capsys):
    for index in range(30):
        Path(f"a{index}.yaml").write_text(f"defaults: [a{index + 1}.yaml, a{index + 1}.yaml]" * (index < 29))
    assert attempt("recipe.yaml", text) == 2
    assert message in capsys.readouterr().err


def test_no_file_is_lost():
    Path("run.sh").write_text(VERL)
    Path("mine.yaml").write_text("seed: 1")
    assert main(["import", "run.sh", "-o", "mine.yaml"]) == main(["import", "run.sh", "-o", "run.sh", "--force"]) == 2
    assert (Path("mine.yaml").read_text(), Path("run.sh").read_text()) == ("seed: 1", VERL)


@pytest.mark.parametrize("name", TABLES)
def test_a_table_names_only_our_keys_and_its_own_rules(name):
    table, keys = load_table(name), [f"{key}." for key, _ in options()]
    for row in table.rows.values():
        assert not row.rule or callable(table.rule(row.rule))
        assert row.note or row.kind == "translated"
        for target in map(row.placed, row.to.replace("ENGINE", "generation.vllm_cfg").split()):
            ours = [f"{target.replace('ALGO', algorithm)}." for algorithm in ALGORITHMS]
            assert any(own.startswith(key) or key.startswith(own) for own in ours for key in keys), row


@pytest.fixture
def references(public_data):
    """The three libraries' own lists of options."""
    if not (folder := public_data.parent / "reference").is_dir():
        pytest.skip("the libraries' documents are not beside the data sets")
    return folder


@pytest.mark.parametrize(("name", "file"), [("verl", "verl-parameters.md"), ("skyrl", "skyrl-configuration.md")])
def test_every_documented_key_has_a_verdict(references, name, file):
    cells = re.findall(r"(?m)^\|([^|]+)\|", (references / file).read_text())
    keys = {key.replace("*", "n") for cell in cells for key in re.findall(r"`(\S+\.\S+)`", cell)}
    table = load_table(name)
    within = {key: [own for own in table.rows if own.startswith(f"{table.spelled(key)}.")] for key in keys}  # a section
    rows = {key: table.row([*within[key], table.spelled(key)][0]) for key in keys}
    assert len(keys) > 150 and not [key for key, row in rows.items() if not row or row.key == "data.*"]
    assert sum(row.kind == "unsupported" for row in rows.values()) < 0.03 * len(keys)


def test_every_documented_native_config_loads(references):
    text = (references / "nemo-rl-configuration.md").read_text()
    blocks = re.findall(r"(?s)```yaml\n(.*?)```", text)
    assert len(blocks) > 25
    for block in blocks:
        Path("block.yaml").write_text(block)
        algorithm = next((name for name in ALGORITHMS if name in yaml.safe_load(block)), "grpo")
        assert main(["config", algorithm, "--config", "block.yaml", "policy.model_name=m", "data.dataset_name=d"]) == 0
    arguments = shlex.split(re.search(r"(?s)run_sft\.py(.*?)```", text)[1].replace("\\", ""))
    arguments[1] = str(Path(__file__).parents[2] / arguments[1])
    assert main(["config", "sft", *arguments]) == 0


def test_a_recipe_is_checked_against_its_models_family(tiny_model, capsys):
    megatron = ["--config-name=ppo_megatron_trainer", f"{ACTOR}.megatron.pipeline_model_parallel_size=2"]
    llama, mamba = (f"actor_rollout_ref.model.path={tiny_model(family)}" for family in ("llama", "mamba"))
    lengths = ["data.max_prompt_length=32", "data.max_response_length=32"]
    script = VERL.replace('"$@"', " ".join([*megatron, *lengths, '"$@"']))
    assert imported("run.sh", script, llama).policy.megatron_cfg.enabled
    assert "of the family Llama" in capsys.readouterr().err

    one_stage = f"{ACTOR}.megatron.pipeline_model_parallel_size=1"
    assert not imported("run.sh", script, mamba, one_stage).policy.megatron_cfg.enabled
    assert "Megatron does not train mamba models" in capsys.readouterr().err.partition("Replaced by an exact path")[2]

    Path("t5").mkdir()
    Path("t5/config.json").write_text('{"model_type": "t5"}')
    assert attempt("run.sh", script, "actor_rollout_ref.model.path=t5") == 2
    assert "t5 model" in capsys.readouterr().err
