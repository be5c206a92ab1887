"""The rules for TRL's keys whose meaning differs from ours. `compat/rules.py` says what a rule is."""

import math
import re
from collections import Counter
from fractions import Fraction
from pathlib import Path
from typing import Any

from nemo_rl.compat.model_family import is_known_to_have_a_router_loss
from nemo_rl.compat.recipe import Missing, NoEffect, Replaced, Unsupported, View
from nemo_rl.compat.rules import (
    UNCAPPED,
    Values,
    layers,
    listed,
    model_setting,
    ppo_bounds,
    precision,
    require_program,
    trackers,
    user_code,
)
from nemo_rl.compat.source_defaults import dataclass_defaults
from nemo_rl.compat.table import KeyTable
from nemo_rl.compat.trl import launcher

_ALGORITHMS = {"orpo": "dpo", "cpo": "dpo", "reward": "rm", "rloo": "grpo", "distillation": "distill"}
_CLASSES = {"reward": "RewardConfig", "distillation": "DistillationConfig"}
_SAMPLING = ("grpo", "rloo", "distillation")
_NAMED_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward", "get_soft_overlong_punishment")
_FILE_FORMATS = ("json", "parquet", "csv", "arrow")
_PROMPT_ROOM = 2048  # tokens, where TRL sets no limit
_AGGREGATIONS = {
    "grpo": "sequence_mean",
    "sapo": "sequence_mean",
    "dapo": "token_mean",
    "cispo": "token_mean",
    "bnpo": "token_mean",
    "dr_grpo": "constant",
    "luspo": "sequence_sum",
}
# The values of loss_type that show the trainer.
_TRAINERS_OF_LOSSES = {
    **dict.fromkeys(_AGGREGATIONS, ("grpo",)),
    **dict.fromkeys(("sigmoid", "ipo", "hinge"), ("dpo", "cpo")),
    **{"nll": ("sft",), "dft": ("sft",), "kto": ("kto",), "simpo": ("cpo",)},
}


def possible_trainers(path: Path, values: Values, table: KeyTable) -> list[str]:
    """Return the trainers that a recipe may be for: by its command, or its keys, and among those by its file's name."""
    if launched := _trainers_named(Path(values.get("entry_point", "").replace(" ", "/")).name, table):
        return launched
    votes = Counter(dict.fromkeys(table.trainers, 0))
    for key in values:
        row = table.row(table.spelled(key))
        if not row:
            continue
        for condition in row.when:
            if isinstance(condition, dict):
                votes.update(condition.get("trainer", ()))
    votes.update(_TRAINERS_OF_LOSSES.get(str(values.get("loss_type")), ()))
    possible = [trainer for trainer, count in votes.items() if count == max(votes.values())]
    names = {path.absolute().parent.name, re.sub(r"^config[-_]|[-_]config$", "", path.stem)}
    return [trainer for trainer in possible if trainer in names] or possible


def _trainers_named(program: str, table: KeyTable) -> list[str]:
    return [trainer for trainer in table.trainers if trainer in re.split(r"[\W_]", program)]


def own_defaults(package: Path, table_name: str, trainer: str) -> Values:
    """Return the defaults of the trainer's config class and of the model's, from TRL's source."""
    files = [package / "trainer" / f"{name}_config.py" for name in ("base", "model", trainer)]
    files.append(package / "experimental" / trainer / f"{trainer}_config.py")
    if (files[2]).is_file() and (package / "scripts" / f"{trainer}.py").is_file():  # it is no longer experimental
        files.pop()
    name = _CLASSES.get(trainer, f"{trainer.upper()}Config")
    return dataclass_defaults(files, "ModelConfig") | dataclass_defaults(files, name)


def algorithm(view: View) -> str:
    return str(_ALGORITHMS.get(view["trainer"], view["trainer"]))


def engine(view: View) -> str:
    return "vllm"


def _is_at_most(release: str, view: View) -> bool:
    """Return whether the recipe is for this release of the table's, or an older one."""
    releases = list(view.recipe.table.releases)
    return view.recipe.release in releases[: releases.index(release) + 1]


def entry_point(program: str, view: View) -> Values:
    require_program(program, r"^trl \w+$|(^|\W)(trl|examples)\Wscripts\W[a-z]+(\.py)?$")
    return {}


