"""Runs in this process that are asked to stop, or that run out of memory."""

import signal

import pytest
import torch

from nemo_rl import Preempted, RunError, train
from nemo_rl.cli import main
from nemo_rl.distributed.faults import Retries
from nemo_rl.models.generation.builtin.engine import BuiltinEngine
from nemo_rl.models.policy.trainer import Trainer
from tests.support.runs import assert_same_run


@pytest.fixture(autouse=True)
def ctrl_c():
    """A background job inherits it as ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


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


@pytest.mark.parametrize(
    ("kind", "method", "message"),
    [
        (Trainer, "__init__", r"loading the policy\. .*policy\.offload\.parameters"),
        (Trainer, "forward", r"computing the critic's values\. Lower ppo\.critic\.max_tokens_per_micro_batch \(now"),
        (Trainer, "train", r"training the critic\. .*ppo\.critic\.gradient_checkpointing"),
        (Trainer, "export", r"sending weights to the engines\. Lower generation\.sync_bucket_mib"),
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
        retries.allow(RunError(cause), reached, "Again")
    with pytest.raises(RunError, match=r"3 faults in a row.* The first: c$"):
        retries.allow(RunError("e"), 5, "Again")
