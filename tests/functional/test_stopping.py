"""Runs in this process that are asked to stop, or that run out of memory."""

import gc
import signal
from types import SimpleNamespace

import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

from nemo_rl import Preempted, RunError, metrics, train
from nemo_rl.checkpoint import archive
from nemo_rl.checkpoint.mirror import RemoteStore
from nemo_rl.cli import main
from nemo_rl.distributed.faults import Retries
from nemo_rl.models.generation.builtin.engine import BuiltinEngine
from nemo_rl.models.policy.trainer import Trainer
from nemo_rl.runtime.lifecycle import saving, stepper, stopping, timings
from tests.support.runs import assert_same_run


@pytest.fixture(autouse=True)
def ctrl_c():
    """A background job inherits it as ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def no_real_slurm(monkeypatch):
    """The jobs here are made up, so no controller may be asked about them."""
    for name in ("SLURM_CONF", "SLURM_JOB_END_TIME", "SLURM_RESTART_COUNT"):
        monkeypatch.delenv(name, raising=False)


def before_each(monkeypatch, kind, method, action):
    original = getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda *arguments: (action(), original(*arguments))[1])


def saved_steps(config):
    return sorted(path.name for path in config.save_dir.glob("step_*"))


@pytest.mark.parametrize(
    ("algorithm", "sent", "ending"),
    [
        ("ppo", signal.SIGTERM, Preempted),
        ("dpo", signal.SIGUSR1, Preempted),
        ("grpo", signal.SIGINT, KeyboardInterrupt),
    ],
)
def test_a_signal_in_every_step_changes_nothing(stage, tmp_path, monkeypatch, algorithm, sent, ending):
    steps, handler = f"{algorithm}.max_num_steps=3", signal.getsignal(sent)
    unbroken = train(stage(algorithm, steps, f"logger.log_dir={tmp_path}/unbroken"))
    config = stage(algorithm, steps, "checkpoint.save_in_background=true")
    before_each(monkeypatch, Trainer, "train", lambda: signal.raise_signal(sent))
    for step in (1, 2):
        with pytest.raises(ending):
            train(config)
        assert saved_steps(config)[-1] == f"step_{step}"
    assert_same_run(train(config), unbroken)
    assert signal.getsignal(sent) == handler


def test_a_second_ctrl_c_and_a_signal_before_the_first_step_stop_at_once(stage, monkeypatch):
    before_each(monkeypatch, Trainer, "train", lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        train(stage("sft"))
    before_each(monkeypatch, Trainer, "__init__", lambda: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(SystemExit, match="75"):
        train(stage("sft"))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with pytest.raises(SystemExit, match="Raise --time"):
        train(stage("sft"))
    assert not saved_steps(stage("sft"))


def test_a_second_ctrl_c_during_sampling_leaves_no_traceback(stage, monkeypatch, caplog):
    before_each(monkeypatch, BuiltinEngine, "step", lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        train(stage("grpo"))
    gc.collect()  # asyncio reports a task's exception when the task is collected
    assert [record.message for record in caplog.records if record.name == "asyncio"] == []


def test_a_signal_during_the_imports_asks_for_a_requeue(tmp_path):
    (plugin := tmp_path / "preempted.py").write_text("import signal\nsignal.raise_signal(signal.SIGTERM)\n")
    with pytest.raises(Preempted):
        main(["sft", "policy.model_name=any", "data.dataset_name=any", f"plugins=[{plugin}]"])


@pytest.mark.parametrize("is_requeued", [False, True])
def test_the_time_limit_saves_and_a_requeued_job_does_not_start_afresh_again(stage, monkeypatch, capsys, is_requeued):
    config = stage("sft", "sft.max_num_steps=3", "checkpoint={time_limit_minutes: 1e-9, resume: never}")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    for restarts in (0, int(is_requeued)):
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
        with pytest.raises(Preempted):
            train(config)
    assert saved_steps(config) == ["step_1", "step_2"][: 1 + is_requeued]
    assert "Stopped by checkpoint.time_limit_minutes" in capsys.readouterr().out


class Killed(BaseException):
    """Slurm has ended the job."""


class SimulatedJob:
    """A job's variables and folder, with a clock on which only steps and saves take time."""

    def __init__(self, monkeypatch, folder):
        self._monkeypatch, self._folder = monkeypatch, folder
        self.now, self.end, self.starts = 0, 0, 0
        self.step_seconds, self.save_seconds, self.saves = 100, 100, 0
        clock = SimpleNamespace(**dict.fromkeys(["time", "monotonic", "perf_counter"], lambda: self.now))
        for module in (metrics, saving, stepper, stopping, timings, archive):
            monkeypatch.setattr(module, "time", clock)
        before_each(monkeypatch, Trainer, "train", lambda: self.spend(self.step_seconds))
        before_each(monkeypatch, Trainer, "save", self._save)
        folder.mkdir()
        monkeypatch.setenv("SLURM_JOB_ID", "7")
        monkeypatch.setenv("NRL_JOB_DIR", str(folder))

    def spend(self, seconds):
        self.now += seconds
        if self.now > self.end:
            raise Killed

    def set_limit(self, seconds):
        self.end = self.now + seconds
        (self._folder / "end_time").write_text(f"{self.end}\n")

    def start(self, seconds):
        self._monkeypatch.setenv("SLURM_RESTART_COUNT", str(self.starts))
        (self._folder / "requeue").unlink(missing_ok=True)
        self.starts += 1
        self.saves = 0
        self.set_limit(seconds)

    def may_be_requeued(self):
        return (self._folder / "requeue").exists()

    def _save(self):
        self.saves += 1
        self.spend(self.save_seconds)


