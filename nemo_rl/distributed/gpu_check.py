"""Checking that a machine can use its GPUs: it needs a driver that suits torch, and Triton's build tools."""

import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from pathlib import Path

import torch

_FIRST_DRIVER = {12: 525, 13: 580}  # the oldest driver for each major version of CUDA
_MODULE = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "probe", NULL, -1, NULL};
PyMODINIT_FUNC PyInit_probe(void) { return PyModule_Create(&module); }
"""


def gpu_problem() -> str | None:
    """Return why a run would fail on this machine's GPUs and what to install, or None. It takes no GPU memory."""
    if not cuda_starts():
        return driver_problem()
    if "1" in (os.environ.get("TORCHDYNAMO_DISABLE"), os.environ.get("TORCH_COMPILE_DISABLE")):
        return None
    if problem := triton_problem():
        return f"{problem} Without vLLM, SGLang, Megatron and Liger, TORCHDYNAMO_DISABLE=1 runs without it, but slower."
    return None


def cuda_starts() -> bool:
    """Return whether CUDA itself initialises.

    `torch.cuda.device_count` cannot tell, because it asks NVML, which works with any driver. `is_available` may do so
    too.
    """
    if not torch.backends.cuda.is_built():
        return False
    with warnings.catch_warnings(action="ignore"):  # `driver_problem` gives a clearer message
        return torch._C._cuda_getDeviceCount() > 0


def driver_problem() -> str | None:
    """Return why CUDA does not start, or None on a machine without NVIDIA's driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
        driver = pynvml.nvmlSystemGetDriverVersion()
        pynvml.nvmlShutdown()
    except pynvml.NVMLError_LibRmVersionMismatch:
        return "NVIDIA's driver was updated while the old one is still loaded. Restart the machine."
    except pynvml.NVMLError:
        return None
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA. {_how_to_replace_torch()}"
    needed = _FIRST_DRIVER.get(int(torch.version.cuda.split(".")[0]), 0)
    if int(driver.split(".")[0]) < needed:
        return (
            f"NVIDIA's driver is {driver}, and this torch is built for CUDA {torch.version.cuda}, which needs {needed} "
            f"or later. Install that driver, or on data-centre GPUs NVIDIA's package cuda-compat. "
            f"Or else replace torch. {_how_to_replace_torch()}"
        )
    return (
        f"CUDA {torch.version.cuda} finds no GPU that it can use with NVIDIA's driver {driver}. See `nvidia-smi` and "
        "CUDA_VISIBLE_DEVICES. A container must be started with its GPUs, and NVSwitch needs the fabric manager."
    )


def triton_problem() -> str | None:
    """Return why Triton cannot build kernels, or None. It launches them through a C extension that it compiles."""
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed. Install the version that this torch asks for."
    from triton import knobs
    from triton.runtime.build import compile_module_from_src

    try:
        # Use an empty cache, because a shared home folder may hold what another node has built.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache, knobs.cache.scope():
            knobs.cache.dir = cache
            compile_module_from_src(_MODULE, "probe")
    except ImportError as error:
        return f"Triton cannot load what it builds ({error}). Set TMPDIR to a folder whose programs may run."
    except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
        return f"Triton cannot build kernels: {_why_no_build(error)}"
    if torch.version.cuda and cuda_starts():
        from triton.backends.nvidia.driver import libcuda_dirs

        try:
            libcuda_dirs()
        except (AssertionError, OSError, subprocess.CalledProcessError):
            return "Triton cannot find the driver's libcuda.so.1. Set TRITON_LIBCUDA_PATH to the folder that holds it."
    return None


def _why_no_build(error: Exception) -> str:
    if not isinstance(error, subprocess.CalledProcessError):
        return "it finds no C compiler. Install gcc (Debian's build-essential), or set CC to one."
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        version = sysconfig.get_python_version()
        return f"Python.h is missing. Install Python's headers (python{version}-dev or python{version}-devel)."
    return f"{error.cmd[0]} fails on a Python extension. Install the C library's headers (libc6-dev), or change CC."


def _how_to_replace_torch() -> str:
    wanted = f"torch=={torch.__version__.partition('+')[0]}"
    command = [
        sys.executable,
        "-m",
        "uv",
        "pip",
        "install",
        "--reinstall-package=torch",
        "--torch-backend=auto",
        wanted,
    ]
    return f"`{shlex.join(command)}` installs the build for this driver, and `uv run --no-sync` then keeps it."
