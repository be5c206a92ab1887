"""The rules for NVIDIA NeMo RL's keys whose meaning differs from ours. `compat/rules.py` says what a rule is."""

import math
import re

from nemo_rl.compat.nemo.sources import data, has_validation, repeats  # noqa: F401 (`data` is a rule)
from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import UNCAPPED, Values, cispo_bounds, layers, length_penalty, ppo_bounds, require_program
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
_BOUNDS = {"tis": "clip", "icepop": "mask"}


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
    require_program(file, r"run_(grpo(_math)?|ppo|sft|dpo|rm|distillation(_math)?|eval)\.py$")
    return {}


def epochs(count: int, view: View) -> Values:
    return {"ALGO.max_num_epochs": count, "data.drop_last": True}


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


def _max_seq_len(view: View) -> int:
    return view["policy.max_total_sequence_length"] or view["policy.generation.vllm_cfg.max_model_len"]


def input_length(tokens: int, view: View) -> Values:
    if view.algorithm in ("sft", "dpo", "rm"):
        limit = None if tokens == _max_seq_len(view) else tokens
        return {"data.tokenization.max_length": limit, "data.tokenization.truncation_side": None}
    return {"data.max_prompt_length": _prompt_length(tokens, view), "policy.max_seq_len": _max_seq_len(view)}


def _prompt_length(tokens: int, view: View) -> int | None:
    """Return the limit on a prompt, or None for our default, which is what the limit on a response leaves."""
    if tokens >= _max_seq_len(view) and not response_length(view["policy.generation.max_new_tokens"], view):
        return None
    return min(tokens, _max_seq_len(view) - 1)


def response_length(tokens: int, view: View) -> int | None:
    is_needed = view[f"{_section(view)}.reward_shaping.enabled"]
    return min(tokens, _max_seq_len(view) - 1) if is_needed or tokens < _max_seq_len(view) else None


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


def own_devices(are_shared: bool, view: View) -> Values:
    """Give the engines GPUs of their own. NeMo RL's `cluster` includes them, and ours is what the trainer keeps."""
    if are_shared:
        return {}
    nodes = view["cluster.num_nodes"]
    gpus = view["cluster.gpus_per_node"]
    engine_nodes = view[".colocated.resources.num_nodes"] or 1
    engine_gpus = view[".colocated.resources.gpus_per_node"] or gpus
    left = {"cluster.gpus_per_node": gpus - engine_gpus} if nodes == 1 else {"cluster.num_nodes": nodes - engine_nodes}
    return left | {"generation.cluster.num_nodes": engine_nodes, "generation.cluster.gpus_per_node": engine_gpus}


# The optimizer


def optimizer(name: str, view: View) -> Values:
    if name.endswith("AdamW8bit"):
        return {"UPDATE.optimizer": "adamw_8bit"}
    if not name.endswith(("AdamW", "FusedAdam")):
        raise Unsupported("the optimizer is AdamW, in 32 or 8 bits, or Megatron's Muon")
    return {}


def value_scale(factor: float, view: View) -> Values:
    """Translate a factor on the value loss. Under Adam it only changes where clipping and epsilon take effect."""
    is_megatron = view["value.megatron_cfg.enabled"]
    norm = view["value.max_grad_norm"]
    max_norm = norm / factor if norm else norm
    eps = view["value.megatron_cfg.optimizer.adam_eps" if is_megatron else "value.optimizer.kwargs.eps"]
    return {"ppo.critic.max_grad_norm": max_norm, "ppo.critic.adam_eps": (eps or 1e-8) / factor}


def megatron_betas(first: float, view: View) -> list[float]:
    return [first, view[".optimizer.adam_beta2"]]


def megatron_schedule(style: str, view: View) -> Values:
    if style not in ("constant", "linear", "cosine"):
        raise Unsupported(f"{style!r} is none of constant, linear and cosine")
    peak = view[".optimizer.lr"]
    values: Values = {"lr_schedule": style}
    if steps := view[".scheduler.lr_warmup_iters"]:
        values |= {
            "warmup_steps": steps,
            "warmup_start_ratio": round((view[".scheduler.lr_warmup_init"] or 0) / peak, 9),
        }
    if style != "constant":
        floor = round((view[".optimizer.min_lr"] or 0) / peak, 9)
        values |= {"min_lr_ratio": floor, "lr_total_steps": view[".scheduler.lr_decay_iters"]}
    return {f"UPDATE.{name}": value for name, value in values.items()}


