"""The rules for SkyRL's keys whose meaning differs from ours. `compat/rules.py` says what a rule is."""

import math
import re
from typing import Any

from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import UNCAPPED, Values, length_penalty, listed, require_program

_ALGORITHM = "trainer.algorithm"
_ENGINE = "generator.inference_engine"
_PROGRAMS = r"(\Wmain_base|dapo\Wmain_dapo(_fully_async)?|async\Wmain_(fully_)?async|main_llm_judge)(\.py)?$"
_AGGREGATIONS = {"token_mean": "token_mean", "sequence_mean": "sequence_mean", "prompt_mean": "prompt_mean"}
_SEARCH = {"search_url": "http://127.0.0.1:8000/retrieve", "topk": 3, "timeout": 30, "log_requests": False}


def release(values: Values) -> str | None:
    """Return the older release that a recipe is for, or None for the newest.

    Since 0.4 the package is `skyrl`, and the engine's keys have a section of their own. A recipe with both signs is
    taken for the newest release, one with a single sign for 0.4, and one with neither for 0.3.
    """
    signs = [any(key.startswith(f"{_ENGINE}.") for key in values)]
    if "entry_point" in values:
        signs.append(bool(re.search(r"^skyrl\.|examples[./]train[./]", values["entry_point"])))
    if all(signs):
        return None
    return "0.4" if any(signs) else "0.3"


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
    """Translate the size of an update, which SkyRL counts in prompts and we count in samples."""
    size = prompts * view["generator.n_samples_per_prompt"]
    if "critic" in view.key:
        return {"ppo.critic.global_batch_size": size}
    return {"ALGO.global_batch_size": size, "ALGO.shuffle_updates": prompts == view[".train_batch_size"]}


def warmup(updates: int, view: View) -> int:
    """Translate the warm-up, which SkyRL counts in updates and we count in steps."""
    if view.algorithm == "sft":
        return updates
    per_pass = view["trainer.train_batch_size"] // view[f"trainer.{view.row.role}_mini_batch_size"]
    return math.ceil(updates / (max(1, per_pass) * view["trainer.update_epochs_per_batch"]))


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

    Since 0.4 that happens as soon as a recipe sets one of validation's sampling options.
    """
    given = view.recipe.given
    return view.recipe.release != "0.3" and any(given[key] is not None for key in given if "eval_sampling" in key)


def _val_length(view: View) -> int | None:
    return view["generator.eval_sampling_params.max_generate_length"] or (
        1024 if _resets_validation_defaults(view) else None
    )


def val_length(tokens: int | None, view: View) -> int | None:
    length = _val_length(view)
    return None if length == view[".sampling_params.max_generate_length"] else length


def val_temperature(temperature: float | None, view: View) -> float:
    if temperature is not None:
        return temperature
    return 1.0 if _resets_validation_defaults(view) else 0.0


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
    """Give the engines GPUs of their own, on nodes of up to 8, unless they share the trainer's or run elsewhere."""
    if are_shared or not view[f"{_ENGINE}.run_engines_locally"]:
        return {}
    keys = ("num_engines", "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
    gpus = math.prod(view[f"{_ENGINE}.{key}"] for key in keys)
    per_node = math.gcd(gpus, 8) if gpus > 8 else gpus
    return {"generation.cluster.num_nodes": gpus // per_node, "generation.cluster.gpus_per_node": per_node}


def urls(servers: list[str], view: View) -> Values:
    addresses = [server if "://" in server else f"http://{server}" for server in listed(servers, view)]
    return {"generation.urls": addresses, "generation.backend": engine(view)}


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
    """Translate the KL coefficient, which SkyRL uses for the loss, the reward, both or neither."""
    in_loss = view[".use_kl_loss"]
    in_reward = view[".use_kl_in_reward"]
    if not (in_loss or in_reward):
        raise NoEffect("use_kl_loss and use_kl_in_reward are off")
    if view[".use_abs_kl"]:
        estimator = "abs"
    elif view[".use_kl_estimator_k3"]:
        estimator = "k3"
    else:
        estimator = view[".kl_estimator_type"] or "k3"
    values: Values = {}
    if in_loss:
        values |= {"ALGO.kl_coeff": coefficient, "ALGO.kl_estimator": estimator}
    if in_reward:
        values |= {"ALGO.kl_reward.coeff": coefficient, "ALGO.kl_reward.estimator": estimator}
    return values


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
    """Translate `env_class`. The judge becomes our own, and any other runs in skyrl-gym."""
    if name == "llm_as_a_judge":
        model = view[f"environment.skyrl_gym.{name}.model"]
        url = view[f"environment.skyrl_gym.{name}.base_url"]
        values: Values = {
            "ALGO.env.name": "judge",
            "ALGO.env.judge.url": url or "https://api.openai.com/v1",
            "ALGO.env.judge.model": model or "gpt-4o-mini",
        }
        if not url:
            values["ALGO.env.judge.api_key"] = "${oc.env:OPENAI_API_KEY}"
        return values
    values = {"ALGO.env.name": "skyrl_gym", "ALGO.env.skyrl_gym.id": name}
    if name == "search":
        values |= {f"ALGO.env.skyrl_gym.configs.search.{key}": value for key, value in _SEARCH.items()}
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


def export_path(folder: str, view: View) -> str:
    if (view[".hf_save_interval"] or 0) <= 0:
        raise NoEffect("hf_save_interval is off")
    return folder


def split(names: str | list[str], view: View) -> Values:
    """Translate the name of a split, which may take its first rows as in `train[:100]`."""
    key, limit = view.row.to.split()
    if first := re.fullmatch(r"(\w+)\[:(\d+)\]", ",".join(listed(names, view))):
        return {key: first[1], limit: int(first[2])}
    if any("[" in name for name in listed(names, view)):
        raise Unsupported("a split is taken whole, or as NAME[:COUNT]")
    return {key: names}
