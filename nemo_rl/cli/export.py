"""Turn a checkpoint into a folder that transformers and vLLM load, or push it to the Hugging Face Hub."""

import argparse

from nemo_rl.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a step_N folder, or a run or checkpoint folder to take the newest from")
    parser.add_argument("out", nargs="?", help="a new or empty folder; optional with --push-to-hub")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32", help="default: fp32")
    parser.add_argument("--adapter", action="store_true", help="write a LoRA adapter in peft's format, not merged")
    parser.add_argument("--push-to-hub", metavar="REPO", help="push it to this private repository, with a model card")
    parser.add_argument("--public", action="store_true", help="push to a repository that everyone can read")


def run(args: argparse.Namespace) -> None:
    if args.push_to_hub is not None:
        _push(args)
        return
    if args.public:
        raise UserError("--public needs --push-to-hub")
    if args.out is None:
        raise UserError("name a folder to export to, or a repository with --push-to-hub")
    from nemo_rl.models.export import export

    print(f"Exported to {export(args.checkpoint, args.out, args.precision, adapter=args.adapter)}")


def _push(args: argparse.Namespace) -> None:
    from nemo_rl.models.publishing.push import push_to_hub

    url = push_to_hub(
        args.checkpoint, args.push_to_hub, args.precision, adapter=args.adapter, public=args.public, out=args.out
    )
    if args.out:
        print(f"Exported to {args.out}")
    print(f"Pushed to {url}, which is {'public' if args.public else 'private'}")
