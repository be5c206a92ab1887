"""Placement on real Ray clusters that listen on loopback."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from nemo_rl import RunError, UserError
from nemo_rl.config.cluster import ClusterConfig
from nemo_rl.cpu_kernels import vllm_settings
from nemo_rl.distributed import node_check
from nemo_rl.distributed.buckets import Bucket, Entry
from nemo_rl.distributed.channels import Broadcast
from nemo_rl.distributed.gpu_memory import measure_cluster
from nemo_rl.distributed.network import loopback_interface
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.slot import Slot, keep_collectives_on_loopback
from nemo_rl.distributed.virtual_cluster import open_clusters
from tests.support.engines import PROMPTS, assert_plain, engines, generate, publish
from tests.support.models import load_plain
from tests.support.share import Share
from tests.support.workers import Probe

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
_FOR_VLLM = ("VLLM_TARGET_DEVICE", "TRITON_INTERPRET")


@pytest.fixture(scope="module")
def address():
    """Two nodes that each claim two GPUs, which Ray books without looking for them."""
    quiet = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    quiet["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"  # as on a cluster that was set up for another trainer
    quiet |= {"https_proxy": "http://127.0.0.1:1", "no_proxy": "of.the.node", "NCCL_IB_HCA": "of_the_node"}
    with patch.dict(os.environ, quiet | {name: vllm_settings.ENVIRONMENT[name] for name in _FOR_VLLM}):
        from ray._private import node, ray_constants
        from ray.cluster_utils import Cluster

        with (
            patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            patch.object(node.Node, "start_api_server", lambda *args, **kwargs: None),
        ):
            cluster = Cluster()
            try:
                for _ in range(2):
                    cluster.add_node(num_cpus=2, num_gpus=2, node_ip_address="127.0.0.1", object_store_memory=1 << 27)
                yield cluster.address
            finally:
                cluster.shutdown()


@pytest.mark.slow
def test_a_driver_without_a_gpu_learns_the_memory_of_the_clusters(address, tmp_path):
    (driver := tmp_path / "nvidia_driver.py").write_text(
        "import os, torch\n"
        "torch.cuda.is_available = lambda: True\n"
        "torch.cuda.get_device_capability = lambda device: [(9, 0), (7, 5)][int(os.environ['CUDA_VISIBLE_DEVICES'])]\n"
        "torch.cuda.mem_get_info = lambda device: [(70, 80), (39, 40)][int(os.environ['CUDA_VISIBLE_DEVICES'])]\n"
    )
    with open_clusters(ClusterShape(1, 2, GPU, address), plugins=[str(driver)]) as (cluster,):
        # The smaller and older one, and the 10 that are in use on the other.
        assert measure_cluster(cluster) == (40, 30, False)
        assert len(cluster.start("next", Probe).call("where")) == 2


def test_ranks_go_by_node_and_gpu_and_roles_share_them(address):
    with open_clusters(ClusterShape(2, 2, GPU, address)) as (cluster,):
        places = cluster.start("first", Probe).call("where")
        assert cluster.start("second", Probe).call("where") == places
    ranks, nodes, gpus = zip(*places, strict=True)
    assert ranks == (0, 1, 2, 3)
    assert nodes[0] == nodes[1] != nodes[2] == nodes[3]
    assert gpus == ("0", "1", "0", "1")


def test_workers_use_this_environment_and_the_user_s_variables(address, monkeypatch):
    for name in ("https_proxy", "no_proxy"):
        monkeypatch.delenv(name)
    passed_on = {
        "NCCL_DEBUG": "WARN",
        "AWS_SECRET_ACCESS_KEY": "s3cret",
        "HF_TOKEN": "hf_s3cret",
        "FSSPEC_S3_ANON": "1",
    }
    others = {"HTTPS_PROXY": "http://me:s3cret@127.0.0.1:2", "NO_PROXY": "mine", "HF_ENDPOINT": "http://127.0.0.1:3"}
    others |= {"NRL_SHARED_DIR": "there", "NCCL_IB_HCA": "mine", "NCCL_SOCKET_IFNAME": "mine0", "UNRELATED": "1"}
    for name, value in (passed_on | others).items():
        monkeypatch.setenv(name, value)
    expected = passed_on | {"https_proxy": others["HTTPS_PROXY"], "no_proxy": "mine,of.the.node"}
    expected |= {"NCCL_IB_HCA": "of_the_node", "NCCL_SOCKET_IFNAME": loopback_interface(), "UNRELATED": None}
    with open_clusters(ClusterShape(1, 1, CPU, address)) as (cluster,):
        probe = cluster.start("probe", Probe)
        assert probe.call("environment") == [(sys.prefix, "there")]
        assert [gpus for _, _, gpus in probe.call("where")] == [""]
        assert probe.call("variables", *expected) == [list(expected.values())]
        assert probe.call("hub_endpoint") == [others["HF_ENDPOINT"]]
        import ray

        logs = Path(ray._private.worker.global_worker.node.get_logs_dir_path())
    assert (files := [file for file in logs.rglob("*") if file.is_file()])
    assert [file.name for file in files if b"s3cret" in file.read_bytes()] == []


@pytest.mark.slow
@pytest.mark.vllm
def test_a_vllm_replica_spans_nodes(address, tiny_model):
    with engines("vllm", tiny_model(), 2, address=address, pipeline_parallel_size=2) as (generation, _):
        model = publish(generation, load_plain(tiny_model()))
        assert_plain(model, PROMPTS, generate(generation, PROMPTS))


def test_a_bucket_reaches_workers_that_share_no_folder():
    bucket, slot = Bucket((Entry("x", (64,), torch.int64),)), Slot(0, 1, CPU)
    with patch.dict(os.environ), ThreadPoolExecutor() as threads:
        keep_collectives_on_loopback()
        sender = Broadcast(slot, rank=0, size=3, on_gpus=False, meeting=False)
        ends = [Broadcast(slot, rank=rank, size=3, on_gpus=False, meeting=sender.address) for rank in (1, 2)]
        received = [threads.submit(end.receive, bucket, None) for end in ends]
        sender.send(torch.arange(64))
    assert [each.result().tolist() for each in received] == [list(range(64))] * 2


def test_collectives_span_nodes_and_failures_name_their_rank(address, tmp_path):
    paths = {"policy.model_name": tmp_path, "checkpoint.save_dir": tmp_path / "new"}
    with open_clusters(ClusterShape(2, 1, CPU, address), paths=paths) as (cluster,):
        group = cluster.start("probe", Probe, collective=True)
        assert group.call("sum_ranks") == [1, 1]
        with pytest.raises(RunError, match=r"(?s)probe worker of rank 1 raised ValueError: out of cheese.*in fail_on"):
            group.call("fail_on", 1)  # rank 0 is still asleep
        with pytest.raises(RunError, match="probe worker of rank 1 died"):
            group.workers[1].call("die").result()


@pytest.mark.parametrize(
    ("nodes", "gpus", "message"),
    [(1, 8, "1 nodes with 8 CPUs and 8 GPUs each, and 0 are available.*2 GPUs"), (3, 1, "3 nodes.*2 are available")],
)
def test_resources_that_are_not_there_are_refused(address, nodes, gpus, message):
    with pytest.raises(UserError, match=message), open_clusters(ClusterShape(nodes, gpus, GPU, address)):
        pass


def test_a_worker_has_the_cores_that_it_reserves_and_goes_only_where_its_memory_is(address):
    def shape(**resources):
        return ClusterShape(1, 1, CPU, address, ClusterConfig(resources=resources))

    with open_clusters(shape(cpu_per_worker=2)) as (cluster,):
        assert cluster.start("share", Share).call("look")[0]["threads"] == 2
    with pytest.raises(UserError, match="1 CPUs and 9000 GiB each, and 0"), open_clusters(shape(memory_per_worker=9e3)):
        pass


def test_paths_that_a_node_lacks_or_does_not_share_are_named(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").touch()
    own = Path("/proc/self/cwd")  # which every process has, and which is another folder in each
    paths = {"policy.model_name": tmp_path, "data.dataset_name": own / "rows.jsonl", "checkpoint.save_dir": own}
    with pytest.raises(UserError) as refusal, open_clusters(ClusterShape(2, 1, CPU, address), paths=paths):
        pass
    saving, reading, _ = str(refusal.value).splitlines()
    nodes = "127.0.0.1, 127.0.0.1"
    assert saving == f"checkpoint.save_dir: {own} is missing, read-only or another folder than the driver's on {nodes}"
    assert reading == f"data.dataset_name: {own}/rows.jsonl cannot be read on {nodes}"
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


def test_an_all_reduce_that_does_not_finish_points_to_the_interface(address, monkeypatch):
    monkeypatch.setattr(node_check, "_ALL_REDUCE_SECONDS", 0)
    message = r"all-reduce over the nodes .* did not finish .* Set cluster\.network\.interface"
    with pytest.raises(UserError, match=message), open_clusters(*[ClusterShape(1, 2, CPU, address)] * 2):
        pass


def test_an_address_where_nothing_listens_is_refused():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        shape = ClusterShape(1, 1, CPU, f"127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(UserError, match=r"cluster\.ray\.address: cannot join"), open_clusters(shape):
            pass
