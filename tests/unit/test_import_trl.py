"""TRL's configs and commands. `functional/test_imported_from_trl.py` compares with TRL itself."""

import pytest

from tests.support.importing import assert_options, attempt, imported, write

BASE = "model_name_or_path: my/qwen\ndataset_name: d\n"
RL = "num_processes=2 reward_funcs=[accuracy_reward]"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("choice", "theirs", "ours"),
    [
        ("sft-1.20", "", "sft.learning_rate=2.0e-5 sft.max_num_epochs=3 sft.weight_decay=0 sft.lr_schedule=linear"),
        ("sft-1.20", "", "sft.micro_batch_size=8 sft.gradient_accumulation_steps=1 policy.precision=bf16"),
        ("sft-1.20", "num_processes=4 gradient_accumulation_steps=2", "sft.global_batch_size=64"),
        ("sft-1.20", "max_steps=9 warmup_steps=0.1", "sft.max_num_epochs=null sft.warmup_ratio=0.1"),
        ("sft-1.20", "lr_scheduler_type=constant warmup_steps=5", "sft.warmup_steps=0"),
        ("sft-1.20", "eval_strategy=steps", "data.val_dataset_key=test sft.val_period=10 sft.val_at_start=false"),
        ("sft-1.20", "use_peft=true use_rslora=true", "policy.lora.alpha=128 policy.lora.dropout=0.05"),
        ("sft-1.20", "lora_r=8 model_revision=v2", "policy.lora.rank=0 policy.model_name=my/qwen@v2"),
        ("sft-0.18", "max_seq_length=99", "policy.max_seq_len=99 policy.precision=fp32"),
        (
            "sft-1.20",
            "datasets=[{path:a},{path:json,data_files:b.json,split:test}] test_split_size=0.1",
            "data.dataset_name=[a,b.json] data.dataset_key=[train,test] data.val_fraction=0.1",
        ),
        ("dpo-1.20", "use_peft=true label_smoothing=0.1", "policy.lora.dropout=0 dpo.label_smoothing=0"),
        ("dpo-0.28", "max_prompt_length=null label_smoothing=0.1", "dpo.label_smoothing=0.1"),
        ("kto-1.20", "", "data.shuffle=true kto.beta=0.1"),
        ("kto-1.9", "", "data.shuffle=false"),
        ("orpo-1.20", "beta=0.3", "dpo.preference_loss=orpo dpo.beta=0.3"),
        ("cpo-1.20", "loss_type=simpo", "dpo.preference_loss=simpo dpo.sft_loss_weight=1 dpo.simpo_gamma=0.5"),
        ("cpo-1.20", "label_smoothing=0.1", "dpo.preference_loss=cpo dpo.sft_loss_weight=1 dpo.label_smoothing=0.1"),
        ("dpo-0.28", "", "data.tokenization.max_prompt_length=512 data.tokenization.truncation_side=keep_end"),
        (
            "sft-1.20",
            "warmup_steps=5 weight_decay=0.1",
            "sft.warmup_counts_from_zero=true sft.decay_norms_and_biases=false",
        ),
        ("sft-1.20", "datasets=[{path:a,columns:[messages,chat_template_kwargs]}]", "data.ignore_columns=[tools]"),
        ("sft-1.20", "datasets=[{path:a}] test_split_size=500", "data.val_fraction=500"),
        ("sft-0.18", "system_prompt=Think.", "data.system_prompt=null"),
        (
            "sft-0.19",
            "packing=true attn_implementation=flash_attention_2 num_processes=2",
            "sft.batch_unit=packs sft.global_batch_size=16 sft.micro_batch_size=null",
        ),
        (
            "gkd-1.20",
            "teacher_model_name_or_path=big lmbda=0 beta=0",
            "algorithm=sft sft.teacher.model_name=big sft.teacher.divergence=forward_kl sft.train_on=last",
        ),
        ("reward-1.20", "", "rm.learning_rate=1.0e-4"),
        ("grpo-1.20", RL, "grpo.num_prompts_per_step=2 grpo.kl_coeff=0 grpo.corrects_for_the_sampler=false"),
        (
            "grpo-1.20",
            f"{RL} steps_per_generation=4 gradient_accumulation_steps=2 num_iterations=3 max_steps=60",
            "grpo.num_prompts_per_step=8 grpo.global_batch_size=32 grpo.num_epochs_per_step=3 grpo.max_num_steps=10",
        ),
        (
            "grpo-1.20",
            f"{RL} use_vllm=true beta=0.1 loss_type=dr_grpo scale_rewards=none",
            "grpo.importance_sampling.level=sequence grpo.importance_sampling.mode=mask grpo.importance_sampling.max=3 "
            "grpo.kl_weighting=old grpo.loss.aggregation=constant grpo.advantage.normalize=false",
        ),
        (
            "grpo-1.20",
            f"{RL} importance_sampling_level=sequence loss_type=grpo epsilon_high=0.3",
            "grpo.loss.name=gspo grpo.loss.aggregation=sequence_mean grpo.loss.clip_high=0.3",
        ),
        (
            "grpo-0.17",
            RL,
            "grpo.kl_coeff=0.04 generation.temperature=0.9 generation.top_k=50 generation.max_new_tokens=256 "
            "data.max_prompt_length=512 data.overlong_prompts=left grpo.kl_weighting=none",
        ),
        (
            "grpo-1.20",
            f"{RL} loss_type=luspo entropy_coef=0.01",
            "grpo.loss.aggregation=sequence_sum grpo.loss.penalty_aggregation=token_mean grpo.entropy_coeff=0.01",
        ),
        ("sft-1.20", "model_name_or_path=openai/gpt-oss-20b router_aux_loss_coef=0", "algorithm=sft"),
        ("sft-1.6", "model_name_or_path=openai/gpt-oss-20b", "algorithm=sft"),
        ("rloo-1.20", RL, "grpo.advantage.name=rloo grpo.loss.aggregation=sequence_sum grpo.kl_reward.coeff=0.05"),
        (
            "distillation-1.20",
            "num_processes=2 teacher_model_name_or_path=big beta=0.3",
            "distill.teacher.divergence=js distill.teacher.js_beta=0.3 distill.num_prompts_per_step=16",
        ),
    ],
    ids=lambda text: text[-20:],
)
def test_meanings(choice, theirs, ours):
    assert_options(imported(write("config.yaml", BASE), *theirs.split(), "--from", f"trl-{choice}"), ours)


