"""From a checkpoint to a folder that transformers and vLLM load."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from nemo_rl.checkpoint.store import find_checkpoint
from nemo_rl.errors import UserError
from nemo_rl.models.assembly import load_checkpoint, load_pretrained
from nemo_rl.models.huggingface import load_generation_config, load_model_config
from nemo_rl.models.origin import locate, pin
from nemo_rl.models.precision import DTYPES
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.tokenizer import load_tokenizer
from nemo_rl.remote import is_url


def export(checkpoint: str | Path, out: str | Path, precision: str = "fp32", *, adapter: bool = False) -> Path:
    """Write a checkpoint's model, tokenizer and chat template to `out`, which must be new or empty.

    LoRA is merged in, unless `adapter` asks for peft's format. The default is fp32 because rounding to bf16 can undo
    the small updates of RL.
    """
    if precision not in DTYPES:
        raise UserError(f"precision: choose from {', '.join(DTYPES)}, not {precision!r}")
    name, out = str(checkpoint), Path(out).expanduser()
    found = locate(pin(name, "export")).checkpoint if is_url(name) else find_checkpoint(Path(name).expanduser()).folder
    if not found:
        raise UserError(f"there is no checkpoint in {name}")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder")
    source = found / "policy"
    if adapter and not Recipe.load(source).lora.rank:
        raise UserError(f"{found} has no adapter: it was trained with policy.lora.rank=0")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
            partial = Path(scratch, "model")
            if adapter:
                _write_adapter(source, partial, out, DTYPES[precision])
            else:
                model, lora = load_checkpoint(source)
                _write_model(lora.merge() if lora else model, str(source / "huggingface"), partial, DTYPES[precision])
            partial.replace(out)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error}") from error
    return out


def _write_model(model: Any, name: str, folder: Path, dtype: torch.dtype) -> None:
    """With the tokenizer and the configs of the model called `name`."""
    load_tokenizer(name, "export").save_pretrained(folder)
    model.config = load_model_config(name)
    if model.can_generate():
        model.generation_config = load_generation_config(name, model.config)
    model.to(dtype).save_pretrained(folder)


def _write_adapter(source: Path, folder: Path, out: Path, dtype: torch.dtype) -> None:
    # With a config.json, transformers would take the folder for a whole model.
    shutil.copytree(source / "huggingface", folder, ignore=shutil.ignore_patterns(".*", "config.json"))
    recipe, (_, adapter) = Recipe.load(source), load_checkpoint(source)
    assert adapter
    base, origin = recipe.name, locate(recipe.name)
    if origin.files != base or origin.base:  # only we could load that, so the base goes along
        _write_model(load_pretrained(base, recipe.key), base, folder / "base_model", dtype)
        base = str(out.resolve() / "base_model")
    adapter.export(folder, base, dtype)
