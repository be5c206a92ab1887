"""How much of a small adapter's effect reaches each engine's samples in bf16, beside peft's own two ways. On the CPU.

It starts vLLM and SGLang with the tests' CPU kernels, so it needs the project's folder on PYTHONPATH.
"""

import argparse
import copy
import json
import os
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers

from nemo_rl.config.policy import LoraConfig
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.models.recipe import Recipe
from tests.support import adapters
from tests.support.engines import engines, generate, publish
from tests.support.models import load_plain

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINED_ROWS = 12
PROMPTS = 16
NEW_TOKENS = 48


def read_gsm8k() -> tuple[list[list[int]], list[list[int]]]:
    """Return whole chats to train on, and other questions to sample for."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    with Path(os.environ["NEMO_RL_TEST_DATA"], "gsm8k/train.jsonl").open() as file:
        rows = [json.loads(line) for line in islice(file, TRAINED_ROWS + PROMPTS)]
    chats = [[{"role": "user", "content": r["question"]}, {"role": "assistant", "content": r["answer"]}] for r in rows]
    lessons = tokenizer.apply_chat_template(chats[:TRAINED_ROWS], return_dict=False)
    questions = [chat[:1] for chat in chats[TRAINED_ROWS:]]
    return lessons, tokenizer.apply_chat_template(questions, add_generation_prompt=True, return_dict=False)


def shares_under_peft(base: Any, adapted: Any, prompts: list[list[int]], responses: list[list[int]]) -> list[float]:
    """Merged into the weights, and added to each layer's output."""
    shares = []
    for model in (adapters.merged_in_bf16(adapted), copy.deepcopy(adapted).bfloat16()):
        logprobs = adapters.logprobs_of(model, prompts, responses)
        shares.append(adapters.share_of_effect(logprobs, base, adapted, prompts, responses))
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", default=["builtin", "vllm", "sglang"])
    parser.add_argument("--steps", nargs="+", type=float, default=[0.1, 0.02], help="the median change of a weight")
    arguments = parser.parse_args()

    lessons, prompts = read_gsm8k()
    base = load_plain(MODEL)
    adapted = adapters.trained_adapter(base, lessons)
    recipe = Recipe(MODEL, lora=LoraConfig(rank=adapters.RANK, alpha=adapters.ALPHA))
    print("| Engine | Change, in steps of bf16 | The engine | peft, merged | peft, unmerged |\n|---|--:|--:|--:|--:|")
    for backend in arguments.engines:
        with engines(backend, None, precision="bf16", max_seq_len=256, recipe=recipe, max_num_seqs=PROMPTS) as rig:
            for version, steps in enumerate(arguments.steps):
                publish(rig.generation, base, version, adapter=adapters.factors_of(adapters.scaled_to(adapted, steps)))
                completions = generate(rig.generation, prompts, Sampling(NEW_TOKENS))
                responses = [completion.tokens for completion in completions]
                logprobs = torch.tensor([logprob for completion in completions for logprob in completion.logprobs])
                shares = [adapters.share_of_effect(logprobs, base, adapted, prompts, responses)]
                shares += shares_under_peft(base, adapted, prompts, responses)
                print(f"| {backend} | {steps:g} | {' | '.join(f'{share:.2f}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
