"""Runs that earlier releases wrote open, resume and export."""

import json
import tarfile
from pathlib import Path

import pytest

from nemo_rl import UserError, export, load_config, train
from tests.released import write
from tests.support.hub import using_hub

ARCHIVES = Path(write.__file__).parent
RUNS = [
    pytest.param(archive, name, options, id=f"{archive.relative_to(ARCHIVES)}-{name}")
    for pattern, runs in [
        ("*.tar.gz", write.RUNS),
        ("experts/*.tar.gz", write.RUNS),
        ("multimodal/*.tar.gz", write.MULTIMODAL_RUNS),
    ]
    for archive in sorted(ARCHIVES.glob(pattern))
    for name, options in runs.items()
]


@pytest.mark.parametrize(("archive", "name", "own"), RUNS)
def test_a_released_run_goes_on_as_that_release_would_have(archive, name, own, tmp_path, monkeypatch):
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    expected = pytest.approx(json.loads(Path("expected.json").read_text())[name], rel=1e-5)
    options = [*write.COMMON, "sft.max_num_steps=3"]
    with using_hub({f"our/{each}": tmp_path / each for each in ("base", "adapter")}, tmp_path):
        export(name, "model")
        stages = [
            train(load_config("sft", None, [*options, f"policy.model_name={start}", f"logger.log_dir=from_{start}"]))
            for start in (name, "model")
        ]
        resumed = train(load_config("sft", None, [*options, *own, f"logger.log_dir={name}"]))
    assert [row["step"] for row in resumed.metrics] == [1, 2, 3]
    assert resumed.metrics[-1]["train/loss"] == expected
    from_run, from_export = (stage.metrics[0]["train/loss"] for stage in stages)
    assert from_run == pytest.approx(from_export, rel=1e-5)


@pytest.mark.parametrize(
    "archive", sorted(Path(write.__file__).parent.glob("grpo/*.tar.gz")), ids=lambda path: path.name
)
def test_a_released_grpo_run_goes_on_as_that_release_would_have(archive, tmp_path, monkeypatch):
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    taken = []
    with using_hub({"our/base": tmp_path / "base"}, tmp_path):
        config = load_config("grpo", None, [*write.GRPO, "logger.log_dir=grpo", "grpo.max_num_steps=3"])
        resumed = train(config, callbacks=[lambda step, _: taken.append(step)])
    assert taken == [3]
    assert [row["step"] for row in resumed.metrics] == [1, 2, 3]
    expected = json.loads(Path("expected.json").read_text())
    assert {name: resumed.metrics[-1][name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("option", "change"),
    [
        ("sft.teacher.model_name=our/base", "sft.teacher.model_name: None -> 'our/base'"),
        ("sft.optimizer=muon", "sft.optimizer: 'adamw' -> 'muon'"),
        ("grpo.rejection.max_error=2", "grpo.rejection.max_error: None -> 2.0"),
        ("data.dataset_shares=[1]", "data.dataset_shares: None -> [1.0]"),
        ("data.tokenization.max_prompt_length=4", "data.tokenization.max_prompt_length: None -> 4"),
        ("grpo.kl_clip=2", "grpo.kl_clip: 'auto' -> 2.0"),
    ],
)
def test_a_newer_option_is_a_change_to_a_released_run(option, change, tmp_path, monkeypatch):
    algorithm = "grpo" if option.startswith("grpo.") else "sft"
    with tarfile.open(ARCHIVES / ("format_2.tar.gz" if algorithm == "sft" else "grpo/format_2.tar.gz")) as tar:
        tar.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    options = [*write.GRPO, "logger.log_dir=grpo"]
    if algorithm == "sft":
        options = [*write.COMMON, *write.RUNS["lora"], "logger.log_dir=lora"]
    options += [option, f"{algorithm}.max_num_steps=3", "data.ignore_columns=[absent]"]  # which leaves the rows alone
    with using_hub({"our/base": tmp_path / "base"}, tmp_path), pytest.raises(UserError) as refusal:
        train(load_config(algorithm, None, options))
    assert str(refusal.value).splitlines()[1:-1] == [f"  {change}"]
