"""Which of verl's trainers a recipe runs, on which backend and devices, and what it saves."""

import re
from pathlib import Path
from typing import Any

from nemo_rl.compat.model_family import is_known_to_be_dense
from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import Values, refuse_or_replace_drafts, require_program
from nemo_rl.compat.source_defaults import yaml_defaults
from nemo_rl.config.files import read_text

ACTOR = "actor_rollout_ref.actor"
ROLLOUT = "actor_rollout_ref.rollout"
GSPO_IS_FIXED = "gspo ignores loss_agg_mode"  # an entry of `own_defaults` that is no key, but read from the code

_ONE_STEP_OFF = r"one_step_off_policy[./]main_ppo"
_FULLY_ASYNC = r"fully_async_policy[./]fully_async_main"
_MAIN = r"trainer[./]main_ppo(_sync|_v0)?(\.py)?$|dapo[./](src[./])?main_dapo"
_GENERATION = r"trainer[./]main_generation_server(\.py)?$"
_ON_MEGATRON = {"dp": False, "veomni": False, "megatron": True}


def own_defaults(package: Path, table_name: str, trainer: str | None) -> Values:
    """Return the defaults of verl's RL trainers, from the files in which it writes them all out."""
    if table_name != "verl":
        return {}
    folder = package / "trainer" / "config"
    of_fsdp = yaml_defaults(folder / "_generated_ppo_trainer.yaml") or yaml_defaults(folder / "ppo_trainer.yaml")
    defaults = yaml_defaults(folder / "_generated_ppo_megatron_trainer.yaml") | of_fsdp
    # Checkouts that differ in this have the same version number.
    losses = package / "trainer" / "ppo" / "core_algos.py"
    if losses.is_file() and (
        gspo := re.search(r"(?ms)^def compute_policy_loss_gspo\(.*?(?=^[@d]|\Z)", read_text(losses))
    ):
        defaults[GSPO_IS_FIXED] = 'loss_agg_mode="seq-mean-token-mean"' in gspo[0]
    return defaults


def implied_configs(values: Values) -> list[str]:
    """Return the Hydra configs that the entry point and the choice of an engine or an optimizer load."""
    names = [values.get(key) for key in ("model_engine", "optim", "optim@optim")]
    if re.search(f"experimental[./]{_ONE_STEP_OFF}|{_FULLY_ASYNC}", str(values.get("entry_point"))):
        names.append("asynchronous")
    return [name for name in names if isinstance(name, str)]


def algorithm(view: View) -> str:
    if view.recipe.table.name == "verl-sft":
        return "sft"
    if re.search(_GENERATION, view.recipe.given.get("entry_point", "")):
        return "generate"
    if view["trainer.val_only"]:
        return "eval"
    if view["distillation.enabled"]:
        return "distill"
    return "ppo" if view["algorithm.adv_estimator"] == "gae" else "grpo"


def engine(view: View) -> str:
    return "sglang" if view[f"{ROLLOUT}.name"] == "sglang" else "vllm"


def is_fully_async(view: View) -> bool:
    return bool(re.search(_FULLY_ASYNC, view.recipe.given.get("entry_point", "")))


def training_engine(view: View) -> str | None:
    """Return the name of the recipe's choice among verl's engines, such as `megatron` or `veomni`."""
    key = "engine" if view.algorithm == "sft" else "model_engine"
    return view.recipe.given.get(key, view.default(key))


def trainer_of(view: View) -> str | None:
    """Return the backend that trains the recipe's models, such as `megatron` or `automodel`."""
    if view.algorithm in ("eval", "generate"):
        return None
    return "megatron" if view[f"{ACTOR}.strategy"] == "megatron" else training_engine(view)


def model_of(view: View) -> str | None:
    """Return the name of the model of the row's role."""
    if view.algorithm == "sft":
        return view["model.path"]
    return view["critic.model.path" if view.row.role == "critic" else "actor_rollout_ref.model.path"]


def version_numbers(view: View) -> list[int]:
    """Return verl's version as up to three numbers, or as none if it is not known."""
    return [int(part) for part in re.findall(r"\d+", view.recipe.version or "")[:3]]


def is_v1(view: View) -> bool:
    """Return whether the recipe runs on verl's V1 trainer, which only the main program has."""
    own = view.recipe.own_defaults
    if own and "trainer.use_v1" not in own:
        return False
    if not own and [] < version_numbers(view) < [0, 9]:
        return False
    module = view.recipe.given.get("entry_point", "trainer.main_ppo")
    return bool(re.search(r"trainer[./]main_ppo(_sync)?(\.py)?$", module) and view["trainer.use_v1"])