def torch_schedule(chain: str | list[Values], view: View) -> Values:
    """Translate a chain of torch's schedulers: an optional linear warm-up, and then constant, cosine or linear."""
    if isinstance(chain, str):
        chain = [{"name": chain, "kwargs": view.under(".scheduler.kwargs")}]
    parts = [(entry["name"].rpartition(".")[2], entry.get("kwargs") or {}) for entry in chain if "name" in entry]
    milestones = [step for entry in chain for step in entry.get("milestones", ())]
    values: Values = {}
    switch = milestones[0] if milestones else math.inf
    match parts:
        case [("LinearLR", rise), *rest] if rise.get("end_factor", 1) == 1 and switch >= rise.get("total_iters", 5):
            steps = rise.get("total_iters", 5)
            parts = rest
            values = {"warmup_steps": steps, "warmup_start_ratio": rise.get("start_factor", 1 / 3)}
    start = values.get("warmup_steps", 0)
    match parts:
        case [] | [("ConstantLR", {"factor": 1})]:
            pass
        case [("CosineAnnealingLR", fall)] if milestones in ([], [start]):
            floor = fall.get("eta_min", 0) / view[".optimizer.kwargs.lr"]
            values |= {
                "lr_schedule": "cosine",
                "lr_total_steps": start + fall["T_max"],
                "min_lr_ratio": round(floor, 9),
            }
        case [("LinearLR", {"start_factor": 1} as fall)] if milestones in ([], [start]):
            values |= {
                "lr_schedule": "linear",
                "lr_total_steps": start + fall["total_iters"],
                "min_lr_ratio": fall["end_factor"],
            }
        case _:
            raise Unsupported("a schedule is a linear warm-up, and then constant, linear or a cosine")
    return {f"UPDATE.{name}": value for name, value in values.items()}


# Advantages, rewards and the loss


def estimator(name: str, view: View) -> str:
    if name == "reinforce_plus_plus":
        return "reinforce++" if view[".adv_estimator.minus_baseline"] is False else "reinforce++_baseline"
    if name not in ("grpo", "gae"):
        raise Unsupported(f"{name!r} is none of grpo, gae and reinforce_plus_plus")
    return name


def lambdas(usual: float, view: View) -> Values:
    """Translate GAE's lambda, of which the policy and the critic may each have their own."""
    policy = view[".adv_estimator.gae_lambda_policy"]
    value = view[".adv_estimator.gae_lambda_value"]
    if policy is None:
        policy = usual
    if value is None:
        value = usual
    if alpha := view[".adv_estimator.length_adaptive_alpha"]:
        return {"ALGO.advantage.lam_by_length": alpha, "ALGO.advantage.return_lam": value}
    return {"ALGO.advantage.lam": policy, "ALGO.advantage.return_lam": None if value == policy else value}


def reward(name: str, view: View) -> Values:
    if name == "dapo_math_verify":
        return {"ALGO.env.reward": "pkg://nemo_rl/compat/verl/scorers.py:dapo", "ALGO.env.reward_kwargs.wrong": 0}
    if name != "hf_math_verify":
        raise Unsupported(f"{name!r} is neither hf_math_verify nor dapo_math_verify")
    return {"ALGO.env.reward": "math"}


def scaling(is_on: bool, view: View) -> Values:
    """Translate a mapping from one range of rewards to another into a clip, a scale and a shift."""
    if not is_on:
        return {}
    low = view[".reward_scaling.source_min"]
    high = view[".reward_scaling.source_max"]
    new_low = view[".reward_scaling.target_min"]
    new_high = view[".reward_scaling.target_max"]
    scale = (new_high - new_low) / (high - low)
    values = {"min": low, "max": high, "scale": scale, "shift": new_low - low * scale}
    return {f"ALGO.shaping.{name}": value for name, value in values.items()}