@pytest.fixture
def job(monkeypatch, tmp_path):
    return SimulatedJob(monkeypatch, tmp_path / "job")


@pytest.fixture
def long_run(stage):
    options = ["sft.max_num_steps=30", "sft.max_num_epochs=30", "data.val_dataset_name=null"]
    return lambda *more: stage("sft", *options, "checkpoint={save_minutes: null, keep_last: null}", *more)


def test_a_job_times_a_save_at_half_time_stops_in_time_and_remembers(job, long_run, capsys):
    job.save_seconds = 400  # more than the batch script's warning
    job.start(1600)
    with pytest.raises(Preempted):
        train(long_run())
    assert saved_steps(long_run()) == ["step_8"]
    assert "Stopped by the job's time limit" in capsys.readouterr().out
    job.start(1200)  # after 5 steps, 700 s are too few for a step, 1.5 saves and the exit
    with pytest.raises(Preempted):
        train(long_run())
    assert (saved_steps(long_run()), job.saves) == (["step_13", "step_8"], 1)


def test_a_quick_first_save_leaves_the_rest_of_the_job_for_training(job, long_run, monkeypatch):
    job.start(1000)
    monkeypatch.delenv("NRL_JOB_DIR")  # as under a batch script of the user's own, with a newer Slurm
    monkeypatch.setenv("SLURM_JOB_END_TIME", "1000")
    with pytest.raises(Preempted):
        train(long_run())
    assert saved_steps(long_run()) == ["step_5", "step_7"]


@pytest.mark.parametrize("new_end", ["5000", "NONE"])
def test_a_limit_that_is_raised_or_lifted_is_followed(job, long_run, monkeypatch, tmp_path, new_end):
    job.start(700)

    def extend():
        if job.now >= 200:
            job.end = 5000
            (tmp_path / "job/end_time").write_text(new_end)

    before_each(monkeypatch, Trainer, "train", extend)
    train(long_run("sft.max_num_steps=8"))
    assert saved_steps(long_run()) == ["step_8"]


def test_the_upload_counts_towards_the_time_that_a_stop_needs(job, long_run, monkeypatch, tmp_path):
    put, config = MemoryFileSystem.put_file, long_run(f"checkpoint.save_dir=memory://{tmp_path.name}")

    def slow(storage, source, target):
        if source.endswith("checkpoint.json"):
            job.now += 300
        put(storage, source, target)

    monkeypatch.setattr(MemoryFileSystem, "put_file", slow)
    for seconds in (1000, 1200):
        job.start(seconds)
        with pytest.raises(Preempted):
            train(config)
        assert job.now < job.end
    assert RemoteStore(config.checkpoint.url).written() == [5, 10]


@pytest.mark.parametrize(("save_seconds", "saved"), [(600, ["step_1"]), (1100, [])])
def test_after_a_save_was_cut_off_the_job_saves_at_once_or_is_given_up(job, long_run, save_seconds, saved):
    job.save_seconds = save_seconds
    job.start(900)
    with pytest.raises(Killed):
        train(long_run())
    assert job.may_be_requeued()
    job.start(900)
    with pytest.raises(Preempted if saved else Killed):
        train(long_run())
    assert (saved_steps(long_run()), job.may_be_requeued()) == (saved, bool(saved))


@pytest.mark.parametrize(
    ("kind", "method", "message"),
    [
        (Trainer, "__init__", r"loading the policy\. .*policy\.offload\.parameters"),
        (Trainer, "forward", r"computing the critic's values\. Lower ppo\.critic\.max_tokens_per_micro_batch \(now"),
        (Trainer, "train", r"training the critic\. .*ppo\.critic\.gradient_checkpointing"),
        (Trainer, "lend", r"sending weights to the engines\. Lower generation\.sync_bucket_mib"),
        (BuiltinEngine, "step", r"sampling\. Lower generation\.max_num_seqs"),
    ],
)
def test_running_out_of_memory_names_the_phase_and_the_keys(stage, monkeypatch, kind, method, message):
    before_each(monkeypatch, kind, method, lambda: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RunError, match=f"^ran out of memory while {message}"):
        train(stage("ppo"))


def test_faults_stop_a_run_only_while_it_gets_no_further():
    retries = Retries(2)
    for reached, cause in [(0, "a"), (0, "b"), (5, "c"), (3, "d")]:
        retries.count_fault(RunError(cause), reached, "Again")
    with pytest.raises(RunError, match=r"3 faults in a row.* The first: c$"):
        retries.count_fault(RunError("e"), 5, "Again")
