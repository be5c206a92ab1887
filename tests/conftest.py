import importlib.util
import os
from pathlib import Path

import pytest


def _missing(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def pytest_runtest_setup(item):
    if item.get_closest_marker("vllm") and not importlib.util.find_spec("vllm"):
        _missing("vLLM is not installed: uv sync --extra vllm")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets, which are not part of the project."""
    if "NEMO_RL_TEST_DATA" not in os.environ:
        pytest.skip("NEMO_RL_TEST_DATA does not name the folder of public data sets")
    return Path(os.environ["NEMO_RL_TEST_DATA"])
