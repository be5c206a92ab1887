"""The rules for verl's keys whose meaning differs from ours. `compat/rules.py` says what a rule is."""

import math
import re
from pathlib import Path
from nemo_rl.compat.source_defaults import yaml_defaults
from typing import Any

from omegaconf import OmegaConf

from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import (
    Values,
    cispo_bounds,
    gradient_clip,
    length_penalty,
    listed,
    ppo_bounds,
    require_program,
    user_code,
)
from nemo_rl.config.files import read_yaml
from nemo_rl.config.schema import nested

_THIS_PACKAGE = "pkg://nemo_rl/compat/verl"
_ACTOR = "actor_rollout_ref.actor"
_ROLLOUT = "actor_rollout_ref.rollout"
_KL = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}
_LOSSES = {
    "vanilla": "dual_clip",
    "gpg": "policy_gradient",
    "gspo": "gspo",
    "sapo": "sapo",
    "cispo": "cispo",
    "clip_cov": "clip_cov",
    "kl_cov": "kl_cov",
}
_AGGREGATIONS = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum": "sequence_sum",
    "seq-mean-token-sum-norm": "constant",
}


def own_defaults(package: Path, table_name: str, trainer: str | None) -> Values:
    """Return the defaults of verl's RL trainers, from the files in which it writes them all out."""
    if table_name != "verl":
        return {}
    folder = package / "trainer" / "config"
    of_fsdp = yaml_defaults(folder / "_generated_ppo_trainer.yaml") or yaml_defaults(folder / "ppo_trainer.yaml")
    return yaml_defaults(folder / "_generated_ppo_megatron_trainer.yaml") | of_fsdp


def algorithm(view: View) -> str:
    if view.recipe.table.name == "verl-sft":
        return "sft"
    if view["trainer.val_only"]:
        return "eval"
    return "ppo" if view["algorithm.adv_estimator"] == "gae" else "grpo"


def engine(view: View) -> str:
    return "sglang" if view[f"{_ROLLOUT}.name"] == "sglang" else "vllm"


def entry_point(module: str, view: View) -> Values:
    if re.search(r"one_step_off_policy[./]main_ppo", module):
        return {"ALGO.max_staleness": 1} | own_devices(False, view)
    require_program(module, r"trainer[./]main_ppo(_sync|_v0)?(\.py)?$|dapo[./](src[./])?main_dapo")
    return {}


def backend(name: str, view: View) -> Values:
    if name not in ("dp", "megatron"):
        raise Unsupported(f"{name!r} is neither dp nor megatron")
    return {f"{role}.megatron_cfg.enabled": name == "megatron" for role in ("policy", "ppo.critic")}


def own_devices(are_shared: bool, view: View) -> Values:
    """Give the engines GPUs of their own, unless they share the trainer's."""
    if are_shared:
        return {}
    nodes = view["rollout.nnodes"] or view[f"{_ROLLOUT}.nnodes"]
    gpus = view["rollout.n_gpus_per_node"] or view[f"{_ROLLOUT}.n_gpus_per_node"]
    return {"generation.cluster.num_nodes": nodes or 1, "generation.cluster.gpus_per_node": gpus or 8}


# Batches


def prompts(count: int, view: View) -> Values:
    return {"ALGO.num_prompts_per_step": count, "data.drop_last": True}


def rows(count: int, view: View) -> Values:
    return {"sft.global_batch_size": count, "data.drop_last": True}


def _role_value(name: str, view: View) -> Any:
    """Return an option of the row's role. The critic takes the actor's value for what it does not set."""
    return view[f".{name}"] if view.has(f".{name}") else view[f"{_ACTOR}.{name}"]


def samples(count: int, view: View) -> int:
    """Translate the size of an update, which verl counts in prompts and we count in samples."""
    return _role_value("ppo_mini_batch_size", view) * view[f"{_ROLLOUT}.n"]


def epochs(count: int, view: View) -> int:
    return _role_value("ppo_epochs", view)


def token_budget(tokens: int, view: View) -> int:
    if not _role_value("use_dynamic_bsz", view):
        raise NoEffect("use_dynamic_bsz is off")
    return tokens


