"""The batch script, on a real Slurm."""

import json
import math
import re
import signal
import socket
import sys
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import psutil
import pytest
import torch
import yaml

from nemo_rl import train
from nemo_rl.distributed.allocation import usable_cores
from tests.support.runs import read_rows, stage_overrides, weights_of
from tests.support.slurm import Job, running_slurm, wait_until

pytestmark = pytest.mark.slurm

# Writes down what the cluster is like, waits for `go`, and exits with the status in its first argument.
PROBE = """
import json, os, pathlib, sys, time, ray
ray.init()
token = pathlib.Path(os.environ["RAY_AUTH_TOKEN_PATH"]).read_text()
variable = ray.remote(lambda: os.environ.get("NCCL_SOCKET_IFNAME"))
found = dict(nodes=ray.nodes(), token=token, address=os.environ["RAY_ADDRESS"], interface=ray.get(variable.remote()))
pathlib.Path("partial").write_text(json.dumps(found))
os.rename("partial", "found.json")
while not os.path.exists("go"):
    time.sleep(0.1)
sys.exit(int(sys.argv[1]))
"""
JOINS = "import ray, sys; ray.init(sys.argv[1])"
# Like a run, it needs its workers after the signal.
SAVES = """
import pathlib, signal, sys, time, ray
from nemo_rl.distributed.virtual_cluster import open_clusters
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.config.cluster import ClusterConfig
from tests.support.share import Share

got = []
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: got.append(number))
with open_clusters(ClusterShape.from_config(ClusterConfig())) as (cluster,):
    group = cluster.start("share", Share, collective=True)
    print("ready")
    while not got:
        time.sleep(0.1)
    time.sleep(3)
    print("saved after", signal.Signals(got[0]).name, group.call("count"))
sys.exit(75)
"""
# A plugin that makes saves slow. Its steps take a second.
SLOW_SAVES = """
import time
from nemo_rl.models.policy.trainer import Trainer

save, train = Trainer.save, Trainer.train
Trainer.save = lambda *arguments: (time.sleep({seconds}), save(*arguments))[1]
Trainer.train = lambda *arguments: (time.sleep(1), train(*arguments))[1]
"""
NO_WARNING = "--signal=B:URG@1"  # in place of the script's own, and ignored
# Asks for the job's end as a run does, each time that it is told to.
ASKS = """
import os, time
from nemo_rl.distributed.slurm_job import job_end_time
for turn in range(3):
    while not os.path.exists(f"ask_{turn}"):
        time.sleep(0.1)
    print(f"answer {turn}: {job_end_time()}", flush=True)
"""


@pytest.fixture(scope="module")
def running():
    with running_slurm() as slurm:
        yield slurm


@pytest.fixture
def slurm(running):
    yield running
    running.cancel_all()


def steps_in(folder):
    path = folder / "metrics.jsonl"
    return [int(step) for step in re.findall(r'"step": ?(\d+)', path.read_text())] if path.exists() else []


def test_a_run_on_two_nodes_is_signalled_requeued_and_finishes(slurm, tmp_path, tiny_model, stage):
    overrides = [each for each in stage_overrides("sft", tmp_path, tiny_model()) if "max_num_steps" not in each]
    overrides += ["sft.max_num_epochs=100000", "sft.adam_eps=1e-3", "sft.learning_rate=1e-4"]
    config = tmp_path / "run.yaml"
    config.write_text(yaml.safe_dump({"sft": {"max_num_steps": 100_000}}))
    job = slurm.submit(tmp_path, "nemo-rl", "sft", "--config", config, *overrides)
    job.wait_for(lambda: 2 in steps_in(tmp_path / "sft"))
    slurm.run("scancel", "--batch", "--signal=USR1", job.number)  # as --signal does before the time limit
    job.wait_for(lambda: "Requeueing" in job.output)
    saved = steps_in(tmp_path / "sft")[-1]
    config.write_text(yaml.safe_dump({"sft": {"max_num_steps": saved + 2}}))

    assert (job.finish(), job.show()["Restarts"]) == (0, "1"), job.output
    assert job.output.count("on 2 x cpu") == 2
    assert re.search(rf"Resuming from \S+step_{saved}\b", job.output)
    assert steps_in(tmp_path / "sft") == list(range(saved + 3))
    alone = train(stage("sft", *overrides, f"sft.max_num_steps={saved + 2}", f"logger.log_dir={tmp_path}/alone"))
    ours = weights_of(tmp_path / f"sft/checkpoints/step_{saved + 2}")
    torch.testing.assert_close(ours, weights_of(alone.checkpoint), rtol=1e-3, atol=1e-5)


