"""`nemo-rl download`, and then a run with no Hub."""

import os
from pathlib import Path

import pytest

from nemo_rl import load_config, train
from nemo_rl.models.generation.sglang.environment import find_python
from nemo_rl.runtime.plan.download import download
from tests.support import sglang_settings
from tests.support.hub import serving_hub
from tests.support.runs import read_rows, start_command, toy_overrides, write_rows

# The client would ask another host about a data set.
ONLY_OUR_HUB = "import datasets\ndatasets.config.USE_PARQUET_EXPORT = False\n"


def run(*arguments, env):
    process = start_command(*arguments, env=env)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return output


def test_a_run_needs_no_hub_after_a_download(tmp_path, tiny_model, stage):
    (tmp_path / "rows").mkdir()
    write_rows(tmp_path / "rows/train.jsonl", [{"prompt": f"say {i}"} for i in range(6)])
    (tmp_path / "plugin.py").write_text(ONLY_OUR_HUB)
    judge = train(stage("rm", "checkpoint.export_final=true")).model
    repositories = {"our/policy": Path(tiny_model()), "our/tokenizer": Path(tiny_model()), "our/judge": judge}
    options = [*toy_overrides(tmp_path, "our/policy"), "policy.tokenizer_name=our/tokenizer"]
    options += ["grpo.env.reward=model:our/judge", "data.dataset_name=our/rows", f"plugins=[{tmp_path}/plugin.py]"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_HOME": str(tmp_path / "cache"), "HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}

    with serving_hub(repositories | {"our/rows": tmp_path / "rows"}) as hub:
        env |= {"HF_ENDPOINT": hub.url, "NO_PROXY": "127.0.0.1"}
        output = run("download", "grpo", *options, "cluster.num_nodes=64", "cluster.gpus_per_node=8", env=env)
    assert "grpo.env.reward: our/judge is ready." in output
    assert not (tmp_path / "run").exists()
    assert "11 rows are tokenised and cached" in output
    run("grpo", *options, env=env | {"HF_HUB_OFFLINE": "1"})
    assert [row["step"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == [0, 1, 2]


def test_a_url_is_said_to_be_left_to_the_run(tiny_model):
    config = load_config("sft", None, [f"policy.model_name={tiny_model()}", "data.dataset_name=memory://a.jsonl"])
    assert "data.dataset_name: memory://a.jsonl is a URL" in "\n".join(download(config))


@pytest.mark.slow
@pytest.mark.sglang
def test_sglangs_environment_is_built_ahead(toy, monkeypatch):
    for name, value in sglang_settings.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    lines = list(download(toy("generation.backend=sglang")))
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_NO_CACHE", "1")
    assert f"generation.backend: {find_python()} is ready." in lines
