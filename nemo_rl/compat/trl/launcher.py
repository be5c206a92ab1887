"""What a recipe of TRL's says about its launcher: how many processes train, and in which precision."""

from typing import Any

from omegaconf import OmegaConf

from nemo_rl.compat.recipe import Missing, Unsupported, View
from nemo_rl.config.files import read_yaml
from nemo_rl.config.schema import flatten

# The files that `trl --accelerate_config` knows by name. Each has 8 processes.
_SHARDED = ("fsdp1", "fsdp2", "zero1", "zero2", "zero3", "multi_gpu")


def read_settings(name: str, view: View) -> dict[str, Any]:
    """Return the dotted keys of a YAML or JSON file that the recipe names."""
    path = view.find(name)
    if path is None:
        raise Missing(f"{view.key} needs the file {name}, which is not here. Give its path, or run from its checkout.")
    content: Any = OmegaConf.to_container(read_yaml(path))
    return flatten(content)


def setting(name: str, view: View) -> Any:
    """Return one of accelerate's settings, from its flag or else from its config file."""
    file = view["accelerate_config"]
    if view[name] is not None or file is None:
        return view[name]
    if file in (*_SHARDED, "single_gpu") and not view.find(file):
        return {"num_processes": 8 if file in _SHARDED else 1, "mixed_precision": "bf16"}.get(name)
    settings = read_settings(file, view)
    if any(key.startswith("parallelism_config") or key.endswith("deepspeed_config_file") for key in settings):
        raise Unsupported(f"{file} splits sequences or layers, or names a file of DeepSpeed's. Give num_processes")
    if name == "num_processes" and settings.get("distributed_type") in ("NO", False):
        return 1
    return settings.get(name)


def machines(view: View) -> int:
    return int(setting("num_machines", view) or 1)


def processes(view: View) -> int | None:
    """Return the number of processes on all machines, or None if the recipe leaves it to the machine."""
    if isinstance(view["nproc_per_node"], int):  # torchrun also takes `gpu` and `auto`
        return int(view["nproc_per_node"]) * machines(view)
    count = setting("num_processes", view)
    return None if count is None else int(count)
