"""What a run folder records of its resumes."""

from nemo_rl import train
from nemo_rl.distributed.faults import WorkerFault
from tests.support.runs import demonstrations, read_rows, write_rows


def resumes(result):
    return read_rows(result.log_dir / "resumes.jsonl")


def test_a_resume_records_what_changed_and_no_secret(stage, tmp_path, monkeypatch):
    (tmp_path / "loss.py").write_text("def loss(logprobs, api_key, server, hint):\n    return -logprobs\n")

    def options(number):
        monkeypatch.setenv("HINT", f"planted-hint-{number}")
        kwargs = {"api_key": f"planted-key-{number}", "server": f"https://me:planted-{number}@host{number}.test/"}
        kwargs["hint"] = "${oc.env:HINT}"
        return [f"sft.loss.name={tmp_path}/loss.py:loss", *(f"sft.loss.kwargs.{k}={v}" for k, v in kwargs.items())]

    first = train(stage("sft", *options(1), "sft.max_num_steps=1"))
    assert not (first.log_dir / "resumes.jsonl").exists()
    other_rows = write_rows(tmp_path / "other.jsonl", demonstrations(11, start=50))
    second = stage("sft", *options(2), f"data.dataset_name={other_rows}", "checkpoint.allow_changes=true")
    (resume,) = resumes(train(second))
    changes = resume.pop("changes")
    assert resume == {"step": 1, "reason": "resume"}
    assert changes.pop("sft.max_num_steps") == "1 -> 2"
    assert changes.pop("sft.loss.kwargs.hint") == "${oc.env:HINT} has another value than it had"
    servers = "'https://me:<hidden>@host1.test/' -> 'https://me:<hidden>@host2.test/'"
    assert changes.pop("sft.loss.kwargs.server") == servers
    assert changes.pop("data.dataset_name").endswith("other.jsonl'")
    assert [key for key in changes if "hash" not in key] == [] and changes
    assert "planted" not in (first.log_dir / "resumes.jsonl").read_text() + (first.log_dir / "report.html").read_text()

    assert [resume["step"] for resume in resumes(train(second))] == [1]  # a finished run does not resume


def test_a_restart_and_another_runs_checkpoint_are_told_from_a_resume(stage, tmp_path):
    faults = [WorkerFault("a worker has died")]

    def fail_once(step, _):
        if step == 2 and faults:
            raise faults.pop()

    first = train(stage("sft", "checkpoint.save_freq=1"), callbacks=[fail_once])
    assert resumes(first) == [{"step": 1, "reason": "fault", "changes": {}}]
    own = [f"checkpoint.load_path={first.checkpoint}", f"logger.log_dir={tmp_path}/other", "sft.max_num_steps=3"]
    assert [(resume["step"], resume["reason"]) for resume in resumes(train(stage("sft", *own)))] == [(2, "load")]
