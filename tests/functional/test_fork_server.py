"""Workers that are forks of one process: they have its imports, work together, and leave nothing running."""

import os
import sys

import psutil
import pytest

from nemo_rl.distributed.faults import WorkerLost
from nemo_rl.distributed.fork_server import forking_workers
from nemo_rl.errors import RunError
from tests.functional.test_private_ray import private
from tests.support.share import Share

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")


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
                forks[0].kill()
                with pytest.raises(WorkerLost):
                    group.call("look")
                forks = server.children()
            assert not psutil.wait_procs(forks, timeout=60)[1]
    assert len(seen) == 4
    assert not server.is_running()


def test_a_module_that_cannot_be_imported_is_an_error():
    before = dict(os.environ)
    with pytest.raises(RunError, match="no_such_module"), forking_workers(["no_such_module"]):
        pass
    assert os.environ == before
