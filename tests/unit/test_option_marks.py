"""What the marks on the options' fields give: warnings, the check on resuming, the help, and hints for a wrong key."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest

from nemo_rl import UserError, load_config
from nemo_rl.config.facts import RunFacts, Workers
from nemo_rl.config.ignored import IGNORED_KEYS
from nemo_rl.config.meaning import changes_the_result, common_options, unused_options, why_unused
from nemo_rl.config.run import ALGORITHMS
from nemo_rl.config.schema import options

ONE_CPU = RunFacts({"policy": Workers(1, 1, on_gpus=False)}, in_process=True)
TWO_GPUS = RunFacts({"policy": Workers(1, 2, on_gpus=True)})


def load(algorithm, *overrides):
    required = ["policy.model_name=m", "data.dataset_name=d"]
    if algorithm == "distill":
        required.append("distill.teacher.model_name=t")
    return load_config(algorithm, None, [*required, *overrides])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_option_can_be_asked_about_in_every_algorithm(algorithm):
    config = load(algorithm)
    for facts in (ONE_CPU, TWO_GPUS):
        unused = {key: answer for key, _ in options() if (answer := why_unused(key, config, facts))}
        assert IGNORED_KEYS.keys() <= unused.keys()
        assert "policy.model_name" not in unused
        assert not any("{" in reason for _, reason in unused.values())


def test_a_section_that_is_off_gets_one_warning_which_names_its_switch():
    config = load("ppo", "ppo.critic.lora={alpha: 2, dropout: 0.1}", "policy.lora={rank: 4, alpha: 2}")
    assert unused_options(config, ONE_CPU) == [("ppo.critic.lora", "ppo.critic.lora.rank is 0")]


@pytest.mark.parametrize(
    ("algorithm", "override", "unused_with", "used_with"),
    [
        ("grpo", "generation.vllm_cfg.seed=1", {"engine": "sglang"}, {"engine": "vllm"}),
        ("grpo", "grpo.clip_ratio=0.1", {"update_size": 256}, {"update_size": 128}),
        ("grpo", "grpo.shuffle_updates=false", {"update_size": 256}, {"update_size": 128}),
        ("grpo", "grpo.reference.refresh=epoch", {"total_steps": 4}, {"total_steps": 5}),
        ("sft", "data.media.fetch_urls=true", {"is_vision_model": False}, {"is_vision_model": True}),
        ("sft", "policy.offload.optimizer=true", {"workers": ONE_CPU.workers}, {}),
        (
            "ppo",
            "ppo.critic.offload.parameters=true",
            {"workers": TWO_GPUS.workers | {"critic": Workers(1, 1, True)}},
            {},
        ),
    ],
)
def test_the_facts_of_a_run_decide(algorithm, override, unused_with, used_with):
    config, facts = load(algorithm, override), replace(TWO_GPUS, holds_a_reference=True, steps_per_epoch=4)
    (unused,) = unused_options(config, replace(facts, **unused_with))
    assert override.startswith(unused.key)
    assert not unused_options(config, replace(facts, **used_with))


@pytest.mark.parametrize(
    ("free", "compared"),
    [
        ("ppo.global_batch_size", "ppo.critic.global_batch_size"),
        ("distill.val_generation.temperature", "generation.temperature"),
        ("grpo.env.rewards.a.num_workers", "grpo.env.rewards.a.weight"),
        ("policy.hf_config_overrides.attn_implementation", "policy.hf_config_overrides.rope_theta"),
        (
            "policy.megatron_cfg.transformer_config_kwargs.recompute_granularity",
            "policy.megatron_cfg.transformer_config_kwargs.hidden_dropout",
        ),
        # A user's argument is compared although one of our own options has its name.
        ("grpo.env.max_calls_per_minute", "grpo.env.reward_kwargs.max_calls_per_minute"),
    ],
)
def test_what_may_change_on_resuming(free, compared):
    assert not changes_the_result(free)
    assert changes_the_result(compared)


def test_help_lists_the_common_keys_of_its_algorithm_without_importing_torch():
    program = "import sys; sys.modules['torch'] = None; from nemo_rl.cli import main; main(['sft', '--help'])"
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    keys = re.findall(r"^  ([\w.]+)=(?!value)", printed, re.MULTILINE)
    assert keys[0] == "policy.model_name"
    assert "sft.learning_rate=0.0001" in printed
    assert not any(key.startswith(("dpo.", "grpo.", "generation.")) for key in keys)


@pytest.mark.parametrize(
    ("algorithm", "key"), [("dpo", "dpo.beta"), ("distill", "distill.teacher.model_name"), ("eval", "eval.env.reward")]
)
def test_each_algorithm_has_common_keys_of_its_own(algorithm, key):
    assert key in dict(common_options(algorithm))


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("policy.lora.rnak", "policy.lora.rank"),
        ("grpo.learning-rate", "grpo.learning_rate"),
        ("policy.hf_config_override.rope_theta", "policy.hf_config_overrides"),
        ("grpo.reward", "grpo.env.reward"),
        ("grpo.temperature", "generation.temperature"),
        ("grpo.env.rewards.a.colour", None),
        ("policy.model", "policy.model_name"),
        ("grpo.batch_size", "grpo.micro_batch_size or grpo.global_batch_size"),
        ("policy.load_in_4bit", "policy.lora.load_in_4bit"),
        ("grpo.optimiser", "grpo.optimizer"),
        ("generation.num_beams", None),
        ("checkpoint.push_to_hub", None),
        ("grpo.enabled", None),
    ],
)
def test_a_key_is_suggested_only_if_it_is_close(key, hint):
    with pytest.raises(UserError, match="unknown key") as refusal:
        load("grpo", f"{key}=1")
    suggested = str(refusal.value).partition("did you mean ")[2].removesuffix("?")
    assert sorted(suggested.split(" or ")) == sorted((hint or "").split(" or "))
