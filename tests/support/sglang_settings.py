"""What it takes to build and start SGLang with the stand-in kernels of `sglang_on_cpu`."""

import os
from pathlib import Path
from unittest.mock import patch

from nemo_rl.models.generation.sglang.environment import find_python

SHIM = Path(__file__).with_name("sglang_on_cpu")
ENVIRONMENT = {"UV_EXCLUDE": str(SHIM / "left_out.txt"), "CUDA_VISIBLE_DEVICES": ""}
OPTIONS = {
    "python": os.environ.get("NEMO_RL_TEST_SGLANG_PYTHON"),  # saves building an environment for each session
    "env_vars": {"PYTHONPATH": str(SHIM), "TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"},
    "enforce_eager": True,
    "engine_kwargs": {"device": "cpu", "attention_backend": "torch_native", "max_total_tokens": 4096},
}


def sglang_python():
    with patch.dict(os.environ, ENVIRONMENT):
        return OPTIONS["python"] or str(find_python())


def variables():
    """For running that Python by hand."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    local = {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    return inherited | ENVIRONMENT | OPTIONS["env_vars"] | local