def test_two_jobs_share_nodes_each_within_its_allocation_and_return_their_statuses(slurm, tmp_path):
    first, second, temp = folders = [tmp_path / name for name in ("first", "second", "long" * 40)]
    for folder in folders:
        folder.mkdir()
    (second / "run.yaml").write_text("cluster: {network: {interface: lo, port_range: [12000, 12500]}}")
    keys = ["--config", "run.yaml", "cluster.ray.object_store_memory=0.25"]
    sizes = ["--gpus-per-node=1", "--mem=3G", "--cpus-per-task=2"]
    one = slurm.submit(first, sys.executable, "-c", PROBE, 3, variables={"TMPDIR": str(temp)})
    two = slurm.submit(second, sys.executable, "-c", PROBE, 0, *keys, options=sizes)
    for job in (one, two):
        job.wait_for((job.folder / "found.json").exists)
    plain, keyed = (json.loads((folder / "found.json").read_text()) for folder in (first, second))

    for found, cpus, gpus, memory in [(plain, 1, 0, 2), (keyed, min(2, usable_cores()), 1, 3)]:
        assert sorted(node["NodeName"] for node in found["nodes"]) == ["n1", "n2"]
        for has in (node["Resources"] for node in found["nodes"]):
            assert (has["CPU"], has.get("GPU", 0), has["memory"]) == (cpus, gpus, memory * 2**30)
    assert all(node["Resources"]["object_store_memory"] <= 0.3 * 2**31 for node in plain["nodes"])
    assert all(node["Resources"]["object_store_memory"] == 2**28 for node in keyed["nodes"])
    assert (plain["interface"], keyed["interface"]) == (None, "lo")
    rays = [process for process in two.processes() if process.name() != "srun"]
    listening = []
    for process in rays:
        with suppress(psutil.NoSuchProcess):  # such as the batch script's `sleep`
            listening += [each.laddr for each in process.net_connections() if each.status == "LISTEN"]
    assert len(listening) > 6
    assert all(12000 <= end.port <= 12500 and end.ip.endswith("127.0.0.1") for end in listening), listening

    assert plain["token"] != keyed["token"]
    assert keyed["token"] not in two.output + str([process.cmdline() for process in two.processes()])
    with pytest.raises(AssertionError, match="AuthenticationError"):
        variables = {"RAY_AUTH_MODE": "disabled", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        slurm.run(sys.executable, "-c", JOINS, keyed["address"], variables=variables)

    (first / "go").touch()
    assert (one.finish(), one.show()["JobState"]) == (3, "FAILED")
    host, port = keyed["address"].split(":")
    socket.create_connection((host, int(port))).close()  # the other's Ray is still up
    (second / "go").touch()
    assert two.finish() == 0, two.output


def test_under_any_batch_script_the_jobs_end_is_known_as_it_changes(slurm, tmp_path):
    (tmp_path / "asks.py").write_text(ASKS)
    sbatch = ["sbatch", "--parsable", "--time=10", f"--wrap={sys.executable} asks.py"]
    job = Job(slurm, slurm.run(*sbatch, cwd=tmp_path), tmp_path)
    job.wait_for(lambda: job.show()["JobState"] == "RUNNING")
    start = datetime.fromisoformat(job.show()["StartTime"]).timestamp()
    for turn, (limit, end) in enumerate([(10, start + 600), (5, start + 300), ("UNLIMITED", "inf")]):
        slurm.run("scontrol", "update", f"JobId={job.number}", f"TimeLimit={limit}")
        (tmp_path / f"ask_{turn}").touch()
        job.wait_for(lambda turn=turn: f"answer {turn}" in job.output)
        assert f"answer {turn}: {end}" in job.output


def submit_with_slow_saves(slurm, folder, model, seconds, *more):
    (folder / "slow.py").write_text(SLOW_SAVES.format(seconds=seconds))
    overrides = [*stage_overrides("sft", folder, model), "sft.max_num_steps=100000", "sft.max_num_epochs=100000"]
    options = ["--nodes=1", "--time=60", NO_WARNING]
    job = slurm.submit(folder, "nemo-rl", "sft", *overrides, f"plugins=[{folder}/slow.py]", *more, options=options)
    job.wait_for(lambda: "Training" in job.output)
    job.wait_for(lambda: 1 in steps_in(folder / "sft"))
    return job


def leave_minutes(job, minutes):
    """Set the limit once the run has started, however long that took."""
    used = time.time() - datetime.fromisoformat(job.show()["StartTime"]).timestamp()
    job.slurm.run("scontrol", "update", f"JobId={job.number}", f"TimeLimit={math.ceil(used / 60) + minutes}")


@pytest.mark.slow
def test_a_run_stops_ahead_of_the_jobs_end_with_no_signal_and_is_requeued(slurm, tmp_path, tiny_model):
    job = submit_with_slow_saves(slurm, tmp_path, tiny_model(), 20)
    leave_minutes(job, 3)
    job.wait_for(lambda: job.show()["Restarts"] == "1")
    assert "Stopped by the job's time limit" in job.output
    assert "time ran out" not in job.output
    assert (tmp_path / f"sft/checkpoints/step_{steps_in(tmp_path / 'sft')[-1]}").is_dir()


@pytest.mark.slow
def test_a_job_whose_save_is_cut_off_is_requeued_once_and_not_for_ever(slurm, tmp_path, tiny_model):
    job = submit_with_slow_saves(slurm, tmp_path, tiny_model(), 10_000, "checkpoint.save_freq=2")
    leave_minutes(job, 1)
    job.wait_for(lambda: job.show()["Restarts"] == "1")
    assert "whose time ran out before the run had stopped" in job.output
    slurm.run("scontrol", "update", f"JobId={job.number}", "TimeLimit=60")
    job.wait_for(lambda: job.output.count("Training") == 2)
    job.wait_for(lambda: "last start saved nothing" in job.output and 1 in steps_in(tmp_path / "sft"))
    assert len(list(tmp_path.glob(".nemo-rl-*"))) == 1
    leave_minutes(job, 1)
    job.wait_for(job.has_ended)
    assert (job.show()["JobState"], job.show()["Restarts"]) == ("TIMEOUT", "1")
    assert steps_in(tmp_path / "sft") == [0, 1]  # it had gone to save at once


def test_a_cancelled_job_is_not_requeued(slurm, tmp_path):
    job = slurm.submit(tmp_path, "sh", "-c", "trap 'echo saved; exit 75' TERM; echo ready; while :; do sleep 1; done")
    job.wait_for(lambda: "ready" in job.output)
    slurm.run("scancel", job.number)
    job.finish()
    assert "saved" in job.output and "Requeueing" not in job.output
    assert (job.show()["JobState"], job.show()["Restarts"]) == ("CANCELLED", "0")


@pytest.mark.slow
def test_the_task_that_has_its_arrays_number_is_requeued_alone(slurm, tmp_path):
    script = """
        touch started_${SLURM_ARRAY_TASK_ID}_${SLURM_RESTART_COUNT:-0}
        [ $SLURM_JOB_ID = $SLURM_ARRAY_JOB_ID ] && [ ! -e started_1_1 ] && exit 75
        sleep 300
    """
    slurm.submit(tmp_path, "sh", "-c", script, options=["--nodes=1", "--array=0-1"])
    wait_until((tmp_path / "started_1_1").exists, slurm.logs)
    assert sorted(path.name for path in tmp_path.glob("started_*")) == ["started_0_0", "started_1_0", "started_1_1"]


@pytest.mark.slow
def test_a_cancelled_job_keeps_its_workers_until_it_has_saved(slurm, tmp_path):
    job = slurm.submit(tmp_path, sys.executable, "-c", SAVES)
    job.wait_for(lambda: "ready" in job.output)
    slurm.run("scancel", job.number)
    job.finish()
    assert "saved after SIGTERM [2, 2]" in job.output


def test_a_node_that_does_not_start_is_missed_in_time(slurm, tmp_path):
    (tmp_path / "launcher.sh").write_text('[ "$SLURMD_NODENAME" = n1 ] && exec "$@"')
    variables = {"NRL_LAUNCHER": "sh launcher.sh", "NRL_START_SECONDS": "1"}
    job = slurm.submit(tmp_path, "touch", "ran", variables=variables)
    assert job.finish() == 1
    assert "of the nodes n[1-2], only n1 started Ray within 1 s" in job.output
    assert not (tmp_path / "ran").exists()


def test_an_interface_that_is_not_there_ends_the_job_at_once(slurm, tmp_path):
    job = slurm.submit(tmp_path, "true", "cluster.network.interface=nowhere0")
    assert job.finish() == 2
    assert re.search(r"n1: cluster.network.interface: \S+ has no interface nowhere0 .* It has lo", job.output)


@pytest.mark.slow
def test_the_time_limits_signal_gets_past_uv_and_a_shell_to_the_training_process(slurm, tmp_path):
    (tmp_path / "saves.py").write_text(SAVES)
    uv = "uv run --offline --no-project"
    variables = {"NRL_LAUNCHER": uv, "VIRTUAL_ENV": sys.prefix}
    command = [*uv.split(), "sh", "-c", "python saves.py; exit $?"]
    job = slurm.submit(tmp_path, *command, options=["--time=8"], variables=variables)  # so the signal comes in 3 min
    job.wait_for(lambda: job.show()["Restarts"] == "1")
    assert "saved after SIGUSR1 [2, 2]" in job.output


@pytest.mark.slow
def test_grpo_saves_when_every_process_is_signalled_as_in_preemption(slurm, tmp_path, tiny_model):
    overrides = [*stage_overrides("grpo", tmp_path, tiny_model()), "grpo.max_num_steps=100000"]
    job = slurm.submit(tmp_path, "nemo-rl", "grpo", *overrides, options=["--nodes=1"])
    job.wait_for(lambda: 2 in steps_in(tmp_path / "grpo"))
    slurm.run("scancel", "--signal=TERM", job.number)
    job.wait_for(lambda: job.show()["Restarts"] == "1")
    assert (tmp_path / f"grpo/checkpoints/step_{steps_in(tmp_path / 'grpo')[-1]}").is_dir(), job.output
    assert "Restarting" not in job.output


@pytest.mark.slow
def test_a_job_too_short_to_start_is_not_requeued_for_ever(slurm, tmp_path):
    (tmp_path / "launcher.sh").write_text('touch started; until [ -e go ]; do sleep 0.1; done; exec "$@"')
    job = slurm.submit(tmp_path, "true", variables={"NRL_LAUNCHER": "sh launcher.sh"})
    job.wait_for((tmp_path / "started").exists)
    slurm.run("scancel", "--batch", "--signal=USR1", job.number)
    (tmp_path / "go").touch()
    assert (job.finish(), job.show()["Restarts"]) == (2, "0")
    assert "Raise --time" in job.output


@pytest.mark.slow
def test_grpo_finishes_after_ray_dies_on_one_node(slurm, tmp_path, tiny_model):
    overrides = [*stage_overrides("grpo", tmp_path, tiny_model()), "grpo.max_num_steps=40", "checkpoint.save_freq=2"]
    job = slurm.submit(tmp_path, "nemo-rl", "grpo", *overrides)
    job.wait_for(lambda: 3 in steps_in(tmp_path / "grpo"))
    (raylet,) = (process for process in job.processes("n2") if Path(process.exe()).name == "raylet")
    raylet.send_signal(signal.SIGKILL)
    assert (job.finish(), job.show()["Restarts"]) == (0, "0"), job.output
    assert job.output.count("Ray is up on n2") == 2
    assert [row["step"] for row in read_rows(tmp_path / "grpo/metrics.jsonl")] == list(range(41))
