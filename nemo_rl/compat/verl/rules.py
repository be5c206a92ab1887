"""Where verl's keys mean something else than ours."""

import re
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

_OURS = "pkg://nemo_rl/compat/verl"
_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
_KL = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}
_LOSSES = {"vanilla": "dual_clip", "gpg": "policy_gradient"} | {
    n: n for n in ("gspo", "sapo", "cispo", "clip_cov", "kl_cov")
}
_AGGREGATIONS = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum": "sequence_sum",
    "seq-mean-token-sum-norm": "constant",
}


def algorithm(view: View) -> str:
    if view.recipe.table.name == "verl-sft":
        return "sft"
    return "eval" if view["trainer.val_only"] else "ppo" if view["algorithm.adv_estimator"] == "gae" else "grpo"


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
    if are_shared:
        return {}
    nodes, gpus = (view[f"rollout.{key}"] or view[f"{_ROLLOUT}.{key}"] for key in ("nnodes", "n_gpus_per_node"))
    return {"generation.cluster.num_nodes": nodes or 1, "generation.cluster.gpus_per_node": gpus or 8}


# Batches


def prompts(count: int, view: View) -> Values:
    return {"ALGO.num_prompts_per_step": count, "data.drop_last": True}


def rows(count: int, view: View) -> Values:
    return {"sft.global_batch_size": count, "data.drop_last": True}


def _own(name: str, view: View) -> Any:
    """The critic follows the actor in what it does not set."""
    return view[f".{name}"] if view.has(f".{name}") else view[f"{_ACTOR}.{name}"]


def samples(count: int, view: View) -> int:
    return _own("ppo_mini_batch_size", view) * view[f"{_ROLLOUT}.n"]


def epochs(count: int, view: View) -> int:
    return _own("ppo_epochs", view)


def token_budget(tokens: int, view: View) -> int:
    if not _own("use_dynamic_bsz", view):
        raise NoEffect("use_dynamic_bsz is off")
    return tokens


