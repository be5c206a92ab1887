"""Runs on Ray whose processes die, hang or keep failing."""

import signal

import psutil
import pytest
import torch

from benchmarks.faults import SCENARIOS, survive
from tests.support.runs import read_rows, stage_overrides, start_command, weights_of
from tests.support.victim import Victim

SYNCHRONOUS, IN_THE_BACKGROUND, ASYNCHRONOUS = SCENARIOS.values()
FAILING = """
from nemo_rl.models.policy.trainer import Trainer

def train(*arguments):
    {}

Trainer.train = train
"""
DYING_IN_STEP_2 = """
import os, pathlib, sys

if "ray" in sys.modules and sys.modules["ray"].is_initialized():
    from nemo_rl.models.generation.worker import EngineWorker

    advance, deaths = EngineWorker.advance, pathlib.Path(__file__).with_suffix(".count")

    def dying(self, *arguments):
        if self._version == 1 and len(deaths.read_text()) < {deaths}:
            deaths.write_text(deaths.read_text() + "x")
            os._exit(1)
        return advance(self, *arguments)

    EngineWorker.advance = dying
"""


@pytest.mark.slow
@pytest.mark.parametrize("deaths", [1, 2])
def test_an_engine_that_dies_while_it_samples_is_replaced_beside_the_trainer(tmp_path, tiny_model, deaths):
    (tmp_path / "dying.py").write_text(DYING_IN_STEP_2.format(deaths=deaths))
    (tmp_path / "dying.count").touch()
    options = ["generation.cluster.workers_per_node=1", "recovery.max_restarts=1", f"plugins=[{tmp_path}/dying.py]"]
    process = start_command("grpo", *stage_overrides("grpo", tmp_path, tiny_model()), *options)
    printed = process.communicate(timeout=600)[0]
    assert (printed.count("Replacing the engines"), "Restarting" in printed) == (1, False), printed
    if deaths == 1:
        rows = read_rows(tmp_path / "grpo/metrics.jsonl")[1:]
        assert [(row["train/engine_retries"], row["train/logprob_error"] < 1e-5) for row in rows] == [(0, 1), (12, 1)]
    else:
        assert "The first: sampling failed: the generation worker of rank 0 died" in printed


def test_a_killed_engine_reward_worker_and_trainer_change_no_bit(tmp_path, tiny_model):
    faults = [("engine", "in a step"), ("reward", "in a step"), ("trainer", "in a save")]
    printed = survive(IN_THE_BACKGROUND, faults, 0, tmp_path, tiny_model())
    assert "Restarting the workers (1 of 3), because the policy worker of rank 0 died" in printed


@pytest.mark.slow
@pytest.mark.parametrize("scenario", [SYNCHRONOUS, ASYNCHRONOUS], ids=["synchronous", "asynchronous"])
def test_every_kind_of_process_is_killed(tmp_path, tiny_model, scenario):
    faults = [("driver", "in a save"), ("engine", "in a step"), ("trainer", "in a step"), ("reward", "in a step")]
    survive(scenario, faults, 0, tmp_path, tiny_model())


@pytest.mark.slow
def test_hung_workers_are_replaced_and_a_signal_saves(tmp_path, tiny_model):
    overrides = [*stage_overrides("grpo", tmp_path, tiny_model()), "generation.cluster.workers_per_node=1"]
    overrides += ["recovery.hang_seconds=15", "grpo.max_num_steps=1000"]
    with Victim(tmp_path / "hung", "grpo", overrides) as run:
        frozen = []
        for role in ("engine", "trainer"):
            run.wait_for_steps(3)
            frozen += run.find(role)
            frozen[-1].suspend()
        run.wait_for_steps(3)
        run.process.send_signal(signal.SIGTERM)
        run.finish(75)
    assert not psutil.wait_procs(frozen, 20)[1]
    assert "the generation worker of rank 0 did not answer within 15 s" in run.output
    assert "the policy worker of rank 0 did not answer within 15 s" in run.output
    steps = [row["step"] for row in read_rows(run.folder / "metrics.jsonl")]
    assert steps == list(range(len(steps)))
    assert (run.folder / f"checkpoints/step_{steps[-1]}").exists()


@pytest.mark.slow
def test_dpo_starts_again_from_its_first_step_when_it_has_no_checkpoint(tmp_path, tiny_model):
    overrides = [*stage_overrides("dpo", tmp_path, tiny_model()), "cluster.workers_per_node=2", "dpo.max_num_steps=40"]
    with Victim(tmp_path / "unbroken", "dpo", overrides) as unbroken:
        unbroken.finish()
    with Victim(tmp_path / "broken", "dpo", overrides) as broken:
        broken.wait_for_steps(3)
        broken.find("trainer")[1].kill()
        broken.finish()
    assert "died" in broken.output
    ours, theirs = (weights_of(run.folder / "checkpoints/step_40") for run in (broken, unbroken))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "restarts", "message"),
    [
        (
            "import os; os._exit(1)",
            1,
            "error: 2 faults in a row, and recovery.max_restarts is 1. The first: the policy",
        ),
        ("import torch; torch.empty(2**58)", 0, "error: ran out of memory while training the policy. Lower policy."),
        ("{}['key']", 0, "raised KeyError"),
    ],
)
def test_a_fault_that_would_repeat_stops_the_run(tmp_path, tiny_model, fault, restarts, message):
    (tmp_path / "failing.py").write_text(FAILING.format(fault))
    options = ["cluster.workers_per_node=2", "recovery.max_restarts=1", f"plugins=[{tmp_path}/failing.py]"]
    process = start_command("sft", *stage_overrides("sft", tmp_path, tiny_model()), *options)
    printed = process.communicate(timeout=600)[0]
    assert (process.returncode, printed.count("Restarting the workers")) == (1, restarts), printed
    assert message in printed