def devices(is_on_cpu: bool, view: View) -> Values:
    count = launcher.processes(view)
    if count is None:
        return {"cluster.gpus_per_node": 0} if is_on_cpu else {}
    machines = launcher.machines(view)
    values: Values = {"cluster.num_nodes": machines} if machines > 1 else {}
    if is_on_cpu:
        return values | {"cluster.gpus_per_node": 0, "cluster.workers_per_node": count // machines}
    return values | {"cluster.gpus_per_node": count // machines}


def deepspeed(file: str, view: View) -> Values:
    for key, value in launcher.read_settings(file, view).items():
        if key == "scheduler.type" or (key == "optimizer.type" and value.lower() != "adamw"):
            raise Unsupported(f"{file} sets {key}, which takes the place of the trainer's")
    return {}


def _at_revision(name: str, revision: Any) -> str:
    return name if revision in (None, "main") else f"{name}@{revision}"


def model(name: str, view: View) -> str:
    return _at_revision(name, view["model_revision"])


def compute_precision(bf16: bool | None, view: View) -> str:
    """Return the type that TRL computes in: that of its autocast, or else that of the weights."""
    if view["fp16"]:
        return "fp16"
    if bf16 is not False:
        return "bf16"
    mixed = launcher.setting("mixed_precision", view)
    return str(mixed) if mixed in ("bf16", "fp16") else precision(view["dtype"] or "float32", view)


def stored_precision(dtype: str, view: View) -> Values:
    if dtype != "float32" and not view["use_peft"]:
        raise Replaced("trained weights keep the precision of fp32, so small updates are not rounded away")
    return {}


def attention(name: str, view: View) -> Values:
    raise NoEffect("the attention kernel is chosen here")


def model_option(value: Any, view: View) -> Values:
    """Translate an argument of `from_pretrained`. One that it does not take itself changes the model's config."""
    name = view.key.removeprefix("model_init_kwargs.")
    if name in ("device_map", "low_cpu_mem_usage", "cache_dir", "token", "local_files_only", "use_kernels"):
        raise NoEffect("it sets how the weights are loaded")
    if name.startswith(("quantization_config", "subfolder", "variant", "gguf_file")):
        raise Unsupported("a model is its folder's weights, or with load_in_4bit their NF4 codes")
    return model_setting(value, view)


def chat_template(name: str, view: View) -> str:
    is_a_file = name.endswith((".jinja", ".j2"))
    return str(view.find(name) or name) if is_a_file else name


def end_token(token: str, view: View) -> Values:
    if not (token in (view["chat_template"] or "") or view["chat_template_path"] or view["assistant_only_loss"]):
        raise Unsupported("plain text ends with the tokenizer's own end token; if the rows are chats, nothing is lost")
    raise NoEffect("a turn ends with its template's end token")


def lora_alpha(alpha: float, view: View) -> float:
    return alpha * math.sqrt(view["lora_r"]) if view["use_rslora"] else alpha


def lora_dropout(share: float, view: View) -> float:
    return 0.0 if view["disable_dropout"] else share


def lora_layers(names: str | list[str] | None, view: View) -> Any:
    if names is None:
        return ["q_proj", "v_proj"]
    return "all-linear" if names == ["all-linear"] else layers(names, view)


def saved_layers(names: str | list[str], view: View) -> Values:
    if listed(names, view) != ["score"] or view["trainer"] != "reward":
        raise Unsupported("beside the adapter, only the embeddings of new tokens are trained")
    return {}


def mixture(entries: list[Values], view: View) -> Values:
    """Translate a list of data sets, of TRL's or of the alignment handbook's."""
    if not entries:
        raise NoEffect("it is empty")
    sources = [(source, entry) for entry in entries for source in _sources(entry, view)]
    values: Values = {
        "data.dataset_name": [source for source, _ in sources],
        "data.dataset_key": [entry.get("split") or "train" for _, entry in sources],
    }
    if any("%" in split or "+" in split for split in values["data.dataset_key"]):
        raise Unsupported("a split is taken whole, or by the numbers of its rows")
    subsets = {entry.get("name") or entry.get("config") or "default" for entry in entries}
    columns = {frozenset(entry.get("columns") or ()) for entry in entries}
    if len(subsets) > 1 or len(columns) > 1:
        raise Unsupported("all sources have one subset and the same columns", instead=values)
    if subsets != {"default"}:
        values["data.subset"] = subsets.pop()
    if columns == {frozenset(["messages"])}:
        values["data.prompt_key"] = "messages"
    if columns == {frozenset(["text"])}:
        values["data.text_key"] = "text"
    weights = [entry.get("weight", 1) for _, entry in sources]
    if any(weight not in (1, None) for weight in weights):
        values["data.dataset_weights"] = [1 if weight is None else weight for weight in weights]
    if any(entry.get("fraction") is not None for entry in entries):
        raise Unsupported("set data.dataset_weights, which counts passes over each source", instead=values)
    return values


def _sources(entry: Values, view: View) -> list[str]:
    """Return the Hub id or the files of one data set in a list."""
    name = entry.get("path") or entry["id"]
    files = entry.get("data_files")
    if name in _FILE_FORMATS and isinstance(files, str | list) and not entry.get("data_dir"):
        return listed(files, view)
    if files or entry.get("data_dir"):
        raise Unsupported("a source is a whole data set, or files under the `path` json, parquet, csv or arrow")
    return [name]


def held_out(size: float, view: View) -> float:
    if size >= 1:
        raise Unsupported("rows are held out as a share, so give a number below 1")
    return size


def prompt_column(column: str | None, view: View) -> Values:
    """TRL gives a prompt that is text no chat template. Only the rows show their form, so the run checks it."""
    if column:
        return {"data.prompt_key": column}
    return {"data.require_messages": view["chat_template"] != "plain"}


def order(strategy: str, view: View) -> bool:
    if view["trainer"] in _SAMPLING:
        return view["shuffle_dataset"] is not False
    if strategy not in ("random", "sequential"):
        raise Unsupported(f"{strategy!r} is neither random nor sequential")
    return strategy == "random" or bool(view["shuffle_dataset"])


def _samples_per_pass(view: View) -> int:
    """Return the samples in one forward pass of all processes together."""
    count = launcher.processes(view)
    if count is None:
        raise Missing("num_processes is needed, as TRL's batch grows with the GPUs. Give it with num_processes=VALUE.")
    return int(view["per_device_train_batch_size"]) * count


def _passes_per_generation(view: View) -> int:
    """Return the forward passes that one round of sampling feeds, or those of one update if that takes several."""
    accumulation = view["gradient_accumulation_steps"]
    passes = view["steps_per_generation"] or accumulation
    if view["generation_batch_size"]:
        passes = view["generation_batch_size"] // _samples_per_pass(view)
    if accumulation % passes == 0 and view["num_iterations"] == 1:  # the weights do not change between those rounds
        return int(accumulation)
    return int(passes)


def _updates_per_step(view: View) -> Fraction:
    if view["trainer"] not in ("grpo", "rloo"):
        return Fraction(1)
    return Fraction(_passes_per_generation(view) * view["num_iterations"], view["gradient_accumulation_steps"])


def batch(per_device: int, view: View) -> Values:
    accumulation = view["gradient_accumulation_steps"]
    values: Values = {"ALGO.micro_batch_size": per_device}
    if view["trainer"] not in _SAMPLING and launcher.processes(view) is None:  # ours then grows with the GPUs too
        return values | {"ALGO.gradient_accumulation_steps": accumulation}
    size = _samples_per_pass(view) * accumulation
    if view["trainer"] in _SAMPLING:
        values["ALGO.router_replay"] = False
    if view["trainer"] == "distillation":
        return values | {
            "ALGO.num_prompts_per_step": size,
            "ALGO.num_generations_per_prompt": 1,
            "data.drop_last": True,
        }
    return values | {"ALGO.global_batch_size": size}


def generations(count: int, view: View) -> Values:
    passes = _passes_per_generation(view)
    prompts, rest = divmod(_samples_per_pass(view) * passes, count)
    if rest or passes % view["gradient_accumulation_steps"]:
        raise Unsupported("a round of sampling must hold whole groups and whole updates")
    values = {
        "ALGO.num_generations_per_prompt": count,
        "ALGO.num_prompts_per_step": prompts,
        "ALGO.val_generation.num_generations_per_prompt": view["num_generations_eval"] or count,
        "data.drop_last": True,
    }
    if view["trainer"] == "grpo":
        return values
    values |= {
        "ALGO.advantage.name": "rloo",
        "ALGO.loss.name": "policy_gradient",
        "ALGO.loss.aggregation": "sequence_sum",
    }
    if _is_at_most("0.21", view):
        raise Unsupported("until 0.22, RLOOTrainer was another algorithm with other keys", instead=values)
    if _updates_per_step(view) > 1:
        raise Unsupported("with several updates a step, TRL clips the ratio of a whole response", instead=values)
    return values


def steps(updates: int, view: View) -> int:
    """Translate a number of updates into steps, each of which samples once."""
    return math.ceil(updates / _updates_per_step(view))


def epochs(count: float, view: View) -> int:
    if count != int(count):
        raise Unsupported("epochs are whole, so give max_steps", instead={"ALGO.max_num_epochs": math.ceil(count)})
    return int(count)


def share_of_the_rate(rate: float, view: View) -> float:
    return float(rate / view["learning_rate"])


def warmup(updates: float, view: View) -> Values:
    if view["lr_scheduler_type"] == "constant":
        raise NoEffect("lr_scheduler_type is constant")
    if updates >= 1:
        return {"ALGO.warmup_steps": steps(int(updates), view)}
    return {"ALGO.warmup_ratio": updates or view["warmup_ratio"] or 0.0}


def betas(first: float, view: View) -> list[float]:
    return [first, view["adam_beta2"]]


def validation(strategy: str | bool, view: View) -> Values:
    if strategy in ("no", False):  # YAML reads a bare `no` as false
        raise NoEffect("there is no validation")
    values: Values = {}
    if not (view["datasets"] or view["dataset_mixture.datasets"]):
        values["data.val_dataset_key"] = view["dataset_test_split"]
    period = view["eval_steps"] or view["logging_steps"]
    if strategy == "steps" and period >= 1:
        values["ALGO.val_period"] = steps(int(period), view)
    return values


def output(folder: str, view: View) -> Values:
    return {"logger.log_dir": str(folder), "checkpoint.export_final": True}


def save_period(updates: float, view: View) -> int:
    if updates < 1:
        raise NoEffect("checkpoint.save_minutes sets how often to save")
    return steps(int(updates), view)


def resume(checkpoint: str | bool, view: View) -> str:
    if isinstance(checkpoint, bool):
        raise NoEffect("a run always resumes from its own newest checkpoint")
    return checkpoint


def report_to(names: str | list[str], view: View) -> Values:
    return trackers([name for name in listed(names, view) if name != "none"], view)


def loss(names: str | list[str], view: View) -> Values:
    name, *others = listed(names, view)
    trainer = view["trainer"]
    if trainer == "grpo":
        return _policy_loss(name, view)
    known: dict[str, dict[str, Values]] = {
        "sft": {"nll": {}, "chunked_nll": {}},
        "kto": {"kto": {}},
        "cpo": {"simpo": {"dpo.preference_loss": "simpo"}},
        "dpo": {
            "sigmoid": {},
            "sigmoid_norm": {"dpo.preference_average_log_probs": True},
            "ipo": {"dpo.preference_loss": "ipo"},
        },
    }
    if others or name not in known[trainer]:
        raise Unsupported(f"{names!r:.60} is not one of {', '.join(known[trainer])}")
    if trainer == "dpo" and view["loss_weights"]:
        return known[trainer][name] | {"dpo.preference_loss_weight": listed(view["loss_weights"], view)[0]}
    return known[trainer][name]


def _policy_loss(name: str, view: View) -> Values:
    """Translate GRPO's loss_type, which names both a surrogate and an aggregation."""
    if name not in _AGGREGATIONS:
        raise Unsupported(f"{name!r} is none of {', '.join(_AGGREGATIONS)}")
    values: Values = {"ALGO.loss.aggregation": _AGGREGATIONS[name]}
    if name == "bnpo" and view["per_device_train_batch_size"] == 1:  # it is the mean of the micro-batches' means
        values["ALGO.loss.aggregation"] = "sequence_mean"
    by_sequence = view["importance_sampling_level"] == "sequence"
    if by_sequence and (name in ("cispo", "sapo") or view["delta"]):
        raise Unsupported("a whole response's ratio is only clipped as in GSPO")
    if name == "cispo":
        return values | {"ALGO.loss.name": name, "ALGO.loss.max_ratio": view["epsilon_high"] or 5.0}
    if name == "sapo":
        return values | {"ALGO.loss.name": name}
    values |= ppo_bounds(view["epsilon"], view["epsilon_high"] or view["epsilon"])
    if view["delta"]:
        return values | {"ALGO.loss.name": "dual_clip", "ALGO.loss.dual_clip_ratio": view["delta"]}
    return values | {"ALGO.loss.name": "gspo" if by_sequence else "ppo_clip"}


def beta(value: float, view: View) -> Values:
    trainer = view["trainer"]
    if trainer == "grpo":
        return {"ALGO.kl_coeff": value, "ALGO.kl_clip": None} if value else {"ALGO.kl_coeff": value}
    if trainer == "rloo":
        return {"ALGO.kl_reward.coeff": value}
    if trainer == "orpo":
        return {"dpo.beta": value, "dpo.preference_loss": "orpo"}
    if trainer != "distillation":
        return {"ALGO.beta": value}
    values = {"distill.teacher.estimator": "full"}
    if value in (0, 1):
        return values | {"distill.teacher.divergence": "reverse_kl" if value else "forward_kl"}
    return values | {"distill.teacher.divergence": "js", "distill.teacher.js_beta": value}


def entropy(weight: float, view: View) -> Values:
    """Translate the entropy bonus, which is the mean over a micro-batch's tokens whatever loss_type is."""
    values: Values = {"ALGO.entropy_coeff": weight}
    if not weight:
        return values
    if not view["beta"]:
        is_alone = view["per_device_train_batch_size"] == 1
        return values | {"ALGO.loss.penalty_aggregation": "sequence_mean" if is_alone else "token_mean"}
    if view["loss_type"] in ("dr_grpo", "luspo"):
        raise Unsupported("TRL averages the entropy and sums this loss's KL term, and here the two are reduced alike")
    return values


def router_loss(weight: float | None, view: View) -> Values:
    """Judge a router's auxiliary loss, which TRL adds to a mixture of experts by default since 1.7."""
    if weight == 0:
        raise NoEffect("its value asks for nothing")
    if view.has(view.key):
        raise Unsupported("the router's auxiliary loss is off")
    first_version = {"sft": [1, 7], "grpo": [1, 7], "rloo": [1, 7], "dpo": [1, 8], "kto": [1, 8]}.get(view["trainer"])
    version = [int(part) for part in re.findall(r"\d+", view.recipe.version or view.recipe.release or "")[:2]]
    is_added = first_version and (not version or version >= first_version)
    if is_added and is_known_to_have_a_router_loss(str(view["model_name_or_path"])):
        raise Unsupported("TRL adds this model's auxiliary router loss by default, and here it is off")
    raise NoEffect("TRL adds no such loss to this model")


def label_smoothing(share: float, view: View) -> float:
    name = listed(view["loss_type"], view)[0]
    if not (name == "simpo" or (name == "sigmoid" and _is_at_most("0.28", view))):
        raise NoEffect(f"TRL's loss {name} does not read it")
    return share


def row_length(tokens: int | None, view: View) -> int:
    if tokens is None:
        raise Unsupported("a row always has a limit, so give one that fits your longest")
    return tokens


def truncation(mode: str, view: View) -> str:
    if view["trainer"] not in ("sft", "dpo"):
        raise NoEffect("it says which end of a prompt max_prompt_length keeps")
    return {"keep_start": "right", "keep_end": "left"}[mode]


def _cuts_prompts(view: View) -> bool:
    """Return whether max_prompt_length has an effect. Later releases took the key for a while, and ignored it."""
    last = {"grpo": "0.25", "rloo": "0.26", "kto": "0.26", "orpo": "0.27", "cpo": "0.27", "dpo": "0.28"}
    return view["trainer"] in last and _is_at_most(last[view["trainer"]], view)


def prompt_length(tokens: int, view: View) -> Values:
    if not _cuts_prompts(view):
        raise NoEffect("this release of TRL does not read it")
    if view["trainer"] in _SAMPLING:
        return {"data.max_prompt_length": tokens, "data.overlong_prompts": "left"}
    if tokens >= (view["max_length"] or math.inf):
        raise NoEffect("max_length is no longer")
    raise Unsupported("only a whole row is cut, at max_length; if no prompt is longer than this, nothing is lost")


def completion_length(tokens: int, view: View) -> Values:
    """Translate the limit on a response, and derive the limit on a whole sequence."""
    if view["trainer"] not in _SAMPLING:
        raise Unsupported("only a whole row is cut, at max_length")
    values: Values = {"generation.max_new_tokens": tokens}
    if _cuts_prompts(view) and view["max_prompt_length"]:
        return values | {"policy.max_seq_len": view["max_prompt_length"] + tokens}
    # TRL takes a prompt of any length, so one that does not fit here must not be dropped in silence.
    values["data.overlong_prompts"] = "error"
    if view["vllm_max_model_length"]:
        values["policy.max_seq_len"] = view["vllm_max_model_length"]
    elif tokens > _PROMPT_ROOM:
        values["policy.max_seq_len"] = tokens + _PROMPT_ROOM
    return values


def refresh(is_on: bool, view: View) -> int:
    if not is_on:
        raise NoEffect("its value asks for nothing")
    if view["trainer"] not in _SAMPLING or view["ref_model_mixup_alpha"] != 1:
        raise Unsupported("only in RL is the reference refreshed, and then it takes the policy's weights whole")
    return steps(view["ref_model_sync_steps"], view)


def completion_only(is_on: bool, view: View) -> Values:
    if not is_on:
        raise Unsupported("a row's prompt column is never trained; if the rows have none, nothing is lost")
    return {}


def rewards(names: str | list[str] | None, view: View) -> Values:
    """Translate the reward model and the reward functions, which reward_weights weights in that order."""
    found = {}
    if view["reward_model_name_or_path"]:
        found["model"] = f"model:{view['reward_model_name_or_path']}"
    for name in listed(names or [], view):
        module, _, function = name.rpartition(".")
        if name in _NAMED_REWARDS or (module == "trl.rewards" and function in _NAMED_REWARDS):
            code = f"pkg://nemo_rl/compat/trl/rewards.py:{function}"
        elif module:
            file = f"{module.replace('.', '/')}.py"
            is_installed = "." in module and not view.find(file)
            code = f"pkg://{file}:{function}" if is_installed else user_code(file, function, view, "rewards")
        else:
            raise Unsupported(f"{name!r} is none of {', '.join(_NAMED_REWARDS)}, and no MODULE.FUNCTION")
        found[function if function not in found else name.replace(".", "_")] = code
    if not found:
        raise Missing(
            "reward_funcs is needed, as the recipe names no reward. Give it with reward_funcs=[FILE.FUNCTION]."
        )
    weights = view["reward_weights"] or [1.0] * len(found)
    pairs = zip(found.items(), weights, strict=True)
    return {"ALGO.env.rewards": {name: {"reward": code, "weight": weight} for (name, code), weight in pairs}}


def correction(mode: str, view: View) -> Values:
    level, _, action = mode.partition("_")
    return {
        "ALGO.importance_sampling.level": level,
        "ALGO.importance_sampling.mode": {"truncate": "clip", "mask": "mask"}[action],
        "ALGO.importance_sampling.max": view["vllm_importance_sampling_clip_max"] or UNCAPPED,
        "ALGO.importance_sampling.min": view["vllm_importance_sampling_clip_min"] or 0.0,
    }


def reward_bounds(bounds: list[float], view: View) -> Values:
    low, high = bounds
    return {"ALGO.shaping.min": low, "ALGO.shaping.max": high}


def teacher(name: str, view: View) -> Values:
    values = {"distill.teacher.model_name": _at_revision(name, view["teacher_model_revision"])}
    if view.recipe.release:
        raise Unsupported("in this release DistillationTrainer was experimental, with other defaults", instead=values)
    return values
