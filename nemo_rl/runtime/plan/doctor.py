"""What this machine has of all that a run can use. Nothing is contacted, and no engine is started."""

import os
import platform
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from nemo_rl.config.cluster import GIB
from nemo_rl.distributed.allocation import usable_cores, usable_memory
from nemo_rl.distributed.gpu_check import cuda_starts, driver_problem, triton_problem
from nemo_rl.extras import TRANSFORMER_ENGINE, how_to_install, requirements
from nemo_rl.models.generation.sglang import environment as sglang
from nemo_rl.models.policy.megatron.settings import engine_load_problem
from nemo_rl.models.precision import compute_dtype
from nemo_rl.remote import cache_folder
from nemo_rl.runtime.observing.profiler import NSYS

_NEEDS_A_GPU = ("vllm", "megatron", "liger")
_SCARCE_GIB = 10


class Check(NamedTuple):
    name: str
    works: bool
    detail: str


def examine() -> Iterator[Check]:
    yield Check("nemo-rl", True, f"{metadata.version('nemo-rl')} on Python {platform.python_version()}, {sys.platform}")
    yield _packages("packages", "")
    precision = str(compute_dtype("auto", torch.device("cpu"))).removeprefix("torch.")
    yield Check("CPU", True, f"{usable_cores()} cores, {usable_memory() / GIB:.1f} GiB; it trains in {precision}")
    yield (gpu := _gpus())
    yield _on_a_gpu(_triton(), gpu)
    for extra in metadata.metadata("nemo-rl").get_all("Provides-Extra", []):
        yield _on_a_gpu(_packages(extra, extra), gpu) if extra in _NEEDS_A_GPU else _packages(extra, extra)
    yield _on_a_gpu(_transformer_engine(gpu), gpu)
    state = "its environment is built" if sglang.is_built() else "its first run builds an environment of about 9 GB"
    yield _on_a_gpu(Check("sglang", True, state), gpu)
    yield _program("Slurm", "sbatch", "submit examples/slurm/ray.sbatch", "A cluster's login nodes have it.")
    yield _program("sandbox", "bwrap", "bubblewrap can run a model's code", "Its package is bubblewrap.")
    yield _program("Nsight", "nsys", f"put `{NSYS}` before a run", "It comes with NVIDIA's CUDA toolkit.")
    yield _room("working folder", Path.cwd(), "logger.log_dir and checkpoint.save_dir can name others")
    yield _room("cache", cache_folder("environments").parent, "HF_HOME moves it")


def _packages(name: str, extra: str) -> Check:
    """Those of an extra, or else those that are always needed."""
    if not (needed := requirements(extra)):
        return Check(name, False, "it is not made for this platform or this Python")
    found = {each.name: _version(each.name) for each in needed}
    faults = [
        f"{each.name} is {found[each.name]}, and must be {each.specifier}"
        if found[each.name]
        else f"{each.name} is missing"
        for each in needed
        if not (found[each.name] and each.specifier.contains(found[each.name], prereleases=True))
    ]
    if faults:
        return Check(name, False, f"{'; '.join(faults)}. {how_to_install(extra)}")
    shown = found if extra else ("torch", "transformers", "ray")
    return Check(name, True, ", ".join(f"{package} {found[package]}" for package in shown))


def _version(package: str) -> str:
    return next((distribution.version for distribution in metadata.distributions(name=package)), "")


def _gpus() -> Check:
    if cuda_starts():
        devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        kinds = Counter(f"{device.name} ({device.total_memory / GIB:.0f} GiB)" for device in devices)
        return Check("GPU", True, ", ".join(f"{count} x {kind}" for kind, count in kinds.items()))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        cause = f"CUDA_VISIBLE_DEVICES is {visible!r}"
    elif problem := driver_problem():
        return Check("GPU", False, f"{problem} Meanwhile, cluster.gpus_per_node=0 runs on the CPU.")
    else:
        cause = "there is no NVIDIA driver"
    return Check("GPU", False, f"{cause}. Every algorithm runs on the CPU, with the built-in engine.")


def _triton() -> Check:
    problem = triton_problem()
    return Check("Triton", not problem, problem or "it has a C compiler and Python's headers")


def _transformer_engine(gpu: Check) -> Check:
    installed = _packages(TRANSFORMER_ENGINE, TRANSFORMER_ENGINE)
    if installed.works and gpu.works and (problem := engine_load_problem()):
        return Check(TRANSFORMER_ENGINE, False, problem)
    return installed


def _on_a_gpu(check: Check, gpu: Check) -> Check:
    return check if gpu.works else Check(check.name, False, f"it needs a GPU; {check.detail}")


def _program(name: str, program: str, use: str, source: str) -> Check:
    found = shutil.which(program)
    return Check(name, bool(found), use if found else f"{program} is not on the PATH. {source}")


def _room(name: str, folder: Path, advice: str) -> Check:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not os.access(existing, os.W_OK):
        return Check(name, False, f"{folder} cannot be written; {advice}")
    free = shutil.disk_usage(existing).free / GIB
    return Check(name, free >= _SCARCE_GIB, f"{free:.0f} GiB free in {folder}" + f"; {advice}" * (free < _SCARCE_GIB))
