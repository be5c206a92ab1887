"""Rules for how SkyRL samples: lengths, validation's options, environments and turns."""

from typing import Any

from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import Values
from nemo_rl.compat.skyrl.rules.releases import is_skyrl_train

# The options that SkyRL's config gives an environment, and that its class has no defaults for.
_ENVIRONMENT_DEFAULTS: dict[str, Values] = {
    "search": {"search_url": "http://127.0.0.1:8000/retrieve", "topk": 3, "timeout": 30, "log_requests": False},
    "llm_as_a_judge": {"model": "gpt-4o-mini", "base_url": None},
}


def lengths(prompt: int, view: View) -> Values:
    """Translate the limit on a prompt, and derive the limit on a whole sequence."""
    response = max(view["generator.sampling_params.max_generate_length"], _val_length(view) or 0)
    values: Values = {"data.max_prompt_length": prompt}
    context = prompt
    if view["generator.max_turns"] > 1:
        context = view["generator.max_input_length"] or prompt
        values["ALGO.env.max_input_length"] = context
    return values | {"policy.max_seq_len": max(prompt, context) + response}


def _resets_validation_defaults(view: View) -> bool:
    """Return whether validation falls back to the general defaults of sampling.

    In the package `skyrl` that happens as soon as a recipe sets one of validation's sampling options.
    """
    given = view.recipe.given
    return not is_skyrl_train(view) and any(given[key] is not None for key in given if "eval_sampling" in key)


def _val_length(view: View) -> int | None:
    return view["generator.eval_sampling_params.max_generate_length"] or (
        1024 if _resets_validation_defaults(view) else None
    )


def val_length(tokens: int | None, view: View) -> Values | int | None:
    length = _val_length(view)
    if view.algorithm == "eval":
        return {"generation.max_new_tokens": length or view[".sampling_params.max_generate_length"]}
    return None if length == view[".sampling_params.max_generate_length"] else length


def val_temperature(temperature: float | None, view: View) -> float:
    if temperature is not None:
        return temperature
    return 1.0 if _resets_validation_defaults(view) else 0.0


def as_in_training(value: Any, view: View) -> Values:
    if (value or None) != (view[view.key.replace("eval_", "")] or None):
        raise Unsupported("validation has training's stop strings, min_p and penalties")
    return {}


def same_temperature(temperature: float, view: View) -> Values:
    if temperature != view["generator.sampling_params.temperature"]:
        raise Unsupported("the trainer's temperature is the sampler's")
    return {}


def repetition_penalty(penalty: float, view: View) -> float:
    if not is_skyrl_train(view):
        raise NoEffect("SkyRL does not pass it to the engine, except under additional_kwargs")
    return penalty


def environment(name: str, view: View) -> Values:
    if view.algorithm == "distill":
        raise NoEffect("the example trains on no reward, and validation reports the divergence from the teacher")
    values: Values = {"ALGO.env.name": "skyrl_gym", "ALGO.env.skyrl_gym.id": name}
    if name in _ENVIRONMENT_DEFAULTS:
        values[f"ALGO.env.skyrl_gym.configs.{name}"] = dict(_ENVIRONMENT_DEFAULTS[name])
    return values


def turn_format(is_a_chat: bool, view: View) -> Any:
    if view[".max_turns"] == 1:
        raise NoEffect("an episode has one turn")
    rewrites = view[".step_wise_trajectories"] or view[".chat_template.name_or_path"]
    if not is_a_chat:
        return "continued"
    return "chat" if rewrites else "appended"


def chat_template(name: str, view: View) -> Any:
    if view[".chat_template.source"] == "file":
        return str(view.find(name) or name)
    if name not in ("qwen3_with_thinking", "qwen3_without_thinking"):
        return name
    if name == "qwen3_with_thinking":
        return {"ALGO.env.turn_format": "appended"}
    raise NoEffect("Qwen3's own template drops earlier reasoning, and each turn is trained in the context that it had")
