"""The driver holds one step's batch at a time, and its benchmark runs."""

import json
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

import nemo_rl
from nemo_rl.runtime.rl.run import RLRun

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_a_steps_batches_are_freed_before_the_next_is_sampled(stage, monkeypatch, algorithm):
    batches = weakref.WeakValueDictionary()
    alive = []
    sample = RLRun.sample
    minibatches = RLRun.minibatches

    def counting_sample(run):
        alive.append(len(batches))
        return sample(run)

    def noted_minibatches(run, batch, loss):
        batches[id(batch)] = batch
        for minibatch in minibatches(run, batch, loss):
            batches[id(minibatch)] = minibatch
            yield minibatch

    monkeypatch.setattr(RLRun, "sample", counting_sample)
    monkeypatch.setattr(RLRun, "minibatches", noted_minibatches)
    nemo_rl.train(stage(algorithm, f"{algorithm}.max_num_steps=2"))
    assert alive == [0, 0]


@pytest.mark.extended
def test_the_drivers_benchmark_runs():
    command = [sys.executable, "benchmarks/driver.py", "--here", "--ranks=8"]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert json.loads(output)["tokens"] == pytest.approx(8 * 16 * 8000, rel=0.01)
