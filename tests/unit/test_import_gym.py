"""NeMo RL's recipes whose episodes NeMo Gym plays."""

import pytest

from tests.unit.test_import import NEMO, attempt, folder, imported  # noqa: F401

GYM = NEMO.replace("OpenMathInstruct-2}", "NemoGymDataset, data_path: rows.jsonl, env_name: nemo_gym}")
GYM += """
env:
  should_use_nemo_gym: true
  nemo_gym:
    config_paths: [my.yaml]
    use_absolute_ip: true
    thinking_tags: [<think>, </think>]
    judge: {responses_api_models: {local_vllm_model: {model: null, size: "${grpo.num_generations_per_prompt}"}}}
"""
SERVED = "policy.generation.vllm_cfg.http_server_serving_chat_kwargs"


def test_gym_gets_its_own_settings_and_the_chat_is_the_one_that_was_served():
    own = ["policy.tokenizer={chat_template:null,chat_template_kwargs:{a:1}}", "policy.generation.stop_strings=[x]"]
    config = imported("recipe.yaml", GYM, *own, f"{SERVED}.default_chat_template_kwargs.enable_thinking=true")
    judge = {"responses_api_models": {"local_vllm_model": {"model": None, "size": 4}}}
    assert config.env.nemo_gym.config == {"config_paths": ["my.yaml"], "judge": judge}
    assert (config.env.name, config.env.reward, config.env.turn_format) == ("nemo_gym", None, "appended")
    assert (config.policy.chat_template, config.policy.chat_template_kwargs) == (None, {"enable_thinking": True})
    assert config.data.dataset_name == "rows.jsonl" and not config.generation.stop_strings


def test_the_penalties_become_shaping():
    penalties = "{penalize_empty_final_answer:true,penalize_malformed_think_tag:true,penalize_unwanted_tokens:true}"
    own = [f"reward_penalties={penalties}", "reward_penalties.token_ids.unwanted=[2]"]
    own += ["grpo.malformed_thinking_advantage=-3", "grpo.invalid_tool_call_advantage=-5"]
    shaping = imported(
        "recipe.yaml", GYM, *own, "env.nemo_gym.effort_levels={low_weight:0.2,low_string:Quick}"
    ).rl.shaping
    assert shaping.zero_if == ["no_answer", "stray_reasoning_mark", "unfinished_reasoning"]
    assert shaping.zero_if_tokens == [2]
    assert list(shaping.advantage_if.items()) == [("malformed_call", -5), ("stray_reasoning_mark", -3)]
    assert dict(shaping.brevity) == {"marker": "Quick", "length": 64000, "weight": 0.2, "penalty": 1}


def test_gdpo_weights_the_components_in_order():
    config = imported("recipe.yaml", GYM, "grpo.adv_estimator={name:gdpo,reward_weights:[1,0.5]}")
    assert (config.rl.advantage.name, config.rl.advantage.parts) == ("gdpo", [1, 0.5])


def test_distillation_does_not_learn_from_gym_s_rewards():
    recipe = GYM.replace("grpo", "distillation").replace(", normalize_rewards: true", "")
    recipe = "".join(line for line in recipe.splitlines(True) if not line.startswith("loss_fn"))
    assert imported("recipe.yaml", recipe, "teacher.model_name=t").rl.advantage.name == "none"


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("env.nemo_gym.is_trajectory_collection=true", "is_trajectory_collection"),
        ("env.nemo_gym.invalid_tool_call_patterns=[CALL]", "invalid_tool_call_patterns"),
        ("env.should_use_nemo_gym=false", "env_name"),
    ],
)
def test_what_would_be_another_experiment_is_refused(override, key, capsys):
    assert attempt("recipe.yaml", GYM, override, "grpo.invalid_tool_call_advantage=-5") == 2
    assert key in capsys.readouterr().err.partition("error: ")[2]
