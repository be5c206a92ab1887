"""Turn a checkpoint into a folder that transformers and vLLM load."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a step_N folder, or a run or checkpoint folder to take the newest from")
    parser.add_argument("out", help="a new or empty folder")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32", help="default: fp32")
    parser.add_argument("--adapter", action="store_true", help="write a LoRA adapter in peft's format, not merged")


def run(args: argparse.Namespace) -> None:
    from nemo_rl.models.export import export

    print(f"Exported to {export(args.checkpoint, args.out, args.precision, adapter=args.adapter)}")
