"""Placement on real Ray clusters that listen on loopback."""

import os
import socket
import sys
from unittest.mock import patch

import pytest
import torch

from nemo_rl import RunError, UserError
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.virtual_cluster import open_clusters
from tests.support.workers import Probe

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture(scope="module")
def address():
    """Two nodes that each claim two GPUs, which Ray books without looking for them."""
    quiet = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with patch.dict(os.environ, quiet):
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


def test_ranks_go_by_node_and_gpu_and_roles_share_them(address):
    with open_clusters(ClusterShape(2, 2, GPU, address)) as (cluster,):
        places = cluster.start("first", Probe).call("where")
        assert cluster.start("second", Probe).call("where") == places
    ranks, nodes, gpus = zip(*places, strict=True)
    assert ranks == (0, 1, 2, 3)
    assert nodes[0] == nodes[1] != nodes[2] == nodes[3]
    assert gpus == ("0", "1", "0", "1")


def test_workers_use_this_environment_even_under_uv_run(address):
    with open_clusters(ClusterShape(1, 1, CPU, address)) as (cluster,):
        assert cluster.start("probe", Probe).call("environment") == [sys.prefix]


def test_collectives_span_nodes_and_failures_name_their_rank(address):
    with open_clusters(ClusterShape(2, 1, CPU, address)) as (cluster,):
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


def test_an_address_where_nothing_listens_is_refused():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        shape = ClusterShape(1, 1, CPU, f"127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(UserError, match=r"cluster\.ray\.address: cannot join"), open_clusters(shape):
            pass
