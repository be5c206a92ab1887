"""Rewards, data sets, samplers and tools: verl's own, and those in the recipe's files."""

from typing import Any

from omegaconf import OmegaConf

from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import Values, length_penalty, listed, user_code
from nemo_rl.compat.verl.rules.batches import length_limit
from nemo_rl.compat.verl.rules.distillation import learns_from_rewards
from nemo_rl.config.files import read_yaml
from nemo_rl.config.schema import nested

_THIS_PACKAGE = "pkg://nemo_rl/compat/verl"
_MANAGERS = ("naive", "prime", "dapo", "gdpo", "limited", "rate_limited", "batch")


def reward(path: str | None, view: View) -> Values:
    """Choose the reward as verl does: a reward model, the recipe's function, or a scorer by `data_source`."""
    if not learns_from_rewards(view):
        raise NoEffect("use_task_rewards is off, so validation reports the KL to the teacher and no reward")
    values: Values = {"ALGO.env.reward_timeout": 300}  # verl sets no limit
    if view[".reward_model.enable"]:
        if path or not view[".reward_model.model_path"]:
            raise Unsupported("a reward model needs its path, and beside a function it is one of env.rewards")
        return {"ALGO.env.reward": f"model:{view['.reward_model.model_path']}"}
    if path:
        function = user_code(path, view[".custom_reward_function.name"], view, "rewards")
        if view[".reward_manager.name"] == "gdpo":  # it adds the run's name to `extra_info`
            if view.under(".custom_reward_function.reward_kwargs"):
                raise Unsupported("under the manager gdpo, a function takes no reward_kwargs here")
            values["ALGO.env.reward_kwargs.function"] = function
            values["ALGO.env.reward_kwargs.experiment_name"] = str(view["trainer.experiment_name"] or "gsm8k")
            function = f"{_THIS_PACKAGE}/classes.py:with_experiment_name"
        return values | {"ALGO.env.reward": function}
    if name := view[".reward_model.reward_format"]:
        scorers = {"gsm8k": f"{_THIS_PACKAGE}/scorers.py:gsm8k", "math": f"{_THIS_PACKAGE}/scorers.py:boxed"}
        return values | {"ALGO.env.reward": scorers.get(name) or user_code(name, "compute_score", view, "rewards")}
    if url := view[".sandbox_fusion.url"]:
        values["ALGO.env.reward_kwargs.sandbox"] = {
            "url": url,
            "memory_mib": view[".sandbox_fusion.memory_limit_mb"] or 1024,
        }
        values["ALGO.env.num_workers"] = view[".sandbox_fusion.max_concurrent"]  # each makes one call at a time
    return values | {"ALGO.env.reward": f"{_THIS_PACKAGE}/scorers.py:by_data_source"}


def scope(manager: str, view: View) -> Values:
    if manager not in _MANAGERS:
        raise Unsupported(f"{manager!r} is none of {', '.join(_MANAGERS)}")
    return {"ALGO.env.reward_scope": "batch"} if manager == "batch" and view[".custom_reward_function.path"] else {}


def overlong(is_on: bool, view: View) -> Values:
    """Translate DAPO's length penalty."""
    if not is_on:
        return {}
    managers = view[".reward_manager"], view[".reward_manager.name"]
    if "dapo" not in managers and "dapo" not in (view["entry_point"] or ""):
        raise NoEffect("only verl's reward manager dapo charges it")
    limit = length_limit("response", view)
    buffer = view[".reward_kwargs.overlong_buffer_cfg.len"]
    penalty = view[".reward_kwargs.overlong_buffer_cfg.penalty_factor"]
    return length_penalty(buffer, penalty, view[".reward_kwargs.max_resp_len"] or limit, limit)


def adapter(folder: str, view: View) -> str:
    if view.algorithm == "eval":
        raise Unsupported("to evaluate an adapter, give its folder as the model")
    return folder


def output_path(path: str, view: View) -> Values:
    if view.algorithm != "generate":
        return class_option(path, view)
    raise NoEffect("`nemo-rl generate` prints a line of JSON for each response, so redirect it to a file")


def columns(prompt: str, view: View) -> Values:
    if view.algorithm == "generate":
        return {"data.prompt_key": prompt}
    if view[".custom_cls.path"]:
        raise NoEffect("your class reads the rows, and gets this key")
    if view["reward.custom_reward_function.path"] or view["reward.reward_model.enable"]:  # they may need no answer
        return {"data.prompt_key": prompt}
    return {"data.prompt_key": prompt, "data.answer_key": "reward_model.ground_truth"}


