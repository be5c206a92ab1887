"""Compare the GRPO step of a random Qwen3.5 with that of a random Llama of its size, and print a Markdown table.

Each run is alone in a fresh process. Keep the machine otherwise idle.
"""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import torch
from limit import faster_precision
from measuring import conditions, run_alone
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from workloads import MODEL, PRECISIONS, WORKLOADS


def configs() -> dict[str, object]:
    """The Llama has the shape of SmolLM2-135M. The Qwen3.5 is Qwen3.5-0.8B at half its width, with 20 of 24 layers."""
    llama = AutoConfig.from_pretrained(MODEL)
    shared = ("vocab_size", "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")
    qwen = AutoConfig.for_model(
        "qwen3_5_text",
        hidden_size=512,
        intermediate_size=1792,
        num_hidden_layers=20,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=256,
        linear_num_key_heads=8,
        linear_num_value_heads=8,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        **{name: getattr(llama, name) for name in shared},
    )
    return {"Llama": llama, "Qwen3.5": qwen}


def save_random_model(config: object, folder: Path) -> int:
    """Return its number of weights."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return model.num_parameters()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="few-shot")
    parser.add_argument("--steps", type=int, default=3, help="including one warm-up, which is not counted (default: 3)")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: the faster on this CPU")
    parser.add_argument("--other", type=Path, help="another checkout of the project, in which to run the Qwen3.5 too")
    args = parser.parse_args()
    precision = args.precision or faster_precision()
    options = f"--workload={args.workload}", f"--steps={args.steps}", f"--precision={precision}"

    runs = [("Llama", None), ("Qwen3.5", None)]
    if args.other:
        runs.append(("Qwen3.5", args.other))
    lines = ["| Model | Weights | Checkout | Seconds per step (range) | Response tokens | Peak GiB |"]
    lines.append("|---|--:|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        weights = {name: save_random_model(config, Path(directory, name)) for name, config in configs().items()}
        for name, checkout in runs:
            variables = {"BENCHMARK_MODEL": str(Path(directory, name))}
            if checkout:
                variables["PYTHONPATH"] = str(checkout)
            with patch.dict(os.environ, variables):
                (_warm_up, *steps), peak_bytes = run_alone("grpo_ours.py", *options)
            seconds = [step["seconds"] for step in steps]
            cells = [
                name,
                f"{weights[name] / 1e6:.0f}M",
                "the other" if checkout else "this",
                f"{mean(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})",
                f"{mean(step['response_tokens'] for step in steps):.0f}",
                f"{peak_bytes / 2**30:.1f}",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    print("\n".join(lines), end="\n\n")
    print(f"`{args.workload}` in {precision}, mean of {args.steps - 1} step(s) after one warm-up.")
    print(conditions(["nemo_rl"]))


if __name__ == "__main__":
    main()
