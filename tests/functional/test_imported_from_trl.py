"""The importer against the installed TRL: its fields, its defaults, and the losses that its scripts give."""

import dataclasses
import importlib
import json
import os
from pathlib import Path

import pytest
import yaml

from nemo_rl import train
from nemo_rl.compat.table import ABSENT, load_table
from nemo_rl.errors import UserError
from tests.support.importing import imported, write
from tests.support.runs import demonstrations, pairs, say, write_rows

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
TABLE = load_table("trl")
CHATS = [{"messages": [say("user", row["prompt"]), say("assistant", row["response"])]} for row in demonstrations(6)]
COMPLETIONS = [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in CHATS]
PAIRS = [{key: [say("user" if key == "prompt" else "assistant", row[key])] for key in row} for row in pairs(6)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fields_of(trainer):
    """Return the default of each key that the trainer's script takes."""
    import trl

    if trainer in ("orpo", "cpo"):
        config = getattr(importlib.import_module(f"trl.experimental.{trainer}"), f"{trainer.upper()}Config")
        classes = [trl.ScriptArguments, config, trl.ModelConfig]
    else:
        classes = importlib.import_module(f"trl.scripts.{trainer}").make_parser().dataclass_types
    return {
        field.name: field.default_factory() if field.default is dataclasses.MISSING else field.default
        for config in classes
        for field in dataclasses.fields(config)
    }


@pytest.mark.parametrize("trainer", TABLE.trainers)
def test_every_field_has_a_verdict_and_trls_default(trainer):
    fields = fields_of(trainer)
    assert len(fields) > 120
    rows = {name: TABLE.row(TABLE.spelled(name)) or TABLE.row(f"{name}.entry") for name in fields}
    sections = {key.partition(".")[0] for key in TABLE.rows if "." in key}
    assert [name for name, row in rows.items() if not row and name not in sections] == []

    for name, row in rows.items():
        if row is None or TABLE.spelled(name) != name:
            continue
        trainers = [when["trainer"] for when in row.when if isinstance(when, dict) and "trainer" in when]
        assert all(trainer in listed for listed in trainers), name
        ours = TABLE.trainers[trainer].get(name, row.default)
        if ours is not ABSENT:
            assert ours == fields[name], name
        elif row.kind in ("unsupported", "replaced"):
            assert not fields[name], f"{name} is on by default"
        elif row.kind == "translated" and name != "optim":  # whose default is one of the forms of AdamW
            assert not fields[name] or fields[name] in row.none or name in ("report_to", "project"), name
    assert set(TABLE.trainers[trainer]) <= set(fields)


def write_config(trainer, model, rows, **options):
    Path("rows").mkdir()
    write_rows(Path("rows/train.jsonl"), rows)
    config = {
        **dict(model_name_or_path=str(model), dataset_name="rows", output_dir="out", use_cpu=True, bf16=False),
        **dict(max_steps=5, per_device_train_batch_size=3, gradient_accumulation_steps=2, learning_rate=1e-3),
        **dict(adam_epsilon=1e-6, logging_steps=1, max_length=128),
    }
    return write(f"{trainer}.yaml", yaml.safe_dump(config | options))


def trl_losses(trainer, config):
    script = importlib.import_module(f"trl.scripts.{trainer}")
    script.main(*script.make_parser().parse_args_and_config(["--config", config, "--output_dir", "theirs"]))
    history = json.loads(Path("theirs/checkpoint-5/trainer_state.json").read_text())["log_history"]
    return [row["loss"] for row in history if "loss" in row]


@pytest.mark.parametrize(
    ("trainer", "rows", "options"),
    [
        ("sft", CHATS, {}),
        ("sft", COMPLETIONS, {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.2}}),
        ("dpo", PAIRS, {"beta": 0.3, "label_smoothing": 0.2, "adam_beta2": 0.9, "max_grad_norm": 0.5}),
    ],
    ids=["conversations", "completions", "dpo"],
)
def test_an_imported_config_gives_trls_losses(tiny_model, trainer, rows, options):
    config = write_config(trainer, tiny_model(), rows, **options)
    losses = [row["train/loss"] for row in train(imported(config)).metrics if "train/loss" in row]
    assert losses == pytest.approx(trl_losses(trainer, config), abs=1e-4)
    assert losses[-1] < losses[0] - 0.05
    assert Path("out/model/config.json").is_file()


@pytest.mark.parametrize(("trainer", "rows"), [("sft", demonstrations(6)), ("dpo", pairs(6))], ids=["sft", "dpo"])
def test_a_prompt_that_trl_would_leave_bare_gets_no_template_in_silence(tiny_model, trainer, rows):
    with pytest.raises(UserError, match=r"line 1: the prompt is text.*policy.chat_template=plain"):
        train(imported(write_config(trainer, tiny_model(), rows)))


def test_grpo_runs_with_trls_rewards_and_the_users(tiny_model):
    write("mine.py", "def size(completions, **kwargs):\n    return [len(chat[0]['content']) for chat in completions]")
    rows = [{"prompt": row["prompt"], "solution": "$1$"} for row in COMPLETIONS]
    options = dict(max_steps=1, num_processes=1, num_generations=3, max_completion_length=8)
    rewards = dict(reward_funcs=["accuracy_reward", "think_format_reward", "mine.size"], reward_weights=[1, 1, 0.5])
    metrics = train(imported(write_config("grpo", tiny_model(), rows, **options, **rewards))).metrics[-1]
    assert metrics["train/reward/think_format_reward"] == metrics["train/reward/accuracy_reward"] == 0
    assert metrics["train/reward"] == pytest.approx(0.5 * metrics["train/reward/size"]) != 0


def test_the_manuals_config_runs(tiny_model):
    page = (Path(__file__).parents[2] / "docs" / "from_trl.md").read_text(encoding="utf-8")
    write_rows(Path("chats.jsonl"), CHATS)
    config = write("sft.yaml", page.split("```")[1].removeprefix("yaml"))
    result = train(imported(config, f"model_name_or_path={tiny_model()}", "max_length=128", "--from", "trl-1.20"))
    assert result.metrics[-1]["step"] == 2
    assert Path("results/from-trl/model/config.json").is_file()
