"""What every algorithm settles, and can refuse, before a model loads."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

import torch

from nemo_rl.algorithms.placement import policy_shape
from nemo_rl.checkpoint.store import Checkpoint
from nemo_rl.config.policy import LoraConfig, ModelConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.config.training import UpdateConfig
from nemo_rl.data.order import Order, RowOrder, SamplerOrder
from nemo_rl.data.template import Template
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.errors import UserError
from nemo_rl.models.huggingface import can_pack, load_generation_config, load_model_config, shapes_of, skeleton
from nemo_rl.models.lora import Lora
from nemo_rl.models.modalities import frozen_encoders, warn_of_idle_options
from nemo_rl.models.origin import identity, locate, pin
from nemo_rl.models.policy.interface import BACKEND_INPUTS, ModelSpec, OptimizerSpec
from nemo_rl.models.policy.layout import check_layout
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.policy.probe import probe
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.tokenizer import load_processor, prepare_tokenizer, stop_tokens, unlearned_tokens
from nemo_rl.user_code import Custom, UserCode

log = logging.getLogger("nemo_rl")

DEFAULT_BATCH_SIZE = 32  # without sampling
_DEFAULT_MAX_SEQ_LEN = 4096
_DEFAULT_BUDGET = {"cpu": Budget(2048, ample=1024), "cuda": Budget(8192)}


@dataclass(frozen=True)
class ModelPlan:
    """The policy without its weights."""

    recipe: Recipe
    config: Any
    generation_config: Any
    template: Template
    max_seq_len: int

    def save(self, folder: Path) -> None:
        for part in (self.config, self.template.tokenizer, *[self.generation_config] * (self.recipe.head == "tokens")):
            part.save_pretrained(folder / "policy" / "huggingface")
        if self.template.processor:
            self.template.processor.save(folder / "policy" / "huggingface", self.template.tokenizer)

    def contents(self, config: RunConfig) -> dict[str, str]:
        """What a resumed run must share with its checkpoint, beside its options and rows."""
        sampler = config.data.sampler
        return {
            "the chat template's hash": sha256(str(self.template.tokenizer.chat_template).encode()).hexdigest(),
            "the initial model": identity(self.recipe.name),
            "the sampler's hash": UserCode.read(sampler, "data.sampler").fingerprint if sampler else "none",
        }


def plan_model(config: RunConfig, head: Literal["tokens", "scalar"] = "tokens") -> ModelPlan:
    name = pin_input(config, config.policy.model_name, "policy.model_name")
    policy, own = config.policy, load_model_config(name)
    processor = load_processor(name, "policy.model_name", policy.processor_kwargs)
    tokenizer, new_tokens = prepare_tokenizer(policy, name, processor)
    lora = policy.lora.without(frozen_encoders(policy, own))
    recipe = Recipe(name, "policy.model_name", head, new_tokens, lora, config.seed)
    recipe = replace(recipe, overrides=policy.hf_config_overrides, processor_kwargs=policy.processor_kwargs)
    warn_of_idle_options(config, own)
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
    pinned = pin(name, key)
    records = [config.log_dir / "model", config.save_dir]
    if config.algorithm != "eval" and any(Path(pinned).is_relative_to(folder.resolve()) for folder in records):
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
    if recipe.lora.rank and locate(recipe.name).checkpoint:
        log.warning("Keep %s: this run's checkpoints hold only an adapter for it.", recipe.name)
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


def plan_shape(config: RunConfig, recipe: Recipe) -> ClusterShape:
    shape = policy_shape(config)
    policy = config.policy
    _own_backend(policy, "policy")
    spec = ModelSpec(recipe, policy.precision, layout=policy.layout)
    check_layout(replace(spec, gradient_checkpointing=policy.gradient_checkpointing), shape, "policy")
    return shape


def describe_workers(config: RunConfig, shape: ClusterShape) -> str:
    layout = config.policy.layout
    sizes = [f"{name} {size}" for name, size in layout.sizes._asdict().items() if size > 1]
    split = f" ({', '.join([layout.backend, *sizes])})" if not layout.is_default else ""
    return f"{shape}{split}"


def plan_budget(model: ModelConfig, samples: int | None, shape: ClusterShape) -> Budget:
    if samples:
        return Budget(samples, "samples")
    if model.max_tokens_per_micro_batch:
        return Budget(model.max_tokens_per_micro_batch)
    return _DEFAULT_BUDGET[shape.device.type]


def trained_spec(frozen: ModelSpec, model: ModelConfig, updates: UpdateConfig) -> ModelSpec:
    optimizer = OptimizerSpec(updates.adam_betas, updates.adam_eps, updates.weight_decay, updates.max_grad_norm)
    spec = replace(frozen, optimizer=optimizer, gradient_checkpointing=model.gradient_checkpointing)
    return replace(
        spec,
        offload=model.offload,
        backend=_own_backend(model, frozen.recipe.section),
        frozen=_frozen(model, frozen.recipe),
    )


def _frozen(model: ModelConfig, recipe: Recipe) -> tuple[str, ...]:
    patterns = (*model.frozen, *(() if recipe.lora.rank else frozen_encoders(model, recipe.config())))
    if not patterns:
        return ()
    key = f"{recipe.section}.frozen"
    if recipe.lora.rank:
        log.warning("%s has no effect: only the adapter is trained, on the layers in lora.target_modules.", key)
        return ()
    names = list(shapes_of(skeleton(recipe.config())))
    matches = {pattern: [name for name in names if fnmatchcase(name, pattern)] for pattern in patterns}
    if idle := [pattern for pattern, own in matches.items() if not own]:
        log.warning("%s: no weight's name matches %s. One of the names is %s.", key, " or ".join(idle), names[1])
    if set(names) == set().union(*matches.values()):
        raise UserError(f"{key} matches every weight, so there is nothing to train")
    return patterns


def _own_backend(model: ModelConfig, section: str) -> Custom | None:
    key = f"{section}.backend"
    return Custom.read(model.backend, key, model.backend_kwargs, BACKEND_INPUTS) if model.backend else None


def plan_order(config: RunConfig, records: Sequence[Any], per_step: int, key: str) -> Order:
    data = config.data
    if data.sampler:
        return SamplerOrder(records, per_step, data, config.data_seed)
    if len(records) < per_step:
        shortage = f"{config.algorithm}.{key} is {per_step}, and the data has only {len(records)} rows"
        if data.drop_last:
            raise UserError(f"{shortage}, which data.drop_last leaves out")
        log.warning("%s. Each step takes them all.", shortage)
    return RowOrder(len(records), per_step, seed=config.data_seed, shuffle=data.shuffle, drop_last=data.drop_last)


def validation_rows(config: RunConfig, rows: int, per_step: int) -> list[int]:
    """The rows that `val_batches` leaves, evenly spaced so that they come from every data set."""
    count = min(rows, (config.training.val_batches or rows) * per_step)
    return [index * rows // count for index in range(count)]


def check_updates(config: RunConfig, size: int) -> None:
    if (samples := config.rl.samples_per_step) % size:
        raise UserError(f"{config.algorithm}.global_batch_size ({size}) must divide a step's {samples} samples")


def derived_size(config: RunConfig, workers: int) -> int:
    """What `gradient_accumulation_steps` makes of an update, or 0 without it."""
    options, replicas = config.training, workers // config.policy.layout.sizes.per_replica
    return (options.micro_batch_size or 0) * (options.gradient_accumulation_steps or 0) * replicas


def update_size(config: RunConfig, default: int, workers: int, resumed: Checkpoint | None) -> int:
    """Samples per update. Without `global_batch_size` a resumed run keeps its own, whatever the layout is now."""
    options, section = config.training, config.algorithm
    replicas, derived = workers // config.policy.layout.sizes.per_replica, derived_size(config, workers)
    if options.global_batch_size:
        if options.gradient_accumulation_steps and derived != options.global_batch_size:
            log.warning(f"{section}.gradient_accumulation_steps has no effect: {section}.global_batch_size decides.")
        return options.global_batch_size
    size, origin = derived or default, f"micro_batch_size x gradient_accumulation_steps x {replicas} replicas"
    names = ("global_batch_size", "num_prompts_per_step", "num_generations_per_prompt")
    if resumed and all(resumed.state["description"].get(f"{section}.{n}") == getattr(options, n, None) for n in names):
        size, origin = resumed.state["update_size"], "as in the checkpoint"
    if derived or size != default:
        log.warning("%s.global_batch_size is %d: %s.", section, size, origin)
    return size
