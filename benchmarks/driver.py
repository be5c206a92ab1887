"""The driver's time and memory for a GRPO step, as the cluster and the batch grow together.

The loop, the tokenizer, the reward's processes, the planner and the logs are the real ones. The workers are mocks that
answer at once, in the form and as often as real ones would. Their arguments are pickled and their answers unpickled.
"""

import argparse
import json
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
import torch
import transformers
from measuring import cpu_name
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import nemo_rl
from nemo_rl.algorithms.grpo import grpo
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.slot import Slot
from nemo_rl.distributed.worker_group import WorkerGroup
from nemo_rl.models.generation.interface import Request
from nemo_rl.models.generation.report import Report
from nemo_rl.models.policy import policy
from nemo_rl.models.policy.interface import Update
from nemo_rl.models.policy.passes import Span
from nemo_rl.tracking.run_folder import RunFolder
from tests.support.models import SPECIAL, TEMPLATE, save_tiny_model

SAMPLES_PER_RANK = 16
GROUP = 8
STEPS = 2  # the second has to find room beside what is left of the first
PROMPT = 1000
RESPONSE = 7000
TOKENS_PER_SECOND = 50  # of one response, which decides how many calls it takes to sample it
VOCABULARY = 8192

seconds: Counter[str] = Counter()  # of CPU time, by what it was spent on


@contextmanager
def counted_as(name: str) -> Iterator[None]:
    start = time.thread_time()
    yield
    seconds[name] += time.thread_time() - start


