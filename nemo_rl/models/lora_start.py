"""`lora.init_from`: going on with an adapter in peft's format, in place of starting a new one."""

import hashlib
import json
import math
import re
from pathlib import Path
from typing import Any

from nemo_rl.checkpoint.shards import Weights
from nemo_rl.config.policy import LoraConfig
from nemo_rl.errors import UserError
from nemo_rl.models.model_files import adapter_tensors
from nemo_rl.models.origin import loading, sampled_bytes
from nemo_rl.models.peft_adapter import PLAIN_INITS, PREFIX

_FACTOR = re.compile(r"(.+)\.lora_[AB]\.weight")
# The settings of peft with which a layer computes more than W x + B A x at one scale.
_VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens", "layer_replication", "use_qalora")


def settled_lora(options: LoraConfig, section: str) -> LoraConfig:
    """Return the options with the rank, alpha, dropout and layers of the adapter in `init_from`, if there is one."""
    if not options.init_from:
        return options
    folder = Path(options.init_from).expanduser().absolute()
    with loading(f"{section}.lora.init_from", str(folder)):
        settings = _read_settings(folder)
        layers = set()
        for name in saved_factors(str(folder)):
            factor = _FACTOR.fullmatch(name)
            if not factor:
                raise UserError(f"only plain LoRA can be trained further, and the adapter in {folder} holds {name}")
            layers.add(factor[1])
        rank = settings["r"]
        alpha = settings["lora_alpha"]
        if settings.get("use_rslora"):  # it scales by alpha / sqrt(rank), and we by alpha / rank
            alpha *= math.sqrt(rank)
        return LoraConfig(
            init_from=str(folder),
            rank=rank,
            alpha=alpha,
            dropout=settings.get("lora_dropout") or 0.0,
            target_modules=sorted(layers),
            load_in_4bit=options.load_in_4bit,
        )


def saved_factors(folder: str) -> Weights:
    """Open an adapter's tensors under the names that a trained adapter's have."""
    return {name.removeprefix(PREFIX): tensor for name, tensor in adapter_tensors(folder).items()}


def check_factors(folder: str, shapes: dict[str, tuple[int, ...]], key: str) -> None:
    """Refuse an adapter unless it has exactly the factors among `shapes`, the tensors that are to be trained."""
    saved = {name: tuple(tensor.shape) for name, tensor in saved_factors(folder).items()}
    needed = {name: tuple(shape) for name, shape in shapes.items() if _FACTOR.fullmatch(name)}
    for name in sorted(saved.keys() | needed.keys()):
        if saved.get(name) != needed.get(name):
            raise UserError(
                f"{key}: the adapter in {folder} does not fit the model. It has {saved.get(name, 'nothing')} "
                f"for {name}, and the model needs {needed.get(name, 'nothing')}."
            )


def adapter_hash(folder: str) -> str:
    """Return a hash by which a resumed run notices that another adapter has taken this one's place."""
    path = Path(folder).expanduser()
    digest = hashlib.blake2b((path / "adapter_config.json").read_bytes(), digest_size=8)
    for file in sorted(path.glob("adapter_model.*")):
        digest.update(sampled_bytes(file))
    return digest.hexdigest()


def _read_settings(folder: Path) -> dict[str, Any]:
    """Return an adapter's config, and refuse any that is more than plain LoRA."""
    file = folder / "adapter_config.json"
    if not file.is_file():
        raise UserError(f"there is no {file}. `nemo-rl export --adapter` writes a run's adapter in that format.")
    settings = json.loads(file.read_bytes())
    if not isinstance(settings, dict) or settings.get("peft_type") != "LORA":
        raise UserError(f"{file} is not the config of a LoRA adapter")
    if not all(isinstance(settings.get(name), int | float) and settings[name] > 0 for name in ("r", "lora_alpha")):
        raise UserError(f"{file} needs an `r` and a `lora_alpha` above 0")
    variants = [name for name in _VARIANTS if settings.get(name)]
    if settings.get("init_lora_weights", True) not in PLAIN_INITS:  # the others have changed the base too
        variants.append("init_lora_weights")
    if variants:
        raise UserError(
            f"only plain LoRA can be trained further, and {file} sets {variants[0]}. "
            "Name the adapter as the model, to train a new one on top of it."
        )
    return settings
