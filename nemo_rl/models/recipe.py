"""How a role's model is made from a pretrained one."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from nemo_rl.config.policy import LoraConfig
from nemo_rl.data.processing import Processor
from nemo_rl.errors import UserError
from nemo_rl.models.forms import Form, in_form, is_vision_model
from nemo_rl.models.huggingface import can_pack, is_classifier, load_model_config, make_classifier
from nemo_rl.models.names import relocated, to_store
from nemo_rl.models.origin import loading, locate, unpinned
from nemo_rl.models.overrides import apply_overrides
from nemo_rl.models.remote_code import is_trusted, trusting
from nemo_rl.models.tokenizer import PROCESSOR_FILES, load_processor, load_tokenizer

_FILE = "recipe.json"


@dataclass(frozen=True)
class Recipe:
    name: str  # pinned
    key: str = "policy.model_name"  # for messages
    head: Literal["tokens", "scalar"] = "tokens"
    new_tokens: tuple[int, ...] = ()
    lora: LoraConfig = field(default_factory=LoraConfig)
    seed: int = 0
    unlearned_tokens: tuple[int, ...] = ()  # whose rows an adapter trains, as it does those of new tokens
    overrides: dict[str, Any] = field(default_factory=dict)  # of the model's config
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    form: Form | None = None  # of a multimodal model; None is its family's usual one
    lora_reaches_experts: bool = True  # false for an adapter whose checkpoints were begun without them
    trust_remote_code: bool = field(default_factory=is_trusted)
    keeps_4bit: bool = False  # whether weights that are in 4 bits already stay so in memory

    @property
    def quantizes(self) -> bool:
        """Whether the model is quantised as it loads, unless it is in 4 bits already."""
        return bool(self.lora.rank) and self.lora.load_in_4bit

    @property
    def holds_4bit(self) -> bool:
        """Whether the trainer and the built-in engine hold the model's linear layers in 4 bits."""
        return self.quantizes or self.keeps_4bit

    @property
    def label(self) -> str:
        """The model's name in a message."""
        return unpinned(self.name)

    @property
    def attention(self) -> str | None:
        """One of transformers' own implementations, if the user has asked for it."""
        return self.overrides.get("attn_implementation")

    def processor(self) -> Processor | None:
        """Load the model's processor, if it is given images."""
        if not is_vision_model(self.config()):
            return None
        with trusting(self.trust_remote_code), loading(self.key, self.name):
            return load_processor(processor_folder(self.name), self.processor_kwargs)

    def tokenizer(self) -> Any:
        """Load the model's own tokenizer, without what the run adds to it."""
        with trusting(self.trust_remote_code):
            return load_tokenizer(self.name, self.key)

    def packs(self) -> bool:
        """Whether samples run in one row, through our attention."""
        return not self.attention and can_pack(self.config())

    @property
    def section(self) -> str:
        return self.key.removesuffix(".model_name")

    def config(self) -> Any:
        """The transformers config of the model that this makes."""
        with trusting(self.trust_remote_code):
            config = in_form(load_model_config(self.name, self.key), self.form)
        config = apply_overrides(config, self.overrides, self.section)
        if is_classifier(config) and self.head == "tokens":
            raise UserError(f"{self.key}: {self.label} is a classifier or a reward model, which cannot write text")
        if is_classifier(config) and config.num_labels != 1:
            raise UserError(f"{self.key}: {self.label} gives {config.num_labels} scores, and a reward is one")
        text = config.get_text_config()
        own_size = text.vocab_size
        text.vocab_size = max([own_size, *(token + 1 for token in self.new_tokens)])
        has_more_embeddings = bool(getattr(text, "hidden_size_per_layer_input", 0))
        if has_more_embeddings and text.vocab_size > own_size and text.vocab_size_per_layer_input == own_size:
            raise UserError(f"{self.key}: no tokens can be added to a model with an embedding for each layer")
        with loading(self.key, self.name):
            return make_classifier(config) if self.head == "scalar" else config

    def save(self, folder: Path) -> None:
        saved = asdict(self) | {"name": to_store(self.name), "lora": self.lora.model_dump()}
        (folder / _FILE).write_text(json.dumps(saved), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "Recipe":
        """Read the recipe in a role's folder. A checkpoint cannot give its own code the permission to run."""
        if_absent = {"form": "auto_class", "lora_reaches_experts": False}
        saved = if_absent | json.loads((folder / _FILE).read_bytes()) | {"trust_remote_code": is_trusted()}
        tokens = {name: tuple(saved[name]) for name in ("new_tokens", "unlearned_tokens")}
        return cls(**saved | tokens | {"name": relocated(saved["name"], folder), "lora": LoraConfig(**saved["lora"])})


def was_trusted(folder: Path) -> bool:
    """Return whether the run that wrote a role's folder had `policy.trust_remote_code`."""
    return json.loads((folder / _FILE).read_bytes()).get("trust_remote_code", False)


def processor_folder(name: str) -> str:
    """Return the folder with a multimodal model's processor. An adapter or a stage on text leaves it in its base."""
    origin = locate(name)
    if any(origin.has(file) for file in PROCESSOR_FILES):
        return origin.files
    if origin.checkpoint:
        return processor_folder(Recipe.load(origin.checkpoint / "policy").name)
    return processor_folder(origin.base) if origin.base else origin.files
