"""Compare SFT and GRPO steps of nemo_rl with TRL's on one GPU, print a Markdown table, and run the GPU tests.

The model has Qwen2.5-1.5B's shape and random weights, and the rows are random words, so nothing is downloaded.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from gpu_side import ALGORITHMS, HAS_GPU, SIDES
from measuring import run_alone, versions
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
PASSES = {"sft": 3, "grpo": 4}  # a backward pass counts as two forward ones, and sampling as one
TESTS = "gpu and not slow and not sglang"  # SGLang's tests first download an environment of 9 GB
SPECIAL = ["<eos>", "<pad>", "<user>", "<assistant>"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def save_random_model(folder: str) -> int:
    """Return its parameter count. Its tokenizer has one token for each word."""
    torch.manual_seed(0)
    config = Qwen2Config(**SHAPE, eos_token_id=0, pad_token_id=1)
    with torch.device("cuda" if HAS_GPU else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.cpu().save_pretrained(f"{folder}/model")
    torch.cuda.empty_cache()
    words = [*SPECIAL, *(f"w{index}" for index in range(config.vocab_size - len(SPECIAL)))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(f"{folder}/tokenizer")  # beside a Qwen2 config it would be read as Qwen's
    return model.num_parameters()


def measure(folder: str, algorithm: str, side: str, steps: int) -> dict[str, Any] | None:
    """None if it fails, for instance for lack of memory."""
    options = f"--folder={folder}", f"--algorithm={algorithm}", f"--side={side}", f"--steps={steps}"
    try:
        result, _ = run_alone("gpu_side.py", *options, on_gpu=True)
    except SystemExit:
        return None
    return result | {"seconds": result["seconds"][1:], "tokens": result["tokens"][1:]}


def rows(algorithm: str, results: dict[str, dict[str, Any] | None], peak_rate: float) -> Iterator[str]:
    """`peak_rate` is the tokens per second of a GPU that does nothing but one forward pass, at its full speed."""
    fastest = min((mean(own["seconds"]) for side, own in results.items() if own and side != "ours"), default=None)
    for side, result in results.items():
        cells = ["failed", "", "", "", ""]
        if result:
            seconds, tokens = result["seconds"], result["tokens"]
            cells = [
                f"{mean(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})",
                f"{mean(tokens):,.0f}",
                f"{PASSES[algorithm] * sum(tokens) / sum(seconds) / peak_rate:.1%}",
                f"{result['peak_bytes'] / 2**30:.1f}",
                f"{fastest / mean(seconds):.2f}x" if fastest else "",
            ]
        yield f"| {' | '.join([algorithm.upper(), SIDES[side], *cells])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=list(ALGORITHMS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--steps", type=int, default=4, help="including one warm-up, which is not counted (default: 4)")
    parser.add_argument("--tflops", type=float, default=989, help="the GPU's dense bf16 peak (default: an H100 SXM's)")
    parser.add_argument("--tests", default=TESTS, help="pytest's expression of markers; empty runs none")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2, because the first is a warm-up")
    if not HAS_GPU:
        parser.error("there is no GPU")

    print("| Algorithm | Library | Seconds per step (range) | Tokens per step | MFU | Peak GiB | Speed-up |")
    print("|---|---|--:|--:|--:|--:|--:|")
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        peak_rate = args.tflops * 1e12 / (2 * save_random_model(folder))
        for algorithm in args.algorithms:
            results = {side: measure(folder, algorithm, side, args.steps) for side in args.sides}
            failed |= not all(results.values())
            print(*rows(algorithm, results, peak_rate), sep="\n", flush=True)
    print(f"\n{torch.cuda.get_device_name()}; {versions(['nemo_rl', 'trl'])}.", flush=True)
    tests = [sys.executable, "-m", "pytest", "-q", "-rs", "-m", args.tests]
    status = subprocess.call(tests, cwd=Path(__file__).parents[1], stdout=sys.stderr) if args.tests else 0
    raise SystemExit(status or failed)


if __name__ == "__main__":
    main()
