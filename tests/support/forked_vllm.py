"""Running functions that start vLLM, each in a fork of one process that has imported it.

Importing vLLM takes most of the time of a start.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

from nemo_rl.cpu_kernels import vllm_settings
from nemo_rl.models.generation.vllm import settings


@contextmanager
def forking():
    """Yield a function that calls `function(*arguments)` in a new fork, and returns its result."""
    variables = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_LOGGING_LEVEL": "WARNING", "HF_HUB_OFFLINE": "1"}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as parent:
        with patch.dict(os.environ, settings.ENVIRONMENT | vllm_settings.ENVIRONMENT | variables):
            parent.submit(_import_vllm).result()  # which starts the process
        yield lambda function, *arguments: parent.submit(_in_a_fork, function, arguments).result()


def _import_vllm():
    from vllm import LLM  # noqa: F401
    from vllm.model_executor.models import registry

    import nemo_rl.cpu_kernels.vllm  # noqa: F401
    import tests.support.family_checks  # noqa: F401

    # vLLM inspects a model's class in a new process, which imports everything again, only to keep CUDA uninitialised.
    registry._run_in_subprocess = lambda inspect: inspect()


def _in_a_fork(function, arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(function, *arguments).result()
