"""A run on a Ray cluster of two worker nodes, one of which is removed and replaced."""

import os
from unittest.mock import patch

import pytest
import torch

from tests.support.runs import stage_overrides, weights_of
from tests.support.victim import Victim

QUIET = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@pytest.mark.slow
def test_grpo_waits_for_a_new_node_and_ends_as_if_none_had_gone(tmp_path, tiny_model):
    overrides = [*stage_overrides("grpo", tmp_path, tiny_model()), "grpo.max_num_steps=12", "checkpoint.save_freq=2"]
    overrides += ["cluster.num_nodes=2", "checkpoint.keep_last=null"]
    with patch.dict(os.environ, QUIET | {"NRL_MARKS": str(tmp_path)}):
        from ray._private import node, ray_constants
        from ray.cluster_utils import Cluster

        with (
            patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            patch.object(node.Node, "start_api_server", lambda *args, **kwargs: None),
        ):
            cluster, options = Cluster(), dict(num_cpus=1, node_ip_address="127.0.0.1", object_store_memory=1 << 27)
            try:
                nodes = [cluster.add_node(**options) for _ in range(2)]
                overrides.append(f"cluster.ray.address={cluster.address}")
                with Victim(tmp_path / "broken", "grpo", overrides) as broken:
                    broken.wait_for_steps(4)
                    cluster.remove_node(nodes[1], allow_graceful=False)
                    broken.wait_until(lambda: "Restarting the workers" in broken.output)
                    cluster.add_node(**options)
                    broken.finish()
                with Victim(tmp_path / "unbroken", "grpo", overrides) as unbroken:
                    unbroken.finish()
            finally:
                cluster.shutdown()
    ours, theirs = (weights_of(run.folder / "checkpoints/step_12") for run in (broken, unbroken))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
