"""The rules for SkyRL's keys whose meaning differs from ours. `compat/rules.py` says what a rule is."""

import math
import re
from pathlib import Path
from typing import Any

from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import UNCAPPED, Values, length_penalty, listed, require_program, user_code
from nemo_rl.compat.skyrl.programs import find_module, known_program
from nemo_rl.compat.source_defaults import dataclass_defaults, yaml_defaults
from nemo_rl.config.files import read_text

_ALGORITHM = "trainer.algorithm"
_ENGINE = "generator.inference_engine"
# The programs that do only what their keys and this file say. They go by name, because their code changes from one
# release to the next. `programs.py` knows others by their code.
_PROGRAMS = (
    r"(\Wmain_(base|generate|sft|on_policy_distill|sft_with_callbacks)|\Wsft_trainer"
    r"|dapo\Wmain_dapo(_fully_async)?|async\Wmain_(fully_)?async)(\.py)?$"
)
_NO_UPPER_BOUND = 1e30
_AGGREGATIONS = {"token_mean": "token_mean", "sequence_mean": "sequence_mean", "prompt_mean": "prompt_mean"}
# The options that SkyRL's config gives an environment, and that its class has no defaults for.
_ENVIRONMENT_DEFAULTS: dict[str, Values] = {
    "search": {"search_url": "http://127.0.0.1:8000/retrieve", "topk": 3, "timeout": 30, "log_requests": False},
    "llm_as_a_judge": {"model": "gpt-4o-mini", "base_url": None},
}


def own_defaults(package: Path, table_name: str, trainer: str | None) -> Values:
    """Return the defaults in SkyRL's source: its dataclasses, or the Hydra config of skyrl-train."""
    if package.name == "skyrl_train":
        return yaml_defaults(package / "config" / "ppo_base_config.yaml")
    files = [package / "train" / "config" / name for name in ("config.py", "sft_config.py")]
    return dataclass_defaults(files, "SFTConfig" if table_name == "skyrl-sft" else "SkyRLTrainConfig")


def _is_skyrl_train(view: View) -> bool:
    return (view.recipe.release or "").startswith("train-")


def _is_before_0_2(view: View) -> bool:
    return _is_skyrl_train(view) or view.recipe.release == "0.1"


def algorithm(view: View) -> str:
    if view.recipe.table.name == "skyrl-sft":
        return "sft"
    program = view["entry_point"] or ""
    if "main_generate" in program:
        return "eval"
    if "main_on_policy_distill" in program:
        return "distill"
    return "ppo" if view[f"{_ALGORITHM}.advantage_estimator"] == "gae" else "grpo"


def engine(view: View) -> str:
    return "sglang" if view[f"{_ENGINE}.backend"] == "sglang" else "vllm"


def trainer_of(view: View) -> str | None:
    """Return the backend that trains the recipe's models, such as `megatron`."""
    if view.algorithm == "eval":
        return None
    return view["strategy" if view.algorithm == "sft" else "trainer.strategy"]


def model_of(view: View) -> str | None:
    """Return the name of the model of the row's role."""
    return view["model.path" if view.algorithm == "sft" else f"trainer.{view.row.role}.model.path"]


def entry_point(module: str, view: View) -> Values:
    if program := known_program(view):
        classes = {name: _class_file(reference, view) for name, reference in program.environments.items()}
        return {"ALGO.env.skyrl_gym.classes": classes} if classes else {}
    require_program(module, _PROGRAMS)
    if view.algorithm == "distill":
        is_plain = view[f"{_ALGORITHM}.advantage_estimator"] == "no_op" and view[f"{_ALGORITHM}.use_kl_in_reward"]
        if not is_plain or view[f"{_ALGORITHM}.use_kl_loss"] or view[f"{_ALGORITHM}.advantage_batch_normalize"]:
            raise Unsupported("distillation needs no_op and use_kl_in_reward, and no KL loss or normalisation")
    return {"ALGO.max_staleness": 1} if "main_async" in module else {}


def _class_file(reference: str, view: View) -> str:
    """Return an environment's MODULE:CLASS as PATH.py:NAME."""
    module, _, name = reference.partition(":")
    file = find_module(module, view)
    if not file:
        raise Unsupported(f"it registers {reference}, whose file is not here")
    return user_code(str(file), name, view, "turns")


def estimator(name: str, view: View) -> str:
    assert view.row.values
    program = known_program(view)
    if name == "simple_baseline" and program and program.adds == "the batch's baseline":
        return "pkg://nemo_rl/compat/skyrl/estimators.py:batch_baseline"
    if name not in view.row.values:
        raise Unsupported(f"{name!r:.60} is none of {', '.join(view.row.values)}")
    return view.row.values[name]


def val_data(files: str | list[str], view: View) -> Values:
    return {"eval.dataset_name" if view.algorithm == "eval" else "data.val_dataset_name": files}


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


