"""Rules that several tables name. A rule turns a key's value, which is never null, into ours: one value for the row's
first native key, or a dict of native keys."""

import ast
import math
import re
from pathlib import Path
from typing import Any

from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.config.files import read_text
from nemo_rl.config.logger import TRACKERS

Values = dict[str, Any]

UNCAPPED = round(math.exp(20))  # an importance weight's own bound

_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_MEGATRON_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}


def release(values: Values) -> str | None:
    return None


def listed(value: Any, view: View) -> list[Any]:
    return value if isinstance(value, list) else [value]


def switch(value: Any, view: View) -> bool:
    return bool(value)


def both(value: Any, view: View) -> Values:
    """For each of the row's native keys."""
    return dict.fromkeys(view.row.to.split(), value)


def precision(name: str, view: View) -> str:
    return _PRECISIONS.get(name.removeprefix("torch."), name)


def gradient_clip(norm: float, view: View) -> Values:
    return {"UPDATE.max_grad_norm": norm if norm > 0 else None}


def schedule(name: str, view: View) -> str:
    if (shape := name.removesuffix("_with_warmup")) not in ("constant", "linear", "cosine"):
        raise Unsupported(f"{name!r} is none of constant, linear and cosine")
    return shape


def rounds(count: int, view: View) -> int:
    return count if count > 0 else 1000


def experts(size: int, view: View) -> Any:
    """Here they are dealt out among one replica's tensor-parallel workers."""
    sizes = (
        view[key] for key in (".tensor_model_parallel_size", ".tensor_parallel_size", ".vllm_cfg.tensor_parallel_size")
    )
    return next(filter(None, sizes), 1) if size is True or size > 1 else 1


def routers(are_frozen: bool, view: View) -> list[str]:
    return ["*.mlp.gate.weight"] * are_frozen


def layers(names: str | list[str], view: View) -> Any:
    if isinstance(names, str) and re.search(r"\.\*|[|(\\]", names):
        raise Unsupported("it is a regular expression, and layers are named here by their ends or with `*`")
    return names if isinstance(names, str) else [own for n in names for own in _MEGATRON_LAYERS.get(n, [n])] or None


def model_setting(value: Any, view: View) -> Values:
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
    if odd := [name for name in names if name not in TRACKERS]:
        raise Unsupported(f"{odd[0]!r} is none of console, {', '.join(TRACKERS)}")
    return {f"logger.{name}.enabled": True for name in names}


def project(name: str, view: View) -> Values:
    return {f"logger.{tracker}.project": str(name) for tracker in TRACKERS if tracker != "tensorboard"}


def run_name(name: Any, view: View) -> str:
    return str(name).replace("/", "_")


def require_program(name: str, known: str) -> None:
    """`known` is a pattern for the entry points that do only what their keys say."""
    if not re.search(known, name):
        raise Unsupported(f"{name} is a program of its own, which may do more than its keys say")


def ppo_bounds(low: float, high: float) -> Values:
    return {"ALGO.loss.clip_low": low, "ALGO.loss.clip_high": high} if low != high else {"ALGO.clip_ratio": low}


def cispo_bounds(low: float, high: float) -> Values:
    """From distances to 1."""
    return {"ALGO.loss.min_ratio": max(0, round(1 - low, 12)), "ALGO.loss.max_ratio": 1 + high}


def length_penalty(buffer: int, penalty: float, end: int, limit: int) -> Values:
    """One that reaches `penalty` at the length `end`, restated for responses of up to `limit` tokens."""
    if (own := buffer + limit - end) <= 0 or not (buffer and penalty):
        raise NoEffect("no response is long enough to be charged")
    return {"ALGO.shaping.overlong_buffer": own, "ALGO.shaping.overlong_penalty": penalty * (own / buffer)}


def user_code(file: str, name: str, view: View, section: str) -> str:
    """As PATH.py:NAME. The file is read, never run."""
    if file.startswith("pkg://"):
        package, _, rest = file.removeprefix("pkg://").removesuffix(".py").replace(".", "/").partition("/")
        file, path = f"pkg://{package}/{rest}.py", None
    else:
        path = view.find(file := file.removeprefix("file://"))
    if (peer := next(iter(_peers_in(path) if path else re.findall(r"^pkg://(verl)/", file)), None)) is not None:
        raise Unsupported(f"{file} imports {peer}; docs/from_verl.md#{section} shows its rewrite")
    return f"{path if path and path != Path(file).expanduser() else file}:{name}"


def _peers_in(path: Path) -> list[str]:
    try:
        nodes = list(ast.walk(ast.parse(read_text(path))))
    except SyntaxError as error:
        raise Unsupported(f"{path}, line {error.lineno}, is not valid Python") from None
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return [name for name in names if name.partition(".")[0] in ("verl", "skyrl", "skyrl_train")]