def micro_batch(count: int, view: View) -> int:
    if _own("use_dynamic_bsz", view):
        raise NoEffect("use_dynamic_bsz is on")
    if not view.key.endswith("per_gpu"):
        count = max(1, count // (view["trainer.n_gpus_per_node"] * (view["trainer.nnodes"] or 1)))
    update = samples(0, view)
    return next(size for size in range(min(count, update), 0, -1) if update % size == 0)  # the result is the same


def shuffle(is_on: bool, view: View) -> Any:
    is_one_update = view[".ppo_mini_batch_size"] == view["data.train_batch_size"] and view.algorithm != "ppo"
    return {} if is_one_update else is_on


def as_the_actor(value: Any, view: View) -> Values:
    if value != view[f"{_ACTOR}.{view.key.removeprefix('critic.')}"] and view.algorithm == "ppo":
        raise Unsupported("the critic follows the actor in this")
    return {}


def has_a_critic(is_on: bool, view: View) -> Values:
    if is_on != (view["algorithm.adv_estimator"] == "gae"):
        raise Unsupported("there is a critic with gae, and only then")
    return {}


# Lengths and sampling


def _length(side: str, view: View) -> int:
    """The engine's own limit wins."""
    keys = (f"{_ROLLOUT}.{side}_length", f"{_ROLLOUT}.max_{side}_length", f"data.max_{side}_length")
    return next(filter(None, map(view.__getitem__, keys)))


def prompt_length(tokens: int, view: View) -> Values:
    prompt = _length("prompt", view)
    return {"data.max_prompt_length": prompt, "policy.max_seq_len": prompt + _length("response", view)}


def response_length(tokens: int, view: View) -> int:
    return _length("response", view)


def own_length(tokens: int, view: View) -> Any:
    return prompt_length(tokens, view) if view.key.endswith("prompt_length") else response_length(tokens, view)


# The optimizer and the loss


def betas(value: float, view: View) -> list[float]:
    first, second = view[".beta1"], view[".beta2"]
    return [0.9 if first is None else first, 0.999 if second is None else second]


def share_of_the_rate(rate: float, view: View) -> float:
    return rate / (view[".lr"] or (1e-5 if view.row.role == "critic" else 1e-6))


def loss(name: str, view: View) -> Values:
    if name not in _LOSSES:
        raise Unsupported(f"{name!r} is none of {', '.join(_LOSSES)}", loss("vanilla", view))
    values: Values = {"ALGO.loss.name": _LOSSES[name]}
    if name in ("vanilla", "gspo", "cispo", "clip_cov"):
        given = (view[f".clip_ratio_{side}"] for side in ("low", "high"))
        low, high = (view[".clip_ratio"] or 0.2 if own is None else own for own in given)
        if name == "cispo":
            return values | cispo_bounds(low, high)
        values |= ppo_bounds(low, high)
    return values


def clip_ratio(ratio: float, view: View) -> Values:
    if view[".clip_ratio_low"] and view[".clip_ratio_high"]:
        raise NoEffect("in verl too, clip_ratio_low and clip_ratio_high take its place, and they default to 0.2")
    return {}


def aggregation(name: str, view: View) -> str:
    if (loss := view[".policy_loss.loss_mode"]) == "sapo":
        return "auto"
    if name not in _AGGREGATIONS:
        raise Unsupported(f"{name!r} is none of {', '.join(_AGGREGATIONS)}")
    return "auto" if name == "token-mean" and loss != "gspo" else _AGGREGATIONS[name]


def kl_estimator(name: str, view: View) -> str:
    bare = name.removesuffix("+")
    return _KL.get(bare, bare) + "+" * (bare != name and view.key.endswith("loss_type"))


def token_cap(cap: float, view: View) -> Values:
    return {"ALGO.importance_sampling.level": "token", "ALGO.importance_sampling.max": cap} if cap > 0 else {}


def importance_bounds(bounds: float | str, view: View) -> Any:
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
    values: Values = {"ALGO.env.reward_timeout": 300}  # verl sets no limit
    if view[".reward_model.enable"]:
        if path or not view[".reward_model.model_path"]:
            raise Unsupported("a reward model needs its path, and beside a function it is one of env.rewards")
        return {"ALGO.env.reward": f"model:{view['.reward_model.model_path']}"}
    if path:
        return values | {"ALGO.env.reward": user_code(path, view[".custom_reward_function.name"], view, "rewards")}
    if name := view[".reward_model.reward_format"]:
        own = {"gsm8k": f"{_OURS}/scorers.py:gsm8k", "math": f"{_OURS}/scorers.py:boxed"}
        return values | {"ALGO.env.reward": own.get(name) or user_code(name, "compute_score", view, "rewards")}
    if url := view[".sandbox_fusion.url"]:
        values["ALGO.env.reward_kwargs.sandbox"] = {
            "url": url,
            "memory_mib": view[".sandbox_fusion.memory_limit_mb"] or 1024,
        }
        values["ALGO.env.num_workers"] = view[".sandbox_fusion.max_concurrent"]  # each makes one call at a time
    return values | {"ALGO.env.reward": f"{_OURS}/scorers.py:by_data_source"}


def scope(manager: str, view: View) -> Values:
    if manager not in ("naive", "prime", "dapo", "limited", "rate_limited", "batch"):
        raise Unsupported(f"{manager!r} is none of naive, prime, dapo, batch and rate_limited")
    return {"ALGO.env.reward_scope": "batch"} if manager == "batch" and view[".custom_reward_function.path"] else {}


def warm_critic(step: int, view: View) -> int:
    return max(0, step - 1)


def actor_clip(norm: float, view: View) -> Values:
    if view.has(".optim.clip_grad") and view[".optim.clip_grad"] != 1:
        raise NoEffect("optim.clip_grad takes its place")
    return gradient_clip(norm, view)


def overlong(is_on: bool, view: View) -> Values:
    if not is_on:
        return {}
    managers = view[".reward_manager"], view[".reward_manager.name"]
    if "dapo" not in managers and "dapo" not in (view["entry_point"] or ""):
        raise NoEffect("only verl's reward manager dapo charges it")
    own, limit = ".reward_kwargs.overlong_buffer_cfg", _length("response", view)
    return length_penalty(
        view[f"{own}.len"], view[f"{own}.penalty_factor"], view[".reward_kwargs.max_resp_len"] or limit, limit
    )


def columns(prompt: str, view: View) -> Values:
    if view[".custom_cls.path"]:
        raise NoEffect("your class reads the rows, and gets this key")
    has_answers = not (view["reward.custom_reward_function.path"] or view["reward.reward_model.enable"])
    return {"data.prompt_key": prompt} | ({"data.answer_key": "reward_model.ground_truth"} if has_answers else {})


def _data_section(view: View) -> Values:
    """As verl hands it to a class."""
    names = [
        key
        for key, row in view.recipe.table.rows.items()
        if key.startswith("data.") and view.default(key) is not None and row.kind == "translated"
    ]
    values = {key.removeprefix("data."): view.default(key) for key in names} | view.under("data")
    return nested(
        {
            name: value
            for name, value in values.items()
            if not name.startswith(("custom_cls", "train_files", "val_files"))
        }
    )


def dataset_class(path: str, view: View) -> Values:
    kwargs = {"cls": user_code(path, view[".custom_cls.name"], view, "data-sets"), "section": _data_section(view)}
    return {"data.dataset_class": f"{_OURS}/classes.py:dataset", "data.dataset_kwargs": kwargs}


def sampler_class(path: str, view: View) -> Values:
    kwargs = {"cls": user_code(path, view[".sampler.class_name"], view, "samplers"), "section": _data_section(view)}
    return {"data.sampler": f"{_OURS}/classes.py:Sampler", "data.sampler_kwargs": kwargs}


def class_option(value: Any, view: View) -> Values:
    if not (view[".custom_cls.path"] or view[".sampler.class_path"]):
        raise Unsupported(view.recipe.table.unknown(view.key))
    return {}


def callback(reference: str, view: View) -> str:
    if ".py:" not in reference:
        raise Unsupported("such a class imports verl; docs/from_verl.md#turns shows its rewrite")
    file, _, name = reference.rpartition(":")
    return user_code(file, name, view, "turns")


def tools(path: str, view: View) -> Values:
    switches = {".multi_turn.enable": False, ".agent.default_agent_loop": "single_turn_agent"}
    if view[".agent.default_agent_loop"] != "tool_agent" and any(
        view.has(k) and view[k] == off for k, off in switches.items()
    ):
        raise NoEffect("tools are switched off")
    if view.key.endswith("function_tool_path"):
        raise Unsupported("such a file imports verl; docs/from_verl.md#tools shows its rewrite")
    if not (file := view.find(path)):
        raise Unsupported(f"{path} is not here. Import in the folder that the recipe runs in.")
    entries = OmegaConf.to_container(read_yaml(file)).get("tools") or []  # type: ignore[union-attr]
    own = [_tool(entry, view) for entry in entries] if any("class_name" in entry for entry in entries) else [str(file)]
    turns = [view[".multi_turn.max_assistant_turns"], (users := view[".multi_turn.max_user_turns"]) and users + 1]
    checks = view[".multi_turn.enable_tokenization_sanity_check"] or view[".multi_turn.tokenization_sanity_check_mode"]
    return {
        "ALGO.env.tools": own,
        "ALGO.env.max_turns": min(filter(None, turns), default=max(1, _length("response", view) // 3)),
        "ALGO.env.max_episode_tokens": _length("response", view),
        "ALGO.env.max_observation_chars": view[".multi_turn.max_tool_response_length"],
        "ALGO.env.long_observations": view[".multi_turn.tool_response_truncate_side"],
        "ALGO.env.max_calls_per_turn": view[".multi_turn.max_parallel_calls"],
        "ALGO.env.turn_format": "chat" if view[".multi_turn.use_inference_chat_template"] else "appended",
        "ALGO.env.check_tokens": checks not in (None, False, "disable", "off"),
    }


def _tool(entry: Values, view: View) -> Values:
    module, _, name = entry["class_name"].rpartition(".")
    if name == "Gsm8kTool" and module.startswith("verl."):
        cls = f"{_OURS}/classes.py:Gsm8kTool"
    else:
        file = module.replace(".", "/") + ".py"
        cls = user_code(file if view.find(file) else f"pkg://{module}", name, view, "tools")
    if not (schema := (entry.get("tool_schema") or {}).get("function")):
        raise Unsupported(f"the tool {name} has no tool_schema")
    kwargs = {"cls": cls, "config": entry.get("config") or {}, "schema": schema}
    return {"function": f"{_OURS}/classes.py:tool", "kwargs": kwargs} | {
        key: schema.get(key) for key in ("name", "description", "parameters")
    }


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
    """The earlier of its two trainers has other defaults."""
    require_program(module, view.recipe.table.entry_points)
    earlier = {"learning_rate": 1e-5, "adam_betas": [0.9, 0.95], "warmup_ratio": 0.1, "lr_schedule": "cosine"}
    return {f"sft.{key}": value for key, value in (earlier if "fsdp_" in module else {"learning_rate": 1e-3}).items()}


def sft_column(name: str, view: View) -> Values:
    side = view.key.removeprefix("data.").removesuffix("_key")
    return {f"data.{side}_key": ".".join([name, *(view[f".{side}_dict_keys"] or ())])}
