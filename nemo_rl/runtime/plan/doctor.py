"""The checks of `nemo-rl doctor`: which features work on this machine. Nothing is contacted or started."""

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
_MIN_FREE_GIB = 10


class Check(NamedTuple):
    """One line of the doctor's report."""

    name: str
    works: bool
    detail: str


def examine() -> Iterator[Check]:
    """Run the checks, in the order in which they are printed."""
    yield Check("nemo-rl", True, f"{metadata.version('nemo-rl')} on Python {platform.python_version()}, {sys.platform}")
    yield _packages("packages", "")
    precision = str(compute_dtype("auto", torch.device("cpu"))).removeprefix("torch.")
    yield Check("CPU", True, f"{usable_cores()} cores, {usable_memory() / GIB:.1f} GiB; it trains in {precision}")
    gpu = _gpus()
    yield gpu
    yield _on_a_gpu(_triton(), gpu)
    for extra in metadata.metadata("nemo-rl").get_all("Provides-Extra", []):
        if extra == "dev":  # no run needs it
            continue
        check = _packages(extra, extra)
        yield _on_a_gpu(check, gpu) if extra in _NEEDS_A_GPU else check
    yield _on_a_gpu(_transformer_engine(gpu), gpu)
    state = "its environment is built" if sglang.is_built() else "its first run builds an environment of about 9 GB"
    yield _on_a_gpu(Check("sglang", True, state), gpu)
    yield _program("Slurm", "sbatch", "submit examples/slurm/ray.sbatch", "A cluster's login nodes have it.")
    yield _program("sandbox", "bwrap", "bubblewrap can run a model's code", "Its package is bubblewrap.")
    yield _program("Nsight", "nsys", f"put `{NSYS}` before a run", "It comes with NVIDIA's CUDA toolkit.")
    yield _disk_space("working folder", Path.cwd(), "logger.log_dir and checkpoint.save_dir can name others")
    yield _disk_space("cache", cache_folder("environments").parent, "HF_HOME moves it")


def _packages(name: str, extra: str) -> Check:
    """Check the packages of an extra, or the base requirements if `extra` is empty."""
    if not (needed := requirements(extra)):
        return Check(name, False, "it is not made for this platform or this Python")
    found = {requirement.name: _version(requirement.name) for requirement in needed}
    faults = []
    for requirement in needed:
        version = found[requirement.name]
        if not version:
            faults.append(f"{requirement.name} is missing")
        elif not requirement.specifier.contains(version, prereleases=True):
            faults.append(f"{requirement.name} is {version}, and must be {requirement.specifier}")
    if faults:
        return Check(name, False, f"{'; '.join(faults)}. {how_to_install(extra)}")
    shown = found if extra else ("torch", "transformers", "ray")
    return Check(name, True, ", ".join(f"{package} {found[package]}" for package in shown))


def _version(package: str) -> str:
    """Return a package's installed version, or "" if it is not installed."""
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
    """Fail a check whose feature needs a GPU if there is none."""
    return check if gpu.works else Check(check.name, False, f"it needs a GPU; {check.detail}")


def _program(name: str, program: str, use: str, source: str) -> Check:
    found = shutil.which(program)
    return Check(name, bool(found), use if found else f"{program} is not on the PATH. {source}")


def _disk_space(name: str, folder: Path, advice: str) -> Check:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not os.access(existing, os.W_OK):
        return Check(name, False, f"{folder} cannot be written; {advice}")
    free = shutil.disk_usage(existing).free / GIB
    detail = f"{free:.0f} GiB free in {folder}"
    if free < _MIN_FREE_GIB:
        return Check(name, False, f"{detail}; {advice}")
    return Check(name, True, detail)
