"""How a role's model is made from a pretrained one."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from nemo_rl.config.policy import LoraConfig
from nemo_rl.data.processing import Processor
from nemo_rl.errors import UserError
from nemo_rl.models.huggingface import can_pack, is_classifier, load_model_config, make_classifier
from nemo_rl.models.names import relocated, to_store
from nemo_rl.models.origin import loading, unpinned
from nemo_rl.models.overrides import apply_overrides
from nemo_rl.models.tokenizer import load_processor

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

    @property
    def label(self) -> str:
        """The model's name in a message."""
        return unpinned(self.name)

    @property
    def attention(self) -> str | None:
        """One of transformers' own implementations, if the user has asked for it."""
        return self.overrides.get("attn_implementation")

    def processor(self) -> Processor | None:
        return load_processor(self.name, self.key, self.processor_kwargs)

    def packs(self) -> bool:
        """Whether samples run in one row, through our attention."""
        return not self.attention and can_pack(self.config())

    @property
    def section(self) -> str:
        return self.key.removesuffix(".model_name")

    def config(self) -> Any:
        """The transformers config of the model that this makes."""
        config = apply_overrides(load_model_config(self.name, self.key), self.overrides, self.section)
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
        saved = json.loads((folder / _FILE).read_bytes())
        tokens = {name: tuple(saved[name]) for name in ("new_tokens", "unlearned_tokens")}
        return cls(**saved | tokens | {"name": relocated(saved["name"], folder), "lora": LoraConfig(**saved["lora"])})
