"""The rules that several libraries' tables share.

A rule is a function that a table's row names. It takes the recipe's value, which is never null unless the row says
`always`, and a `View` of the whole recipe. It returns the value of the row's first native key, or a dict of native
keys and values. It raises `NoEffect` or `Unsupported` to give that verdict instead.
"""

import ast
import math
import re
from pathlib import Path
from typing import Any, NoReturn

from nemo_rl.compat.model_family import has_a_router_bias
from nemo_rl.compat.recipe import NoEffect, Replaced, Unsupported, View
from nemo_rl.config.files import read_text
from nemo_rl.config.logger import TRACKERS

Values = dict[str, Any]

UNCAPPED = round(math.exp(20))  # the largest that an importance weight can be, so it caps nothing

_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_MEGATRON_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}
# The rates at which each trainer moves a router's bias unless it is told otherwise, by `model_type`. For Megatron they
# are those of Megatron-Bridge, and for NeMo Automodel those of its own implementations of the models.
_BIAS_RATES = {
    "megatron": {"default": 0.001} | dict.fromkeys(("glm4_moe", "glm4_moe_lite", "glm4v_moe", "hy_v3", "kimi_k3"), 0.0),
    "automodel": dict.fromkeys(("deepseek_v3", "deepseek_v32", "deepseek_v4", "glm_moe_dsa", "kimi_k2"), 0.001)
    | {"kimi_k25": 0.0},  # or it would get the rate of its language model's type
}


def own_defaults(package: Path, table_name: str, trainer: str | None) -> Values:
    """Return the defaults that the source of a library's package gives. Each library has its own way to them."""
    return {}


def implied_configs(values: Values) -> list[str]:
    """Return the library's own configs that a recipe loads without naming them in `defaults:`."""
    return []


def listed(value: Any, view: View) -> list[Any]:
    return value if isinstance(value, list) else [value]


def switch(value: Any, view: View) -> bool:
    return bool(value)


def both(value: Any, view: View) -> Values:
    """Give the value to each of the row's native keys."""
    return dict.fromkeys(view.row.to.split(), value)


def precision(name: str, view: View) -> str:
    return _PRECISIONS.get(name.removeprefix("torch."), name)


def gradient_clip(norm: float, view: View) -> Values:
    return {"UPDATE.max_grad_norm": norm if norm > 0 else None}


def schedule(name: str, view: View) -> str:
    shape = name.removesuffix("_with_warmup")
    if shape not in ("constant", "linear", "cosine"):
        raise Unsupported(f"{name!r} is none of constant, linear and cosine")
    return shape


def rounds(count: int, view: View) -> int:
    """Translate the most rounds of dynamic sampling, where 0 or less means no limit."""
    return count if count > 0 else 1000


def experts(size: int, view: View) -> Any:
    """Translate expert parallelism. Here the experts are split among one replica's tensor-parallel workers."""
    if size is True or size > 1:
        for key in (".tensor_model_parallel_size", ".tensor_parallel_size", ".vllm_cfg.tensor_parallel_size"):
            if view[key] and size > view[key]:
                reason = f"each replica holds all the experts, split among its {view[key]} tensor-parallel workers"
                raise Replaced(reason, {view.row.to: view[key]})
            if view[key]:
                return view[key]
    return 1


def routers(are_frozen: bool, view: View) -> list[str]:
    return ["*.gate.weight", "*.router.weight"] if are_frozen else []


def bias_rate(rate: Any, view: View) -> Values:
    """Translate the rate at which a router's bias moves. Only Megatron takes one, and each trainer has defaults.

    `check_family` then narrows it down to the model.
    """
    trainer = view.recipe.table.rules.trainer_of(view)
    if trainer not in _BIAS_RATES:
        raise NoEffect("this recipe's trainer does not move a router's bias")
    if trainer != "megatron" or not view.has(view.key):
        return {"ROLE.router_bias_update_rate": dict(_BIAS_RATES[trainer])}
    if not rate:
        raise NoEffect("its value asks for nothing")
    return {"ROLE.router_bias_update_rate": float(rate)}


def bias_switch(is_on: bool, view: View) -> Values:
    """Judge Megatron's switch for a router's bias, which overrides what the model's config says."""
    rules = view.recipe.table.rules
    if rules.trainer_of(view) != "megatron":
        raise NoEffect("the backend is not Megatron")
    has_a_bias = has_a_router_bias(str(rules.model_of(view)))
    if is_on and has_a_bias is False:
        raise Unsupported("Megatron would add a bias to routers that have none")
    if not is_on and has_a_bias is not False:
        reason = "Megatron would route without the model's bias, if it has one, and here a router always uses it"
        raise Unsupported(reason, {"ROLE.router_bias_update_rate": 0.0})
    raise NoEffect("the model's own config says the same")


