"""The memory that `nemo-rl plan` predicts for a device, beside the peak of a real run whose samples have full length.

On a CPU the peak is the resident memory of the fullest worker. On a GPU it is the most that NVML saw in use.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

from measuring import cpu_name

import nemo_rl
from nemo_rl.runtime.plan.memory.memory import phases
from nemo_rl.runtime.plan.planning import ModelConfigs, make_plan

LENGTH = 512
WORDS = "the a one of and to in is it on for as at by".split()  # noqa: SIM905


def overrides_for(algorithm: str, folder: Path, workers: int) -> list[str]:
    dice = random.Random(0)
    texts = [f"{row} " + " ".join(dice.choices(WORDS, k=LENGTH)) for row in range(8)]
    own = [f"data.dataset_name={folder}/rows.jsonl", f"{algorithm}.max_num_steps=2", f"policy.max_seq_len={LENGTH}"]
    if algorithm == "sft":
        (folder / "rows.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
        return [*own, "sft.micro_batch_size=1", f"sft.global_batch_size={workers}"]
    (folder / "rows.jsonl").write_text("\n".join(json.dumps({"prompt": text}) for text in texts))
    (folder / "reward.py").write_text("import random\ndef reward(response):\n    return random.random()\n")
    own += ["generation={backend: builtin, max_new_tokens: 16, ignore_eos: true}", "data.overlong_prompts=right"]
    own += [f"grpo={{num_prompts_per_step: {workers}, num_generations_per_prompt: 2, micro_batch_size: 1}}"]
    return [*own, f"grpo.env.reward={folder}/reward.py:reward"]


def compare(algorithm: str, model: str, rank: int, workers: int, on_gpus: bool) -> str:
    with tempfile.TemporaryDirectory() as folder:
        overrides = [*overrides_for(algorithm, Path(folder), workers), f"logger.log_dir={folder}/run"]
        overrides += [f"policy.model_name={model}", f"policy.lora.rank={rank}", "checkpoint.save_optimizer=false"]
        overrides += [f"cluster={{gpus_per_node: {workers * on_gpus}, workers_per_node: {workers}}}"]
        # So that the run is the one that is planned here, whatever the planner would choose for its GPU.
        if on_gpus:
            overrides += [
                "policy.gradient_checkpointing=false",
                "policy.offload={optimizer: false, activations: false}",
            ]
            overrides += ["generation.offload=true"] if algorithm == "grpo" else []
        plan = make_plan(nemo_rl.load_config(algorithm, None, overrides), ModelConfigs(with_gpus=on_gpus))
        planned = max(phase.total for phase in phases(plan)) / 2**30
        subprocess.run(
            [Path(sys.executable).with_name("nemo-rl"), algorithm, *overrides], check=True, stdout=sys.stderr
        )
        rows = [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()]
    peak = max(row["gpu/memory_gib" if on_gpus else "perf/policy_memory_gib"] for row in rows)
    cells = [algorithm.upper(), model.rpartition("/")[2], "LoRA" if rank else "full", str(workers)]
    return f"| {' | '.join(cells)} | {planned:.2f} | {peak:.2f} | {planned / peak - 1:+.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[f"HuggingFaceTB/SmolLM2-{n}M-Instruct" for n in (135, 360)])
    parser.add_argument("--ranks", nargs="+", type=int, default=[0, 16], help="of LoRA; 0 is full fine-tuning")
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--algorithms", nargs="+", choices=["sft", "grpo"], default=["sft", "grpo"])
    parser.add_argument("--gpus", action="store_true")
    args = parser.parse_args()
    print("| Algorithm | Model | Training | Workers | Planned (GiB) | Measured (GiB) | Error |")
    print("|---" * 3 + "|--:" * 4 + "|")
    for algorithm, model, rank, workers in product(args.algorithms, args.models, args.ranks, args.workers):
        # On a CPU, the engine of one of several workers is another process, with a peak at another time.
        if algorithm == "sft" or workers == 1 or args.gpus:
            print(compare(algorithm, model, rank, workers, args.gpus), flush=True)
    print(f"\n{cpu_name()}")


if __name__ == "__main__":
    main()
