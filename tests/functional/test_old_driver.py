"""A machine whose NVIDIA driver is older than torch's CUDA: its NVML counts a GPU, and CUDA does not start."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from nemo_rl import UserError
from nemo_rl.config.cluster import ClusterConfig
from nemo_rl.distributed.network import LOOPBACK
from nemo_rl.distributed.ray_node import NodeSpec, open_node
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.virtual_cluster import open_clusters

NVML = """
#include <string.h>
int nvmlInit(void) { return 0; }
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strncpy(text, "470.82.01", size); return 0; }
"""
REFUSAL = f"NVIDIA's driver is 470.82.01, and this torch is built for CUDA {torch.version.cuda}, which needs 5"


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    """The processes that the test starts find it."""
    if not torch.version.cuda or torch.cuda.is_available() or not shutil.which("gcc"):
        pytest.skip("it needs torch for CUDA, gcc and no GPU")
    library = tmp_path / "libnvidia-ml.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=NVML, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def nemo_rl(*arguments, folder):
    command = [sys.executable, "-c", "import sys; from nemo_rl.cli import main; sys.exit(main())", *arguments]
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "COLUMNS": "1000"}
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


@pytest.mark.slow_except("sft")
@pytest.mark.parametrize("algorithm", ["sft", "eval"])
def test_a_run_is_refused_before_it_looks_for_its_model(old_driver, tmp_path, algorithm):
    done = nemo_rl(algorithm, "policy.model_name=nobody/nothing", "data.dataset_name=rows.jsonl", folder=tmp_path)
    assert done.returncode == 2
    assert REFUSAL in done.stderr and "--torch-backend=auto" in done.stderr


@pytest.mark.slow
def test_the_doctor_says_the_same(old_driver, tmp_path):
    assert REFUSAL in nemo_rl("doctor", folder=tmp_path).stdout


@pytest.mark.slow
def test_a_node_of_a_running_cluster_is_refused_by_name(old_driver):
    with open_node(NodeSpec(LOOPBACK, 1, 1, "gpu-7"), ClusterConfig()) as node:
        shape = ClusterShape(1, 1, torch.device("cuda", 0), node.address)
        with pytest.raises(UserError, match=f"on gpu-7: {REFUSAL}"), open_clusters(shape):
            pass