def refuse_or_replace_drafts(have_a_loss: bool, are_detached: bool, switch_name: str) -> NoReturn:
    """Judge multi-token-prediction heads, which change the experiment only if their loss reaches the model itself."""
    if have_a_loss and not are_detached:
        raise Unsupported(f"without {switch_name} the heads' loss trains the model, and no such loss is added here")
    raise Replaced(
        "the policy samples every token itself. The draft heads, from which it does not learn, stay as loaded"
    )


def layers(names: str | list[str], view: View) -> Any:
    """Translate LoRA's target layers, with Hugging Face's names in place of Megatron's."""
    if isinstance(names, str):
        if re.search(r"\.\*|[|(\\]", names):
            raise Unsupported("it is a regular expression, and layers are named here by their ends or with `*`")
        return names
    return [layer for name in names for layer in _MEGATRON_LAYERS.get(name, [name])] or None


def model_setting(value: Any, view: View) -> Values:
    """Translate an override of the model's Hugging Face config."""
    name = view.key[len(view.row.key) - 1 :].removeprefix("model_config.")
    if re.search("dropout|pdrop|router_aux_loss|router_jitter", name):
        if value:
            raise Unsupported("a model's own dropout and a router's auxiliary loss and noise are always off")
        raise NoEffect("it is always off")
    if name.lstrip("_") == "attn_implementation" and "flash" in value:
        raise NoEffect("the attention kernel is chosen here")
    if name == "moe_config.freeze_moe_router":
        return {"ROLE.frozen": routers(value, view)}
    return {f"ROLE.hf_config_overrides.{name}": value}


def trackers(names: str | list[str], view: View) -> Values:
    names = [name for name in listed(names, view) if name not in ("console", "file")]
    if unknown := [name for name in names if name not in TRACKERS]:
        raise Unsupported(f"{unknown[0]!r} is none of console, {', '.join(TRACKERS)}")
    return {f"logger.{name}.enabled": True for name in names}


def project(name: str, view: View) -> Values:
    return {f"logger.{tracker}.project": str(name) for tracker in TRACKERS if tracker != "tensorboard"}


def run_name(name: Any, view: View) -> str:
    return str(name).replace("/", "_")


def require_program(name: str, known: str) -> None:
    """Refuse an entry point unless it matches `known`, the pattern of those that do only what their keys say."""
    if not re.search(known, name):
        raise Unsupported(f"{name} is a program of its own, which may do more than its keys say")


def ppo_bounds(low: float, high: float) -> Values:
    if low == high:
        return {"ALGO.clip_ratio": low}
    return {"ALGO.loss.clip_low": low, "ALGO.loss.clip_high": high}


def cispo_bounds(low: float, high: float) -> Values:
    """Return CISPO's bounds on the ratio, from their distances below and above 1."""
    return {"ALGO.loss.min_ratio": max(0, round(1 - low, 12)), "ALGO.loss.max_ratio": 1 + high}


def length_penalty(buffer: int, penalty: float, end: int, limit: int) -> Values:
    """Restate a length penalty that reaches `penalty` at the length `end`, for responses of up to `limit` tokens."""
    new_buffer = buffer + limit - end
    if new_buffer <= 0 or not (buffer and penalty):
        raise NoEffect("no response is long enough to be charged")
    return {
        "ALGO.shaping.overlong_buffer": new_buffer,
        "ALGO.shaping.overlong_penalty": penalty * (new_buffer / buffer),
    }


def user_code(file: str, name: str, view: View, section: str) -> str:
    """Return a function or class of the recipe's as PATH.py:NAME. Its file is read, and never run.

    Code that imports verl or SkyRL is refused, with a link to this `section` of docs/from_verl.md.
    """
    if file.startswith("pkg://"):
        package, _, rest = file.removeprefix("pkg://").removesuffix(".py").replace(".", "/").partition("/")
        file = f"pkg://{package}/{rest}.py"
        path = None
        imports = ["verl"] if package == "verl" else []
    else:
        file = file.removeprefix("file://")
        path = view.find(file)
        imports = _library_imports(path) if path else []
    if imports:
        raise Unsupported(f"{file} imports {imports[0]}; docs/from_verl.md#{section} shows its rewrite")
    if path and path != Path(file).expanduser():  # it was found above the recipe, and not in the working folder
        return f"{path}:{name}"
    return f"{file}:{name}"


def _library_imports(path: Path) -> list[str]:
    """Return the modules of verl and SkyRL that a Python file imports."""
    try:
        nodes = list(ast.walk(ast.parse(read_text(path))))
    except SyntaxError as error:
        raise Unsupported(f"{path}, line {error.lineno}, is not valid Python") from None
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return [name for name in names if name.partition(".")[0] in ("verl", "skyrl", "skyrl_train")]
