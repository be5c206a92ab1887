"""Exporting a checkpoint and pushing it to the Hub with a model card."""

import logging
from contextlib import ExitStack
from pathlib import Path

from nemo_rl.config.masking import masked_errors
from nemo_rl.errors import RunError, UserError
from nemo_rl.models.export import Export
from nemo_rl.models.partial_folder import scratch_folder
from nemo_rl.models.publishing.card import model_card
from nemo_rl.models.publishing.lineage import lineage_of
from nemo_rl.models.publishing.privacy import public_files, secrets_of
from nemo_rl.models.publishing.repository import Repository
from nemo_rl.remote import cache_folder

log = logging.getLogger("nemo_rl")


@masked_errors()
def push_to_hub(
    checkpoint: str | Path,
    repository: str,
    precision: str = "fp32",
    *,
    adapter: bool = False,
    public: bool = False,
    out: str | Path | None = None,
) -> str:
    """Export a checkpoint, push it to the Hugging Face Hub with a model card, and return the repository's URL.

    The token is huggingface_hub's: `HF_TOKEN`, or that of `hf auth login`. The push is one commit, which replaces
    any earlier model in the repository.

    Args:
        checkpoint: A checkpoint, or a run whose newest checkpoint is meant.
        repository: `ORG/NAME`, or `NAME` in your own account. It is created if it does not exist.
        precision: "fp32", "bf16" or "fp16", as for `export`.
        adapter: Push a LoRA adapter in peft's format, not merged.
        public: Whether everyone may read the repository. One that exists must be so already.
        out: A new or empty folder in which to keep the export. By default it is written to the Hugging Face
            cache, and removed afterwards.

    Example:
        url = nemo_rl.push_to_hub("results/my-run", "my-org/my-model")
    """
    target = Repository(repository, is_public=public)
    with ExitStack() as stack:
        export = Export.find(checkpoint, out or _temporary_folder(stack), precision, adapter=adapter)
        lineage = lineage_of(export.checkpoint)
        secrets = secrets_of(lineage, target.token)
        public_files(export.checkpoint / "policy" / "huggingface", secrets)  # to refuse a secret before the long part
        target.create()

        folder = export.write()
        files, left_out = public_files(folder, secrets)
        for file, keys in left_out.items():
            log.warning("The pushed %s lacks %s, as a local path or a secret stood there.", file, ", ".join(keys))
        card = model_card(target, lineage, folder, precision)
        (folder / "README.md").write_text(card, encoding="utf-8")
        stage = lineage.stages[-1]
        try:
            target.commit(files | {"README.md": card.encode()}, f"Add step {stage.step} of {stage.method}")
        except RunError as error:
            advice = f"The export is in {folder}. To try again, leave that folder out" if out else "Try again"
            raise RunError(f"{error}\nThe run is as it was. {advice}.") from error
    return target.url


def _temporary_folder(stack: ExitStack) -> Path:
    """Return where to write an export that is not kept. It is in the cache, as /tmp is often small or in memory."""
    try:
        return stack.enter_context(scratch_folder(cache_folder("pushes"), "push")) / "model"
    except OSError as error:
        raise UserError(f"cannot write to the Hugging Face cache, so name a folder for the export: {error}") from error
