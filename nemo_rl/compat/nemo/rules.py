"""The rules for NVIDIA NeMo RL's keys whose meaning differs from ours. `compat/rules.py` says what a rule is.

The table finds its rules by name in this module, which therefore imports those of its neighbours.
"""

# ruff: noqa: F401

import math
import re
from pathlib import Path

from nemo_rl.compat.nemo.experts import balancing, extra_heads, frozen_routers, replay, trainer_of
from nemo_rl.compat.nemo.lengths import input_length, response_length, sample_length, scaled_context
from nemo_rl.compat.nemo.objective import (
    divergence,
    environment,
    estimator,
    importance,
    kl,
    kl_clamp,
    lambdas,
    logprob_error,
    loss,
    overlong,
    reward,
    scaling,
)
from nemo_rl.compat.nemo.optimizer import megatron_betas, megatron_schedule, optimizer, torch_schedule, value_scale
from nemo_rl.compat.nemo.sources import data, has_validation, repeats
from nemo_rl.compat.recipe import Missing, NoEffect, Replaced, Unsupported, View
from nemo_rl.compat.rules import Values, layers, require_program
from nemo_rl.errors import UserError

_SECTIONS = {
    "distillation": "distill",
    "ppo": "ppo",
    "grpo": "grpo",
    "dpo": "dpo",
    "rm": "rm",
    "sft": "sft",
    "eval": "eval",
}
_ENGINES = {"vllm": "auto", "hf": "builtin", "sglang": "sglang"}


def algorithm(view: View) -> str:
    return _SECTIONS[_section(view)]


def _section(view: View) -> str:
    """Return the name of the recipe's algorithm section."""
    present = {key.partition(".")[0] for key in view.recipe.given if "." in key}
    for name in _SECTIONS:
        if name in present:
            return name
    raise UserError(f"{view.recipe.path} has none of the sections {', '.join(_SECTIONS)}. Does it lack `defaults:`?")


def engine(view: View) -> str:
    return "sglang" if view["policy.generation.backend"] == "sglang" else "vllm"


def entry_point(file: str, view: View) -> Values:
    require_program(file, r"run_(grpo(_math|_single_controller)?|ppo|sft|dpo|rm|distillation(_math)?|eval)\.py$")
    return {}


def epochs(count: int, view: View) -> Values:
    return {"ALGO.max_num_epochs": None if count == -1 else count, "data.drop_last": True}


def update_size(size: int, view: View) -> Values:
    values: Values = {"UPDATE.global_batch_size": size}
    if prompts := view[f"{_section(view)}.num_prompts_per_step"]:
        values["ALGO.shuffle_updates"] = size == prompts * view[f"{_section(view)}.num_generations_per_prompt"]
    return values


def round_size(multiple: float, view: View) -> int:
    return int(view[".num_prompts_per_step"] * multiple)


def validation_batches(count: int, view: View) -> int | None:
    return count * view[".val_global_batch_size"] if count > 0 and has_validation(view) else None


def validation_rows(count: int, view: View) -> int | None:
    return math.ceil(count / repeats(view)) if has_validation(view) else None


# The model and its text


def model(name: str, view: View) -> str:
    """Ask for the model if the recipe has only a placeholder, or a sentence on where to get it."""
    if re.search(r"\s|^/path/to/", name) and not Path(name).expanduser().exists():
        raise Missing(f"{view.key} needs a model in place of {name!r:.120}. Give it with {view.key}=VALUE.")
    return name


def tokenizer(name: str, view: View) -> str | None:
    return None if name == view["policy.model_name"] else name


def chat_template(text: str, view: View) -> str | None:
    """Translate a chat template. In SFT, NeMo RL adds the BOS and EOS tokens itself, so here the template must."""
    if text == "default":
        return None
    if "{{" not in text:
        return str(view.find(text) or text)
    if view.algorithm == "sft" and view["data.add_bos"] and "bos_token" not in text:
        text = "{{ bos_token or '' }}" + text
    if view.algorithm == "sft" and view["data.add_eos"] and not re.search(r"eos_token|<\|\w*(end|eot)", text):
        text += "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"
    return text


def temperature(value: float, view: View) -> Values:
    """Translate the temperature, and write out how validation samples, which by default is as training does."""
    values: Values = {"generation.temperature": value}
    if view.algorithm == "eval":
        return values
    for name in ("temperature", "top_p", "top_k"):
        setting = view[f".val_{name}"] if view.has(f".val_{name}") else view[f".{name}"]
        if name == "top_k" and (setting or 0) <= 0:
            setting = None
        values[f"ALGO.val_generation.{name}"] = setting
    per_prompt = view[f"{_section(view)}.val_num_generations_per_prompt"] or 1
    values["ALGO.val_generation.num_generations_per_prompt"] = per_prompt * repeats(view)
    return values


