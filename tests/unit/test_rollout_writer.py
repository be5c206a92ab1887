"""Rollouts are written in the background, and none is lost."""

import errno
import time
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event

import pytest

from nemo_rl import RunError, train
from nemo_rl.tracking.rollout_writer import RolloutWriter
from nemo_rl.tracking.run_folder import RunFolder
from nemo_rl.tracking.trackers.sender import _tables


def rows_after(gate):
    assert gate.wait(30)
    yield {"response": "a", "reward": 1.0}


def test_a_file_appears_whole_and_a_tracker_and_the_next_step_wait_for_it(tmp_path):
    folder = RunFolder(tmp_path)
    gate = Event()
    with RolloutWriter(folder) as writer, ThreadPoolExecutor(2) as threads:
        writer.write(1, rows_after(gate))
        tables = threads.submit(_tables, folder, 1, {"num_samples": 4, "sample_period": 1}, Future())
        second = threads.submit(writer.write, 2, [])
        with pytest.raises(TimeoutError):
            second.result(0.1)
        assert folder.steps_of("rollouts") == []
        gate.set()
    assert tables.result()["samples/rollouts"].rows == [["a", 1.0]]
    assert sorted(path.name for path in (tmp_path / "rollouts").iterdir()) == ["step_1.jsonl", "step_2.jsonl"]


def test_a_resumed_run_drops_the_file_that_a_kill_left_unfinished(tmp_path):
    folder = RunFolder(tmp_path)
    folder.announce_rows("rollouts", 3)
    folder.begin("id", "grpo", "", step=2)
    assert not folder.rows_are_coming("rollouts", 3)


@pytest.fixture
def slow_disk(monkeypatch):
    write_rows = RunFolder.write_rows

    def slowly(self, *arguments):
        time.sleep(0.5)
        write_rows(self, *arguments)

    monkeypatch.setattr(RunFolder, "write_rows", slowly)


def test_a_checkpoint_and_a_failing_run_wait_for_the_rollouts(toy, slow_disk):
    config = toy("data.val_dataset_name=null", "grpo.max_num_steps=3", "checkpoint.save_in_background=false")
    folder = RunFolder(config.log_dir)

    def loop(run):
        for step in run.steps():
            batch = run.add_advantages(run.sample(), run.estimator)
            run.policy.train(batch, run.loss)
            if step == 1:
                run.save()
            if step == 2:
                assert folder.steps_of("rollouts") == [1]
            if step == 3:
                raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(config, loop=loop)
    assert [len(list(folder.read_rows("rollouts", step))) for step in (1, 2)] == [12, 12]


@pytest.mark.parametrize("failing_step", [1, 2])
def test_a_failed_write_ends_the_run_with_its_last_step_saved(toy, monkeypatch, failing_step):
    write_rows = RunFolder.write_rows

    def full_disk():
        yield {"response": "a"}
        raise OSError(errno.ENOSPC, "No space left on device")

    def failing(self, kind, step, rows):
        write_rows(self, kind, step, full_disk() if step == failing_step else rows)

    monkeypatch.setattr(RunFolder, "write_rows", failing)
    config = toy("data.val_dataset_name=null")
    with pytest.raises(RunError, match=f"cannot write .*step_{failing_step}.jsonl: No space left"):
        train(config)
    assert [path.name for path in (config.log_dir / "rollouts").iterdir()] == [f"step_{3 - failing_step}.jsonl"]
    assert (config.log_dir / "checkpoints/step_2").exists()
