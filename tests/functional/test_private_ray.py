"""The `cluster` keys, on the Ray that a run starts for itself."""

import os
import resource
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from nemo_rl import UserError
from nemo_rl.config.cluster import ClusterConfig
from nemo_rl.distributed.network import free_ports
from nemo_rl.distributed.ray_node import has_dashboard
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.virtual_cluster import open_clusters
from tests.support.share import Share

ON_A_NETWORK = """
from tests.functional.test_private_ray import *
from nemo_rl.distributed.ray_node import NodeSpec, open_node
with private(workers_per_node=2, network={"interface": "near0"}) as (cluster,):
    import ray
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["10.9.9.1"]
    for seen in cluster.start("share", Share, collective=True).call("look"):
        assert (seen["host"], seen["gloo"]) == ("10.9.9.1", "near0")
with open_node(NodeSpec("10.9.9.1", 2, 0), ClusterConfig()) as node:
    with private(workers_per_node=2, ray={"address": node.address}) as (cluster,):
        assert [seen["gloo"] for seen in cluster.start("share", Share, collective=True).call("look")] == ["near0"] * 2
"""


def private(**options):
    return open_clusters(ClusterShape.from_config(ClusterConfig(gpus_per_node=0, **options)), needs_processes=True)


def listening(processes):
    ends = []
    for process in processes:
        with suppress(psutil.Error):
            ends += [each.laddr for each in process.net_connections() if each.status == "LISTEN"]
    return ends


def test_ray_keeps_to_its_keys_and_outlives_a_signal_to_all_its_processes():
    import ray

    options = dict(ray={"object_store_memory": 0.25}, network={"interface": "lo", "port_range": (13000, 13200)})
    options["resources"] = {"cpu_per_worker": 0.5, "memory_per_worker": 1.5}
    others = set(psutil.Process().children(recursive=True))
    before = signal.signal(signal.SIGTERM, ours := lambda *_: None)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        with private(**options) as (cluster,):
            group = cluster.start("share", Share)
            assert ray.cluster_resources()["object_store_memory"] == 2**28
            (reserved,) = ray.util.placement_group_table().values()
            assert reserved["bundles"] == {0: {"CPU": 0.5, "memory": 1.5 * 2**30}}
            family = set(psutil.Process().children(recursive=True)) - others
            assert {member.rlimit(psutil.RLIMIT_NOFILE)[0] >= min(65536, limits[1]) for member in family} == {True}
            assert len(ends := listening(family)) >= 4
            assert all(13000 <= end.port <= 13200 and end.ip.endswith("127.0.0.1") for end in ends), ends

            for member in family:
                member.send_signal(signal.SIGTERM)
                member.send_signal(signal.SIGUSR1)
            time.sleep(2)
            assert group.call("look") == [{"threads": 1, "host": "127.0.0.1", "gloo": "lo"}]
            assert signal.getsignal(signal.SIGTERM) is ours
        os.kill(os.getpid(), signal.SIGTERM)  # which only our handler survives
    finally:
        signal.signal(signal.SIGTERM, before)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert all(member.status() == psutil.STATUS_ZOMBIE for member in psutil.wait_procs(family, timeout=10)[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ray": {"object_store_memory": 1e6}}, r"object_store_memory: asked for 1e\+06 GiB"),
        ({"network": {"interface": "nowhere0"}}, "no interface nowhere0"),
    ],
)
def test_what_the_machine_lacks_is_refused(options, message):
    with pytest.raises(UserError, match=message), private(**options):
        pass


@pytest.mark.slow
def test_the_dashboard_is_served_on_loopback():
    if not has_dashboard():
        pytest.skip("ray[default] is not installed")
    port, others = next(free_ports(14000, 15000)), set(psutil.Process().children(recursive=True))
    options = {"dashboard_port": port}
    with socket.create_server(("127.0.0.1", port)), pytest.raises(UserError, match="in use"), private(ray=options):
        pass
    with private(ray=options):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}") as page:
            assert b"Ray Dashboard" in page.read()
        ends = listening(set(psutil.Process().children(recursive=True)) - others)
        assert all(end.ip.endswith("127.0.0.1") for end in ends), ends


@pytest.mark.slow
def test_ray_and_gloo_use_the_interface():
    """In a network namespace, whose only link leads to itself."""
    apart = ["unshare", "--net", "--map-root-user", "sh", "-ec"]
    link = "ip link add near0 type veth peer name far0; ip addr add 10.9.9.1/24 dev near0"
    up = f"{link}; for name in lo near0 far0; do ip link set $name up; done"
    if subprocess.run([*apart, up], capture_output=True).returncode:
        pytest.skip("network namespaces cannot be made")
    subprocess.run([*apart, f'{up}; exec "$0" -c "$1"', sys.executable, ON_A_NETWORK], check=True, timeout=300)


def test_a_package_of_our_name_in_the_working_folder_does_not_reach_the_workers(tmp_path, monkeypatch):
    (tmp_path / "nemo_rl").mkdir()  # as in a checkout of NVIDIA's NeMo RL
    (tmp_path / "nemo_rl/__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    monkeypatch.chdir(tmp_path)
    with private() as (cluster,):
        assert cluster.start("share", Share).call("look")[0]["host"] == "127.0.0.1"