def require_filtering(view: View) -> None:
    """Raise `NoEffect` in those of verl's programs that take `filter_groups` and never read it."""
    module = view.recipe.given.get("entry_point", "")
    if re.search(rf"{_ONE_STEP_OFF}|{_FULLY_ASYNC}|trainer[./]main_ppo", module) and not is_v1(view):
        raise NoEffect("in verl too: only its V1 trainer and its DAPO recipe filter groups")


def entry_point(module: str, view: View) -> Values:
    if view.algorithm == "generate":  # it answers every row
        return {"data.overlong_prompts": "error"}
    if re.search(_ONE_STEP_OFF, module):
        return {"ALGO.max_staleness": 1} | own_devices(False, view)
    if is_fully_async(view):
        return {} if view.has("actor_rollout_ref.hybrid_engine") else own_devices(False, view)
    require_program(module, _MAIN)
    return {}


def backend(name: str, view: View) -> Values:
    if name not in _ON_MEGATRON:
        raise Unsupported(f"{name!r} is none of {', '.join(_ON_MEGATRON)}")
    return {f"{role}.megatron_cfg.enabled": _ON_MEGATRON[name] for role in ("policy", "ppo.critic")}


def lite_backend(name: str, view: View) -> Values:
    """Translate the choice of Megatron Lite, whose routers have an auxiliary loss unless the recipe turns it off."""
    if name not in ("mlite", "mlite_actor"):
        raise Unsupported(f"{name!r} is no backend that is known here")
    key = "engine.router_aux_loss_coef" if view.algorithm == "sft" else f"{ACTOR}.engine.router_aux_loss_coef"
    values: Values = {"policy.megatron_cfg.enabled": True}
    if view[key] != 0:
        raise Unsupported(f"Megatron Lite adds the model's auxiliary router loss, unless {key}=0", values)
    return values


def sft_backend(name: str, view: View) -> Any:
    if name in ("fsdp", "fsdp2", "veomni", "automodel", "megatron"):
        return name == "megatron"
    return lite_backend(name, view)


def replay(is_on: bool, view: View) -> bool:
    """Translate the replay of the sampler's choices of experts, which is off by default in verl and on here."""
    if is_known_to_be_dense(str(view["actor_rollout_ref.model.path"])):
        raise NoEffect("the model has no experts")
    modes = [view[f"{ACTOR}.{section}router_replay.mode"] for section in ("", "megatron.", "veomni.")]
    return is_on or "R3" in modes


def drafts(is_on: bool, view: View) -> Values:
    """Judge multi-token prediction. Its heads only draft tokens, unless their loss reaches the rest of the model."""
    if not is_on:
        raise NoEffect("its value asks for nothing")
    has_a_loss = view[".mtp.enable_train"] and view[".mtp.mtp_loss_scaling_factor"] != 0
    refuse_or_replace_drafts(
        has_a_loss and trainer_of(view) == "megatron", view[".mtp.detach_encoder"], "detach_encoder"
    )


def own_devices(are_shared: bool, view: View) -> Values:
    """Give the engines GPUs of their own, unless they share the trainer's."""
    if are_shared:
        return {}
    nodes = view["rollout.nnodes"] or view[f"{ROLLOUT}.nnodes"]
    gpus = view["rollout.n_gpus_per_node"] or view[f"{ROLLOUT}.n_gpus_per_node"]
    return {"generation.cluster.num_nodes": nodes or 1, "generation.cluster.gpus_per_node": gpus or 8}


def top_k(count: int, view: View) -> int:
    if view.algorithm == "generate" and engine(view) == "sglang":
        raise NoEffect("in verl too: its requests have none, and only vLLM is given it as a default")
    return count


def period(steps: int | str, view: View) -> Any:
    if steps == "after_each_epoch" and view["trainer.total_epochs"] == 1:
        raise NoEffect("the only epoch ends with the last step, which is always validated and saved")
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


def sft_entry_point(module: str, view: View) -> Values:
    """Write out the defaults of the SFT trainer that is launched. verl has two, and their defaults differ."""
    require_program(module, view.recipe.table.entry_points)
    if "fsdp_" not in module:
        return {} if view.has("optim.lr") else {"sft.learning_rate": view.default("optim.lr") or 1e-3}
    return {
        "sft.learning_rate": 1e-5,
        "sft.adam_betas": [0.9, 0.95],
        "sft.warmup_ratio": 0.1,
        "sft.warmup_rounds_down": True,
        "sft.lr_schedule": "cosine",
    }


def sft_column(name: str, view: View) -> Values:
    side = view.key.removeprefix("data.").removesuffix("_key")
    return {f"data.{side}_key": ".".join([name, *(view[f".{side}_dict_keys"] or ())])}
