"""The importer against the installed TRL: its fields, its defaults, and the losses and weights that it gives."""

import dataclasses
import importlib
import json
import os
from array import array
from pathlib import Path

import pytest
import torch
import yaml
from datasets import Dataset, load_dataset
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_rl import load_config, start, train
from nemo_rl.compat.table import ABSENT, load_table
from nemo_rl.compat.trl import open_r1
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.encoding import TokenSequence
from nemo_rl.data.order import RowOrder
from nemo_rl.data.packs import PackOrder, Packs
from nemo_rl.errors import UserError
from tests.support.importing import attempt, imported, write
from tests.support.runs import demonstrations, labelled, pairs, say, write_rows

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
TABLE = load_table("trl")
CHATS = [{"messages": [say("user", row["prompt"]), say("assistant", row["response"])]} for row in demonstrations(6)]
COMPLETIONS = [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in CHATS]
PAIRS = [{key: [say("user" if key == "prompt" else "assistant", row[key])] for key in row} for row in pairs(6)]
LABELLED = [  # the columns of trl-lib/kto-mix-14k
    row | {"prompt": [say("user", row["prompt"])], "completion": [say("assistant", row["completion"])]}
    for row in labelled(6)
]
TEXTS = [{"text": "ab " * (1 + 5 * index % 13)} for index in range(14)]
EXPERIMENTAL = ("orpo", "cpo", "gkd")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parser_of(trainer):
    import trl

    if trainer not in EXPERIMENTAL:
        return importlib.import_module(f"trl.scripts.{trainer}").make_parser()
    config = getattr(importlib.import_module(f"trl.experimental.{trainer}"), f"{trainer.upper()}Config")
    return trl.TrlParser([trl.ScriptArguments, config, trl.ModelConfig])


def fields_of(trainer):
    """Return the default of each key that the trainer's script takes."""
    classes = parser_of(trainer).dataclass_types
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
        if trainer == "gkd" and any("sft" in listed and "gkd" not in listed for listed in trainers):
            continue  # it inherits SFT's keys for preparing rows and for the loss, and reads none of them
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
    """Train with TRL into the folder `theirs`, and return each step's loss."""
    arguments = parser_of(trainer).parse_args_and_config(["--config", config, "--output_dir", "theirs"])
    if trainer in EXPERIMENTAL:  # the package has no script for these
        script, training, model = arguments
        name = model.model_name_or_path
        teacher = {"teacher_model": training.teacher_model_name_or_path} if trainer == "gkd" else {}
        getattr(importlib.import_module(f"trl.experimental.{trainer}"), f"{trainer.upper()}Trainer")(
            model=name,
            args=training,
            train_dataset=load_dataset(script.dataset_name, split="train"),
            processing_class=AutoTokenizer.from_pretrained(name),
            **teacher,
        ).train()
    else:
        importlib.import_module(f"trl.scripts.{trainer}").main(*arguments)
    history = json.loads(Path("theirs/checkpoint-5/trainer_state.json").read_text())["log_history"]
    return [row["loss"] for row in history if "loss" in row]


ONE_PASS = dict(per_device_train_batch_size=6, gradient_accumulation_steps=1)  # TRL averages some terms within a pass
IN_ORDER = dict(train_sampling_strategy="sequential")
CASES = {
    "conversations": ("sft", CHATS, dict(warmup_steps=2, weight_decay=10)),
    "completions": (
        "sft",
        COMPLETIONS,
        dict(lr_scheduler_type="cosine_with_min_lr", lr_scheduler_kwargs={"min_lr_rate": 0.2}, warmup_steps=0.3),
    ),
    "packing": (
        "sft",
        TEXTS,
        IN_ORDER | dict(packing=True, max_length=32, per_device_train_batch_size=2, num_processes=1),
    ),
    "dpo": ("dpo", PAIRS, dict(beta=0.3, label_smoothing=0.2, adam_beta2=0.9, max_grad_norm=0.5)),
    "dpo keeps the end": ("dpo", PAIRS, dict(truncation_mode="keep_end", max_length=20, weight_decay=10)),
    "cpo": ("cpo", PAIRS, ONE_PASS | dict(beta=0.3, label_smoothing=0.1, cpo_alpha=0.5)),
    "kto": ("kto", LABELLED, ONE_PASS | dict(beta=0.3)),
    "gkd": ("gkd", CHATS, dict(lmbda=0.0, beta=0.3, max_length=24)),
}


