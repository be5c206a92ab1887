import functools
import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from nemo_rl.config.logger import TRACKERS

# Workers import `tests.support`.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
os.environ.pop("RAY_ADDRESS", None)

if "PYTEST_XDIST_WORKER" in os.environ:  # each has a core of its own
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# `pytest` runs the core, on real Ray, vLLM and Megatron. These are `extended`: the other outside parts, and the files
# that start many more workers.
_EXTENDED_MARKERS = ("sglang", "slurm", "trackers", "browser", "liger", "agents", "sandbox", "vision")
_EXTENDED_MARKERS += ("openenv", "verifiers", "nemo_gym")
_EXTENDED_FILES = {
    "test_adapter_effect.py",
    "test_async.py",
    "test_cluster.py",
    "test_custom.py",
    "test_download.py",
    "test_engine_contract.py",
    "test_engine_urls.py",
    "test_experts.py",
    "test_families.py",
    "test_fork_server.py",
    "test_layouts.py",
    "test_megatron.py",
    "test_methods.py",
    "test_remote_code.py",
    "test_model_options.py",
    "test_multi_turn.py",
    "test_pipeline.py",
    "test_private_ray.py",
    "test_recovery.py",
    "test_replay.py",
    "test_router_bias.py",
    "test_vision.py",
    "test_vision_engines.py",
    "test_vision_runs.py",
    "test_whole_models.py",
}
_MODULE_OF_EXTRA = {
    "vllm": "vllm",
    "megatron": "megatron",
    "liger": "liger_kernel",
    "vision": "av",
    "bitsandbytes": "bitsandbytes",
    "lm_eval": "lm_eval",
}
_OF_AGENTS = ("mcp", "reasoning_gym", "skyrl_gym")


def _missing(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def pytest_ignore_collect(collection_path, config):
    """With `-m "gpu and ..."`, leave out the files without such tests, whose imports a GPU machine need not have."""
    markers = config.option.markexpr.split()
    asks_for_gpu_tests = markers[:1] == ["gpu"] and "or" not in markers
    if asks_for_gpu_tests and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text(encoding="utf-8") or None
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Skip a GPU test that turns out to need Ray on a machine without it. One process needs none."""
    error = call.excinfo.value if call.excinfo else None
    lacks_ray = isinstance(error, ModuleNotFoundError) and str(error.name).partition(".")[0] == "ray"
    report = yield
    if lacks_ray and item.get_closest_marker("gpu") and os.environ.get("CI") != "true":
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1] + 1, "Ray is not installed")
    return report


def pytest_itemcollected(item):
    if (marker := item.get_closest_marker("slow_except")) and not any(part in item.name for part in marker.args):
        item.add_marker(pytest.mark.slow)
    is_extended = item.path.name in _EXTENDED_FILES or any(map(item.get_closest_marker, _EXTENDED_MARKERS))
    if is_extended and item.path.parent.name == "functional":
        item.add_marker(pytest.mark.extended)


def pytest_runtest_setup(item):
    for extra, module in _MODULE_OF_EXTRA.items():
        if item.get_closest_marker(extra) and not importlib.util.find_spec(module):
            _missing(f"{module} is not installed: uv sync --all-extras")
    if item.get_closest_marker("sglang") and sys.platform != "linux":
        _missing("SGLang runs on Linux")
    if item.get_closest_marker("slurm"):
        from tests.support.slurm import is_installed

        if not is_installed():
            _missing("Slurm is not installed: apt-get install slurmctld slurmd slurm-client munge")
    if item.get_closest_marker("trackers") and not all(map(importlib.util.find_spec, TRACKERS)):
        _missing("a tracker's client is not installed: uv sync --all-extras")
    if item.get_closest_marker("agents") and not all(map(importlib.util.find_spec, _OF_AGENTS)):
        _missing(f"one of {', '.join(_OF_AGENTS)} is not installed: uv sync --all-extras")
    if item.get_closest_marker("sandbox") and not shutil.which("bwrap"):
        _missing("bubblewrap is not installed: apt-get install bubblewrap")
    if item.get_closest_marker("browser") and not shutil.which("chromium"):
        _missing("Chromium is not on the PATH: apt-get install chromium")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Tokenised rows and downloads stay out of the user's cache, in this process and in those it starts."""
    from huggingface_hub import constants

    constants.HF_ASSETS_CACHE = os.environ["HF_ASSETS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets, which are not part of the project."""
    if "NEMO_RL_TEST_DATA" not in os.environ:
        pytest.skip("NEMO_RL_TEST_DATA does not name the folder of public data sets")
    return Path(os.environ["NEMO_RL_TEST_DATA"])


@pytest.fixture(scope="session", autouse=True)
def pinned_libraries(tmp_path_factory):
    """Above every test's folder, so that the recipes which tests write are for known releases."""
    (tmp_path_factory.getbasetemp() / "requirements.txt").write_text("verl==0.9.0\nskyrl==0.5.0\nskyrl-train==0.3.0\n")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A function from a family and changes to its config to a model's folder."""
    from tests.support.models import save_tiny_model

    @functools.cache
    def build(family, changes):
        return save_tiny_model(tmp_path_factory.mktemp(family), family, **json.loads(changes))

    return lambda family="llama", **changes: build(family, json.dumps(changes))


@pytest.fixture(scope="session")
def family_model(tmp_path_factory):
    """A function from a listed family's `model_type` to the folder of a tiny checkpoint in its published form."""
    from tests.support.family_cases import save_family

    return functools.cache(lambda model_type: save_family(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    """A function from a family of vision-language models to a model's folder."""
    from tests.support.vision import save_tiny_vlm

    return functools.cache(lambda family: save_tiny_vlm(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def toy(tmp_path, tiny_model):
    """A function from overrides to the config of a small run in `tmp_path`."""
    from nemo_rl import load_config
    from tests.support.runs import toy_overrides

    base = toy_overrides(tmp_path, tiny_model())
    return lambda *overrides: load_config("grpo", overrides=[*base, *overrides])


@pytest.fixture
def stage(tmp_path, tiny_model):
    """A function from an algorithm and overrides to the config of a small run of it in `tmp_path`."""
    from nemo_rl import load_config
    from tests.support.runs import stage_overrides

    return lambda name, *overrides: load_config(
        name, None, [*stage_overrides(name, tmp_path, tiny_model()), *overrides]
    )
