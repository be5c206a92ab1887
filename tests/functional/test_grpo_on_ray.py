"""Whole runs of the `nemo-rl` command, with workers in processes of their own."""

import gzip
import ipaddress
import json
import os
import signal
from contextlib import suppress

import psutil
import pytest
import torch

from nemo_rl import train
from nemo_rl.cpu_kernels import vllm_settings
from tests.support.runs import read_rows, start_command, toy_overrides, untimed, weights_of

WITH_EVERY_TERM = ["grpo.kl_coeff=0.1", "grpo.entropy_coeff=0.01", "grpo.global_batch_size=6", "grpo.adam_eps=1e-3"]
PROFILE = "profile={steps: [2], ranks: [1], ray_timeline: true}"
VLLM = ["generation.backend=vllm", f"generation.vllm_cfg={json.dumps(vllm_settings.OPTIONS)}"]


def finish(process):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    return output


def wait_for_step(process):
    """Return the processes of a run that has finished a step."""
    seen = []
    for line in process.stdout:
        seen.append(line)
        if "reward" in line and line.startswith("step"):
            return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    pytest.fail("".join(seen))


def assert_on_loopback(family):
    sockets = []
    for member in family:
        with suppress(psutil.NoSuchProcess):
            sockets += [(member.cmdline()[:2], connection) for connection in member.net_connections()]
    assert sockets
    for command, connection in sockets:
        for end in filter(None, [connection.laddr, connection.raddr]):
            address = ipaddress.ip_address(end.ip)
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, (command, connection)


def assert_ended(family):
    _, alive = psutil.wait_procs(family, timeout=20)
    assert not [member.cmdline() for member in alive if member.status() != psutil.STATUS_ZOMBIE]


def assert_profiled(folder):
    assert {path.name.split(".")[0] for path in folder.iterdir()} == {
        "driver",
        "policy_1",
        "generation_1",
        "ray_timeline",
    }
    trace = json.loads(gzip.decompress((folder / "policy_1.trace.json.gz").read_bytes()))["traceEvents"]
    assert {"run policy train", "aten::mm"} <= {event.get("name") for event in trace}
    timeline = json.loads((folder / "ray_timeline.json").read_text())
    assert len({event["tid"] for event in timeline if event["name"] == "run policy train"}) == 2


def test_two_workers_learn_what_one_does_and_leave_nothing_running(tmp_path, tiny_model, toy):
    overrides = [*toy_overrides(tmp_path, tiny_model()), *WITH_EVERY_TERM, "grpo.max_num_steps=3"]
    process = start_command("grpo", *overrides, "cluster.workers_per_node=2", PROFILE)
    family = wait_for_step(process)
    finish(process)
    assert_ended(family)
    assert_profiled(tmp_path / "run/profile/step_2")

    alone = train(toy(*WITH_EVERY_TERM, "grpo.max_num_steps=3", f"logger.log_dir={tmp_path}/alone"))
    for ours, theirs in zip(untimed(read_rows(tmp_path / "run/metrics.jsonl")), untimed(alone.metrics), strict=True):
        assert ours.keys() == theirs.keys()
        for key in ours.keys() & {"train/reward", "train/loss", "train/kl", "train/grad_norm", "val/reward"}:
            assert ours[key] == pytest.approx(theirs[key], rel=1e-4, abs=1e-6), key
        assert ours.get("train/logprob_error", 0) < 1e-5
    together = weights_of(tmp_path / "run/checkpoints/step_3")
    torch.testing.assert_close(together, weights_of(alone.checkpoint), rtol=1e-4, atol=1e-6)


@pytest.mark.vllm
def test_vllm_follows_the_trainer_stays_on_loopback_and_ends_with_ctrl_c(tmp_path, tiny_model):
    overrides = [*toy_overrides(tmp_path, tiny_model()), *VLLM, "grpo.max_num_steps=1000", "grpo.learning_rate=1e-2"]
    process = start_command(
        "grpo", *overrides, "generation.temperature=0.8", env=os.environ | vllm_settings.ENVIRONMENT
    )
    try:
        for _ in range(3):
            family = wait_for_step(process)
        assert_on_loopback(family)
    finally:
        os.killpg(process.pid, signal.SIGINT)
    output = process.communicate(timeout=120)[0]
    assert (process.returncode, "Traceback" in output) == (130, False), output
    assert_ended(family)
    steps = read_rows(tmp_path / "run/metrics.jsonl")[1:4]
    assert all(step["train/grad_norm"] > 0 and step["train/logprob_error"] < 1e-4 for step in steps)


@pytest.mark.slow
def test_two_runs_at_once_on_one_core_each_with_a_long_temp_dir(tmp_path, tiny_model):
    temp = tmp_path / ("long" * 40)
    temp.mkdir()
    overrides = [*toy_overrides(tmp_path, tiny_model()), "cluster.workers_per_node=2"]
    cores = sorted(os.sched_getaffinity(0))
    brief, endless = (
        start_command(
            *["grpo", *overrides, f"grpo.max_num_steps={steps}", f"logger.log_dir={tmp_path}/{steps}"],
            prefix=["taskset", "-c", str(core)],
            env=os.environ | {"TMPDIR": str(temp)},
        )
        for steps, core in [(2, cores[0]), (100_000, cores[-1])]
    )
    try:
        family = wait_for_step(endless)
        assert_on_loopback(family)
        assert {tuple(member.cpu_affinity()) for member in family if member.is_running()} == {(cores[-1],)}
        finish(brief)
        assert endless.poll() is None
    finally:
        endless.kill()  # which gives it no chance to clean up
        endless.wait()
    assert_ended(family)
