"""Which of a GPU worker's process groups open gloo's sockets. torch's fake backend stands in for NCCL."""

import os
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401, which registers the backend

from nemo_rl.config.parallel import DTensorConfig, MegatronConfig
from nemo_rl.distributed.slot import Slot, keep_collectives_on_loopback
from nemo_rl.models.policy.dtensor.mesh import Mesh


def in_two_ranks(check, folder):
    """Forked, so that they have this process's imports and leave it no process group."""

    def rank_main(rank):
        keep_collectives_on_loopback()
        store = dist.FileStore(str(folder / "store"), 2)
        dist.init_process_group("cpu:gloo,cuda:fake", store=store, rank=rank, world_size=2)
        check(Slot(rank, 2, torch.device("cpu")))
        dist.all_gather_object(ranks := [None, None], rank)
        assert ranks == [0, 1]

    torch.multiprocessing.start_processes(rank_main, nprocs=2, start_method="fork")


def listeners():
    return sum(each.status == "LISTEN" for each in psutil.Process(os.getpid()).net_connections())


def test_dtensor_s_groups_have_gloo_only_for_cpu_offload(tmp_path):
    def check(slot):
        before = listeners()
        Mesh.of(DTensorConfig(tensor_parallel_size=2), slot)
        assert listeners() == before
        mesh = Mesh.of(DTensorConfig(cpu_offload=True), slot)
        assert listeners() > before
        dist.all_reduce(torch.ones(1), group=mesh.tensor)

    in_two_ranks(check, tmp_path)


@pytest.mark.megatron
@pytest.mark.slow
def test_megatron_s_groups_have_no_gloo(tmp_path):
    from megatron.core import tensor_parallel

    from nemo_rl.models.policy.megatron.model import form_groups

    def check(slot):
        before = listeners()
        with patch.object(tensor_parallel, "model_parallel_cuda_manual_seed"):
            form_groups(MegatronConfig(pipeline_model_parallel_size=2).sizes, seed=0)
        assert listeners() == before

    in_two_ranks(check, tmp_path)
