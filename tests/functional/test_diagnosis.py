"""When the sampler and the trainer disagree, the run names the cause that was planted."""

import pytest

from nemo_rl import train
from nemo_rl.models.policy.policy import Policy
from nemo_rl.tracking.run_folder import RunFolder
from tests.support import faulty_engines
from tests.support.replay import save_model_whose_routing_flips

QUICK = ("grpo.max_num_steps=1", "data.val_dataset_name=null", "grpo.max_logprob_error=1e-3")


def engine(name):
    return f"generation.backend={faulty_engines.__file__}:{name}"


def diagnoses(tmp_path):
    return RunFolder(tmp_path / "run").diagnoses()


@pytest.mark.parametrize(
    ("options", "cause", "evidence"),
    [
        pytest.param(
            ["grpo.max_staleness=1", "grpo.max_num_steps=2"],
            "stale weights",
            "a staleness of up to 1",
            marks=pytest.mark.slow,
        ),
        ([engine("KeepsItsFirstWeights"), "grpo.max_num_steps=2"], "stale weights", "does not take up"),
        ([engine("CutsOff")], "a cut-off", "higher by"),
        ([engine("MisloadsATensor")], "a tensor that differs", "the first is model.layers.1.mlp.down_proj.weight"),
        ([engine("MisloadsATensor"), "policy.lora.rank=4"], "a tensor that differs", "1 of the engine's"),
        ([engine("ComputesInBf16")], "rounding", "usual in bfloat16"),
        ([engine("SamplesColder")], "an engine that computes the model differently", "its weights are the trainer's"),
        ([engine("CutsOffAndHidesItsWeights")], "a cut-off", "higher by"),
    ],
    ids=["old samples", "old weights", "cut-off", "tensor", "tensor under LoRA", "rounding", "other", "no weights"],
)
def test_a_planted_cause_is_named(toy, tmp_path, capsys, options, cause, evidence):
    train(toy(*QUICK, *options))
    (diagnosis,) = diagnoses(tmp_path)
    assert diagnosis.cause == cause and evidence in diagnosis.explanation
    assert f"is {cause}." in " ".join(capsys.readouterr().out.split())
    assert f"is {cause}." in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(("replay", "cause"), [(False, "routing"), (True, "rounding")])
def test_routing_is_named_only_if_it_is_not_replayed(toy, tmp_path, replay, cause):
    model = f"policy.model_name={save_model_whose_routing_flips(tmp_path / 'moe')}"
    train(toy(*QUICK, model, "policy.precision=bf16", f"grpo.router_replay={replay}"))
    assert [diagnosis.cause for diagnosis in diagnoses(tmp_path)] == [cause]


def test_it_runs_once_and_changes_nothing_even_if_it_fails(toy, tmp_path, capsys, monkeypatch):
    def figures(name, limit):
        options = ["grpo.max_num_steps=3", f"grpo.max_logprob_error={limit}", f"logger.log_dir={tmp_path / name}"]
        metrics = train(toy(*QUICK, engine("CutsOff"), *options)).metrics
        return [[row[f"train/{key}"] for key in ("loss", "grad_norm", "reward", "logprob_error")] for row in metrics]

    def fail(*_):
        raise RuntimeError("no memory")

    expected = figures("unexamined", limit=100)
    assert not RunFolder(tmp_path / "unexamined").diagnoses()
    assert figures("run", limit=0.1) == expected
    assert [diagnosis.step for diagnosis in diagnoses(tmp_path)] == [1]

    monkeypatch.setattr(Policy, "forward", fail)  # which this run's loop does not call
    assert figures("failed", limit=0.1) == expected
    assert capsys.readouterr().out.count("could not be examined: no memory") == 1
