"""SGLang's own Python environment, which it needs because its pinned versions conflict with ours and vLLM's."""

from pathlib import Path

from nemo_rl.own_python import OwnPython

REQUIREMENT = "sglang==1.0.1"


def find_python(requirement: str = REQUIREMENT) -> Path:
    """Return the Python of an environment that has `requirement`, which is built if there is none."""
    return _environment(requirement).find()


def built_python() -> Path | None:
    """Return the Python of the environment, if one has been built."""
    return _environment(REQUIREMENT).built()


def is_built() -> bool:
    return built_python() is not None


def _environment(requirement: str) -> OwnPython:
    return OwnPython(
        name=requirement.replace("==", "-"),
        requirements=[requirement],
        cost="about 9 GB and a few minutes",
        key="generation.backend",
        python_key="generation.sglang_cfg.python",
    )