def counted(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    return counted_as(name)(function)


class MockWorker:
    """A rank of the trainer or an engine. Its responses are random passages of a text."""

    def __init__(self, text: np.ndarray, rank: int) -> None:
        self._text = text
        self._dice = np.random.default_rng(rank)
        self._clock = 0.0  # the seconds for which it has sampled
        self._ends: dict[int, float] = {}  # when each request finishes, oldest first

    def call(self, method: str, *args: Any) -> Future[Any]:
        pickle.dumps(args)
        if method == "advance":
            answer = self._advance(*args)
        elif method == "run" and args[1] == "forward":
            answer = self._forward(args[2])
        elif method == "run":
            answer = pickle.dumps({"train": Update(0.0, {}, 1.0), "begin_export": [], "saved": {}}.get(args[1]))
        else:
            answer = pickle.dumps({} if method == "interrupt" else None)
        future: Future[Any] = Future()
        future.set_result(pickle.loads(answer))
        return future

    def _advance(self, requests: list[Request], abandoned: set[int], duration: float) -> bytes:
        for request in requests:
            self._ends[request.id] = self._clock + RESPONSE / TOKENS_PER_SECOND
        self._clock += duration
        if next(iter(self._ends.values())) > self._clock:
            return pickle.dumps({})  # a worker holds a response back until it has finished
        with counted_as("mocks"):
            finished = [key for key, end in self._ends.items() if end <= self._clock]
            self._ends = {key: end for key, end in self._ends.items() if end > self._clock}
            return pickle.dumps({key: self._response() for key in finished})

    def _response(self) -> Report:
        start = self._dice.integers(len(self._text) - RESPONSE)
        tokens = array("i", self._text[start : start + RESPONSE].tobytes())
        return Report(tokens, array("d", (-self._dice.random(RESPONSE)).tobytes()), finished=True)

    def _forward(self, micro_batches: list[tuple[nemo_rl.Batch, Span]]) -> bytes:
        with counted_as("mocks"):
            scored = [micro for micro, span in micro_batches if not span.is_prefix]
            return pickle.dumps([{"logprobs": -torch.ones(int(micro["trained"].sum()))} for micro in scored])


class MockCluster:
    def __init__(self, shape: ClusterShape, text: np.ndarray) -> None:
        self._size = shape.world_size
        self._text = text

    def start(self, *_: Any, **__: Any) -> WorkerGroup:
        slots = [Slot(rank, self._size, torch.device("cpu"), remote=True) for rank in range(self._size)]
        return WorkerGroup([MockWorker(self._text, slot.rank) for slot in slots], slots)  # type: ignore[misc]


def make_model(folder: Path) -> tuple[Any, np.ndarray]:
    """Save a tiny model with a byte-level tokenizer of English. Return the tokenizer, and the tokens of a long text."""
    text = " ".join(" ".join(topics.values()).encode("ascii", errors="ignore").decode().split())
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([text], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=TEMPLATE
    )
    save_tiny_model(folder, "llama", vocab_size=VOCABULARY, max_position_embeddings=2 * (PROMPT + RESPONSE))
    tokenizer.save_pretrained(folder)
    return tokenizer, np.array(backend.encode(text).ids, np.int32)


def make_config(ranks: int, folder: Path, tokenizer: Any, text: np.ndarray) -> nemo_rl.RunConfig:
    prompts = ranks * SAMPLES_PER_RANK // GROUP
    starts = np.linspace(0, len(text) - PROMPT, prompts, dtype=int)
    rows = (json.dumps({"prompt": tokenizer.decode(text[start : start + PROMPT - 4])}) for start in starts)
    (folder / "rows.jsonl").write_text("\n".join(rows))
    (folder / "reward.py").write_text("def reward(response):\n    return response.count('the') / 1000\n")
    overrides = [
        f"policy.model_name={folder}/model",
        f"policy.max_seq_len={PROMPT + RESPONSE + 64}",  # a passage may have a few more tokens on its own
        "policy.max_tokens_per_micro_batch=16384",
        f"logger.log_dir={folder}/run",
        f"data.dataset_name={folder}/rows.jsonl",
        f"grpo.env.reward={folder}/reward.py:reward",
        f"grpo.num_prompts_per_step={prompts}",
        f"grpo.max_num_steps={STEPS}",
        f"grpo.num_generations_per_prompt={GROUP}",
        "grpo.kl_coeff=0.01",  # so that the step has a pass for log-probs
        f"generation.max_new_tokens={RESPONSE}",
        f"cluster={{num_nodes: {ranks // 8}, gpus_per_node: 0, workers_per_node: 8, ray: {{address: auto}}}}",
    ]
    return nemo_rl.load_config("grpo", overrides=overrides)


def measure(ranks: int, folder: Path) -> dict[str, float]:
    """Return the mean seconds of a step, its tokens, and how far the process's memory has grown at its peak."""
    tokenizer, text = make_model(folder / "model")
    found: dict[str, float] = {}

    @contextmanager
    def open_clusters(*shapes: ClusterShape, **_: Any) -> Iterator[list[MockCluster]]:
        found["bytes"] = -psutil.Process().memory_info().rss
        yield [MockCluster(shape, text) for shape in shapes]

    def loop(run: Any) -> None:
        # The CPU time is that of all threads. The loop ends only when its rollouts and its checkpoint are written.
        start = time.process_time()
        grpo(run)
        found["cpu"] = (time.process_time() - start - seconds["mocks"]) / STEPS
        found["bytes"] += resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    with (
        patch("nemo_rl.runtime.roles.open_clusters", open_clusters),
        patch.object(policy, "plan", counted("planning", policy.plan)),
        patch.object(RunFolder, "write_rows", counted("writing", RunFolder.write_rows)),
    ):
        rows = nemo_rl.train(make_config(ranks, folder, tokenizer, text), loop=loop).metrics[-STEPS:]
    row = rows[-1]
    assert (row["train/response_length"], row["train/skipped_samples"]) == (RESPONSE, 0)
    assert sum(1 for _ in RunFolder(folder / "run").read_rows("rollouts", STEPS)) == ranks * SAMPLES_PER_RANK
    times = {name: fmean(own[f"time/{name}"] for own in rows) for name in ("step", "rollouts")}
    times |= {name: total / STEPS for name, total in seconds.items()}
    return found | times | {"tokens": row["train/tokens"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[1024], help="multiples of 8")
    parser.add_argument("--here", action="store_true", help="measure the first size in this process, as JSON")
    args = parser.parse_args()
    if args.here:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            result = measure(args.ranks[0], Path(folder))
        print(json.dumps(result))
        return
    titles = ["Ranks", "Samples", "Step (s)", "CPU time (s)", "Planning in it (s)", "Writing in it (s)", "Memory (GiB)"]
    titles += ["µs per token", "Bytes per token"]
    print(f"| {' | '.join(titles)} |\n{'|--:' * len(titles)}|")
    for ranks in args.ranks:
        own = json.loads(subprocess.check_output([sys.executable, __file__, "--here", f"--ranks={ranks}"]))
        cells = [f"{ranks:,}", f"{ranks * SAMPLES_PER_RANK:,}"]
        cells += [f"{own[name]:.1f}" for name in ("step", "cpu", "planning", "writing")]
        cells += [f"{own['bytes'] / 2**30:.1f}", f"{own['cpu'] / own['tokens'] * 1e6:.2f}"]
        cells.append(f"{own['bytes'] / own['tokens']:.0f}")
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\n{cpu_name()}")


if __name__ == "__main__":
    main()
