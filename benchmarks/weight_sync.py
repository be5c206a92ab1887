"""The memory that a weight sync takes beyond the models, in buckets and with the whole model at once. On the CPU.

vLLM's rows need `--vllm nemo_rl.cpu_kernels.vllm_settings`, with the project's folder on PYTHONPATH.
"""

import argparse
import importlib
import os
import tempfile
import time

import torch
import transformers
from measuring import Metered, cpu_name
from sharding import SHAPE, VOCABULARY, MeteredWorker

from nemo_rl.config.generation import GenerationConfig
from nemo_rl.distributed.colocation import Colocation
from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.virtual_cluster import open_clusters
from nemo_rl.models.generation.generation import Generation
from nemo_rl.models.generation.interface import EngineSpec
from nemo_rl.models.generation.worker import EngineWorker
from nemo_rl.models.policy.interface import ModelSpec
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.weight_sync import WeightSync

BUCKETS = {"64 MiB": 64 << 20, "the whole model": 1 << 50}
CPU = torch.device("cpu")


class MeteredEngine(Metered, EngineWorker):
    pass


def measure(spec: EngineSpec) -> dict[str, str]:
    """From two FSDP ranks to one engine, which holds weights already."""
    cells = {}
    with open_clusters(ClusterShape(1, 2, CPU), ClusterShape(1, 1, CPU)) as (ours, theirs), EventLoop() as loop:
        trainers = ours.start("policy", MeteredWorker, collective=True)
        engines = theirs.start("generation", MeteredEngine, spec)
        policy = Policy(trainers, "policy", ModelSpec(spec.recipe, "fp32"), Budget(1), Colocation())
        generation = Generation(engines, spec, str, Colocation(), loop)
        for name, size in BUCKETS.items():
            sync = WeightSync(policy, generation, size)
            sync.publish(0)
            for workers in (trainers, engines):
                workers.call("begin")
            start = time.perf_counter()
            sync.publish(1)
            seconds = time.perf_counter() - start
            peaks = [max(workers.call("peak")) / 2**20 for workers in (trainers, engines)]
            cells[name] = f"{peaks[0]:.0f} | {peaks[1]:.0f} | {seconds:.1f}"
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", help="a module with vLLM's ENVIRONMENT and OPTIONS for a CPU")
    engines = {"builtin": GenerationConfig()}
    if module := parser.parse_args().vllm:
        os.environ.update(importlib.import_module(module).ENVIRONMENT)
        engines["vllm"] = GenerationConfig(max_num_seqs=4, vllm_cfg=importlib.import_module(module).OPTIONS)
    print("| Model (MiB) | Engine | Bucket | Trainer (MiB) | Engine (MiB) | Seconds |\n|--:|---|---|--:|--:|--:|")
    for layers in (8, 48):
        with tempfile.TemporaryDirectory() as folder:
            shape = SHAPE | {"num_hidden_layers": layers}
            config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_key_value_heads=4, **shape)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model.save_pretrained(folder)
            size = 4 * model.num_parameters() >> 20
            for backend, options in engines.items():
                for bucket, cells in measure(EngineSpec(backend, Recipe(folder), "fp32", 128, options)).items():
                    print(f"| {size} | {backend} | {bucket} | {cells} |", flush=True)
    print(f"\nPeak resident memory during a sync, above that before it. {cpu_name()}.")


if __name__ == "__main__":
    main()
