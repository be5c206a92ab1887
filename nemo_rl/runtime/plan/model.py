"""The policy's config, tokenizer and recipe, checked without its weights."""

import logging
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

import torch

from nemo_rl.config.policy import LoraConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.data.template import Template
from nemo_rl.errors import UserError
from nemo_rl.models.copies import pin_model
from nemo_rl.models.huggingface import (
    can_pack,
    is_tied,
    load_generation_config,
    load_model_config,
    set_tied,
    shapes_of,
    skeleton,
)
from nemo_rl.models.lora import Lora
from nemo_rl.models.modalities import frozen_encoders
from nemo_rl.models.origin import identity, unpinned
from nemo_rl.models.policy.probe import probe
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.tokenizer import (
    load_processor,
    prepare_tokenizer,
    stop_tokens,
    tokens_without_rows,
    unlearned_tokens,
)
from nemo_rl.runtime.plan.first_models import describe_commits
from nemo_rl.user_code import UserCode

log = logging.getLogger("nemo_rl")

_DEFAULT_MAX_SEQ_LEN = 4096


@dataclass(frozen=True)
class ModelPlan:
    """The policy without its weights."""

    recipe: Recipe
    config: Any
    generation_config: Any
    template: Template
    max_seq_len: int

    def save(self, folder: Path) -> None:
        target = folder / "policy" / "huggingface"
        if is_tied(self.config) and not is_tied(self.recipe.config()):  # as a Hub model's weights have since shown
            set_tied(self.config, False)
        self.config.save_pretrained(target)
        if self.recipe.head == "tokens":
            self.generation_config.save_pretrained(target)
        with self.template.with_used_shims() as tokenizer:
            tokenizer.save_pretrained(target)
            if self.template.processor:
                self.template.processor.save(target, tokenizer)

    def contents(self, config: RunConfig) -> dict[str, str]:
        """What a resumed run must share with its checkpoint, beside its options and rows."""
        sampler = config.data.sampler
        return {
            "the chat template's hash": sha256(str(self.template.tokenizer.chat_template).encode()).hexdigest(),
            "the initial model": identity(self.recipe.name),
            "the sampler's hash": UserCode.read(sampler, "data.sampler").fingerprint if sampler else "none",
        } | describe_commits()


def head_of(config: RunConfig) -> Literal["tokens", "scalar"]:
    """Return what the trained model puts out: a distribution over tokens, or a reward model's score."""
    return "scalar" if config.algorithm == "rm" else "tokens"


def plan_model(config: RunConfig) -> ModelPlan:
    """Read the policy's config and tokenizer, and check its recipe on a model without weights."""
    head = head_of(config)
    name = pin_input(config, config.policy.model_name, "policy.model_name")
    policy, own = config.policy, load_model_config(name)
    processor = load_processor(name, "policy.model_name", policy.processor_kwargs)
    tokenizer, new_tokens = prepare_tokenizer(policy, name, processor)
    if not policy.tokenizer_name:  # another model's tokenizer that is too large is refused below
        rowless = tokens_without_rows(policy, tokenizer, own.get_text_config().vocab_size)
        new_tokens = tuple(sorted({*new_tokens, *rowless}))
    lora = policy.lora.without(frozen_encoders(policy, own))
    recipe = Recipe(name, "policy.model_name", head, new_tokens, lora, config.seed)
    recipe = replace(recipe, overrides=policy.hf_config_overrides, processor_kwargs=policy.processor_kwargs)
    model = check_recipe(replace(recipe, lora=LoraConfig()) if config.algorithm == "eval" else recipe)
    text, original = model.get_text_config(), load_generation_config(name, model)
    template = Template(tokenizer, processor)
    unlearned = unlearned_tokens(config.policy, template, original, text)
    recipe = replace(recipe, unlearned_tokens=tuple(token for token in unlearned if token < text.vocab_size))
    if config.policy.tokenizer_name and len(tokenizer) > text.vocab_size:
        raise UserError(f"policy.tokenizer_name: it has {len(tokenizer)} tokens, and the model only {text.vocab_size}")
    stops = stop_tokens(config.generation.eos_token_id, template, original, text)
    if config.generation.eos_token_id is not None and max(stops, default=0) >= text.vocab_size:
        raise UserError(f"generation.eos_token_id: the model has only {text.vocab_size} tokens")
    if head == "scalar":  # transformers scores a batch only if the model knows what it is padded with
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        text.pad_token_id = tokenizer.pad_token_id
    # An export stops where training did, and carries no sampling settings that training did not use.
    generation = type(original)(
        bos_token_id=original.bos_token_id, pad_token_id=tokenizer.pad_token_id, eos_token_id=sorted(stops)
    )
    return ModelPlan(recipe, model, generation, template, max_seq_len(config, text))


def pin_input(config: RunConfig, name: str, key: str) -> str:
    pinned = pin_model(name, key)
    records = [config.log_dir / "model", config.save_dir]
    if config.algorithm != "eval" and any(Path(unpinned(pinned)).is_relative_to(own.resolve()) for own in records):
        raise UserError(f"{key}: {name} is where this run writes. Give this run another name or logger.log_dir.")
    return pinned


def check_recipe(recipe: Recipe) -> Any:
    """Try the recipe on a model without weights, and return its config."""
    config = recipe.config()
    model = skeleton(config)
    if recipe.head == "scalar" and not isinstance(getattr(model, "score", None), torch.nn.Linear):
        raise UserError(f"{recipe.key}: the classifier of {config.model_type} models is not one linear layer")
    if recipe.overrides:
        _check_overrides(recipe, model)
    if recipe.lora.rank:
        Lora(recipe, model)
    probe(recipe)
    if recipe.lora.rank and recipe.lora.dropout:
        log.warning("With %s.lora.dropout, the result depends on the layout.", recipe.section)
    if not can_pack(config):
        log.warning(
            "Packing would not be exact for the layers of a %s model. Rows are padded and prompts are not shared in "
            "training, and the built-in engine samples a row at a time.",
            config.model_type,
        )
    return config


def _check_overrides(recipe: Recipe, model: Any) -> None:
    key, original = f"{recipe.section}.hf_config_overrides", shapes_of(skeleton(replace(recipe, overrides={}).config()))
    shapes = shapes_of(model)
    if changed := [name for name in shapes if original.get(name) != shapes[name]]:
        raise UserError(f"{key}: with these, the model's files have no weights that fit {changed[0]}")
    if lost := [name for name in original if name not in shapes]:
        raise UserError(f"{key}: with these, the model would lose its {lost[0]}")
    if recipe.attention:
        try:
            model.set_attn_implementation(recipe.attention)
        except (ImportError, ValueError) as error:
            raise UserError(f"{key}.attn_implementation: {error}") from error
        log.warning("With %s.attn_implementation, rows are padded and prompts are not shared in training.", key)


def max_seq_len(config: RunConfig, model: Any) -> int:
    context, chosen = getattr(model, "max_position_embeddings", None), config.policy.max_seq_len
    if context and chosen and chosen > context:
        raise UserError(f"policy.max_seq_len is {chosen}, but the model's context has {context} tokens")
    rope = getattr(model, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this length it changes the frequencies of the whole forward pass
        context = rope.get("original_max_position_embeddings", context)
        if context and chosen and chosen > context:
            raise UserError(
                f"policy.max_seq_len is {chosen}. Past {context} tokens this model's LongRoPE would make a sample's "
                "log-probs depend on its neighbours."
            )
    return chosen or min(context or _DEFAULT_MAX_SEQ_LEN, _DEFAULT_MAX_SEQ_LEN)