def lora(is_on: bool, view: View) -> Values:
    """Translate a LoRA section. Each backend has its own, and only that of the backend in use counts."""
    is_megatron = bool(view[f"{view.prefix.partition('.')[0]}.megatron_cfg.enabled"])
    if not is_on or is_megatron != view.prefix.endswith("peft"):
        return {}
    if view[".restore_from"] or view[".lora_B_init_method"] not in (None, "zero"):
        raise Unsupported("an adapter begins at zero here. Merge an earlier one with `nemo-rl export`.")
    if view[".dropout"] and view[".dropout_position"] == "post":
        raise Unsupported("LoRA's dropout is on its input here, not at dropout_position=post")
    targets = None
    if not view[".match_all_linear"] or view[".target_modules"]:
        targets = layers(view[".target_modules"] or [], view)
    method = view[".lora_A_init"] or view[".lora_A_init_method"]
    values = {
        "rank": view[".dim"],
        "alpha": view[".alpha"],
        "dropout": view[".dropout"],
        "target_modules": targets,
        "exclude_modules": layers(view[".exclude_modules"] or [], view),
        "init_method": "kaiming" if method == "uniform" else method,
    }
    return {f"ROLE.lora.{name}": value for name, value in values.items()}


# Devices and engines


def replicas(count: int, view: View) -> int | None:
    """Translate the number of copies of the weights into the number of ranks that shard each."""
    if count == 1:
        return None
    workers = math.prod(_trainers_share(view).values())
    return workers // (view[".dtensor_cfg.tensor_parallel_size"] or 1) // count


def backend(name: str, view: View) -> str:
    if name in ("megatron", "trtllm", "dynamo"):
        raise Replaced(f"vLLM samples in place of {name}", {"generation.backend": "auto"})
    if name not in _ENGINES:
        raise Unsupported(f"{name!r} is none of {', '.join(_ENGINES)}, megatron, trtllm and dynamo")
    return _ENGINES[name]


def engine_precision(name: str, view: View) -> str:
    if name == "fp8":
        raise Replaced("the engine computes in the trainer's precision")
    return "auto" if name == "bfloat16" == view["policy.precision"] else name


def staleness(sampler: str, view: View) -> int:
    """Translate the single controller's choice of groups for a step into a bound on their age."""
    bound = view[
        "async_rl.sampler.max_lookahead_versions"
        if sampler == "in_order"
        else "async_rl.sampler.max_staleness_versions"
    ]
    if sampler in ("in_order", "weight_fifo"):
        return bound
    instead = {"ALGO.max_staleness": bound}
    if sampler == "ready_first":
        raise Replaced("a step waits for its own groups, so that none is older than max_staleness", instead)
    raise Unsupported("a step waits for its own groups here, and slow ones are never thrown away", instead)


def own_devices(are_shared: bool, view: View) -> Values:
    """Give the engines GPUs of their own. NeMo RL's `cluster` includes them, and ours is what the trainer keeps."""
    if are_shared:
        return {}
    return _trainers_share(view) | {f"generation.{key}": count for key, count in _engines_share(view).items()}


def _engines_share(view: View) -> dict[str, int]:
    own = "policy.generation.colocated.resources"
    return {
        "cluster.num_nodes": view[f"{own}.num_nodes"] or 1,
        "cluster.gpus_per_node": view[f"{own}.gpus_per_node"] or view["cluster.gpus_per_node"] or 1,
    }


def _trainers_share(view: View) -> dict[str, int]:
    """Return what the engines leave of the cluster: some GPUs of its only node, or some of its nodes."""
    share = {key: view[key] or 1 for key in ("cluster.num_nodes", "cluster.gpus_per_node")}
    if view["policy.generation.colocated.enabled"] is False:
        key = "cluster.gpus_per_node" if share["cluster.num_nodes"] == 1 else "cluster.num_nodes"
        share[key] -= _engines_share(view)[key]
    return share


# Records


def best(metric: str, view: View) -> Values:
    """Translate the metric by which the best checkpoint is kept."""
    if not has_validation(view):
        raise NoEffect("there is no validation data")
    name = re.search(r"^val.*(loss|accuracy|reward)(/mean)?$", metric)
    if not name:
        raise Unsupported(f"set checkpoint.best_metric to what {metric!r} is called in metrics.jsonl")
    if view.algorithm == "distill":
        return {"checkpoint.save_best": True}
    mode = "max" if view[".higher_is_better"] else "min"
    usual_mode = "min" if name[1] == "loss" else "max"
    return {
        "checkpoint.save_best": True,
        "checkpoint.best_metric": f"val/{name[1]}",
        "checkpoint.best_mode": None if mode == usual_mode else mode,
    }


def minutes(duration: str, view: View) -> float:
    """Translate a duration that is written as DD:HH:MM:SS."""
    days, hours, minutes, seconds = map(int, duration.split(":"))
    return (days * 24 + hours) * 60 + minutes + seconds / 60


def log_dir(folder: str, view: View) -> str:
    """Return the run's own folder. NeMo RL's `log_dir` holds a folder for each run."""
    return f"{folder}/{view.recipe.path.stem}"
