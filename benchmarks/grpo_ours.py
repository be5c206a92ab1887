"""nemo_rl's side of the benchmark. `grpo.py` runs it, also in another checkout."""

import json
import operator
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoTokenizer
from workloads import LEARNING_RATE, MODEL, Step, Workload, run_side

from nemo_rl import load_config, train
from nemo_rl.models.policy.policy import Policy


def run(workload: Workload, steps: int, precision: str, compiled: bool) -> list[Step]:
    """Run steps of nemo_rl's GRPO."""
    with tempfile.TemporaryDirectory() as directory:
        dataset = Path(directory, "prompts.jsonl")
        dataset.write_text("".join(json.dumps({"messages": prompt}) + "\n" for prompt in workload.prompts(steps)))
        log_dir = Path(directory, "logs")
        overrides = [
            f"policy.model_name={MODEL}",
            f"policy.precision={precision}",
            f"policy.dtensor_cfg.compile={compiled}",
            f"data.dataset_name={dataset}",
            "data.shuffle=false",
            "generation.backend=builtin",
            f"generation.max_new_tokens={workload.max_new_tokens}",
            f"grpo.num_prompts_per_step={workload.prompts_per_step}",
            f"grpo.num_generations_per_prompt={workload.responses_per_prompt}",
            f"grpo.max_num_steps={steps}",
            f"grpo.learning_rate={LEARNING_RATE:.1e}",
            f"logger.log_dir={log_dir}",
            *_environment(workload),
        ]
        if workload.micro_batch_size:
            overrides.append(f"grpo.micro_batch_size={workload.micro_batch_size}")
        with _counting_tokens() as counts:
            train(load_config("grpo", overrides=overrides))
        records = [json.loads(line) for line in (log_dir / "metrics.jsonl").read_text().splitlines()]

    for record in records:
        assert record["train/skipped_samples"] == 0, f"step {record['step']} skipped samples that TRL would train on"
    return [
        Step(record["time/step"], round(record["train/trained_tokens"]), record.get("train/turns", 1), **own)
        for record, own in zip(records, counts, strict=True)
    ]


def _environment(workload: Workload) -> list[str]:
    here = Path(__file__).parent
    if workload.turns == 1:
        return [f"grpo.env.reward={here / 'workloads.py'}:hash_reward"]
    # A turn ends at a full stop. One that ran into the limit would end its episode.
    full_stop = AutoTokenizer.from_pretrained(MODEL).convert_tokens_to_ids(".")
    return [
        f"grpo.env.name={here / 'agent_environment.py'}:StepByStep",
        f"grpo.env.max_turns={workload.turns}",
        f"generation.stop_token_ids=[{full_stop}]",
    ]


@contextmanager
def _counting_tokens() -> Iterator[list[dict[str, int]]]:
    """Yield a list that gets the counts of a `Step` after each update."""
    steps: list[dict[str, int]] = []
    counts: Counter[str] = Counter()
    embed = torch.nn.Embedding.forward
    update = Policy.train

    def counted_embed(module: torch.nn.Embedding, tokens: torch.Tensor) -> torch.Tensor:
        counts["training_tokens" if torch.is_grad_enabled() else "sampling_tokens"] += tokens.numel()
        return embed(module, tokens)

    def counted_update(policy: Policy, batch: Any, *arguments: Any) -> Any:
        metrics = update(policy, batch, *arguments)
        inputs = sorted(tokens[:-1].tolist() for tokens in batch.split("tokens"))  # nothing follows the last token
        shared = sum(sum(takewhile(bool, map(operator.eq, *pair))) for pair in pairwise(inputs))
        steps.append({**counts, "distinct_tokens": sum(map(len, inputs)) - shared})
        counts.clear()
        return metrics

    with patch.object(torch.nn.Embedding, "forward", counted_embed), patch.object(Policy, "train", counted_update):
        yield steps


if __name__ == "__main__":
    run_side(run)
