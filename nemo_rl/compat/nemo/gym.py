"""The rules for recipes whose episodes NeMo Gym plays, and for the penalties that NeMo RL has only there."""

from typing import Any

from nemo_rl.compat.nemo.lengths import max_seq_len, response_length
from nemo_rl.compat.nemo.placeholders import require_path
from nemo_rl.compat.recipe import NoEffect, Replaced, Unsupported, View
from nemo_rl.compat.rules import Values
from nemo_rl.config.schema import nested

_SECTION = "env.nemo_gym."
# NeMo RL leaves both limits to Gym's agents. These are far beyond any of theirs.
_MAX_TURNS = 10_000
_MAX_SECONDS = 86_400
# The section of each backend that holds the options of the server which Gym calls there.
_SERVED = {"vllm": "vllm_cfg.http_server_serving_chat_kwargs", "trtllm": "trtllm_cfg"}
_CALL_TAGS = {"<tool_call>", "</tool_call>", "<function_call>", "</function_call>"}
_ZEROING = {
    "penalize_duplicated_reasoning": ["repeated_reasoning"],
    "penalize_empty_final_answer": ["no_answer"],
    "penalize_malformed_think_tag": ["stray_reasoning_mark", "unfinished_reasoning"],
}


def gym(is_on: bool, view: View) -> Values:
    """Choose the environment. As in NeMo RL's server, each turn's context keeps the tokens of the turns before it."""
    if not is_on:
        return {}
    values: Values = {
        "ALGO.env.name": "nemo_gym",
        "ALGO.env.nemo_gym.config": _gym_config(view),
        "ALGO.env.turn_format": "appended",
        "ALGO.env.max_turns": _MAX_TURNS,
        "ALGO.env.max_seconds": _MAX_SECONDS,
    }
    if response_length(view["policy.generation.max_new_tokens"], view):
        values["data.max_prompt_length"] = max_seq_len(view) - 1
    if view.algorithm == "distill":
        values["distill.advantage.name"] = "none"
    return values


def _gym_config(view: View) -> Values:
    """Return the settings that NeMo RL passes on to Gym. Null counts too, since it may override one of Gym's files."""
    recipe = view.recipe
    passed_on = recipe.table.rows[f"{_SECTION}*"]
    keys = [key for key in recipe.given if recipe.table.row(key) is passed_on]
    return nested({key.removeprefix(_SECTION): view[key] for key in keys})


def gym_gpus(nodes: int, view: View) -> Values:
    if not nodes:
        raise NoEffect("its value asks for nothing")
    raise Replaced("Gym gets none of the run's GPUs. Give its judges a base_url, or give it a ray_head_node_address")


def container_folder(folder: str, view: View) -> Values:
    require_path(folder, view.key, "the folder of the containers")
    raise NoEffect("only the recipe's other keys read it")


def served_template(text: str, view: View) -> str:
    _require_served(view)
    return text if "{{" in text else str(view.find(text) or text)


def served_variable(value: Any, view: View) -> Values:
    _require_served(view)
    return {f"policy.chat_template_kwargs.{view.key.rpartition('.')[2]}": value}


def _require_served(view: View) -> None:
    section = _SERVED.get(view["policy.generation.backend"] or "vllm")
    if not (section and view.key.startswith(f"policy.generation.{section}.")):
        raise NoEffect("it is for another engine's server")


def call_tags(tags: list[str], view: View) -> Values:
    if set(tags) != _CALL_TAGS and view["grpo.invalid_tool_call_advantage"] is not None:
        raise Unsupported(f"a malformed call is known by the template's form, and by {', '.join(sorted(_CALL_TAGS))}")
    raise NoEffect("these tags are known here")


def fixed_advantage(advantage: float, view: View) -> float:
    if advantage >= 0:
        raise Unsupported("a malformed reply's advantage is negative here")
    return advantage


def zeroing(is_on: bool, view: View) -> list[str]:
    """Return all the faults for which the recipe gives a reward of 0."""
    if not is_on:
        raise NoEffect("its value asks for nothing")
    return [fault for key, faults in _ZEROING.items() if view[f"reward_penalties.{key}"] for fault in faults]


def brevity(marker: str, view: View) -> Values:
    if not marker or view[".effort_levels.low_weight"] <= 0:
        raise NoEffect("its weight is 0, or it names no text")
    values = {"marker": marker, "weight": view[".effort_levels.low_weight"], "length": view[".effort_levels.low_ub"]}
    values["penalty"] = view[".effort_levels.low_penalty"]
    return {f"ALGO.shaping.brevity.{name}": value for name, value in values.items()}
