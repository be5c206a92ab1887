"""Check and time nemo_rl on one GPU within a fixed time, the most informative parts first.

Each part has a process and a time limit of its own, so a failure, a hang or a missing package costs only that part.
Nothing is downloaded: the model has Qwen2.5-1.5B's shape and random weights, and the rows are random words.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from gpu_parts.job import Job
from gpu_parts.runner import Part, run_parts

ROOT = Path(__file__).resolve().parents[1]
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
COMPILED = {"name": "compiled", "overrides": ["policy.dtensor_cfg.compile=true"]}
QLORA = {
    "name": "QLoRA",
    "overrides": ["policy.lora.rank=16", "policy.lora.load_in_4bit=true"],
    "needs": "bitsandbytes",
}
ADAMW_8BIT = {"name": "8-bit AdamW", "overrides": ["sft.optimizer=adamw_8bit"], "needs": "bitsandbytes"}
MUON = {"name": "Muon", "overrides": ["sft.optimizer=muon"]}

PARTS = [
    Part("machine", "gpu_parts.machine:describe", 45),
    Part("attention", "gpu_parts.kernels:attention", 40),
    Part("logprobs", "gpu_parts.kernels:logprobs", 90),
    Part("fused", "gpu_parts.kernels:fused", 60),
    Part("sft", "gpu_parts.our_steps:sft", 120),
    Part("grpo", "gpu_parts.our_steps:grpo", 90),
    Part("sft-trl", "gpu_parts.trl_steps:sft", 75, {"weights": "bf16"}),
    Part("grpo-trl", "gpu_parts.trl_steps:grpo", 110, {"weights": "bf16"}),
    Part("graphs", "gpu_parts.graphs:decode", 60),
    Part("sft-compiled", "gpu_parts.our_steps:sft_variant", 90, COMPILED),
    Part("long-group", "gpu_parts.our_steps:long_group", 90),
    Part("turns", "gpu_parts.graphs:turns", 45),
    Part("ipc", "gpu_parts.ipc:transfer", 40),
    Part("ipc-expandable", "gpu_parts.ipc:transfer", 40, env=EXPANDABLE),
    Part("megatron", "gpu_parts.our_steps:sft", 110, {"megatron": True}),
    Part("liger", "gpu_parts.kernels:liger", 45),
    Part("tests", "gpu_parts.gpu_tests:run", 120, as_time_allows=True),
    Part("sft-qlora", "gpu_parts.our_steps:sft_variant", 120, QLORA, as_time_allows=True),
    Part("sft-8bit", "gpu_parts.our_steps:sft_variant", 75, ADAMW_8BIT, as_time_allows=True),
    Part("sft-muon", "gpu_parts.our_steps:sft_variant", 75, MUON, as_time_allows=True),
    Part("sft-trl-fp32", "gpu_parts.trl_steps:sft", 75, {"weights": "fp32"}, as_time_allows=True),
    Part("grpo-trl-fp32", "gpu_parts.trl_steps:grpo", 110, {"weights": "fp32"}, as_time_allows=True),
]
BUDGET_SECONDS = 480
REHEARSAL_PATIENCE = 5  # times the limits and the budget, as a CPU's speed is not the point


def parse_arguments() -> argparse.Namespace:
    names = [part.name for part in PARTS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true", help="run the same parts at tiny sizes on the CPU")
    parser.add_argument("--parts", nargs="+", choices=names, default=names, metavar="PART", help=", ".join(names))
    parser.add_argument(
        "--budget", type=float, default=BUDGET_SECONDS, help="seconds for all parts together (default: %(default)s)"
    )
    parser.add_argument("--patience", type=float, default=1, help="multiplies the budget and each part's limit")
    parser.add_argument("--tflops", type=float, help="the GPU's dense bf16 peak, for MFU (default: by its name)")
    parser.add_argument(
        "--output",
        type=Path,
        default=os.environ.get("OUT") or "results/gpu",
        help="the folder for the results (default: $OUT, or else results/gpu)",
    )
    args = parser.parse_args()
    for name in ("budget", "patience", "tflops"):
        if (value := getattr(args, name)) is not None and value <= 0:
            parser.error(f"--{name} must be positive")
    if not args.rehearse and not has_gpu():
        parser.error("torch finds no GPU. --rehearse runs the parts on the CPU.")
    return args


def has_gpu() -> bool:
    import torch

    return torch.cuda.device_count() > 0


def environment(scratch: str, rehearse: bool) -> dict[str, str]:
    """Return the variables of every part's process, which keep it offline and on one device."""
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    paths = [str(ROOT), os.environ.get("PYTHONPATH")]  # so that nemo_rl need not be installed
    variables = {
        "CUDA_VISIBLE_DEVICES": first_gpu,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "HF_ASSETS_CACHE": f"{scratch}/cache",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "USE_HUB_KERNELS": "NO",
    }
    if rehearse:  # a tiny model gains nothing from threads, which on a busy machine wait for each other
        variables |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    return variables


def main() -> None:
    start = time.monotonic()
    args = parse_arguments()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that the parts are ended too

    patience = args.patience * (REHEARSAL_PATIENCE if args.rehearse else 1)
    parts = [replace(part, seconds=part.seconds * patience) for part in PARTS if part.name in args.parts]
    if args.rehearse:
        parts = [replace(part, as_time_allows=False) for part in parts]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ.update(environment(scratch, args.rehearse))
        job = Job(args.output.resolve(), Path(scratch), args.rehearse, args.tflops)
        passed = run_parts(parts, job, deadline=start + args.budget * patience)
    print(f"\n{job.report_file.read_text()}\nThe results and the log are in {job.folder}.")
    raise SystemExit(0 if passed else 1)


if __name__ == "__main__":
    main()
