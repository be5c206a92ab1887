"""No value from the environment reaches a run's output or its files."""

import json
import os
import traceback

import pytest

from nemo_rl import UserError, load_config, train
from nemo_rl.cli import main
from tests.support.planted_secrets import MARK, plant, text_keys, variable_of
from tests.support.runs import read_rows, write_rows

REWARD = """
def reward(response, api_key, target_key):
    if api_key.endswith("revoked"):
        raise RuntimeError(f"401 for the key {api_key}")
    return sum(character.isdigit() for character in response) / 6
"""
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant: {% endif %}"
# These need a server, another kind of model or row, or code of their own, or they exclude a key that is set, or
# they map names to numbers. The unit tests plant a value in them too.
LEFT_OUT = {
    "cluster": "ray network",
    "policy": "backend hf_config_overrides chat_template_kwargs processor_kwargs frozen lora.init_from "
    "router_bias_update_rate",
    "data": "dataset_key val_dataset_key subset dataset_class sampler response_key text_key chosen_key rejected_key "
    "label_key image_key video_key",
    "generation": "backend model_name urls",
    "grpo": "advantage loss rejection.max_kl shaping.advantage_if",
    "grpo.env": "name kwargs tools column mix agent on_turn user.url user.function rewards reward_kwargs search.corpus "
    "verifiers.python",
    "checkpoint": "resume load_path",
}
# What a model is made of has to be stored for it to load.
NEEDED_TO_LOAD = (
    "policy.model_name",
    "policy.lora.target_modules",
    "policy.lora.exclude_modules",
    "policy.special_tokens",
)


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
    services = ("sandbox", "search", "judge", "openenv")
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
        "data.prompt_template": f"{MARK}preamble {{prompt}}",
        **{f"grpo.env.{name}.url": f"http://127.0.0.1/{MARK}-{name}" for name in services},
        "logger.format": f"{MARK}-format %(message)s",
    }
    left_out = tuple(f"{section}.{name}." for section, names in LEFT_OUT.items() for name in names.split())
    keys = [key for key in text_keys("grpo") if not f"{key}.".startswith(left_out)]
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
    return sorted(str(path.relative_to(folder)) for path in files if MARK.encode() in unexcused(path))


def unexcused(path):
    """Return a file's content, without the values that a checkpoint or an export needs in order to load."""
    content = path.read_bytes()
    if path.name == "recipe.json" or path.name.startswith("tokenizer"):
        for key in NEEDED_TO_LOAD:
            content = content.replace(os.environ[variable_of(key)].encode(), b"")
    return content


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
    assert files_with_the_mark(tmp_path, inputs) == []


@pytest.mark.trackers
def test_a_tracker_gets_its_own_options_and_the_saved_config(stage, tmp_path, monkeypatch):
    monkeypatch.setenv("BOARD", str(tmp_path / "board"))
    monkeypatch.setenv("NOTE", f"{MARK}note")
    tracker = ["logger.tensorboard.enabled=true", "logger.tensorboard.log_dir=${oc.env:BOARD}"]
    train(stage("sft", *tracker, "data.system_prompt=${oc.env:NOTE}"))
    (events,) = (tmp_path / "board").rglob("events.*")
    assert b"system_prompt: ${oc.env:NOTE}" in events.read_bytes()
    assert [path for path in tmp_path.rglob("*") if path.is_file() and MARK.encode() in path.read_bytes()] == []
