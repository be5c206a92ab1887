"""Show a run's placement, batches and memory, and what would make it fit. It needs no data, weights or GPU."""

import argparse
import math
from collections.abc import Mapping
from dataclasses import replace

from nemo_rl.cli import config
from nemo_rl.distributed.gpus import GPUS, identify
from nemo_rl.errors import UserError
from nemo_rl.tracking.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    config.add_arguments(parser)
    parser.add_argument("--gpu", metavar="NAME|GIB", help=f"{', '.join(GPUS)}, or its memory; default: this machine's")


def run(args: argparse.Namespace) -> None:
    from nemo_rl.config.load import load_config

    gpu_bytes = _gpu_bytes(args.gpu) if args.gpu else None
    loaded = load_config(args.algorithm, args.config, args.overrides)  # before torch is imported

    from nemo_rl.runtime.plan.first_models import first_models

    with first_models(loaded, only_looking=True):
        _show_plan(args, gpu_bytes)


def _show_plan(args: argparse.Namespace, gpu_bytes: float | None) -> None:
    """`gpu_bytes` is the memory of the GPU that `--gpu` names, in bytes."""
    import torch

    from nemo_rl.config.load import load_config
    from nemo_rl.distributed.gpu_memory import GpuMemory, measure_gpu
    from nemo_rl.runtime.plan.memory import text
    from nemo_rl.runtime.plan.memory.choosing import choose
    from nemo_rl.runtime.plan.planning import ModelConfigs, make_plan
    from nemo_rl.runtime.plan.run_plan import RunPlan

    models = ModelConfigs(with_gpus=bool(gpu_bytes))
    if gpu_bytes:
        known = identify(args.gpu)
        gpu: GpuMemory | None = GpuMemory(total=gpu_bytes, free=gpu_bytes, has_bf16=not known or known.has_bf16)
    else:
        gpu = measure_gpu(torch.device("cuda", 0))

    def plan_with(more: Mapping[str, object]) -> RunPlan:
        overrides = [*args.overrides, *(f"{key}={value}" for key, value in more.items())]
        plan = make_plan(load_config(args.algorithm, args.config, overrides), models)
        gpus = {home: gpu for home, shape in plan.shapes.items() if gpu and shape.gpus_per_node}
        return choose(replace(plan, gpus=gpus))

    if gpu_bytes and not (plan := plan_with({})).shapes["policy"].gpus_per_node:
        raise UserError(f"--gpu: with cluster.gpus_per_node={plan.config.cluster.gpus_per_node} this run has no GPU")
    print(printable("\n".join(text.describe(plan_with({})))), end="\n\n", flush=True)
    print(*text.judge(plan_with), sep="\n")


def _gpu_bytes(gpu: str) -> float:
    """Return the memory in bytes of a GPU that is given by its name or by its GiB."""
    try:
        known = identify(gpu)
        gib = known.gib if known else float(gpu.lower().removesuffix("gib").removesuffix("gb"))
    except ValueError:
        gib = 0
    if not 0 < gib < math.inf:
        raise UserError(f"--gpu: give one of {', '.join(GPUS)}, or the memory in GiB, not {gpu!r}")
    return gib * 2**30
