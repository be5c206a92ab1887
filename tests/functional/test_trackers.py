"""The real clients, offline or with local storage."""

import json
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from nemo_rl import UserError, load_config, train
from nemo_rl.config.logger import TRACKERS
from nemo_rl.tracking import trackers
from nemo_rl.tracking.trackers.clients import Mlflow, SampleTable, TrackerStart
from tests.support import trackers as stored
from tests.support.runs import read_rows, toy_overrides

pytestmark = pytest.mark.trackers

LOSES_ITS_HELPER = """
import collections, pathlib, psutil
from nemo_rl.tracking.trackers.clients import Opening, Wandb

options = collections.defaultdict(dict, mode="offline")
client = Wandb(Opening(pathlib.Path("wandb").absolute(), "run", None, options, {}))
for step in range(2):
    client.log(step, {"loss": 1.0}, {})
    print("took", step)
    for helper in psutil.Process().children():
        helper.terminate()
        helper.wait()
"""


def senders():
    return [child for child in psutil.Process().children() if "sender" in " ".join(child.cmdline())]


@pytest.fixture(scope="module")
def resumed(tmp_path_factory, tiny_model):
    """Five trackers at once, on a run that logs step 3 twice: its checkpoint of that step is lost. As in a job that
    is preempted, they get SIGTERM."""
    keep_running = trackers.Trackers.keep_running

    def preempt(self):
        keep_running(self)
        for sender in senders():
            sender.terminate()

    folder = tmp_path_factory.mktemp("trackers")
    overrides = [*toy_overrides(folder, tiny_model()), *(f"logger.{name}.enabled=true" for name in TRACKERS)]
    overrides += [f"logger.{name}.project=sums" for name in TRACKERS if name != "tensorboard"]
    overrides += ["logger.wandb={mode: offline, name: n7, entity: e7, group: g7, tags: [t7], notes: about7}"]
    overrides += ["logger.wandb.config={size: s7, api_key: hush}", "logger.swanlab={mode: offline, notes: ''}"]
    overrides += ["logger.tracker_timeout=300", "checkpoint.save_freq=1"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(trackers.Trackers, "keep_running", preempt)
        for name in ("TRACKIO_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR", "SWANLAB_ROOT"):
            patch.setenv(name, str(folder / name.removesuffix("_DIR").lower()))
        (train(load_config("grpo", None, [*overrides, "grpo.max_num_steps=3"])).checkpoint / "checkpoint.json").unlink()
        return train(load_config("grpo", None, [*overrides, "grpo.max_num_steps=4"]))


@pytest.mark.parametrize("name", TRACKERS)
def test_a_resumed_run_is_one_run_with_every_value_once(resumed, name, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    assert f"{name} has failed" not in (log := (resumed.log_dir / "training.log").read_text()), log
    found = getattr(stored, f"read_{name}")(resumed.log_dir)
    points = stored.by_step(found.points, {key for row in resumed.metrics for key in row} - {"step"})
    assert len(found.runs) == 1
    assert sorted(points) == [0, 1, 2, 3, 4]
    for row in (resumed.metrics[step] for step in (0, 1, 2, 4)):
        assert points[row["step"]] | {"step": row["step"]} == pytest.approx(row, rel=1e-6)
    assert "say 4" in found.text  # a validation's prompt
    assert "num_generations_per_prompt" in found.text
    assert "hush" not in found.text


def test_every_wandb_key_arrives(resumed):
    text = stored.read_wandb(resumed.log_dir).text
    for field in (
        'project: "sums"',
        'display_name: "n7"',
        'entity: "e7"',
        'run_group: "g7"',
        'tags: "t7"',
        "about7",
        "s7",
    ):
        assert field in text


@pytest.mark.slow
def test_wandb_does_not_seem_to_take_a_step_once_its_helper_has_ended(tmp_path):
    variables = os.environ | {"WANDB_ERROR_REPORTING": "false", "WANDB_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", LOSES_ITS_HELPER]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=100)
    assert "took 0" in done.stdout and "took 1" not in done.stdout, done.stderr
    assert sorted(stored.by_step(stored.read_wandb(tmp_path).points, ["loss"])) == [0]


@pytest.mark.slow
def test_mlflow_takes_more_tables_than_its_tag_can_list(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setattr(os, "environ", dict(os.environ))  # which MLflow writes to
    monkeypatch.chdir(tmp_path)
    import mlflow

    options = {"tracking_uri": f"sqlite:///{tmp_path}/mlflow.db", "project": "sums", "tags": {}}
    run = None
    for steps in (range(140), range(139, 141)):
        client = Mlflow(TrackerStart(tmp_path, "run", run, options, {}))
        for step in steps:
            client.log(step, {}, {"samples/validation": SampleTable(["response", "reward"], [["four", step]])})
        client.close("finished")
        run = client.id
    for step in (41, 139, 140):
        table = mlflow.load_table(f"samples/validation/step_{step}.json", [run])
        assert table.to_dict("records") == [{"response": "four", "reward": step}]


def test_a_notice_gives_the_clients_reason(toy, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("SWANLAB_ROOT", str(tmp_path / "swanlab"))
    train(toy("logger.swanlab={enabled: true, mode: offline, project: two words}", "grpo.max_num_steps=1"))
    assert "should match pattern" in " ".join(capsys.readouterr().out.split())


def test_a_tracker_that_stalls_or_dies_stops_nothing_and_catches_up(toy, capsys, monkeypatch):
    keep_running, signals = trackers.Trackers.keep_running, [signal.SIGKILL, None, signal.SIGSTOP]

    def meddle(self):
        keep_running(self)
        if signals and (sent := signals.pop(0)):
            os.kill(pid := senders()[0].pid, sent)
            os.waitid(os.P_PID, pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)

    monkeypatch.setattr(trackers, "_FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(trackers.Trackers, "keep_running", meddle)
    result = train(toy("logger.tensorboard.enabled=true", "logger.tracker_timeout=0.2"))
    printed = capsys.readouterr().out
    assert "tensorboard has failed" in printed
    assert "tensorboard did not finish" in printed
    train(toy("logger.tensorboard.enabled=true"))
    assert sorted(stored.by_step(stored.read_tensorboard(result.log_dir).points, ["train/loss"])) == [1, 2]


@pytest.mark.slow
def test_a_server_that_never_answers_stops_nothing(toy, capsys):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        result = train(toy(f"logger.mlflow={{enabled: true, tracking_uri: '{uri}'}}", "logger.tracker_timeout=20"))
    assert len(read_rows(result.log_dir / "metrics.jsonl")) == 3
    assert "mlflow did not finish" in capsys.readouterr().out


@pytest.mark.slow
def test_starting_afresh_gives_the_tracker_another_run(toy):
    train(toy("logger.tensorboard.enabled=true", "grpo.max_num_steps=2"))
    result = train(toy("logger.tensorboard.enabled=true", "grpo.max_num_steps=1", "checkpoint.resume=never"))
    assert json.loads((result.log_dir / "tensorboard/sent.json").read_text())["step"] == 1
    assert sorted(stored.by_step(stored.read_tensorboard(result.log_dir).points, ["train/loss"])) == [1]


def test_a_missing_client_is_named_before_anything_loads(toy, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"logger\.wandb\.enabled: .*--extra wandb"):
        train(toy("logger.wandb.enabled=true", "policy.model_name=/nowhere"))