def micro_batch(size: int, view: View) -> int:
    """Translate the samples in a forward pass. SkyRL's last may be smaller, and ours must divide an update."""
    if view.algorithm == "sft":
        return math.gcd(size, view["batch_size"])
    return math.gcd(size, view["trainer.policy_mini_batch_size"] * view["generator.n_samples_per_prompt"])


def warmup(updates: int, view: View) -> int:
    """Translate the warm-up, which SkyRL counts in updates and we count in steps."""
    if view[".optimizer_config.scheduler"] == "constant":
        raise NoEffect("in SkyRL too: the scheduler constant has no warm-up, unlike constant_with_warmup")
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

    In the package `skyrl` that happens as soon as a recipe sets one of validation's sampling options.
    """
    given = view.recipe.given
    return not _is_skyrl_train(view) and any(given[key] is not None for key in given if "eval_sampling" in key)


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


def repetition_penalty(penalty: float, view: View) -> float:
    if not _is_skyrl_train(view):
        raise NoEffect("SkyRL does not pass it to the engine, except under additional_kwargs")
    return penalty


def reference_model(name: str, view: View) -> Values:
    if view.algorithm == "distill":
        return {"distill.teacher.model_name": name}
    if name != view[".policy.model.path"]:
        raise Unsupported("the reference is the initial policy")
    return {}


def own_devices(are_shared: bool, view: View) -> Values:
    """Give the engines GPUs of their own, on nodes of up to 8, unless they share the trainer's or run elsewhere."""
    if (are_shared and view.algorithm != "eval") or not view[f"{_ENGINE}.run_engines_locally"]:
        return {}
    keys = ("num_engines", "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
    gpus = math.prod(view[f"{_ENGINE}.{key}"] for key in keys)
    per_node = math.gcd(gpus, 8) if gpus > 8 else gpus
    section = "cluster" if view.algorithm == "eval" else "generation.cluster"
    return {f"{section}.num_nodes": gpus // per_node, f"{section}.gpus_per_node": per_node}


def urls(servers: list[str], view: View) -> Values:
    addresses = [server if "://" in server else f"http://{server}" for server in listed(servers, view)]
    return {"generation.urls": addresses, "generation.backend": engine(view)}


def proxy(url: str, view: View) -> Values:
    if not view[".external_server_urls"]:
        raise Unsupported("weights are sent to each server, so name them in external_server_urls")
    return {}


def served_template(file: str, view: View) -> str:
    if re.search(_PROGRAMS, view["entry_point"] or ".main_base") or known_program(view):
        raise NoEffect("SkyRL's own generator renders the chats, and sends the engine tokens")
    return str(view.find(file) or file)


def mebibytes(gibibytes: float, view: View) -> float:
    return gibibytes * 1024


def aggregation(name: str, view: View) -> Any:
    is_old = _is_before_0_2(view)  # it reduced each micro-batch by itself
    if is_old and view[".policy_loss_type"] == "importance_sampling":
        return "token_sum"
    if name == "seq_mean_token_sum_norm":
        context = view["generator.max_input_length"] or view["trainer.max_prompt_length"]
        length = view[".max_seq_len"] or context + view["generator.sampling_params.max_generate_length"]
        return {"ALGO.loss.aggregation": "constant", "ALGO.loss.normalizer": length}
    if name == "token_mean_legacy" or (name == "token_mean" and is_old):  # the mean of the micro-batches' means
        return "sequence_mean" if (view["trainer.micro_train_batch_size_per_gpu"] or 1) == 1 else "token_mean"
    if name not in _AGGREGATIONS:
        raise Unsupported(f"{name!r} is none of {', '.join(_AGGREGATIONS)} and seq_mean_token_sum_norm")
    return "auto" if name == "token_mean" and view[".policy_loss_type"] not in ("gspo", "sapo") else name


def _learns_from_the_kl_loss(view: View) -> bool:
    """Return whether the KL term of the loss is on and has a gradient. It used to be computed without one."""
    return bool(view[".use_kl_loss"]) and not _is_before_0_2(view)


def entropy(coefficient: float, view: View) -> Values:
    """Translate the entropy bonus, which is the mean over a micro-batch's tokens whatever `loss_reduction` is."""
    values: Values = {"ALGO.entropy_coeff": coefficient}
    if coefficient and not _learns_from_the_kl_loss(view):  # or else it is averaged as the KL term is
        has_token_budget = (view["trainer.max_tokens_per_microbatch"] or 0) > 0
        is_alone = (view["trainer.micro_train_batch_size_per_gpu"] or 1) == 1 and not has_token_budget
        values["ALGO.loss.penalty_aggregation"] = "sequence_mean" if is_alone else "token_mean"
    return values


def kl(coefficient: float, view: View) -> Values:
    """Translate the KL coefficient, which SkyRL uses for the loss, the reward, both or neither."""
    if view.algorithm == "distill":
        raise NoEffect("the example's reward is the whole log-ratio to the teacher")
    in_loss = _learns_from_the_kl_loss(view)
    in_reward = view[".use_kl_in_reward"]
    if not (in_loss or in_reward):
        if view[".use_kl_loss"]:
            raise NoEffect("in this SkyRL too: until 0.2 the KL loss had no gradient")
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
        values["ALGO.loss.penalty_aggregation"] = "sequence_mean"
    if in_reward:
        values |= {"ALGO.kl_reward.coeff": coefficient, "ALGO.kl_reward.estimator": estimator}
    return values


def below_one(distance: float, view: View) -> float:
    return max(0, round(1 - distance, 12))


def above_one(distance: float, view: View) -> float:
    return 1 + distance


def lower_clip(distance: float, view: View) -> Values:
    if view[".policy_loss_type"] == "rollout_is":
        return {"ALGO.loss.min_ratio": below_one(distance, view)}
    return _clip("ALGO.loss.clip_low", distance, view)


def upper_clip(distance: float, view: View) -> Values:
    if view[".policy_loss_type"] == "rollout_is":
        return {"ALGO.loss.max_ratio": above_one(distance, view)}
    return _clip("ALGO.loss.clip_high", distance, view)


def _clip(target: str, distance: float, view: View) -> Values:
    """Set one side of the clip, unless the recipe leaves it to `clip_ratio`."""
    is_implied = not view.has(view.key) and (view.has(".eps_clip") or distance == 0.2)
    return {} if is_implied else {target: distance}


def sequence_mask(metric: str, view: View) -> Values:
    if metric not in ("geometric", "product"):
        raise Unsupported(f"{metric!r} is neither geometric nor product")
    name, target = ("geo", "geometric_ratio") if metric == "geometric" else ("product", "sequence_ratio")
    return {f"ALGO.rejection.{target}": [view[f".off_policy_correction.{name}_mask_{end}"] for end in ("low", "high")]}


def _thresholds(view: View) -> list[Any]:
    """Return the values of the key that is being translated and of its partner, the lower first."""
    stem = view.key.rpartition("_")[0]
    return [view[f"{stem}_low"], view[f"{stem}_high"]]


def outlier_mask(threshold: float, view: View) -> list[float]:
    low, high = _thresholds(view)
    return [low or 0, _NO_UPPER_BOUND if high is None else high]


def token_mask(threshold: float, view: View) -> list[float]:
    if None in _thresholds(view):
        raise NoEffect("SkyRL masks tokens only if both thresholds are set")
    return _thresholds(view)


def cap(limit: float, view: View) -> float:
    return limit if limit > 0 else UNCAPPED


def overlong(buffer: int, view: View) -> Values:
    program = known_program(view)
    is_dapo = program.adds == "a length penalty" if program else "dapo" in (view["entry_point"] or "")
    if not is_dapo and not view.has(view.key):
        raise NoEffect("only the DAPO examples charge it")
    penalty = view[".overlong_buffer_penalty_factor"]
    response = view["generator.sampling_params.max_generate_length"]
    if not (is_dapo and _penalty_counts_the_prompt(view)):
        return length_penalty(buffer, penalty, response, response)
    prompt = view["trainer.max_prompt_length"]
    context = view["generator.max_input_length"] or prompt
    if view["generator.max_turns"] > 1 or context < prompt:
        raise Unsupported("past max_input_length and one response this example gives a reward of 0")
    values = length_penalty(buffer, penalty, context + response, lengths(prompt, view)["policy.max_seq_len"])
    return values | {"ALGO.shaping.overlong_counts_prompt": True}


def _penalty_counts_the_prompt(view: View) -> bool:
    """Return whether a DAPO example measures the whole sequence. `main_dapo` did so until after skyrl-train 0.3."""
    if file := find_module(view["entry_point"], view):
        return "max_context_length" in read_text(file)
    return view.recipe.release == "train-0.3"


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


def export_path(folder: str, view: View) -> str:
    if (view[".hf_save_interval"] or 0) <= 0:
        raise NoEffect("hf_save_interval is off")
    return folder


def shares(weights: list[float] | None, view: View) -> list[float]:
    count = len(listed(view["train_datasets"] or view["dataset_name"], view))
    if count == 1:
        raise NoEffect("there is one data set")
    return weights or [1.0] * count


def split(names: str | list[str], view: View) -> Values:
    """Translate the name of a split, which may take some of its rows as in `train[:100]`."""
    if any("%" in name or "+" in name for name in listed(names, view)):
        raise Unsupported("a split is taken whole, or by the numbers of its rows")
    return {view.row.to: names}


def val_split(names: str | list[str], view: View) -> Values:
    if not (view["eval_dataset_name"] or view["eval_datasets"]):
        raise NoEffect("there is no validation data")
    return split(names, view)