def micro_batch(count: int, view: View) -> int:
    if _role_value("use_dynamic_bsz", view):
        raise NoEffect("use_dynamic_bsz is on")
    if not view.key.endswith("per_gpu"):
        count = max(1, count // (view["trainer.n_gpus_per_node"] * (view["trainer.nnodes"] or 1)))
    update = samples(0, view)
    # Ours must divide the update. A smaller micro-batch gives the same result.
    return next(size for size in range(min(count, update), 0, -1) if update % size == 0)


def shuffle(is_on: bool, view: View) -> Any:
    """Translate shuffling between updates, which is left at our default if a step is a single update."""
    is_one_update = view[".ppo_mini_batch_size"] == view["data.train_batch_size"] and view.algorithm != "ppo"
    return {} if is_one_update else is_on


def as_the_actor(value: Any, view: View) -> Values:
    """Refuse an option of the critic that differs from the actor's."""
    if value != view[f"{_ACTOR}.{view.key.removeprefix('critic.')}"] and view.algorithm == "ppo":
        raise Unsupported("the critic follows the actor in this")
    return {}


def has_a_critic(is_on: bool, view: View) -> Values:
    if is_on != (view["algorithm.adv_estimator"] == "gae"):
        raise Unsupported("there is a critic with gae, and only then")
    return {}


# Lengths and sampling


def _length(side: str, view: View) -> int:
    """Return the limit on a "prompt" or a "response". The engine's own limit wins over the data's."""
    keys = (f"{_ROLLOUT}.{side}_length", f"{_ROLLOUT}.max_{side}_length", f"data.max_{side}_length")
    return next(view[key] for key in keys if view[key])


def prompt_length(tokens: int, view: View) -> Values:
    prompt = _length("prompt", view)
    return {"data.max_prompt_length": prompt, "policy.max_seq_len": prompt + _length("response", view)}


def response_length(tokens: int, view: View) -> int:
    return _length("response", view)


def own_length(tokens: int, view: View) -> Any:
    return prompt_length(tokens, view) if view.key.endswith("prompt_length") else response_length(tokens, view)


# The optimizer and the loss


def betas(value: float, view: View) -> list[float]:
    first = view[".beta1"]
    second = view[".beta2"]
    return [0.9 if first is None else first, 0.999 if second is None else second]


def muon_scale(factor: float, view: View) -> float:
    """Translate the factor on Muon's update, which verl can derive from AdamW's beta1."""
    if not view[".muon_match_adamw_update_rms"]:
        return factor
    beta1 = (view[".betas"] or [0.9])[0]
    return math.sqrt((1 - beta1) / (1 + beta1))


def share_of_the_rate(rate: float, view: View) -> float:
    """Translate an absolute learning rate into a share of the peak rate."""
    return rate / (view[".lr"] or (1e-5 if view.row.role == "critic" else 1e-6))


def loss(name: str, view: View) -> Values:
    if name not in _LOSSES:
        raise Unsupported(f"{name!r} is none of {', '.join(_LOSSES)}", loss("vanilla", view))
    values: Values = {"ALGO.loss.name": _LOSSES[name]}
    if view.recipe.release == "0.3" and view.full(".clip_ratio_c") not in view.recipe.own_defaults:  # no dual clip yet
        values["ALGO.loss.name"] = "ppo_clip"
    if name in ("vanilla", "gspo", "cispo", "clip_cov"):
        low = _clip_distance("low", view)
        high = _clip_distance("high", view)
        if name == "cispo":
            return values | cispo_bounds(low, high)
        values |= ppo_bounds(low, high)
    return values


def _clip_distance(side: str, view: View) -> float:
    distance = view[f".clip_ratio_{side}"]
    if distance is None:
        return view[".clip_ratio"] or 0.2
    return distance


def clip_ratio(ratio: float, view: View) -> Values:
    if view[".clip_ratio_low"] and view[".clip_ratio_high"]:
        raise NoEffect("in verl too, clip_ratio_low and clip_ratio_high take its place, and they default to 0.2")
    return {}


def aggregation(name: str, view: View) -> str:
    loss = view[".policy_loss.loss_mode"]
    if loss == "sapo":  # verl always takes its sequence mean
        return "auto"
    if name not in _AGGREGATIONS:
        raise Unsupported(f"{name!r} is none of {', '.join(_AGGREGATIONS)}")
    return "auto" if name == "token-mean" and loss != "gspo" else _AGGREGATIONS[name]


def kl_estimator(name: str, view: View) -> str:
    bare = name.removesuffix("+")
    estimator = _KL.get(bare, bare)
    if name.endswith("+") and view.key.endswith("loss_type"):  # `+` changes the gradient, which only a loss has
        return f"{estimator}+"
    return estimator


def token_cap(cap: float, view: View) -> Values:
    return {"ALGO.importance_sampling.level": "token", "ALGO.importance_sampling.max": cap} if cap > 0 else {}


def importance_bounds(bounds: float | str, view: View) -> Any:
    """Translate a cap on importance weights, or a range such as `0.5_2.0` outside which they are masked."""
    if "_" not in str(bounds):
        return bounds
    low, high = map(float, str(bounds).split("_"))
    return {
        "ALGO.importance_sampling.min": low,
        "ALGO.importance_sampling.max": high,
        "ALGO.importance_sampling.mode": "mask",
    }


def filter_metric(name: str, view: View) -> str:
    if name == "seq_final_reward" and (
        view[".use_kl_in_reward"] or view["reward.reward_kwargs.overlong_buffer_cfg.enable"]
    ):
        raise Unsupported("groups are filtered on the reward before any penalty")
    return "reward" if name in ("seq_reward", "seq_final_reward", "score") else name


# Rewards, data and tools


def reward(path: str | None, view: View) -> Values:
    """Choose the reward as verl does: a reward model, the recipe's function, or a scorer by `data_source`."""
    values: Values = {"ALGO.env.reward_timeout": 300}  # verl sets no limit
    if view[".reward_model.enable"]:
        if path or not view[".reward_model.model_path"]:
            raise Unsupported("a reward model needs its path, and beside a function it is one of env.rewards")
        return {"ALGO.env.reward": f"model:{view['.reward_model.model_path']}"}
    if path:
        return values | {"ALGO.env.reward": user_code(path, view[".custom_reward_function.name"], view, "rewards")}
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
    if manager not in ("naive", "prime", "dapo", "limited", "rate_limited", "batch"):
        raise Unsupported(f"{manager!r} is none of naive, prime, dapo, batch and rate_limited")
    return {"ALGO.env.reward_scope": "batch"} if manager == "batch" and view[".custom_reward_function.path"] else {}


def warm_critic(step: int, view: View) -> int:
    """Translate the critic's warm-up. verl names the first step that trains the policy, and we count those before."""
    return max(0, step - 1)


def actor_clip(norm: float, view: View) -> Values:
    if view.has(".optim.clip_grad") and view[".optim.clip_grad"] != 1:
        raise NoEffect("optim.clip_grad takes its place")
    return gradient_clip(norm, view)


def overlong(is_on: bool, view: View) -> Values:
    """Translate DAPO's length penalty."""
    if not is_on:
        return {}
    managers = view[".reward_manager"], view[".reward_manager.name"]
    if "dapo" not in managers and "dapo" not in (view["entry_point"] or ""):
        raise NoEffect("only verl's reward manager dapo charges it")
    limit = _length("response", view)
    buffer = view[".reward_kwargs.overlong_buffer_cfg.len"]
    penalty = view[".reward_kwargs.overlong_buffer_cfg.penalty_factor"]
    return length_penalty(buffer, penalty, view[".reward_kwargs.max_resp_len"] or limit, limit)


def columns(prompt: str, view: View) -> Values:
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
        "ALGO.env.max_turns": min(filter(None, turns), default=max(1, _length("response", view) // 3)),
        "ALGO.env.max_episode_tokens": _length("response", view),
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


# Checkpoints


def period(steps: int | str, view: View) -> Any:
    if steps == "after_each_epoch":
        raise Unsupported("give the period in steps")
    return steps


def saved(contents: list[str], view: View) -> Values:
    values: Values = {
        "checkpoint.save_optimizer": "optimizer" in contents,
        "checkpoint.save_scheduler": "extra" in contents,
    }
    if "hf_model" in contents and (steps := view["trainer.save_freq"] or 0) > 0:
        values["checkpoint.export_freq"] = steps
    return values | {"checkpoint.export_final": "hf_model" in contents}


def loaded(contents: list[str], view: View) -> Values:
    return {"checkpoint.load_optimizer": "optimizer" in contents, "checkpoint.load_scheduler": "extra" in contents}


# SFT


def sft_entry_point(module: str, view: View) -> Values:
    """Write out the defaults of the SFT trainer that is launched. verl has two, and their defaults differ."""
    require_program(module, view.recipe.table.entry_points)
    if "fsdp_" not in module:
        return {"sft.learning_rate": 1e-3}
    return {
        "sft.learning_rate": 1e-5,
        "sft.adam_betas": [0.9, 0.95],
        "sft.warmup_ratio": 0.1,
        "sft.lr_schedule": "cosine",
    }


def sft_column(name: str, view: View) -> Values:
    side = view.key.removeprefix("data.").removesuffix("_key")
    return {f"data.{side}_key": ".".join([name, *(view[f".{side}_dict_keys"] or ())])}