@pytest.mark.parametrize(
    ("choice", "theirs", "message"),
    [
        ("1.20", "", "Add --from with one of trl-sft, trl-dpo"),
        ("1.20", "beta=0.1 max_length=9", "one of trl-dpo, trl-kto, trl-orpo, trl-cpo, trl-gkd."),
        ("sft-1.20", "packing=true", "num_processes=VALUE"),
        ("sft-1.20", "packing=true packing_strategy=bfd_split num_processes=1", "--accept=packing"),
        ("sft-0.18", "packing=true attn_implementation=flash_attention_2 num_processes=1", "wrapped splits rows"),
        ("sft-1.9", "packing=true num_processes=1", "without FlashAttention"),
        ("sft-1.20", "model_name_or_path=/elsewhere/qwen", "--accept=router_aux_loss_coef"),
        ("gkd-1.20", "teacher_model_name_or_path=big num_processes=1", "--accept=lmbda"),
        ("gkd-1.20", "teacher_model_name_or_path=big lmbda=0 seq_kd=true", "--accept=seq_kd"),
        ("sft-1.20", "num_train_epochs=1.5", "--accept=num_train_epochs"),
        ("sft-1.20", "model_name_or_path=openai/gpt-oss-20b", "--accept=router_aux_loss_coef"),
        ("dpo-1.20", "router_aux_loss_coef=0.1", "--accept=router_aux_loss_coef"),
        ("grpo-1.20", f"{RL} loss_type=dr_grpo beta=0.1 entropy_coef=0.01", "--accept=entropy_coef"),
        ("orpo-0.27", "", "--accept=max_prompt_length"),
        ("cpo-1.20", "loss_type=hinge", "--accept=loss_type"),
        ("grpo-1.20", "reward_funcs=[accuracy_reward]", "num_processes=VALUE"),
        ("grpo-1.20", "num_processes=1", "reward_funcs=[FILE.FUNCTION]"),
        ("rloo-1.20", f"{RL} num_iterations=2", "clips the ratio of a whole response"),
    ],
)
def test_what_would_be_another_experiment_is_refused(choice, theirs, message, capsys):
    assert attempt(write("config.yaml", BASE), *theirs.split(), "--from", f"trl-{choice}") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "algorithm"),
    [
        ("config.yaml", "desirable_weight: 2", "kto"),
        ("zephyr/dpo/full.yaml", "beta: 0.2", "dpo"),
        ("reward_config.yaml", "", "rm"),
        ("sft/config.yaml", "center_rewards_coefficient: 0.1", "rm"),
    ],
)
def test_the_trainer_is_told_by_its_keys_and_then_by_its_files_name(name, text, algorithm):
    assert imported(write(name, BASE + text), "--from", "trl-1.20").algorithm == algorithm


@pytest.mark.parametrize(
    "launcher",
    [
        "trl dpo --num_processes 4",
        "uv run trl dpo --accelerate_config four.yaml",
        "accelerate launch --config_file=four.yaml --main_process_port 1 trl/scripts/dpo.py",
        "torchrun --nproc_per_node 2 --nnodes 2 -m trl.scripts.dpo",
    ],
)
def test_a_command_with_flags(launcher):
    write("four.yaml", "distributed_type: FSDP\nnum_processes: 4")
    write("base.yaml", f"{BASE}learning_rate: 1e-3\nper_device_train_batch_size: 3")
    flags = "--learning_rate $RATE --use_peft --lora_target_modules q_proj k_proj --no_bf16 --eval_strategy no"
    script = write("run.sh", f"RATE=5e-6\n{launcher} --config base.yaml \\\n  {flags}")
    assert_options(
        imported(script, "--from", "trl-1.20"),
        "dpo.learning_rate=5.0e-6 dpo.global_batch_size=12 policy.lora.target_modules=[q_proj,k_proj] "
        "policy.precision=fp32 data.val_dataset_key=null",
    )


def test_a_script_of_the_users_may_do_more_than_its_flags_say(capsys):
    script = write("run.sh", "python train_sft.py --model_name_or_path my/qwen --dataset_name d")
    assert attempt(script) == 2
    assert "--accept=entry_point" in capsys.readouterr().err
    assert imported(script, "--accept=entry_point").algorithm == "sft"
