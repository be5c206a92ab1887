"""Five steps of SFT, RM and each preference method give the losses of TRL's trainers."""

import importlib
import os

import pytest
import transformers
from datasets import Dataset

from nemo_rl import train
from tests.support.runs import demonstrations, labelled, pairs, say, write_rows

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
ROWS = 6  # all in every step, so that their order matters only to KTO's mismatched samples


def as_chats(rows):
    names = {"response": "completion"}

    def cell(key, value):
        return value if key == "label" else [say("user" if key == "prompt" else "assistant", value)]

    return [{names.get(key, key): cell(key, value) for key, value in row.items()} for row in rows]


def trl_losses(kind, model, rows, folder, **options):
    trl = importlib.import_module(f"trl.experimental.{kind.lower()}" if kind in ("CPO", "ORPO") else "trl")
    config = getattr(trl, f"{kind}Config")(
        **dict(output_dir=folder, use_cpu=True, bf16=False, report_to="none", save_strategy="no", logging_steps=1),
        **dict(max_steps=5, per_device_train_batch_size=ROWS, lr_scheduler_type="constant", learning_rate=1e-3),
        **dict(weight_decay=0, adam_epsilon=1e-6, model_init_kwargs={"dtype": "float32"}),
        **options,
    )
    trainer = getattr(trl, f"{kind}Trainer")(model, args=config, train_dataset=Dataset.from_list(rows))
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


PAIRS = as_chats(pairs(ROWS))
SIMPO = ["preference_loss=simpo", "beta=2", "simpo_gamma=1"]
TRL_SIMPO = {"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 1.0, "cpo_alpha": 0.0}
CASES = {
    "sft": ("sft", as_chats(demonstrations(ROWS)), [], "SFT", {}),
    "plain text": ("sft", [{"text": f"{i} + {i} = {2 * i}" * (1 + i % 2)} for i in range(ROWS)], [], "SFT", {}),
    "dpo": ("dpo", PAIRS, [], "DPO", {}),
    "ipo": ("dpo", PAIRS, ["preference_loss=ipo", "beta=0.5"], "DPO", {"loss_type": ["ipo"], "beta": 0.5}),
    "simpo": ("dpo", PAIRS, SIMPO, "CPO", TRL_SIMPO),
    "simpo with sft": (
        "dpo",
        PAIRS,
        [*SIMPO, "sft_loss_weight=0.5", "label_smoothing=0.1", "micro_batch_size=1"],
        "CPO",
        TRL_SIMPO | {"cpo_alpha": 0.5, "label_smoothing": 0.1},
    ),
    "orpo": ("dpo", PAIRS, ["preference_loss=orpo", "beta=0.5", "micro_batch_size=2"], "ORPO", {"beta": 0.5}),
    "kto": (
        "kto",
        as_chats(labelled(ROWS)),
        ["beta=0.3", "undesirable_weight=2", "micro_batch_size=2"],
        "KTO",
        {"beta": 0.3, "undesirable_weight": 2.0},
    ),
    "rm": ("rm", PAIRS, ["center_coeff=0.1"], "Reward", {"center_rewards_coefficient": 0.1}),
}


@pytest.mark.parametrize(("algorithm", "rows", "ours", "kind", "theirs"), CASES.values(), ids=CASES)
def test_five_steps_give_trl_s_losses(stage, tmp_path, tiny_model, algorithm, rows, ours, kind, theirs):
    model = tiny_model()
    if algorithm == "rm":  # so that both start from the same head
        transformers.AutoTokenizer.from_pretrained(model).save_pretrained(tmp_path / "model")
        classifier = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
        classifier.save_pretrained(model := str(tmp_path / "model"))
    ours = [*ours, f"global_batch_size={ROWS}", "max_num_steps=5", "weight_decay=0", "adam_eps=1e-6"]
    in_trl_s_order = Dataset.from_list(rows).shuffle(seed=42).to_list()
    data = f"data={{dataset_name: {write_rows(tmp_path / 'rows.jsonl', in_trl_s_order)}, shuffle: false}}"
    result = train(stage(algorithm, f"policy.model_name={model}", data, *(f"{algorithm}.{option}" for option in ours)))
    losses = [row["train/loss"] for row in result.metrics[1:]]
    assert losses == pytest.approx(trl_losses(kind, model, rows, tmp_path / "trl", **theirs), abs=1e-4)
    assert losses[-1] < losses[0] - 0.05
    if algorithm == "kto":  # or the mismatched samples would not have mattered
        assert result.metrics[-1]["train/kl"] > 0.1