@pytest.mark.parametrize(("trainer", "rows", "options"), CASES.values(), ids=CASES)
def test_an_imported_config_gives_trls_losses_and_weights(tiny_model, trainer, rows, options):
    model = tiny_model(attention_bias=True, distinct=True)
    if trainer == "gkd":
        options = options | {"teacher_model_name_or_path": str(tiny_model(seed=1))}
    config = write_config(trainer, model, rows, **options)
    native = imported(config)
    if trainer == "kto":  # whose mismatched samples depend on how the rows are shuffled
        file = write_rows(Path("in_trls_order.jsonl"), Dataset.from_list(rows).shuffle(seed=42))
        native = load_config("kto", "imported.yaml", [f"data.dataset_name={file}", "data.shuffle=false"])
    losses = [row["train/loss"] for row in train(native).metrics if "train/loss" in row]
    write(config, Path(config).read_text().replace("num_processes: 1\n", ""))  # which is the launcher's
    assert losses == pytest.approx(trl_losses(trainer, config), abs=1e-4)

    initial, ours, theirs = (
        load_file(f"{own}/model.safetensors") for own in (model, "out/model", "theirs/checkpoint-5")
    )
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)
    assert all((theirs[name] - initial[name]).abs().max() > 5e-4 for name in initial if "k_proj.bias" not in name)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["packing", "cpo", "gkd"])
def test_in_bf16_the_losses_stay_near_trls_in_fp32(tiny_model, case):
    trainer, rows, options = CASES[case]
    if trainer == "gkd":
        options = options | {"teacher_model_name_or_path": str(tiny_model(seed=1))}
    config = write_config(trainer, tiny_model(attention_bias=True, distinct=True), rows, **options)
    native = imported(config, "bf16=true")
    assert native.policy.precision == "bf16"
    losses = [row["train/loss"] for row in train(native).metrics if "train/loss" in row]
    write(config, Path(config).read_text().replace("num_processes: 1\n", ""))
    expected = trl_losses(trainer, config)
    assert losses == pytest.approx(expected, rel=2**-7)  # one step of bf16's rounding
    assert expected[-1] != pytest.approx(expected[0], rel=2**-6)


def test_gkd_on_samples_compares_the_models_without_the_temperature(tiny_model):
    from trl.experimental.gkd import GKDTrainer

    names = [tiny_model(), tiny_model(seed=1)]
    options = dict(lmbda=1.0, temperature=0.5, max_new_tokens=6, max_length=64, num_processes=1)
    config = write_config("gkd", names[0], CHATS, teacher_model_name_or_path=str(names[1]), **options)
    with start(imported(config)) as run:
        next(iter(run.steps()))
        batch = run.sample()
        batch = run.add_advantages(run.add_logprobs(batch, run.loss), run.estimator)
        loss = run.policy.evaluate(batch, run.loss)["loss"]
    assert len(batch) == 6

    logits = []
    for model in map(AutoModelForCausalLM.from_pretrained, names):
        samples = zip(batch.rows("tokens"), batch.rows("trained"), strict=True)
        logits.append(torch.cat([model(tokens[None].long()).logits[0, :-1][mask[1:]] for tokens, mask in samples]))
    assert loss == pytest.approx(GKDTrainer.generalized_jsd_loss(*logits, beta=0.5).item(), abs=1e-5)


