"""nemo_rl's side of the benchmark. `grpo.py` runs it."""

import json
import tempfile
from pathlib import Path

from workloads import LEARNING_RATE, MODEL, Step, Workload, run_side

from nemo_rl import load_config, train


def run(workload: Workload, steps: int, precision: str) -> list[Step]:
    """Run steps of nemo_rl's GRPO."""
    with tempfile.TemporaryDirectory() as directory:
        dataset = Path(directory, "prompts.jsonl")
        dataset.write_text("".join(json.dumps({"messages": prompt}) + "\n" for prompt in workload.prompts(steps)))
        log_dir = Path(directory, "logs")
        overrides = [
            f"policy.model_name={MODEL}",
            f"policy.precision={precision}",
            f"data.dataset_name={dataset}",
            "data.shuffle=false",
            "generation.backend=builtin",
            f"generation.max_new_tokens={workload.max_new_tokens}",
            f"grpo.num_prompts_per_step={workload.prompts_per_step}",
            f"grpo.num_generations_per_prompt={workload.responses_per_prompt}",
            f"grpo.max_num_steps={steps}",
            f"grpo.learning_rate={LEARNING_RATE:.1e}",
            f"grpo.env.reward={Path(__file__).with_name('workloads.py')}:hash_reward",
            f"logger.log_dir={log_dir}",
        ]
        train(load_config("grpo", overrides=overrides))
        records = [json.loads(line) for line in (log_dir / "metrics.jsonl").read_text().splitlines()]

    for record in records:
        assert record["train/skipped_samples"] == 0, f"step {record['step']} skipped samples that TRL would train on"
    return [
        Step(record["time/step"], round(record["train/response_length"] * workload.responses_per_step))
        for record in records
    ]


if __name__ == "__main__":
    run_side(run)
