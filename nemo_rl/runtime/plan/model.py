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
from nemo_rl.models.forms import in_form
from nemo_rl.models.four_bit.settings import starts_in_four_bits
from nemo_rl.models.four_bit.tensors import require_bitsandbytes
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
from nemo_rl.models.lora_start import adapter_hash, check_factors, settled_lora
from nemo_rl.models.modalities import check_attention, frozen_encoders, why_no_images
from nemo_rl.models.origin import identity, loading, locate, unpinned
from nemo_rl.models.policy.probe import probe
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.remote_code import copy_code, has_own_code, trusting
from nemo_rl.models.tokenizer import (
    prepare_tokenizer,
    stop_tokens,
    tokens_without_rows,
    unlearned_tokens,
)
from nemo_rl.runtime.plan.first_models import describe_commits
from nemo_rl.runtime.plan.form import FORM_KEY, choose_form
from nemo_rl.runtime.plan.resumed import EXPERTS_KEY, lora_reaches_experts
from nemo_rl.user_code import UserCode

log = logging.getLogger("nemo_rl")

_DEFAULT_MAX_SEQ_LEN = 4096


@dataclass(frozen=True)
class ModelPlan:
    """Everything about the policy except its weights: its recipe, configs, tokenizer and length limit."""

    recipe: Recipe
    config: Any
    generation_config: Any
    template: Template
    max_seq_len: int

    def save(self, folder: Path) -> None:
        """Write the configs, the tokenizer and the processor into a checkpoint's folder."""
        target = folder / "policy" / "huggingface"
        # A Hub model's weights arrive after its config, and may have shown that its embeddings are not tied.
        if is_tied(self.config) and not is_tied(self.recipe.config()):
            set_tied(self.config, False)
        in_form(self.config, None).save_pretrained(target)  # the recipe records the form
        if has_own_code(self.config):
            copy_code(locate(self.recipe.name).architecture, target)
        if self.recipe.head == "tokens":
            self.generation_config.save_pretrained(target)
        with self.template.with_used_shims() as tokenizer:
            tokenizer.save_pretrained(target)
            if self.template.processor:
                self.template.processor.save(target, tokenizer)

    def contents(self, config: RunConfig) -> dict[str, str]:
        """Return the hashes that a resumed run must share with its checkpoint, besides its options and rows."""
        sampler = config.data.sampler
        adapters = {"adapter": config.policy.lora.init_from}
        if config.algorithm == "ppo":
            adapters["critic's adapter"] = config.ppo.critic.lora.init_from
        return {
            **{f"the initial {name}": adapter_hash(folder) if folder else "none" for name, folder in adapters.items()},
            "the chat template's hash": sha256(str(self.template.tokenizer.chat_template).encode()).hexdigest(),
            "the initial model": identity(self.recipe.name),
            FORM_KEY: str(self.recipe.form),
            EXPERTS_KEY: str(self.recipe.lora_reaches_experts),
            "the sampler's hash": UserCode.read(sampler, "data.sampler").fingerprint if sampler else "none",
        } | describe_commits()


def head_of(config: RunConfig) -> Literal["tokens", "scalar"]:
    """Return what the trained model puts out: a distribution over tokens, or a reward model's score."""
    return "scalar" if config.algorithm == "rm" else "tokens"


def plan_model(config: RunConfig) -> ModelPlan:
    """Read the policy's config and tokenizer, and check its recipe on a model without weights."""
    with trusting(config.policy.trust_remote_code):
        return _plan_model(config)


