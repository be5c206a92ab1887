"""Five steps of SFT, DPO and RM give the losses of TRL's trainers."""

import os

import pytest
import transformers

from nemo_rl import train
from tests.support.runs import demonstrations, pairs, say, write_rows

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
ROWS = 6  # all in every step, so that their order does not matter


def as_chats(rows):
    names = {"response": "completion"}
    return [
        {names.get(k, k): [say("user" if k == "prompt" else "assistant", v)] for k, v in row.items()} for row in rows
    ]


def trl_losses(kind, model, rows, folder, **options):
    import trl
    from datasets import Dataset

    config = getattr(trl, f"{kind}Config")(
        **dict(output_dir=folder, use_cpu=True, bf16=False, report_to="none", save_strategy="no", logging_steps=1),
        **dict(max_steps=5, per_device_train_batch_size=ROWS, lr_scheduler_type="constant", learning_rate=1e-3),
        **dict(weight_decay=0, adam_epsilon=1e-6, model_init_kwargs={"dtype": "float32"}),
        **options,
    )
    trainer = getattr(trl, f"{kind}Trainer")(model, args=config, train_dataset=Dataset.from_list(rows))
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


@pytest.mark.parametrize(
    ("algorithm", "rows", "ours", "theirs"),
    [
        ("sft", as_chats(demonstrations(ROWS)), [], {}),
        ("sft", [{"text": f"{i} + {i} = {2 * i}" * (1 + i % 2)} for i in range(ROWS)], [], {}),
        ("dpo", as_chats(pairs(ROWS)), [], {}),
        ("dpo", as_chats(pairs(ROWS)), ["preference_loss=ipo", "beta=0.5"], {"loss_type": ["ipo"], "beta": 0.5}),
        ("rm", as_chats(pairs(ROWS)), ["center_coeff=0.1"], {"center_rewards_coefficient": 0.1}),
    ],
    ids=["sft", "plain text", "dpo", "ipo", "rm"],
)
def test_five_steps_give_trl_s_losses(stage, tmp_path, tiny_model, algorithm, rows, ours, theirs):
    model = tiny_model()
    if algorithm == "rm":  # so that both start from the same head
        transformers.AutoTokenizer.from_pretrained(model).save_pretrained(tmp_path / "model")
        classifier = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
        classifier.save_pretrained(model := str(tmp_path / "model"))
    ours = [*ours, f"global_batch_size={ROWS}", "max_num_steps=5", "weight_decay=0", "adam_eps=1e-6"]
    data = f"data.dataset_name={write_rows(tmp_path / 'rows.jsonl', rows)}"
    result = train(stage(algorithm, f"policy.model_name={model}", data, *(f"{algorithm}.{option}" for option in ours)))
    losses = [row["train/loss"] for row in result.metrics[1:]]
    kind = {"sft": "SFT", "dpo": "DPO", "rm": "Reward"}[algorithm]
    assert losses == pytest.approx(trl_losses(kind, model, rows, tmp_path / "trl", **theirs), abs=1e-4)
    assert losses[-1] < losses[0] - 0.05
