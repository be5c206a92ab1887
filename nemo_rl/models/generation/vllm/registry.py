"""Finding out whether the installed vLLM has a model, without starting an engine."""

import functools
import subprocess
import sys
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.models.families import is_listed
from nemo_rl.models.generation.engine_model import EngineModel
from nemo_rl.models.generation.vllm.settings import installed_version

# It runs in a process of its own, because importing vLLM changes the environment and PyTorch's settings.
_PRINT_ARCHITECTURES = """
import vllm, vllm.plugins
vllm.plugins.load_general_plugins()
print(*vllm.ModelRegistry.get_supported_archs())
"""


def lacks(config: Any) -> bool:
    """Return whether vLLM is installed, and can run this model neither with its own code nor with transformers'."""
    if is_listed(config) or not installed_version():
        return False
    model = EngineModel(config)
    return not model.runs_on_generic_code and model.architecture not in _architectures()


def check(config: Any) -> None:
    """Raise a `UserError` if vLLM lacks the model."""
    if lacks(config):
        raise UserError(
            f"generation.backend: vLLM {installed_version()} cannot run {config.model_type} models "
            f"({EngineModel(config).architecture}). Set generation.backend=builtin."
        )


@functools.cache
def _architectures() -> frozenset[str]:
    """Return the names in vLLM's registry, with those that its plugins add."""
    done = subprocess.run(
        [sys.executable, "-P", "-c", _PRINT_ARCHITECTURES], capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise UserError(f"generation.backend: vLLM is installed, but cannot be imported:\n{done.stderr.strip()}")
    return frozenset(done.stdout.splitlines()[-1].split())
