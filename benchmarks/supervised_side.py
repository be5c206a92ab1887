"""One side of the SFT or DPO benchmark, on the first rows of a file, in order. `supervised.py` runs it.

The time is that of all updates and of DPO's reference pass, without loading, tokenising or saving.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import trl_settings
from workloads import MODEL, PRECISIONS, data_file

FILES = {"sft": "chat/alpaca.json", "dpo": "chat/preferences_sharegpt.json"}
ROWS_PER_STEP = {"sft": 16, "dpo": 4}
STEPS = 3
LEARNING_RATE = 1e-6
MAX_LENGTH = 4096  # no row is cut

TRL_SETTINGS: dict[str, dict[str, dict[str, Any]]] = {
    "sft": {
        "1 row": {"per_device_train_batch_size": 1},
        "2 rows": {"per_device_train_batch_size": 2},
        "4 rows, padding-free": {"per_device_train_batch_size": 4, "padding_free": True, "max_length": None},
    },
    "dpo": {
        "1 pair": {"per_device_train_batch_size": 1},
        "1 pair, reference ahead": {"per_device_train_batch_size": 1, "precompute_ref_log_probs": True},
    },
}


def rows_of(algorithm: str) -> list[dict[str, Any]]:
    return json.loads(data_file(FILES[algorithm]).read_bytes())[: STEPS * ROWS_PER_STEP[algorithm]]


def ours(algorithm: str, rows: list[dict[str, Any]], precision: str, folder: Path) -> dict[str, float]:
    from nemo_rl import load_config, train

    (folder / "rows.json").write_text(json.dumps(rows))
    overrides = [
        f"policy.model_name={MODEL}",
        f"policy.precision={precision}",
        f"policy.max_seq_len={MAX_LENGTH}",
        f"data.dataset_name={folder}/rows.json",
        "data.shuffle=false",
        f"{algorithm}.global_batch_size={ROWS_PER_STEP[algorithm]}",
        f"{algorithm}.learning_rate={LEARNING_RATE:.1e}",
        f"{algorithm}.weight_decay=0",
        f"logger.log_dir={folder}/run",
    ]
    steps = train(load_config(algorithm, overrides=overrides)).metrics
    seconds = sum(step["time/step"] + step.get("time/reference", 0) for step in steps)
    return {"seconds": seconds, "loss": steps[-1]["train/loss"]}


def in_trl_s_form(row: dict[str, Any]) -> dict[str, Any]:
    if "instruction" in row:
        prompt = "\n\n".join(filter(None, [row["instruction"], row["input"]]))
        reply = [{"role": "assistant", "content": row["output"]}]
        return {"prompt": [{"role": "user", "content": prompt}], "completion": reply}
    roles = {"system": "system", "human": "user", "gpt": "assistant"}
    parts = {"prompt": row["conversations"], "chosen": [row["chosen"]], "rejected": [row["rejected"]]}
    return {name: [{"role": roles[m["from"]], "content": m["value"]} for m in part] for name, part in parts.items()}


def theirs(algorithm: str, rows: list[dict[str, Any]], precision: str, folder: Path, setting: str) -> dict[str, float]:
    import trl
    from datasets import Dataset

    tuned, seconds = TRL_SETTINGS[algorithm][setting], []
    config = getattr(trl, f"{algorithm.upper()}Config")(
        **trl_settings.training(STEPS, LEARNING_RATE, precision, folder) | {"logging_strategy": "steps"},
        logging_steps=1,
        use_cpu=True,
        gradient_accumulation_steps=ROWS_PER_STEP[algorithm] // tuned["per_device_train_batch_size"],
        train_sampling_strategy="sequential",
        **{"max_length": MAX_LENGTH} | tuned,
    )

    class Timed(getattr(trl, f"{algorithm.upper()}Trainer")):
        def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:  # the constructor calls it
            start = time.perf_counter()
            result = super()._precompute_ref_logps(*args, **kwargs)
            seconds.append(time.perf_counter() - start)
            return result

    trainer = Timed(MODEL, args=config, train_dataset=Dataset.from_list(list(map(in_trl_s_form, rows))))
    assert bool(seconds) == ("precompute_ref_log_probs" in tuned), "the reference pass was not timed"
    seconds.append(trainer.train().metrics["train_runtime"])
    return {"seconds": sum(seconds), "loss": [row["loss"] for row in trainer.state.log_history if "loss" in row][-1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", choices=FILES, required=True)
    parser.add_argument("--precision", choices=PRECISIONS, required=True)
    parser.add_argument("--trl", help="one of TRL's settings; without it, nemo_rl runs")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        common = args.algorithm, rows_of(args.algorithm), args.precision, Path(folder)
        args.output.write_text(json.dumps(theirs(*common, args.trl) if args.trl else ours(*common)))


if __name__ == "__main__":
    main()
