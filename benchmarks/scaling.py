"""How a GRPO step's time and memory grow with its samples, on the quick start's prompts."""

import argparse
import tempfile
from pathlib import Path

from learning_side import QUICK_START
from measuring import Meter, cpu_name

from nemo_rl import load_config, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", nargs="+", type=int, default=[8, 80], help="in a step")
    meter, lines = Meter(), ["| Samples | Seconds per step | Peak memory above the imports' (GiB) |", "|--:|--:|--:|"]
    for prompts in parser.parse_args().prompts:
        with tempfile.TemporaryDirectory() as folder:
            overrides = [
                f"grpo={{num_prompts_per_step: {prompts}, max_num_steps: 2, learning_rate: 1.0e-6}}",
                f"grpo.env.reward={Path(__file__).with_name('workloads.py')}:hash_reward",  # no group is skipped
                "data.val_dataset_key=null",
                "checkpoint={export_final: false, save_optimizer: false}",
                f"logger.log_dir={folder}",
            ]
            config = load_config("grpo", QUICK_START, overrides)
            seconds = train(config).metrics[-1]["time/step"]  # the first is a warm-up
        samples = prompts * config.grpo.num_generations_per_prompt
        lines.append(f"| {samples} | {seconds:.1f} | {meter.peak() / 2**30:.1f} |")
    print(*lines, f"\n{cpu_name()}", sep="\n")


if __name__ == "__main__":
    main()
