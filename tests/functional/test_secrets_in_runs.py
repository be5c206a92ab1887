"""No value from the environment reaches a run's output or its files."""

import json
import traceback

import pytest

from nemo_rl import UserError, load_config, train
from nemo_rl.cli import main
from tests.support.runs import read_rows, write_rows
from tests.support.secrets import MARK, plant, text_keys

REWARD = """
def reward(response, api_key, target_key):
    if api_key.endswith("revoked"):
        raise RuntimeError(f"401 for the key {api_key}")
    return sum(character.isdigit() for character in response) / 6
"""
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant: {% endif %}"
# These would need a server, another model, another kind of row or code of their own, or they exclude a key that is set.
# The unit tests plant a value in them too.
LEFT_OUT = (
    *("cluster.", "policy.backend", "policy.hf_config_overrides", "policy.chat_template_kwargs", "policy.processor_kwargs"),
    *("policy.frozen", "data.dataset_key", "data.val_dataset_key", "data.subset", "data.dataset_class", "data.sampler"),
    *("data.response_key", "data.text_key", "data.chosen_key", "data.rejected_key", "data.label_key"),
    *("data.image_key", "data.video_key", "generation.backend", "generation.model_name", "generation.urls"),
    *("grpo.advantage.", "grpo.loss.", "grpo.env.name", "grpo.env.kwargs", "grpo.env.tools", "grpo.env.column"),
    *("grpo.env.mix", "grpo.env.agent", "grpo.env.on_turn", "grpo.env.user.url", "grpo.env.user.function"),
    *("grpo.env.rewards", "grpo.env.reward_kwargs", "grpo.env.search.corpus", "checkpoint.resume", "checkpoint.load_path"),
)
# What a model is made of has to be stored for a checkpoint to load.
NEEDED_TO_LOAD = ("recipe.json",)


@pytest.fixture
def planted(tmp_path, tiny_model, monkeypatch):
    """The arguments of a GRPO run in which every key that takes text reads it from the environment."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / f"{MARK}-model").symlink_to(tiny_model())
    (tmp_path / f"{MARK}_reward.py").write_text(REWARD)
    (tmp_path / f"{MARK}_plugin.py").write_text("")
    (tmp_path / f"{MARK}-template.jinja").write_text(TEMPLATE)
    rows = [{f"{MARK}-question": f"{i} + {i}?", f"{MARK}-answer": i, f"{MARK}-ignored": i} for i in range(4)]
    write_rows(tmp_path / f"{MARK}-train.jsonl", rows[:2])
    write_rows(tmp_path / f"{MARK}-val.jsonl", rows[2:])
    working = {
        "plugins": f"{MARK}_plugin.py",
        "policy.model_name": f"{MARK}-model",
        "policy.tokenizer_name": f"./{MARK}-model",
        "data.dataset_name": f"{MARK}-train.jsonl",
        "data.val_dataset_name": f"{MARK}-val.jsonl",
        "data.prompt_key": f"{MARK}-question",
        "data.answer_key": f"{MARK}-answer",
        "data.ignore_columns": f"{MARK}-ignored",
        "grpo.env.reward": f"{MARK}_reward.py:reward",
        "policy.chat_template": f"{MARK}-template.jinja",
        "data.prompt_template": f"{MARK}-preamble {{prompt}}",
        **{f"grpo.env.{name}.url": f"http://127.0.0.1/{MARK}-{name}" for name in ("sandbox", "search", "judge")},
        "logger.format": f"{MARK}-format %(message)s",
    }
    keys = [key for key in text_keys("grpo") if not key.startswith(LEFT_OUT)]
    overrides = [f"{key}={json.dumps(plant(monkeypatch, key, working.get(key)))}" for key in keys]
    monkeypatch.setenv("JUDGE", f"{MARK}-first-key")
    monkeypatch.setenv("TARGET", f"{MARK}-target")
    monkeypatch.setenv("RATE", "0.00123")
    return [
        *overrides,
        "grpo.env.reward_kwargs={api_key: '${oc.env:JUDGE}', target_key: '${oc.env:TARGET}'}",
        "grpo.learning_rate=${oc.env:RATE}",
        "grpo.max_logprob_error=${oc.env:UNSET,0.5}",
        "policy.precision=fp32",
        "cluster.gpus_per_node=0",
        "generation.max_new_tokens=4",
        "grpo.num_prompts_per_step=2",
        "grpo.num_generations_per_prompt=2",
        "grpo.max_num_steps=1",
        "grpo.env.num_workers=1",
    ]


def files_with_the_mark(folder, inputs):
    files = [path for path in folder.rglob("*") if path.is_file() and path not in inputs]
    files = [path for path in files if "__pycache__" not in path.parts]
    assert {"config.yaml", "report.html", "metrics.jsonl", "step_1.jsonl"} <= {path.name for path in files}
    return sorted(str(path.relative_to(folder)) for path in files if MARK.encode() in path.read_bytes())


def test_no_planted_value_reaches_the_output_or_a_file(planted, tmp_path, monkeypatch, capfd):
    inputs = set(tmp_path.iterdir())
    for command in (["config", "grpo"], ["plan", "grpo"], ["data", "grpo"], ["grpo"]):
        assert main([*command, *planted]) == 0, capfd.readouterr().err
    folder = load_config("grpo", None, planted).log_dir
    saved = ["--config", str(folder / "config.yaml")]

    monkeypatch.setenv("JUDGE", f"{MARK}-rotated-key")
    assert main(["grpo", *saved, "grpo.max_num_steps=2"]) == 0, capfd.readouterr().err
    assert [row["step"] for row in read_rows(folder / "metrics.jsonl")][-2:] == [1, 2]

    monkeypatch.setenv("JUDGE", f"{MARK}-revoked")
    monkeypatch.setenv("NEMO_RL_DEBUG", "1")
    assert main(["grpo", *saved, "grpo.max_num_steps=3"]) != 0

    monkeypatch.setenv("JUDGE", f"{MARK}-rotated-key")
    monkeypatch.setenv("TARGET", f"{MARK}-another-target")
    monkeypatch.setenv("RATE", "0.00456")
    with pytest.raises(UserError) as refusal:
        train(load_config("grpo", folder / "config.yaml", ["grpo.max_num_steps=3"]))
    assert "target_key: ${oc.env:TARGET} has another value" in str(refusal.value)
    assert "grpo.learning_rate: ${oc.env:RATE} has another value" in str(refusal.value)

    output = "".join([*capfd.readouterr(), *traceback.format_exception(refusal.value)])
    assert "401 for the key ${oc.env:JUDGE}" in output
    assert [line for line in output.splitlines() if MARK in line] == []
    assert [path for path in files_with_the_mark(tmp_path, inputs) if not path.endswith(NEEDED_TO_LOAD)] == []
