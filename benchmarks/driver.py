"""The driver's time and memory for one GRPO step, as the cluster and the batch grow together.

The loop, the planner, the rewards and the logs are the real ones. Workers are stand-ins that answer at once, after
their arguments have been pickled as Ray would.
"""

import argparse
import json
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
import torch
from measuring import cpu_name

import nemo_rl
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.slot import Slot
from nemo_rl.distributed.worker_group import WorkerGroup
from nemo_rl.models.generation.interface import Progress
from nemo_rl.models.policy import policy
from nemo_rl.models.policy.interface import Update
from tests.support.models import save_tiny_model

SAMPLES_PER_RANK, GROUP, PROMPT, RESPONSE = 16, 8, 1000, 7000
TOKENS_PER_CALL = 1000


class StandIn:
    def __init__(self) -> None:
        self._left: dict[int, int] = {}
        self._dice = np.random.default_rng(id(self))

    def call(self, method: str, *args: Any) -> Future[Any]:
        pickle.dumps(args)
        future: Future[Any] = Future()
        if method == "advance":
            future.set_result(self._advance(args[0]))
        elif method == "interrupt":
            future.set_result({})
        else:
            answers = {"train": Update(0.0, {}, 1.0), "begin_export": [], "saved": {}}
            future.set_result(answers.get(args[1]) if method == "run" else None)
        return future

    def _advance(self, requests: list[Any]) -> dict[int, Progress]:
        self._left = {key: left for key, left in self._left.items() if left} | {r.id: RESPONSE for r in requests}
        self._left = {key: left - TOKENS_PER_CALL for key, left in self._left.items()}
        draws = self._dice.random((len(self._left), TOKENS_PER_CALL))
        return {
            key: Progress((6 + 30 * row).astype(int).tolist(), (-row).tolist(), not left)
            for (key, left), row in zip(self._left.items(), draws, strict=True)
        }


class StandInCluster:
    def __init__(self, shape: ClusterShape) -> None:
        self._size = shape.world_size

    def start(self, *_: Any, **__: Any) -> WorkerGroup:
        slots = [Slot(rank, self._size, torch.device("cpu"), remote=True) for rank in range(self._size)]
        return WorkerGroup([StandIn() for _ in slots], slots)  # type: ignore[misc]


def measure(ranks: int, folder: Path) -> dict[str, float]:
    prompts, planning, before, real_plan = ranks * SAMPLES_PER_RANK // GROUP, [], [], policy.plan

    @contextmanager
    def open_clusters(*shapes: ClusterShape, **_: Any) -> Iterator[list[StandInCluster]]:
        before.append(psutil.Process().memory_info().rss)
        yield [StandInCluster(shape) for shape in shapes]

    def timed_plan(*args: Any, **options: Any) -> Any:
        start = time.perf_counter()
        shares = real_plan(*args, **options)
        planning.append(time.perf_counter() - start)
        return shares

    rows = (json.dumps({"prompt": f"{index:06}".ljust(PROMPT - 4, "x")}) for index in range(prompts))
    (folder / "rows.jsonl").write_text("\n".join(rows))
    (folder / "reward.py").write_text("import random\ndef reward(response):\n    return random.random()\n")
    model = save_tiny_model(folder / "model", "llama", max_position_embeddings=PROMPT + RESPONSE)
    overrides = [
        f"policy.model_name={model}",
        f"policy.max_seq_len={PROMPT + RESPONSE}",
        f"logger.log_dir={folder}/run",
    ]
    overrides += [f"data.dataset_name={folder}/rows.jsonl", f"grpo.env.reward={folder}/reward.py:reward"]
    overrides += [f"grpo.num_prompts_per_step={prompts}", f"grpo.num_generations_per_prompt={GROUP}"]
    overrides += [f"generation.max_new_tokens={RESPONSE}", "policy.max_tokens_per_micro_batch=16384"]
    overrides += [f"cluster={{num_nodes: {ranks // 8}, gpus_per_node: 0, workers_per_node: 8, ray: {{address: auto}}}}"]
    with (
        patch("nemo_rl.runtime.roles.open_clusters", open_clusters),
        patch.object(policy, "plan", timed_plan),
    ):
        row = nemo_rl.train(nemo_rl.load_config("grpo", overrides=overrides)).metrics[-1]
    assert (row["train/response_length"], row["train/skipped_samples"]) == (RESPONSE, 0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before[0]
    return {"step": row["time/step"], "rollouts": row["time/rollouts"], "planning": max(planning), "bytes": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[64, 256, 1024])
    parser.add_argument("--here", action="store_true", help="measure the first size in this process, as JSON")
    args = parser.parse_args()
    if args.here:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            result = measure(args.ranks[0], Path(folder))
        print(json.dumps(result))
        return
    print(
        "| Ranks | Samples | Step (s) | of it in rollouts | Planning (s) | Memory (GiB) | µs a token | Bytes a token |"
    )
    print("|--:" * 8 + "|")
    for ranks in args.ranks:
        own = json.loads(subprocess.check_output([sys.executable, __file__, "--here", f"--ranks={ranks}"]))
        samples = ranks * SAMPLES_PER_RANK
        tokens = samples * (PROMPT + RESPONSE)
        cells = [f"{ranks:,}", f"{samples:,}", f"{own['step']:.1f}", f"{own['rollouts']:.1f}", f"{own['planning']:.2f}"]
        cells += [f"{own['bytes'] / 2**30:.1f}", f"{own['step'] / tokens * 1e6:.2f}", f"{own['bytes'] / tokens:.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\n{cpu_name()}")


if __name__ == "__main__":
    main()
