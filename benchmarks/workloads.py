"""The workloads, reward and command line that both sides of the benchmark share.

This file must not import torch: reward workers load it.
"""

import argparse
import json
import os
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import islice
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
    micro_batch_size: int | None = None  # by default, each library's fastest
    turns: int = 1  # with several, the worked examples are a system prompt that all prompts have

    @property
    def responses_per_step(self) -> int:
        return self.prompts_per_step * self.responses_per_prompt

    def prompts(self, steps: int) -> list[Conversation]:
        """The prompts of `steps` steps, in order. No two share a question, nor with one turn a worked example."""
        rows = map(json.loads, data_file("gsm8k/train.jsonl").read_text(encoding="utf-8").splitlines())
        count = steps * self.prompts_per_step
        if self.turns > 1:
            examples = [f"{row['question']}\n{row['answer']}" for row in islice(rows, self.worked_examples)]
            system = "\n\n".join(["Solve the problem one step at a time, as in these examples.", *examples])
            return [[_says("system", system), _says("user", row["question"])] for row in islice(rows, count)]
        prompts = []
        for _ in range(count):
            messages = []
            for row in islice(rows, self.worked_examples):
                messages += [_says("user", row["question"]), _says("assistant", row["answer"])]
            prompts.append([*messages, _says("user", next(rows)["question"])])
        return prompts


def _says(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


WORKLOADS = {
    "math": Workload("math", prompts_per_step=4, worked_examples=0, max_new_tokens=128),
    "few-shot": Workload("few-shot", prompts_per_step=2, worked_examples=4, max_new_tokens=64),
    "long-group": Workload("long-group", prompts_per_step=2, worked_examples=4, max_new_tokens=64, micro_batch_size=1),
    "agent": Workload(
        "agent", prompts_per_step=2, worked_examples=7, max_new_tokens=128, responses_per_prompt=4, turns=6
    ),
}


@dataclass(frozen=True)
class Step:
    seconds: float
    response_tokens: int
    turns: float = 1  # the mean of the episodes. One ends early if a turn runs into the limit on tokens
    # Only nemo_rl's side counts these. A token is distinct if no earlier sample of the step begins alike up to it.
    distinct_tokens: int = 0
    sampling_tokens: int = 0  # that the layers ran on
    training_tokens: int = 0


def data_file(name: str) -> Path:
    path = Path(os.environ.get("NEMO_RL_TEST_DATA", ""), name)
    if not path.is_file():
        raise SystemExit(f"{path} not found: set NEMO_RL_TEST_DATA to the directory that holds {name}")
    return path


def hash_reward(response: str) -> float:
    """Differs between responses, so that every group has advantages and neither side can skip one."""
    return zlib.crc32(response.encode()) / 2**32


def run_side(run: Callable[[Workload, int, str, bool], list[Step]]) -> None:
    """Call `run(workload, steps, precision, compiled)` as the command line says, and write its steps as JSON."""
    parser = argparse.ArgumentParser(description=run.__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--precision", choices=PRECISIONS, required=True)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    steps = run(WORKLOADS[args.workload], args.steps, args.precision, args.compile)
    args.output.write_text(json.dumps([asdict(step) for step in steps]))
