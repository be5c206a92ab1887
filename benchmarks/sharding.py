"""A worker's peak memory in each phase of a model's life, by layout, beside one transformers process. On the CPU.

Megatron's rows need `--plugin nemo_rl.cpu_kernels.megatron`, with the project's folder on PYTHONPATH.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from measuring import Meter, Metered, cpu_name, run_alone
from workloads import MODEL

from nemo_rl.algorithms.sft import NegativeLogLikelihood
from nemo_rl.batch import Batch, Sample
from nemo_rl.checkpoint.store import CheckpointStore
from nemo_rl.config.parallel import DTensorConfig, Layout, MegatronConfig
from nemo_rl.distributed.colocation import Colocation
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.virtual_cluster import open_clusters
from nemo_rl.models.export import export
from nemo_rl.models.policy.interface import ModelSpec, OptimizerSpec
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.policy.worker import PolicyWorker
from nemo_rl.models.recipe import Recipe

SHAPE = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 24, "num_attention_heads": 16}
VOCABULARY, TOKENS = 16_000, 64
LAYOUTS: list[tuple[str, int, Layout]] = [
    *((f"DTensor, FSDP {n}", n, DTensorConfig()) for n in (1, 2, 4)),
    *((f"DTensor, tensor {n}", n, DTensorConfig(tensor_parallel_size=n)) for n in (2, 4)),
    *((f"DTensor, pipeline {n}", n, DTensorConfig(pipeline_parallel_size=n)) for n in (2, 4)),
    *((f"Megatron, tensor {n}", n, MegatronConfig(tensor_model_parallel_size=n)) for n in (1, 2, 4)),
    *((f"Megatron, data {n}", n, MegatronConfig()) for n in (2, 4)),
    *((f"Megatron, pipeline {n}", n, MegatronConfig(pipeline_model_parallel_size=n)) for n in (2, 4)),
]


class MeteredWorker(Metered, PolicyWorker):
    pass


def ours(model: str, count: int, layout: Layout, plugins: list[str], folder: Path) -> list[int]:
    samples = [
        Sample(torch.randint(VOCABULARY, [TOKENS]).tolist(), [False] + [True] * (TOKENS - 1), i) for i in range(4)
    ]
    spec = ModelSpec(Recipe(model), "fp32", optimizer=OptimizerSpec(), layout=layout)
    shape = ClusterShape(1, count, torch.device("cpu"))
    with open_clusters(shape, plugins=plugins, needs_processes=True) as (cluster,):
        workers = cluster.start("policy", MeteredWorker, collective=True)
        workers.call("begin")
        policy = Policy(workers, "policy", spec, Budget(1, "samples"), Colocation())
        peaks = [max(workers.call("peak"))]
        phases: list[Callable[[], Any]] = [
            lambda: policy.save(folder / "policy"),
            lambda: policy.load(folder / "policy"),
            lambda: policy.train(Batch.from_samples(samples), NegativeLogLikelihood(), 1e-5),
        ]
        for phase in phases:
            phase()
            peaks.append(max(workers.call("peak")))
    return peaks


def theirs(model: str) -> list[int]:
    meter, plain = Meter(), transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(plain.parameters(), fused=True)
    for row in torch.randint(VOCABULARY, [4, 1, TOKENS]):
        plain(row, labels=row).loss.backward()
    optimizer.step()
    return [meter.peak()]


def exporting(checkpoint: Path) -> list[int]:
    meter = Meter()
    export(checkpoint, checkpoint / "exported")
    return [meter.peak()]


def as_checkpoint(folder: Path, config: Any) -> Path:
    """Add what a run would have saved beside the weights."""
    for part in (config, transformers.AutoTokenizer.from_pretrained(MODEL)):
        part.save_pretrained(folder / "policy" / "huggingface")
    return CheckpointStore(folder.parent).commit(folder, 1, {}, {}).folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plugin", nargs="*", default=[])
    parser.add_argument("--model", help=argparse.SUPPRESS)  # with --output, the measurement of transformers
    parser.add_argument("--checkpoint", type=Path, help=argparse.SUPPRESS)  # and that of an export
    parser.add_argument("--output", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.output:
        args.output.write_text(json.dumps(theirs(args.model) if args.model else exporting(args.checkpoint)))
        return
    with tempfile.TemporaryDirectory() as model:
        config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_key_value_heads=4, **SHAPE)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(model)
        (peak,), _ = run_alone("sharding.py", f"--model={model}")
        print("| Layout | Load | Save | Resume | Update | Export |", "|---|" + "--:|" * 5, sep="\n")
        print(f"| transformers, one process | | | | {peak / 2**30:.2f} | |", flush=True)
        for name, count, layout in LAYOUTS:
            if layout.backend == "dtensor" or args.plugin:
                with tempfile.TemporaryDirectory() as scratch:
                    folder = Path(scratch, "saved")
                    folder.mkdir()
                    peaks = ours(model, count, layout, args.plugin * (layout.backend == "megatron"), folder)
                    peaks += run_alone("sharding.py", f"--checkpoint={as_checkpoint(folder, config)}")[0]
                print(f"| {name} | {' | '.join(f'{peak / 2**30:.2f}' for peak in peaks)} |", flush=True)
    print(f"\nGiB on the fullest worker, above its memory after imports. {cpu_name()}.")


if __name__ == "__main__":
    main()
