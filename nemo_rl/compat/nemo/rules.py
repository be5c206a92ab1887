"""The rules for NVIDIA NeMo RL's keys whose meaning differs from ours. `compat/rules.py` says what a rule is.

The table finds its rules by name in this module, which therefore imports those of its neighbours.
"""

# ruff: noqa: F401

import math
import re

from nemo_rl.compat.nemo.devices import own_devices, replicas
from nemo_rl.compat.nemo.experts import balancing, extra_heads, frozen_routers, replay, trainer_of
from nemo_rl.compat.nemo.gym import (
    brevity,
    call_tags,
    container_folder,
    fixed_advantage,
    gym,
    gym_gpus,
    served_template,
    served_variable,
    zeroing,
)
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
    verifier,
)
from nemo_rl.compat.nemo.optimizer import megatron_betas, megatron_schedule, optimizer, torch_schedule, value_scale
from nemo_rl.compat.nemo.placeholders import require_path
from nemo_rl.compat.nemo.sources import data, has_validation, repeats
from nemo_rl.compat.nemo.teachers import advantage_bound, is_opd, opd_teacher
from nemo_rl.compat.recipe import NoEffect, Replaced, Unsupported, View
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
_PROGRAMS = r"run_(grpo(_math|_single_controller|_nemo_gym)?|ppo|sft|dpo|rm|distillation(_math|_nemo_gym)?|eval)\.py$"
_ENGINES = {"vllm": "auto", "hf": "builtin", "sglang": "sglang"}


def algorithm(view: View) -> str:
    return "distill" if is_opd(view) else _SECTIONS[_section(view)]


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
    require_program(file, _PROGRAMS)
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


def model(name: str | None, view: View) -> str:
    return require_path(name, view.key, "a model")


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


# Engines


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


# Records


def best(metric: str, view: View) -> Values:
    """Translate the metric by which the best checkpoint is kept."""
    if metric.startswith("val") and not has_validation(view):
        raise NoEffect("there is no validation data")
    name = re.search(r"^(val|train).*(loss|accuracy|reward)(/mean)?$", metric)
    if not name:
        raise Unsupported(f"set checkpoint.best_metric to what {metric!r} is called in metrics.jsonl")
    if view.algorithm == "distill":
        return {"checkpoint.save_best": True} if has_validation(view) else {}
    mode = "max" if view[".higher_is_better"] else "min"
    usual_mode = "min" if name[2] == "loss" else "max"
    is_the_reward = name[2] == "accuracy" and view.algorithm in ("grpo", "ppo")  # NeMo RL's name for its mean
    return {
        "checkpoint.save_best": True,
        "checkpoint.best_metric": f"{name[1]}/{'reward' if is_the_reward else name[2]}",
        "checkpoint.best_mode": None if mode == usual_mode else mode,
    }


def minutes(duration: str, view: View) -> float:
    """Translate a duration that is written as DD:HH:MM:SS."""
    days, hours, minutes, seconds = map(int, duration.split(":"))
    return (days * 24 + hours) * 60 + minutes + seconds / 60


def log_dir(folder: str, view: View) -> str:
    """Return the run's own folder. NeMo RL's `log_dir` holds a folder for each run."""
    return f"{folder}/{view.recipe.path.stem}"