def overlong(is_on: bool, view: View) -> Values:
    if not is_on:
        return {}
    factor = view[".reward_shaping.stop_properly_penalty_coef"]
    if factor is not None:
        if factor or view[".reward_scaling.enabled"]:
            raise Unsupported("a response that is cut off can only score 0 before scaling (stop_properly_penalty_coef)")
        return {"ALGO.shaping.zero_truncated": True}
    buffer = view[".reward_shaping.overlong_buffer_length"]
    penalty = view[".reward_shaping.overlong_buffer_penalty"]
    limit = min(view["policy.generation.max_new_tokens"], _max_seq_len(view) - 1)
    return length_penalty(buffer, penalty, view[".reward_shaping.max_response_length"], limit)


def kl(coefficient: float, view: View) -> Values:
    if not coefficient:
        return {"ALGO.kl_coeff": 0}
    name = view[".reference_policy_kl_type"] or "k3"
    if view[".use_kl_in_reward"]:
        return {"ALGO.kl_reward.coeff": coefficient, "ALGO.kl_reward.estimator": name}
    if name != "k3":
        raise Unsupported(
            "of the estimators with NeMo RL's score-function term, k3 is offered (reference_policy_kl_type)"
        )
    return {"ALGO.kl_coeff": coefficient, "ALGO.kl_estimator": "k3+"}


def plain_kl(is_weighted: bool, view: View) -> Values:
    if is_weighted:
        raise Unsupported("the KL term is not weighted by the sampler's probabilities")
    return {}


def kl_clamp(bound: float, view: View) -> Values:
    if bound != (20 if "input" in view.key else 10):
        raise Unsupported("k3 clamps its input at 20 and its result at 10")
    return {}


def loss(per_token: bool, view: View) -> Values:
    """Choose the policy loss and its aggregation from NeMo RL's several switches."""
    usual = "sequence_mean" if view[".sequence_level_importance_ratios"] else "token_mean"
    wanted = "token_mean" if per_token else "sequence_mean"
    values: Values = {"ALGO.loss.aggregation": "auto" if wanted == usual else wanted}
    if view[".disable_ppo_ratio"] or view[".force_on_policy_ratio"]:  # a ratio of 1 has the same gradient
        return values | {"ALGO.loss.name": "policy_gradient"}
    low = view[".ratio_clip_min"]
    high = view[".ratio_clip_max"]
    if view[".use_cispo"]:
        return values | {"ALGO.loss.name": "cispo"} | cispo_bounds(low, high)
    values |= ppo_bounds(low, high)
    if usual == "sequence_mean":
        if view[".ratio_clip_c"]:
            raise Unsupported("gspo has no dual clip (ratio_clip_c)")
        return values | {"ALGO.loss.name": "gspo"}
    if view[".ratio_clip_c"]:
        values |= {"ALGO.loss.name": "dual_clip", "ALGO.loss.dual_clip_ratio": view[".ratio_clip_c"]}
    return values


def importance(is_on: bool, view: View) -> Values:
    if not is_on:
        return {}
    kind = view[".truncated_importance_sampling_type"] or "tis"
    if kind not in _BOUNDS:
        raise Unsupported(f"truncated_importance_sampling_type {kind!r} is neither tis nor icepop")
    values = {
        "level": "sequence" if view[".sequence_level_importance_ratios"] else "token",
        "mode": _BOUNDS[kind],
        "max": view[".truncated_importance_sampling_ratio"] or UNCAPPED,
        "min": view[".truncated_importance_sampling_ratio_min"] or 0,
    }
    return {f"ALGO.importance_sampling.{name}": value for name, value in values.items()}


def exact(tokens: int, view: View) -> str:
    """Translate distillation over the teacher's top k tokens into the KL over the whole vocabulary."""
    return "full"


# Records


def best(metric: str, view: View) -> Values:
    """Translate the metric by which the best checkpoint is kept."""
    if not has_validation(view):
        raise NoEffect("there is no validation data")
    name = re.search(r"^val.*(loss|accuracy|reward)$", metric)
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
