"""Exporting a checkpoint to a folder that transformers and vLLM load."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError

from nemo_rl.checkpoint.store import find_checkpoint
from nemo_rl.config.masking import masked_errors
from nemo_rl.errors import UserError
from nemo_rl.models.export_adapter import write_adapter
from nemo_rl.models.export_model import write_model
from nemo_rl.models.origin import locate, pin
from nemo_rl.models.partial_folder import partial_folder
from nemo_rl.models.precision import DTYPES
from nemo_rl.models.recipe import Recipe, was_trusted
from nemo_rl.models.remote_code import trusting
from nemo_rl.models.weights import open_role
from nemo_rl.remote import is_url

FILE_BYTES = 1 << 30  # the size limit of each file of weights, unless a single layer is larger


@masked_errors()
def export(checkpoint: str | Path, out: str | Path, precision: str = "fp32", *, adapter: bool = False) -> Path:
    """Write a checkpoint's model, tokenizer and chat template to `out`, which must be new or empty.

    LoRA is merged in, unless `adapter` asks for peft's format. The default is fp32 because rounding to bf16 can undo
    the small updates of RL. A model's own code runs if the checkpoint is a local one of a run that trusted it.
    """
    return Export.find(checkpoint, out, precision, adapter=adapter).write()


@dataclass(frozen=True)
class Export:
    """An export whose checkpoint has been found and whose options have been checked, so that only writing is left."""

    checkpoint: Path
    out: Path
    precision: str
    adapter: bool
    is_trusted: bool  # whether a model's own code may run

    @classmethod
    def find(cls, checkpoint: str | Path, out: str | Path, precision: str, *, adapter: bool) -> "Export":
        """Take the arguments of `export`, and raise UserError if they have a mistake."""
        if precision not in DTYPES:
            raise UserError(f"precision: choose from {', '.join(DTYPES)}, not {precision!r}")
        out = Path(out).expanduser()
        found = _find(str(checkpoint))
        if out.exists() and (out.is_file() or any(out.iterdir())):
            raise UserError(f"{out} exists and is not an empty folder")
        if adapter and not Recipe.load(found / "policy").lora.rank:
            raise UserError(f"{found} has no adapter: it was trained with policy.lora.rank=0")
        is_trusted = was_trusted(found / "policy") and not is_url(str(checkpoint))
        return cls(found, out, precision, adapter, is_trusted)

    def write(self) -> Path:
        """Write the folder, and return it."""
        source = self.checkpoint / "policy"
        out = self.out
        dtype = DTYPES[self.precision]
        try:
            with trusting(self.is_trusted), partial_folder(out) as folder:
                weights, lora = open_role(source)
                if lora and self.adapter:
                    write_adapter(source, weights, lora, folder, final_folder=out, dtype=dtype, file_bytes=FILE_BYTES)
                elif lora:
                    write_model(source, lora.freeze(weights), folder, dtype, FILE_BYTES)
                else:
                    write_model(source, weights, folder, dtype, FILE_BYTES)
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot write {out}: {error}") from error
        return out


def _find(name: str) -> Path:
    """Return the folder of the checkpoint that a path or a URL names. A remote one is downloaded."""
    if not is_url(name):
        return find_checkpoint(Path(name).expanduser()).folder
    folder = locate(pin(name, "export")).checkpoint
    if not folder:
        raise UserError(f"there is no checkpoint in {name}")
    return folder
