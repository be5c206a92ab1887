"""What a run on GPUs sets and checks on its machine, as far as one without a GPU can show it."""

import os
import shutil
import subprocess
import sys
import sysconfig
from unittest.mock import patch

import pytest
import torch
from torch.overrides import TorchFunctionMode

from nemo_rl import UserError
from nemo_rl.config.cluster import ResourcesConfig
from nemo_rl.config.generation import GenerationConfig
from nemo_rl.distributed import cuda_allocator
from nemo_rl.distributed.buckets import Bucket, Entry
from nemo_rl.distributed.faults import out_of_memory
from nemo_rl.distributed.gpu_check import triton_problem
from nemo_rl.distributed.slot import Slot, apply_resource_limits
from nemo_rl.distributed.variables import adopt_variables
from nemo_rl.models.generation.interface import EngineSpec
from nemo_rl.models.generation.worker import EngineWorker
from nemo_rl.models.recipe import Recipe

GPU = torch.device("cuda", 0)
ON, OFF = "expandable_segments:True", "expandable_segments:False"
needs_triton = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="it needs Linux and gcc")


@pytest.fixture
def live_settings():
    """A function that returns the allocator's settings as torch has them."""
    if not hasattr(torch._C, "_accelerator_getAllocatorSettings"):
        pytest.skip("this torch cannot tell its allocator's settings")
    before = torch._C._accelerator_getAllocatorSettings()
    torch._C._accelerator_setAllocatorSettings("")
    with patch.dict(os.environ):
        for name in cuda_allocator.VARIABLES:
            os.environ.pop(name, None)
        yield torch._C._accelerator_getAllocatorSettings
    torch._C._accelerator_setAllocatorSettings(OFF)
    torch._C._accelerator_setAllocatorSettings(before)


class AllocationWatch(TorchFunctionMode):
    """Notes the settings under which each tensor is asked for, and puts it on the CPU."""

    def __init__(self, live_settings):
        super().__init__()
        self._live_settings = live_settings
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.empty:
            self.seen.append(self._live_settings())
            kwargs = kwargs | {"device": "cpu"}
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("variables", "training", "shared"),
    [
        ({}, ON, OFF),
        ({"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, f"max_split_size_mb:64,{ON}", f"max_split_size_mb:64,{OFF}"),
        ({"PYTORCH_CUDA_ALLOC_CONF": f"{ON},backend:native"}, f"{ON},backend:native", f"{OFF},backend:native"),
        ({"PYTORCH_CUDA_ALLOC_CONF": OFF, "PYTORCH_ALLOC_CONF": ON}, OFF, OFF),
        ({"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}, "", ""),
    ],
)
def test_training_has_expandable_segments_and_buckets_do_not(live_settings, variables, training, shared):
    os.environ.update(variables)
    apply_resource_limits(ResourcesConfig(), GPU)
    with AllocationWatch(live_settings) as watch:
        Bucket((Entry("x", (64,), torch.int64),)).allocate(GPU)
    assert watch.seen == [shared]
    assert live_settings() == training


def test_vllm_finds_them_off_though_the_user_has_turned_them_on(live_settings, tiny_model):
    os.environ.update(PYTORCH_CUDA_ALLOC_CONF=f"{ON},max_split_size_mb:64", PYTORCH_ALLOC_CONF=ON)
    apply_resource_limits(ResourcesConfig(), GPU)
    found = []

    def engine(spec, slot):
        found.extend([live_settings(), *(os.environ[name] for name in cuda_allocator.VARIABLES)])
        raise InterruptedError

    with pytest.raises(InterruptedError):
        EngineWorker(
            Slot(0, 1, GPU), EngineSpec("vllm", Recipe(str(tiny_model())), "bf16", 8, GenerationConfig(), custom=engine)
        )
    assert found == [f"{OFF},max_split_size_mb:64"] * 3


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="only CUDA's allocator has backends")
def test_a_worker_that_has_imported_torch_keeps_its_allocator_s_backend(live_settings):
    adopt_variables({"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync,max_split_size_mb:64"})
    torch._C._accelerator_setAllocatorSettings(os.environ["PYTORCH_CUDA_ALLOC_CONF"])  # as when CUDA starts
    assert live_settings() == "backend:native,max_split_size_mb:64"


def test_settings_that_torch_refuses_name_their_variable(live_settings):
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:maybe"
    with pytest.raises(UserError, match=r"^PYTORCH_ALLOC_CONF: "):
        apply_resource_limits(ResourcesConfig(), GPU)


def test_running_out_of_memory_does_not_recommend_them():
    figures = "CUDA out of memory. Tried to allocate 2.00 GiB. 1.00 GiB is reserved by PyTorch but unallocated."
    advice = (
        f" If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF={ON} to avoid fragmentation."
        "  See documentation for Memory Management  (https://docs.pytorch.org/docs/stable/notes/cuda.html#memory)"
    )
    error = out_of_memory("training", "Lower it.", torch.OutOfMemoryError(figures + advice))
    assert str(error) == f"ran out of memory while training. Lower it.\n{figures}"


@needs_triton
def test_triton_is_tried_and_missing_headers_are_named(tmp_path, monkeypatch):
    assert triton_problem() is None
    paths = sysconfig.get_paths() | {"include": str(tmp_path)}
    monkeypatch.setattr(sysconfig, "get_paths", lambda *args, **kwargs: paths)
    assert "Python.h is missing. Install Python's headers (python3." in triton_problem()


@needs_triton
@pytest.mark.slow
def test_a_missing_compiler_is_named():
    """In another process, because Triton remembers its compiler."""
    code = "from nemo_rl.distributed.gpu_check import triton_problem; print(triton_problem())"
    variables = {name: value for name, value in os.environ.items() if name != "CC"} | {"PATH": ""}
    assert "finds no C compiler" in subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
