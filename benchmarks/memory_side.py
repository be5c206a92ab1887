"""One side of the memory benchmark, on the first rows of the SFT benchmark. `memory.py` runs it."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import trl_settings
from supervised_side import MAX_LENGTH, in_trl_s_form, rows_of
from workloads import MODEL, PRECISIONS

METHODS = {"full": "Full training", "lora": "LoRA", "qlora": "QLoRA"}
STEPS = 2
ROWS_PER_STEP = 8
LEARNING_RATE = 1e-5
RANK = 16


def ours(method: str, precision: str, rows: list[dict[str, Any]], folder: Path, more: list[str]) -> list[float]:
    """Train with nemo_rl, and return each step's loss."""
    from nemo_rl import load_config, train

    (folder / "rows.json").write_text(json.dumps(rows))
    overrides = [
        f"policy.model_name={MODEL}",
        f"policy.precision={precision}",
        f"policy.max_seq_len={MAX_LENGTH}",
        f"data.dataset_name={folder}/rows.json",
        "data.shuffle=false",
        f"sft.global_batch_size={ROWS_PER_STEP}",
        f"sft.learning_rate={LEARNING_RATE:.1e}",
        "sft.weight_decay=0",
        f"logger.log_dir={folder}/run",
    ]
    if method != "full":
        overrides += [f"policy.lora.rank={RANK}", f"policy.lora.alpha={RANK}"]
    if method == "qlora":
        overrides.append("policy.lora.load_in_4bit=true")
    steps = train(load_config("sft", overrides=[*overrides, *more])).metrics
    return [step["train/loss"] for step in steps]


def theirs(method: str, precision: str, rows: list[dict[str, Any]], folder: Path) -> list[float]:
    """Train with TRL, and return each step's loss. As in nemo_rl, what is trained is in fp32 in either precision."""
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import BitsAndBytesConfig

    settings = trl_settings.training(STEPS, LEARNING_RATE, "fp32" if method == "full" else precision, folder)
    settings["bf16"] = method == "full" and precision == "bf16"
    settings["logging_strategy"] = "steps"
    config = trl.SFTConfig(
        **settings,
        logging_steps=1,
        use_cpu=True,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=ROWS_PER_STEP,
        train_sampling_strategy="sequential",
        max_length=MAX_LENGTH,
    )
    adapter: dict[str, Any] = {}
    if method != "full":
        adapter["peft_config"] = LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    if method == "qlora":
        adapter["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=trl_settings.WEIGHTS[precision]
        )
    dataset = Dataset.from_list([in_trl_s_form(row) for row in rows])
    trainer = trl.SFTTrainer(MODEL, args=config, train_dataset=dataset, **adapter)
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", choices=METHODS, required=True)
    parser.add_argument("--precision", choices=PRECISIONS, required=True)
    parser.add_argument("--trl", action="store_true", help="without it, nemo_rl runs")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    rows = rows_of("sft")[: STEPS * ROWS_PER_STEP]
    with tempfile.TemporaryDirectory() as folder:
        if args.trl:
            losses = theirs(args.method, args.precision, rows, Path(folder))
        else:
            losses = ours(args.method, args.precision, rows, Path(folder), args.overrides)
    args.output.write_text(json.dumps(losses))


if __name__ == "__main__":
    main()
