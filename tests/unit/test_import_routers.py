"""What each library's trainer does to a router's bias and to draft heads, as the importer translates it."""

import pytest
import transformers

from nemo_rl.models.experts.balancing import rate_for
from tests.support.importing import attempt, imported, write

VERL = """python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo data.train_files=t.parquet \\
  data.train_batch_size=8 \\
  actor_rollout_ref.rollout.n=2 actor_rollout_ref.actor.ppo_mini_batch_size=4 actor_rollout_ref.model.path=MODEL"""
RECIPES = {
    "verl": ("run.sh", f"{VERL} model_engine=megatron", "verl-0.9.1"),
    "verl on FSDP": ("run.sh", VERL, "verl-0.9.1"),
    "verl on Automodel": (
        "run.sh",
        "torchrun -m verl.trainer.sft_trainer data.train_files=t.parquet model.path=MODEL engine=automodel",
        "verl-sft-0.9.1",
    ),
    "skyrl": (
        "run.sh",
        "python -m skyrl.train.entrypoints.main_base data.train_data=[t.parquet] trainer.strategy=megatron "
        "trainer.policy.model.path=MODEL",
        "skyrl-0.3",
    ),
    "nemo": (
        "run.yaml",
        "sft: {max_num_steps: 1}\npolicy: {model_name: MODEL, megatron_cfg: {enabled: true}}\n"
        "data: {train: {dataset_name: squad}}",
        "nemo-rl",
    ),
    "nemo on Automodel": (
        "run.yaml",
        "sft: {max_num_steps: 1}\npolicy: {model_name: MODEL, dtensor_cfg: {enabled: true, _v2: true}}\n"
        "data: {train: {dataset_name: squad}}",
        "nemo-rl",
    ),
}
MOONLIGHT = "moonshotai/Moonlight-16B-A3B"
VERL_SETTING = "actor_rollout_ref.actor.megatron.override_transformer_config"
SKYRL_SECTION = "trainer.policy.megatron_config"
NEMO_SECTION = "policy.megatron_cfg"
MTP = "actor_rollout_ref.model.mtp"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def arguments(library, model, overrides):
    name, text, release = RECIPES[library]
    return write(name, text.replace("MODEL", model)), *overrides.split(), f"--from={release}"


@pytest.mark.parametrize(
    ("library", "model", "overrides", "rate"),
    [
        ("verl", MOONLIGHT, "", 0.001),
        ("verl", "deepseek-ai/DeepSeek-V4-Flash", "", 0.001),
        ("verl", "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B", "", 0),
        ("verl", "/models/m", f"{VERL_SETTING}.moe_router_bias_update_rate=0", 0),
        ("verl on FSDP", MOONLIGHT, f"{VERL_SETTING}.moe_router_bias_update_rate=0.1", 0),
        ("verl on Automodel", MOONLIGHT, "", 0.001),
        ("skyrl", "zai-org/GLM-5", "", 0.001),
        ("skyrl", "zai-org/GLM-4.7-Flash", f"{SKYRL_SECTION}.moe_router_enable_expert_bias=true", 0),
        ("skyrl", "zai-org/GLM-4.5", f"{SKYRL_SECTION}.transformer_config_kwargs.moe_router_bias_update_rate=0.1", 0.1),
        ("nemo", "/models/m", f"{NEMO_SECTION}.moe_router_bias_update_rate=0.1", 0.1),
        ("nemo on Automodel", MOONLIGHT, "", 0.001),
        ("nemo on Automodel", MOONLIGHT, "policy.dtensor_cfg.automodel_kwargs.force_hf=true", 0),
        ("nemo on Automodel", "moonshotai/Kimi-K2-Instruct", "", 0.001),
        ("nemo on Automodel", "moonshotai/Kimi-K2.5", "", 0),
        ("verl", "moonshotai/Kimi-K2.5", "", 0.001),
        ("nemo on Automodel", "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "", 0),
    ],
)
def test_the_rate_is_the_recipes_or_its_trainers(library, model, overrides, rate):
    assert imported(*arguments(library, model, overrides)).policy.router_bias_update_rate == rate


def test_a_path_gets_the_rate_of_whichever_model_it_holds(family_model):
    rates = imported(*arguments("verl", "/models/qwen", "")).policy.router_bias_update_rate
    assert (rates["default"], rates["glm4_moe"]) == (0.001, 0)
    for family, rate in [("deepseek_v3", 0.001), ("glm4_moe", 0), ("qwen3_moe", 0)]:
        lengths = "data.max_prompt_length=16 data.max_response_length=16"
        assert imported(*arguments("verl", family_model(family), lengths)).policy.router_bias_update_rate == rate


def test_a_path_to_kimi_k25_does_not_get_its_language_models_rate():
    rates = imported(*arguments("nemo on Automodel", "/models/m", "")).policy.router_bias_update_rate
    config = transformers.AutoConfig.for_model("kimi_k25")
    assert (rate_for(config, rates), rate_for(config.text_config, rates)) == (0, 0.001)


@pytest.mark.parametrize(
    ("library", "model", "overrides", "key"),
    [
        ("verl", MOONLIGHT, "actor_rollout_ref.model.lora.rank=8", f"{VERL_SETTING}.moe_router_bias_update_rate"),
        ("verl", "/models/m", "KEY=false", f"{VERL_SETTING}.moe_router_enable_expert_bias"),
        ("skyrl", MOONLIGHT, "KEY=false", f"{SKYRL_SECTION}.moe_router_enable_expert_bias"),
        ("skyrl", "Qwen/Qwen3-30B-A3B", "KEY=true", f"{SKYRL_SECTION}.moe_router_enable_expert_bias"),
        ("verl", "/models/m", "KEY=R2", "actor_rollout_ref.actor.megatron.router_replay.mode"),
        ("verl", "/models/m", f"KEY=true {MTP}.enable_train=true", f"{MTP}.enable"),
        ("nemo", "deepseek-ai/DeepSeek-V3", "", f"{NEMO_SECTION}.mtp_num_layers"),
    ],
)
def test_another_experiment_must_be_accepted(capsys, library, model, overrides, key):
    words = arguments(library, model, overrides.replace("KEY", key))
    assert attempt(*words) == 2
    assert f"--accept={key}\n" in capsys.readouterr().err
    assert attempt(*words, f"--accept={key}") == 0


@pytest.mark.parametrize(
    ("library", "overrides"),
    [
        ("verl", f"{MTP}.enable=true {MTP}.enable_train=true {MTP}.mtp_loss_scaling_factor=0"),
        ("nemo", f"{NEMO_SECTION}.mtp_loss_scaling_factor=0"),
    ],
)
def test_heads_without_a_loss_are_replaced(capsys, library, overrides):
    assert attempt(*arguments(library, "deepseek-ai/DeepSeek-V3", overrides)) == 0
    assert "stay as loaded" in capsys.readouterr().err
