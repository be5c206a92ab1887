"""Where SkyRL's keys mean something else than ours."""

import math
import re
from typing import Any

from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import UNCAPPED, Values, length_penalty, listed, require_program

_ALGORITHM, _ENGINE = "trainer.algorithm", "generator.inference_engine"
_PROGRAMS = r"(\Wmain_base|dapo\Wmain_dapo(_fully_async)?|async\Wmain_(fully_)?async|main_llm_judge)(\.py)?$"
_AGGREGATIONS = {"token_mean": "token_mean", "sequence_mean": "sequence_mean", "prompt_mean": "prompt_mean"}
_SEARCH = {"search_url": "http://127.0.0.1:8000/retrieve", "topk": 3, "timeout": 30, "log_requests": False}


def release(values: Values) -> str | None:
    """Since 0.4 the package is `skyrl`, and the engine's keys have a section of their own."""
    signs = [any(key.startswith(f"{_ENGINE}.") for key in values)]
    signs += (
        [bool(re.search(r"^skyrl\.|examples[./]train[./]", values["entry_point"]))] if "entry_point" in values else []
    )
    return None if all(signs) else "0.4" if any(signs) else "0.3"


def algorithm(view: View) -> str:
    if view.recipe.table.name == "skyrl-sft":
        return "sft"
    return "ppo" if view[f"{_ALGORITHM}.advantage_estimator"] == "gae" else "grpo"


def engine(view: View) -> str:
    return "sglang" if view[f"{_ENGINE}.backend"] == "sglang" else "vllm"


def entry_point(module: str, view: View) -> Values:
    require_program(module, _PROGRAMS)
    return {"ALGO.max_staleness": 1} if "main_async" in module else {}


def staleness(steps: int, view: View) -> int:
    if not (view[".fully_async.enabled"] or "fully_async" in (view["entry_point"] or "")):
        raise NoEffect("the run is not fully asynchronous")
    return steps


def samples(prompts: int, view: View) -> Values:
    size = prompts * view["generator.n_samples_per_prompt"]
    if "critic" in view.key:
        return {"ppo.critic.global_batch_size": size}
    return {"ALGO.global_batch_size": size, "ALGO.shuffle_updates": prompts == view[".train_batch_size"]}


def warmup(updates: int, view: View) -> int:
    if view.algorithm == "sft":
        return updates
    per_pass = view["trainer.train_batch_size"] // view[f"trainer.{view.row.role}_mini_batch_size"]
    return math.ceil(updates / (max(1, per_pass) * view["trainer.update_epochs_per_batch"]))


def lengths(prompt: int, view: View) -> Values:
    response, context = max(view["generator.sampling_params.max_generate_length"], _val_length(view) or 0), prompt
    values: Values = {"data.max_prompt_length": prompt}
    if view["generator.max_turns"] > 1:
        values["ALGO.env.max_input_length"] = context = view["generator.max_input_length"] or prompt
    return values | {"policy.max_seq_len": max(prompt, context) + response}


def _starts_afresh(view: View) -> bool:
    """Since 0.4, naming one of validation's settings gives the others the defaults of any sampling."""
    given = view.recipe.given
    return view.recipe.release != "0.3" and any(given[key] is not None for key in given if "eval_sampling" in key)


def _val_length(view: View) -> int | None:
    return view["generator.eval_sampling_params.max_generate_length"] or (1024 if _starts_afresh(view) else None)


def val_length(tokens: int | None, view: View) -> int | None:
    return None if (own := _val_length(view)) == view[".sampling_params.max_generate_length"] else own


def val_temperature(temperature: float | None, view: View) -> float:
    return float(_starts_afresh(view)) if temperature is None else temperature


def as_the_policy(value: Any, view: View) -> Values:
    if value != view[view.key.replace(".ref.", ".policy.")]:
        raise Unsupported("the reference has the policy's config")
    return {}


def as_in_training(value: Any, view: View) -> Values:
    if (value or None) != (view[view.key.replace("eval_", "")] or None):
        raise Unsupported("validation has training's stop strings, min_p and penalties")
    return {}


def same_temperature(temperature: float, view: View) -> Values:
    if temperature != view["generator.sampling_params.temperature"]:
        raise Unsupported("the trainer's temperature is the sampler's")
    return {}


def same_model(name: str, view: View) -> Values:
    if name != view[".policy.model.path"]:
        raise Unsupported("the reference is the initial policy")
    return {}


