"""The workloads, reward and command line that both sides of the benchmark share.

This file must not import torch: reward workers load it.
"""

import argparse
import json
import os
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

MODEL = os.environ.get("BENCHMARK_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
LEARNING_RATE = 1e-6
PRECISIONS = ("fp32", "bf16")

Conversation = list[dict[str, str]]


@dataclass(frozen=True)
class Workload:
    name: str
    prompts_per_step: int
    worked_examples: int
    max_new_tokens: int
    responses_per_prompt: int = 8

    @property
    def responses_per_step(self) -> int:
        return self.prompts_per_step * self.responses_per_prompt

    def prompts(self, steps: int) -> list[Conversation]:
        """The prompts of `steps` steps, in order. No two share a question or a worked example."""
        rows = map(json.loads, data_file("gsm8k/train.jsonl").read_text(encoding="utf-8").splitlines())
        prompts = []
        for _ in range(steps * self.prompts_per_step):
            messages = []
            for _ in range(self.worked_examples):
                row = next(rows)
                messages.append({"role": "user", "content": row["question"]})
                messages.append({"role": "assistant", "content": row["answer"]})
            prompts.append([*messages, {"role": "user", "content": next(rows)["question"]}])
        return prompts


WORKLOADS = {
    "math": Workload("math", prompts_per_step=4, worked_examples=0, max_new_tokens=128),
    "few-shot": Workload("few-shot", prompts_per_step=2, worked_examples=4, max_new_tokens=64),
}


@dataclass(frozen=True)
class Step:
    seconds: float
    response_tokens: int


def data_file(name: str) -> Path:
    path = Path(os.environ.get("NEMO_RL_TEST_DATA", ""), name)
    if not path.is_file():
        raise SystemExit(f"{path} not found: set NEMO_RL_TEST_DATA to the directory that holds {name}")
    return path


def hash_reward(response: str) -> float:
    """Differs between responses, so that every group has advantages and neither side can skip one."""
    return zlib.crc32(response.encode()) / 2**32


def run_side(run: Callable[[Workload, int, str], list[Step]]) -> None:
    """Call `run(workload, steps, precision)` with the command line's arguments and write its steps as JSON."""
    parser = argparse.ArgumentParser(description=run.__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--precision", choices=PRECISIONS, required=True)
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    steps = run(WORKLOADS[args.workload], args.steps, args.precision)
    args.output.write_text(json.dumps([asdict(step) for step in steps]))