def _plan_model(config: RunConfig) -> ModelPlan:
    policy = config.policy
    head = head_of(config)
    name = pin_input(config, policy.model_name, "policy.model_name")
    base_config = load_model_config(name)
    tokenizer, new_tokens = prepare_tokenizer(policy, name)
    form = choose_form(config, base_config, tokenizer)
    base_config = in_form(base_config, form)
    if not policy.tokenizer_name:  # another model's tokenizer that is too large is refused below
        without_embeddings = tokens_without_rows(policy, tokenizer, base_config.get_text_config().vocab_size)
        new_tokens = tuple(sorted({*new_tokens, *without_embeddings}))

    lora = policy.lora if config.algorithm == "eval" else settled_lora(policy.lora, "policy")
    recipe = Recipe(
        name,
        key="policy.model_name",
        head=head,
        new_tokens=new_tokens,
        lora=lora.without(frozen_encoders(policy, base_config)),
        seed=config.seed,
        overrides=policy.hf_config_overrides,
        processor_kwargs=policy.processor_kwargs,
        form=form,
        lora_reaches_experts=lora_reaches_experts(),
    )
    model_config = check_recipe(replace(recipe, lora=LoraConfig()) if config.algorithm == "eval" else recipe)
    text_config = model_config.get_text_config()
    vocab_size = text_config.vocab_size
    base_generation = load_generation_config(name, model_config)

    template = Template(tokenizer, recipe.processor(), why_no_images(model_config))
    unlearned = unlearned_tokens(policy, template, base_generation, text_config)
    recipe = replace(recipe, unlearned_tokens=tuple(token for token in unlearned if token < vocab_size))
    if policy.tokenizer_name and len(tokenizer) > vocab_size:
        raise UserError(f"policy.tokenizer_name: it has {len(tokenizer)} tokens, and the model only {vocab_size}")
    stops = stop_tokens(config.generation.eos_token_id, template, base_generation, text_config)
    if config.generation.eos_token_id is not None and max(stops, default=0) >= vocab_size:
        raise UserError(f"generation.eos_token_id: the model has only {vocab_size} tokens")
    if head == "scalar":  # transformers scores a batch only if the model knows what it is padded with
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        text_config.pad_token_id = tokenizer.pad_token_id

    # An export stops where training did, and carries no sampling settings that training did not use.
    generation_config = type(base_generation)(
        bos_token_id=base_generation.bos_token_id, pad_token_id=tokenizer.pad_token_id, eos_token_id=sorted(stops)
    )
    return ModelPlan(recipe, model_config, generation_config, template, max_seq_len(config, text_config))


def pin_input(config: RunConfig, name: str, key: str) -> str:
    """Pin a model's name to one version of its files, and refuse a model that this run would overwrite."""
    pinned = pin_model(name, key)
    refuse_own_output(config, Path(unpinned(pinned)), name, key)
    return pinned


def refuse_own_output(config: RunConfig, model: Path, name: str, key: str) -> None:
    """Refuse a model whose folder this run would overwrite."""
    if config.algorithm == "eval":
        return
    outputs = [config.log_dir / "model", config.save_dir]
    if any(model.is_relative_to(folder.resolve()) for folder in outputs):
        raise UserError(f"{key}: {name} is where this run writes. Give this run another name or logger.log_dir.")


def check_recipe(recipe: Recipe) -> Any:
    """Try the recipe on a model without weights, and return its config."""
    config = recipe.config()
    with loading(recipe.key, recipe.name):
        model = skeleton(config)
    check_attention(config, recipe.attention, recipe.section)
    if recipe.head == "scalar" and not isinstance(getattr(model, "score", None), torch.nn.Linear):
        raise UserError(f"{recipe.key}: the classifier of {config.model_type} models is not one linear layer")
    if recipe.overrides:
        _check_overrides(recipe, model)
    if recipe.lora.rank:
        lora = Lora(recipe, model)
        if recipe.lora.init_from:
            check_factors(recipe.lora.init_from, lora.shapes, f"{recipe.section}.lora.init_from")
    if recipe.quantizes or starts_in_four_bits(recipe):
        with loading(f"{recipe.section}.lora.load_in_4bit" if recipe.quantizes else recipe.key, recipe.name):
            require_bitsandbytes()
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
    """Refuse `hf_config_overrides` that the stored weights would not fit, or whose attention cannot be used."""
    key = f"{recipe.section}.hf_config_overrides"
    original = shapes_of(skeleton(replace(recipe, overrides={}).config()))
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


def longest_context(text_config: Any) -> int | None:
    """Return the most tokens that `policy.max_seq_len` may be for this model, or None if it has no limit."""
    context = getattr(text_config, "max_position_embeddings", None)
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this length it changes the frequencies of the whole forward pass
        return rope.get("original_max_position_embeddings", context)
    return context


def max_seq_len(config: RunConfig, text_config: Any) -> int:
    """Return `policy.max_seq_len` or its default, and refuse a value that the model's context does not allow."""
    context = getattr(text_config, "max_position_embeddings", None)
    chosen = config.policy.max_seq_len
    if context and chosen and chosen > context:
        raise UserError(f"policy.max_seq_len is {chosen}, but the model's context has {context} tokens")
    context = longest_context(text_config)
    if context and chosen and chosen > context:
        raise UserError(
            f"policy.max_seq_len is {chosen}. Past {context} tokens this model's LongRoPE would make a sample's "
            "log-probs depend on its neighbours."
        )
    return chosen or min(context or _DEFAULT_MAX_SEQ_LEN, _DEFAULT_MAX_SEQ_LEN)
