"""From a checkpoint to a folder that transformers and vLLM load."""

import shutil
import tempfile
from pathlib import Path

from transformers import GenerationConfig

from nemo_rl.checkpoint.store import find_checkpoint
from nemo_rl.checkpoint.tensors import load_tensors
from nemo_rl.errors import UserError
from nemo_rl.models.huggingface import blank_model, load_model_config, named_weights
from nemo_rl.models.precision import DTYPES


def export(checkpoint: str | Path, out: str | Path, precision: str = "fp32") -> Path:
    """Write a checkpoint's policy, tokenizer and chat template to `out`, which must be new or empty.

    The default is fp32 because rounding to bf16 can undo the small updates of RL.
    """
    if precision not in DTYPES:
        raise UserError(f"precision: choose from {', '.join(DTYPES)}, not {precision!r}")
    source, out = find_checkpoint(Path(checkpoint).expanduser()).folder / "policy", Path(out).expanduser()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder")
    model = blank_model(load_model_config(str(source / "huggingface")), DTYPES[precision], "cpu")
    model.generation_config = GenerationConfig.from_pretrained(source / "huggingface")
    load_tensors(named_weights(model), source / "weights")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
            partial = shutil.copytree(source / "huggingface", Path(scratch) / "model")
            model.save_pretrained(partial)
            partial.replace(out)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error}") from error
    return out
