"""A worker's peak memory for a mixture of experts, by the expert-parallel size, beside one transformers process."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import transformers
from measuring import cpu_name, run_alone
from sharding import TOKENS, VOCABULARY, MeteredWorker, theirs

from nemo_rl.algorithms.sft import NegativeLogLikelihood
from nemo_rl.batch import Batch, Sample
from nemo_rl.config.parallel import DTensorConfig
from nemo_rl.distributed.buckets import plan_buckets
from nemo_rl.distributed.channels import Direct
from nemo_rl.distributed.colocation import Colocation
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.virtual_cluster import open_clusters
from nemo_rl.distributed.worker_group import gather
from nemo_rl.models.policy.interface import ModelSpec, OptimizerSpec
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.recipe import Recipe

WORKERS = 4
SHAPE = {"hidden_size": 256, "num_hidden_layers": 6, "num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
BUCKET_BYTES = 64 << 20
LAYOUTS = [(1, 1), (1, 2), (1, 4), (4, 1), (4, 4)]  # (fsdp_size, expert_parallel_size)


def ours(model: str, layout: DTensorConfig) -> list[int]:
    """Return the fullest worker's peak in loading, in an update and in a weight sync, and that of its sender."""
    trained = [False] + [True] * (TOKENS - 1)
    samples = [Sample(torch.randint(VOCABULARY, [TOKENS]).tolist(), trained, group) for group in range(WORKERS)]
    spec = ModelSpec(Recipe(model), "fp32", optimizer=OptimizerSpec(), layout=layout)
    with open_clusters(ClusterShape(1, WORKERS, torch.device("cpu"))) as (cluster,):
        workers = cluster.start("policy", MeteredWorker, collective=True)
        workers.call("begin")
        policy = Policy(workers, "policy", spec, Budget(1, "samples"), Colocation())
        peaks = [max(workers.call("peak"))]
        policy.train(Batch.from_samples(samples), NegativeLogLikelihood(), 1e-5)
        peaks.append(max(workers.call("peak")))
        workers.workers[0].call("open_channel", Direct).result()
        for bucket in plan_buckets(policy.begin_export(), BUCKET_BYTES):
            gather(policy.send(bucket))
        policy.end_export()
        of_sender, *of_others = workers.call("peak")
        peaks += [max(of_others), of_sender]
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=argparse.SUPPRESS)  # with --output, the measurement of transformers
    parser.add_argument("--output", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.output:
        args.output.write_text(json.dumps(theirs(args.model)))
        return
    with tempfile.TemporaryDirectory() as model:
        config = transformers.Qwen3MoeConfig(vocab_size=VOCABULARY, **SHAPE, **EXPERTS)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(model)
        (peak,), _ = run_alone("experts.py", f"--model={model}")
        print(
            "| `fsdp_size` | `expert_parallel_size` | Load | Update | Sync | Sync, on rank 0 |",
            "|---|" + "--:|" * 5,
            sep="\n",
        )
        print(f"| transformers, one process | | | {peak / 2**30:.2f} | | |", flush=True)
        for shards, expert_ranks in LAYOUTS:
            peaks = ours(model, DTensorConfig(fsdp_size=shards, expert_parallel_size=expert_ranks))
            print(f"| {shards} | {expert_ranks} | {' | '.join(f'{peak / 2**30:.2f}' for peak in peaks)} |", flush=True)
    print(f"\nGiB on the fullest of {WORKERS} workers, above its memory after imports. {cpu_name()}.")


if __name__ == "__main__":
    main()
