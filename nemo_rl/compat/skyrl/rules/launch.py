"""Rules for what a SkyRL recipe runs: its program, models, engines and devices."""

import math
import re
from typing import Any

from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import Values, listed, require_program, user_code
from nemo_rl.compat.skyrl.programs import find_module, known_program

_ALGORITHM = "trainer.algorithm"
_ENGINE = "generator.inference_engine"
# The programs that do only what their keys and this file say. They go by name, because their code changes from one
# release to the next. `programs.py` knows others by their code.
_PROGRAMS = (
    r"(\Wmain_(base|generate|sft|on_policy_distill|sft_with_callbacks)|\Wsft_trainer"
    r"|dapo\Wmain_dapo(_fully_async)?|async\Wmain_(fully_)?async)(\.py)?$"
)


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


def as_the_policy(value: Any, view: View) -> Values:
    if value != view[view.key.replace(".ref.", ".policy.")]:
        raise Unsupported("the reference has the policy's config")
    return {}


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


def export_path(folder: str, view: View) -> str:
    if (view[".hf_save_interval"] or 0) <= 0:
        raise NoEffect("hf_save_interval is off")
    return folder
