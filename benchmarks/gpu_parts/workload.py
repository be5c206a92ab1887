"""The random model and rows that the parts share. Whichever part first needs a file makes it."""

import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

from gpu_parts.job import Job

QWEN_1_5B = {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
}
TINY = {
    "vocab_size": 1200,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,  # so that its log-probs depend on the context as much as the large one's
}
SPECIAL = ["<eos>", "<pad>", "<user>", "<assistant>"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)

Row = dict[str, list[dict[str, str]]]


@dataclass(frozen=True)
class Workload:
    algorithm: str
    steps: int  # of which the first is a warm-up
    rows_per_step: int
    prompt_words: tuple[int, int]  # at least and at most
    reply_words: tuple[int, int] = (0, 0)
    responses: int = 1  # to each prompt
    new_tokens: int = 0


def sft_workload(job: Job) -> Workload:
    if job.rehearse:
        return Workload("sft", steps=2, rows_per_step=4, prompt_words=(4, 12), reply_words=(8, 20))
    return Workload("sft", steps=5, rows_per_step=64, prompt_words=(64, 192), reply_words=(128, 640))


def grpo_workload(job: Job) -> Workload:
    if job.rehearse:
        return Workload("grpo", steps=2, rows_per_step=2, prompt_words=(4, 12), responses=2, new_tokens=6)
    return Workload("grpo", steps=3, rows_per_step=16, prompt_words=(64, 192), responses=8, new_tokens=256)


def long_group_workload(job: Job) -> Workload:
    """Long prompts, for micro-batches of one response each."""
    if job.rehearse:
        return Workload("grpo", steps=2, rows_per_step=2, prompt_words=(60, 70), responses=2, new_tokens=6)
    return Workload("grpo", steps=2, rows_per_step=4, prompt_words=(3000, 4000), responses=8, new_tokens=256)


def model_config(job: Job, **changes: int) -> Qwen2Config:
    sizes = (TINY if job.rehearse else QWEN_1_5B) | changes
    return Qwen2Config(**sizes, tie_word_embeddings=True, bos_token_id=None, eos_token_id=0, pad_token_id=1)


def make_rows(job: Job, workload: Workload) -> list[Row]:
    """Return the rows of all steps. Within a step they go by length, so that TRL has little to pad."""
    rng, rows = random.Random(0), []
    words = model_config(job).vocab_size - len(SPECIAL)

    def message(role: str, length: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(f"w{rng.randrange(words)}" for _ in range(length))}

    for _ in range(workload.steps):
        lengths = [
            (rng.randint(*workload.prompt_words), rng.randint(*workload.reply_words))
            for _ in range(workload.rows_per_step)
        ]
        for prompt, reply in sorted(lengths, key=sum):
            row = {"prompt": [message("user", prompt)]}
            if reply:
                row["completion"] = [message("assistant", reply)]
            rows.append(row)
    return rows


def model_folders(job: Job) -> tuple[str, str]:
    """Return the folders of the model and of its tokenizer, which beside a Qwen2 config would be read as Qwen's."""
    folder = job.scratch / "random"
    if not folder.exists():
        unfinished = Path(tempfile.mkdtemp(dir=job.scratch))
        torch.manual_seed(0)
        with torch.device(job.device):
            model = AutoModelForCausalLM.from_config(model_config(job), dtype=torch.bfloat16)
        model.cpu().save_pretrained(unfinished / "model")
        _tokenizer(model.config.vocab_size).save_pretrained(unfinished / "tokenizer")
        unfinished.rename(folder)
    return str(folder / "model"), str(folder / "tokenizer")


def load_plain_model(job: Job) -> Any:
    """Return the model as transformers runs it in fp32, for an independent result."""
    folder, _ = model_folders(job)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(job.device).eval()


def _tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Return a tokenizer with one token for each word."""
    words = [*SPECIAL, *(f"w{index}" for index in range(size - len(SPECIAL)))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>", chat_template=TEMPLATE
    )