def own_devices(are_shared: bool, view: View) -> Values:
    if are_shared or not view[f"{_ENGINE}.run_engines_locally"]:
        return {}
    keys = ("num_engines", "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
    gpus = math.prod(view[f"{_ENGINE}.{key}"] for key in keys)
    per_node = math.gcd(gpus, 8) if gpus > 8 else gpus
    return {"generation.cluster.num_nodes": gpus // per_node, "generation.cluster.gpus_per_node": per_node}


def urls(servers: list[str], view: View) -> Values:
    own = [server if "://" in server else f"http://{server}" for server in listed(servers, view)]
    return {"generation.urls": own, "generation.backend": engine(view)}


def mebibytes(gibibytes: float, view: View) -> float:
    return gibibytes * 1024


def aggregation(name: str, view: View) -> Any:
    if name == "seq_mean_token_sum_norm":
        context = view["generator.max_input_length"] or view["trainer.max_prompt_length"]
        length = view[".max_seq_len"] or context + view["generator.sampling_params.max_generate_length"]
        return {"ALGO.loss.aggregation": "constant", "ALGO.loss.normalizer": length}
    if name == "token_mean_legacy":  # the mean of the micro-batches' means
        return "sequence_mean" if (view["trainer.micro_train_batch_size_per_gpu"] or 1) == 1 else "token_mean"
    if name not in _AGGREGATIONS:
        raise Unsupported(f"{name!r} is none of {', '.join(_AGGREGATIONS)} and seq_mean_token_sum_norm")
    return "auto" if name == "token_mean" and view[".policy_loss_type"] not in ("gspo", "sapo") else name


def kl(coefficient: float, view: View) -> Values:
    sections = {
        ".use_kl_loss": ("kl_coeff", "kl_estimator"),
        ".use_kl_in_reward": ("kl_reward.coeff", "kl_reward.estimator"),
    }
    if not (used := [keys for switch, keys in sections.items() if view[switch]]):
        raise NoEffect("use_kl_loss and use_kl_in_reward are off")
    estimator = (
        "abs" if view[".use_abs_kl"] else "k3" if view[".use_kl_estimator_k3"] else view[".kl_estimator_type"] or "k3"
    )
    return {f"ALGO.{key}": value for keys in used for key, value in zip(keys, (coefficient, estimator), strict=True)}


def below_one(distance: float, view: View) -> float:
    return max(0, round(1 - distance, 12))


def above_one(distance: float, view: View) -> float:
    return 1 + distance


def cap(limit: float, view: View) -> float:
    return limit if limit > 0 else UNCAPPED


def overlong(buffer: int, view: View) -> Values:
    if "dapo" not in (view["entry_point"] or "") and not view.has(view.key):
        raise NoEffect("only the DAPO example charges it")
    limit = view["generator.sampling_params.max_generate_length"]
    return length_penalty(buffer, view[".overlong_buffer_penalty_factor"], limit, limit)


def environment(name: str, view: View) -> Values:
    if name == "llm_as_a_judge":
        model, url = (view[f"environment.skyrl_gym.{name}.{key}"] for key in ("model", "base_url"))
        judge = {"url": url or "https://api.openai.com/v1", "model": model or "gpt-4o-mini"}
        key = {} if url else {"ALGO.env.judge.api_key": "${oc.env:OPENAI_API_KEY}"}
        return {"ALGO.env.name": "judge"} | {f"ALGO.env.judge.{own}": value for own, value in judge.items()} | key
    usual = {f"ALGO.env.skyrl_gym.configs.search.{key}": value for key, value in _SEARCH.items() if name == "search"}
    return {"ALGO.env.name": "skyrl_gym", "ALGO.env.skyrl_gym.id": name} | usual


def turn_format(is_a_chat: bool, view: View) -> Any:
    if view[".max_turns"] == 1:
        raise NoEffect("an episode has one turn")
    rewrites = view[".step_wise_trajectories"] or view[".chat_template.name_or_path"]
    return "continued" if not is_a_chat else "chat" if rewrites else "appended"


def chat_template(name: str, view: View) -> Any:
    if view[".chat_template.source"] == "file":
        return str(view.find(name) or name)
    if name not in ("qwen3_with_thinking", "qwen3_without_thinking"):
        return name
    if name == "qwen3_with_thinking":
        return {"ALGO.env.turn_format": "appended"}
    raise NoEffect("Qwen3's own template drops earlier reasoning, and each turn is trained in the context that it had")


def export_path(folder: str, view: View) -> str:
    if (view[".hf_save_interval"] or 0) <= 0:
        raise NoEffect("hf_save_interval is off")
    return folder


def split(names: str | list[str], view: View) -> Values:
    key, limit = view.row.to.split()
    if first := re.fullmatch(r"(\w+)\[:(\d+)\]", ",".join(listed(names, view))):
        return {key: first[1], limit: int(first[2])}
    if any("[" in name for name in listed(names, view)):
        raise Unsupported("a split is taken whole, or as NAME[:COUNT]")
    return {key: names}