def _data_section(view: View) -> Values:
    """Return the `data` section, with its defaults, as verl hands it to a data set's or a sampler's class."""
    values = {}
    for key, row in view.recipe.table.rows.items():
        if key.startswith("data.") and view.default(key) is not None and row.kind == "translated":
            values[key.removeprefix("data.")] = view.default(key)
    values |= view.under("data")
    left_out = ("custom_cls", "train_files", "val_files")
    return nested({name: value for name, value in values.items() if not name.startswith(left_out)})


def dataset_class(path: str, view: View) -> Values:
    kwargs = {"cls": user_code(path, view[".custom_cls.name"], view, "data-sets"), "section": _data_section(view)}
    return {"data.dataset_class": f"{_THIS_PACKAGE}/classes.py:dataset", "data.dataset_kwargs": kwargs}


def sampler_class(path: str, view: View) -> Values:
    kwargs = {"cls": user_code(path, view[".sampler.class_name"], view, "samplers"), "section": _data_section(view)}
    return {"data.sampler": f"{_THIS_PACKAGE}/classes.py:Sampler", "data.sampler_kwargs": kwargs}


def class_option(value: Any, view: View) -> Values:
    """Accept an unknown key under `data` if the recipe has a class of its own, which may read it."""
    if not (view[".custom_cls.path"] or view[".sampler.class_path"]):
        raise Unsupported(view.recipe.table.unknown(view.key))
    return {}


def callback(reference: str, view: View) -> str:
    if ".py:" not in reference:
        raise Unsupported("such a class imports verl; docs/from_verl.md#turns shows its rewrite")
    file, _, name = reference.rpartition(":")
    return user_code(file, name, view, "turns")


def tools(path: str, view: View) -> Values:
    """Translate verl's file of tools, together with its limits on an episode."""
    off_values = {".multi_turn.enable": False, ".agent.default_agent_loop": "single_turn_agent"}
    is_tool_agent = view[".agent.default_agent_loop"] == "tool_agent"
    if not is_tool_agent and any(view.has(key) and view[key] == off for key, off in off_values.items()):
        raise NoEffect("tools are switched off")
    if view.key.endswith("function_tool_path"):
        raise Unsupported("such a file imports verl; docs/from_verl.md#tools shows its rewrite")
    file = view.find(path)
    if not file:
        raise Unsupported(f"{path} is not here. Import in the folder that the recipe runs in.")
    entries = OmegaConf.to_container(read_yaml(file)).get("tools") or []  # type: ignore[union-attr]
    native_tools: list[Any] = [str(file)]  # a file with no classes is in our own format
    if any("class_name" in entry for entry in entries):
        native_tools = [_tool(entry, view) for entry in entries]
    assistant_turns = view[".multi_turn.max_assistant_turns"]
    user_turns = view[".multi_turn.max_user_turns"]
    turns = [assistant_turns, user_turns + 1 if user_turns else None]
    checks = view[".multi_turn.enable_tokenization_sanity_check"] or view[".multi_turn.tokenization_sanity_check_mode"]
    return {
        "ALGO.env.tools": native_tools,
        "ALGO.env.max_turns": min(filter(None, turns), default=max(1, length_limit("response", view) // 3)),
        "ALGO.env.max_episode_tokens": length_limit("response", view),
        "ALGO.env.max_observation_chars": view[".multi_turn.max_tool_response_length"],
        "ALGO.env.long_observations": view[".multi_turn.tool_response_truncate_side"],
        "ALGO.env.max_calls_per_turn": view[".multi_turn.max_parallel_calls"],
        "ALGO.env.turn_format": "chat" if view[".multi_turn.use_inference_chat_template"] else "appended",
        "ALGO.env.check_tokens": checks not in (None, False, "disable", "off"),
    }


def _tool(entry: Values, view: View) -> Values:
    """Translate one of verl's tool classes into an entry of `env.tools`."""
    module, _, name = entry["class_name"].rpartition(".")
    if name == "Gsm8kTool" and module.startswith("verl."):
        cls = f"{_THIS_PACKAGE}/classes.py:Gsm8kTool"
    else:
        file = module.replace(".", "/") + ".py"
        cls = user_code(file if view.find(file) else f"pkg://{module}", name, view, "tools")
    schema = (entry.get("tool_schema") or {}).get("function")
    if not schema:
        raise Unsupported(f"the tool {name} has no tool_schema")
    kwargs = {"cls": cls, "config": entry.get("config") or {}, "schema": schema}
    description = {key: schema.get(key) for key in ("name", "description", "parameters")}
    return {"function": f"{_THIS_PACKAGE}/classes.py:tool", "kwargs": kwargs, **description}


def plugins(modules: str | list[str], view: View) -> list[str]:
    return listed(modules, view)
