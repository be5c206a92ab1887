"""The rewards of GRPO and RLOO."""

from nemo_rl.compat.recipe import Missing, Unsupported, View
from nemo_rl.compat.rules import Values, listed, user_code

_NAMED_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward", "get_soft_overlong_punishment")
_OPEN_R1_REWARDS = {"accuracy": "accuracy", "format": "think_then_answer", "tag_count": "tag_count"}


def rewards(names: str | list[str] | None, view: View) -> Values:
    """Translate the reward model and the reward functions, which reward_weights weights in that order."""
    found = {}
    if view["reward_model_name_or_path"]:
        found["model"] = f"model:{view['reward_model_name_or_path']}"
    for name in listed(names or [], view):
        module, _, function = name.rpartition(".")
        if name in _NAMED_REWARDS or (module == "trl.rewards" and function in _NAMED_REWARDS):
            code = f"pkg://nemo_rl/compat/trl/rewards.py:{function}"
        elif name in _OPEN_R1_REWARDS:
            code = f"pkg://nemo_rl/compat/trl/open_r1.py:{_OPEN_R1_REWARDS[name]}"
        elif module:
            file = f"{module.replace('.', '/')}.py"
            is_installed = "." in module and not view.find(file)
            code = f"pkg://{file}:{function}" if is_installed else user_code(file, function, view, "rewards")
        else:
            known = ", ".join([*_NAMED_REWARDS, *_OPEN_R1_REWARDS])
            raise Unsupported(f"{name!r} is none of {known}, and no MODULE.FUNCTION")
        found[function if function not in found else name.replace(".", "_")] = code
    if not found:
        raise Missing(
            "reward_funcs is needed, as the recipe names no reward. Give it with reward_funcs=[FILE.FUNCTION]."
        )
    weights = view["reward_weights"] or [1.0] * len(found)
    pairs = zip(found.items(), weights, strict=True)
    return {"ALGO.env.rewards": {name: {"reward": code, "weight": weight} for (name, code), weight in pairs}}


def reward_bounds(bounds: list[float], view: View) -> Values:
    low, high = bounds
    return {"ALGO.shaping.min": low, "ALGO.shaping.max": high}