def test_packs_are_trls_and_each_row_comes_once_in_an_epoch():
    from trl import pack_dataset

    lengths = torch.randint(2, 70, [2500], generator=torch.Generator().manual_seed(0)).tolist()
    rows = [[index] * length for index, length in enumerate(lengths)]
    sequences = DiskList([TokenSequence(0, array("i", row), bytes(len(row)))] for row in rows)
    theirs = pack_dataset(Dataset.from_dict({"input_ids": rows}), 70)["input_ids"]
    packs = Packs(sequences, 70, seed=None)
    assert [packs.rows_of(pack) for pack in range(len(packs))] == [list(dict.fromkeys(pack)) for pack in theirs]

    shuffled = Packs(sequences, 60, seed=1)  # some rows are longer
    order = PackOrder(shuffled, RowOrder(len(shuffled), 1, seed=1, shuffle=True, drop_last=False))
    steps = [order.next_step() for _ in range(order.steps_per_epoch)]
    assert sorted(row for step in steps for row in step) == list(range(2500))
    assert all(len(step) == 1 or sum(lengths[row] for row in step) <= 60 for step in steps)


@pytest.mark.parametrize(
    ("text", "paid"),
    [
        ("<think>\nso\n</think>\n<answer>\n$\\boxed{0.5}$\n</answer>", [1, 1, 1]),
        ("<think>\nso\n</think>\n<answer>\n$\\boxed{2}$\n</answer> and more", [0, 0, 1]),
        ("<think>\n<think>\nso\n</think>\nThe final answer is $\\frac{2}{4}$", [1, 0, 0.25]),
        ("0.5", [0, 0, 0]),
    ],
)
def test_open_r1s_rewards(text, paid):
    completions = [[say("assistant", text)]]
    rewards = [open_r1.think_then_answer(completions), open_r1.tag_count(completions)]
    assert [*open_r1.accuracy(completions, ["$\\frac{1}{2}$"]), *rewards[0], *rewards[1]] == paid
    assert open_r1.accuracy(completions, ["no idea"]) == [None]


@pytest.mark.parametrize(("choice", "asks", "status"), [("sft", False, 2), ("orpo", False, 0), ("orpo", True, 2)])
def test_a_router_loss_is_found_where_config_json_does_not_name_it(tiny_model, choice, asks, status, capsys):
    settings = json.loads(Path(tiny_model("qwen3_moe"), "config.json").read_text())
    del settings["router_aux_loss_coef"]
    write("mine/config.json", json.dumps(settings | {"output_router_logits": asks}))
    assert attempt(write_config(choice, "mine", CHATS), "--from", f"trl-{choice}") == status
    assert ("--accept=router_aux_loss_coef" in capsys.readouterr().err) == bool(status)


@pytest.mark.parametrize(("trainer", "rows"), [("sft", demonstrations(6)), ("dpo", pairs(6))], ids=["sft", "dpo"])
def test_a_prompt_that_trl_would_leave_bare_gets_no_template_in_silence(tiny_model, trainer, rows):
    with pytest.raises(UserError, match=r"line 1: the prompt is text.*policy.chat_template=plain"):
        train(imported(write_config(trainer, tiny_model(), rows)))


def test_grpo_runs_with_trls_rewards_and_the_users(tiny_model):
    write("mine.py", "def size(completions, **kwargs):\n    return [len(chat[0]['content']) for chat in completions]")
    rows = [{"prompt": row["prompt"], "solution": "$1$"} for row in COMPLETIONS]
    options = dict(max_steps=1, num_processes=1, num_generations=3, max_completion_length=8)
    names = ["accuracy_reward", "think_format_reward", "accuracy", "format", "tag_count", "mine.size"]
    rewards = dict(reward_funcs=names, reward_weights=[1, 1, 1, 1, 1, 0.5])
    metrics = train(imported(write_config("grpo", tiny_model(), rows, **options, **rewards))).metrics[-1]
    assert [metrics[f"train/reward/{name}"] for name in names[:-1]] == [0] * 5
    assert metrics["train/reward"] == pytest.approx(0.5 * metrics["train/reward/size"]) != 0


def test_the_manuals_config_runs(tiny_model):
    page = (Path(__file__).parents[2] / "docs" / "from_trl.md").read_text(encoding="utf-8")
    write_rows(Path("chats.jsonl"), CHATS)
    config = write("sft.yaml", page.split("```")[1].removeprefix("yaml"))
    result = train(imported(config, f"model_name_or_path={tiny_model()}", "max_length=128", "--from", "trl-1.20"))
    assert result.metrics[-1]["step"] == 2
    assert Path("results/from-trl/model/config.json").is_file()
