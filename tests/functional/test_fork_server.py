"""Workers that are forks of one process: they have its imports, work together, and leave nothing running."""

import os
import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import psutil
import pytest

from nemo_rl.distributed.faults import WorkerLost
from nemo_rl.distributed.fork_server import forking_workers
from nemo_rl.distributed.signals import STOP_SIGNALS
from nemo_rl.errors import RunError
from tests.functional.test_private_ray import private
from tests.support.share import Share

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")

# As it is imported, this multiplies on as many threads as it may, and draws from each generator.
LIBRARY = """
import os, random, numpy, torch
IMPORTER = os.getpid()
torch.ones(1 << 20).mul(2), numpy.random.rand(), random.random()
"""

WORKER = """
import os, random, subprocess, sys, numpy, torch

class Worker:
    def __init__(self, slot):
        pass

    def importer(self):
        return sys.modules["library"].IMPORTER, os.getpid()

    def draw(self):
        return torch.rand(1, dtype=torch.float64).item(), numpy.random.rand(), random.random()

    def add_on_two_threads(self):
        torch.set_num_threads(2)
        return torch.ones(1 << 20).mul(2).sum().item()

    def start_a_child(self):
        return subprocess.Popen(["sleep", "600"]).pid
"""

# Only a script's own folder leads to the two modules above.
SCRIPT = """
import os, sys, psutil
from nemo_rl.distributed.fork_server import forking_workers
from tests.functional.test_private_ray import private
from worker import Worker

with forking_workers(["library"]):
    (server,) = psutil.Process().children()
    with private(workers_per_node=2) as (cluster,):
        group = cluster.start("worker", Worker)
        assert [importer for importer, _ in group.call("importer")] == [server.pid] * 2
        assert all(first != second for first, second in zip(*group.call("draw")))
        assert group.call("add_on_two_threads") == [2 << 20] * 2
        group.call("start_a_child")
        print("ready", flush=True)
        sys.stdin.read()
"""


def test_each_cluster_has_new_forks_which_end_with_it():
    others = set(psutil.Process().children())
    seen = set()
    with forking_workers(["tests.support.share"]):
        (server,) = set(psutil.Process().children()) - others
        for _ in range(2):
            with private(workers_per_node=2) as (cluster,):
                group = cluster.start("share", Share, collective=True)
                assert group.call("count") == [2, 2]
                assert [place["host"] for place in group.call("look")] == ["127.0.0.1"] * 2
                forks = [psutil.Process(pid) for pid in group.call("pid")]
                assert [fork.parent() for fork in forks] == [server, server]
                seen.update(forks)
                for process in (server, *forks):  # as a scheduler does to a whole job
                    for stop in STOP_SIGNALS:
                        process.send_signal(stop)
                assert group.call("count") == [2, 2]
                forks[0].kill()
                with pytest.raises(WorkerLost):
                    group.call("look")
                forks = server.children()
            assert not psutil.wait_procs(forks, timeout=60)[1]
    assert len(seen) == 4
    assert not server.is_running()


@pytest.mark.slow
def test_forks_are_like_new_workers_and_end_when_the_command_is_killed(tmp_path):
    folder = tmp_path / "a project"
    folder.mkdir()
    for name, text in {"library": LIBRARY, "worker": WORKER, "script": SCRIPT}.items():
        (folder / f"{name}.py").write_text(text)
    variables = os.environ | {"OMP_NUM_THREADS": "2", "PYTHONPATH": str(Path(__file__).parents[2])}
    command = ["timeout", "--foreground", "--signal=KILL", "300", sys.executable, str(folder / "script.py")]
    with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert "ready\n" in process.stdout
        (script,) = psutil.Process(process.pid).children()
        family = script.children(recursive=True)
        script.send_signal(signal.SIGKILL)
    _, left = psutil.wait_procs(family, timeout=60)
    assert [member.cmdline() for member in left if member.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.slow
def test_without_the_server_a_worker_imports_the_modules_for_itself(tmp_path, monkeypatch):
    (tmp_path / "library.py").write_text(LIBRARY)
    (tmp_path / "forked_worker.py").write_text(WORKER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path)
    others = set(psutil.Process().children())
    with forking_workers(["library"]):
        (server,) = set(psutil.Process().children()) - others
        server.kill()
        with private(workers_per_node=1) as (cluster,):
            ((importer, pid),) = cluster.start("worker", import_module("forked_worker").Worker).call("importer")
    assert importer == pid


def test_a_module_that_cannot_be_imported_is_an_error():
    before = dict(os.environ)
    with pytest.raises(RunError, match="no_such_module"), forking_workers(["no_such_module"]):
        pass
    assert os.environ == before
