"""All that can be settled, and refused, before a model loads."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.checkpoint.store import Checkpoint
from nemo_rl.config.generation import VllmConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.data.chat import Renderer
from nemo_rl.data.order import RowOrder
from nemo_rl.data.task import Task
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.errors import UserError
from nemo_rl.models.generation.interface import EngineSpec, Sampling
from nemo_rl.models.generation.vllm import settings as vllm
from nemo_rl.models.huggingface import can_pack, load_generation_config, load_model_config
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.tokenizer import load_tokenizer, stop_tokens

log = logging.getLogger("nemo_rl")

_DEFAULT_MAX_SEQ_LEN = 4096
_DEFAULT_BUDGET = {"cpu": Budget(2048, ample=1024), "cuda": Budget(8192)}


@dataclass(frozen=True)
class ModelFiles:
    """A model without its weights."""

    config: Any
    generation_config: Any
    tokenizer: Any

    def save(self, folder: Path) -> None:
        for part in (self.config, self.generation_config, self.tokenizer):
            part.save_pretrained(folder)


@dataclass(frozen=True)
class Plan:
    """A config with its open choices made."""

    shape: ClusterShape
    model: ModelFiles
    engine: EngineSpec
    budget: Budget
    sampling: Sampling
    val_sampling: Sampling
    renderer: Renderer
    tasks: list[Task]
    val_tasks: list[Task]
    order: RowOrder


def make_plan(config: RunConfig, tasks: list[Task], val_tasks: list[Task]) -> Plan:
    shape = _shape(config)
    model = _model_files(config)
    max_seq_len = _max_seq_len(config, model.config.get_text_config())
    renderer = Renderer(model.tokenizer, _max_prompt_length(config, max_seq_len), config.data.overlong_prompts)
    tasks = renderer.fitting(tasks, "data.dataset_name")
    val_tasks = renderer.fitting(val_tasks, "data.val_dataset_name")
    if config.grpo.val_batches:
        count = min(len(val_tasks), config.grpo.val_batches * config.grpo.num_prompts_per_step)
        val_tasks = [val_tasks[index * len(val_tasks) // count] for index in range(count)]  # from every data set

    options, val = config.generation, config.grpo.val_generation
    stops = frozenset(model.generation_config.eos_token_id)
    sampling = Sampling(options.max_new_tokens or max_seq_len, options.temperature, options.top_p, options.top_k, stops)
    val_sampling = Sampling(val.max_new_tokens or sampling.max_new_tokens, val.temperature, val.top_p, val.top_k, stops)
    engine, budget, order = _engine(config, shape, max_seq_len), _budget(config, shape), _order(config, len(tasks))
    return Plan(shape, model, engine, budget, sampling, val_sampling, renderer, tasks, val_tasks, order)


def _shape(config: RunConfig) -> ClusterShape:
    shape = ClusterShape.from_config(config.cluster)
    if (size := config.policy.dtensor_cfg.data_parallel_size) not in (None, shape.world_size):
        raise UserError(
            f"policy.dtensor_cfg.data_parallel_size is {size}, but the cluster has {shape.world_size} workers"
        )
    return shape


def _model_files(config: RunConfig) -> ModelFiles:
    name = config.policy.model_name
    model, tokenizer = load_model_config(name), load_tokenizer(config.policy)
    text, original = model.get_text_config(), load_generation_config(name, model)
    if config.policy.tokenizer_name and len(tokenizer) > text.vocab_size:
        raise UserError(f"policy.tokenizer_name: it has {len(tokenizer)} tokens, and the model only {text.vocab_size}")
    if not can_pack(model):
        log.warning(
            "Packing would not be exact for the layers of a %s model. Rows are padded and prompts are not shared in "
            "training, and the built-in engine samples a row at a time.",
            model.model_type,
        )
    stops = stop_tokens(config.generation.eos_token_id, original, text, tokenizer)
    if config.generation.eos_token_id is not None and max(stops, default=0) >= text.vocab_size:
        raise UserError(f"generation.eos_token_id: the model has only {text.vocab_size} tokens")
    # An export stops where training did, and carries no sampling settings that training did not use.
    generation = type(original)(
        bos_token_id=original.bos_token_id, pad_token_id=tokenizer.pad_token_id, eos_token_id=sorted(stops)
    )
    return ModelFiles(model, generation, tokenizer)


def _max_seq_len(config: RunConfig, model: Any) -> int:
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


def _max_prompt_length(config: RunConfig, max_seq_len: int) -> int:
    limits = {
        "generation.max_new_tokens": config.generation.max_new_tokens,
        "grpo.val_generation.max_new_tokens": config.grpo.val_generation.max_new_tokens,
        "data.max_prompt_length": config.data.max_prompt_length,
    }
    for key, limit in limits.items():
        if limit and limit >= max_seq_len:
            raise UserError(f"{key} ({limit}) must be below policy.max_seq_len ({max_seq_len}): prompt plus response")
    return config.data.max_prompt_length or max_seq_len - (config.generation.max_new_tokens or 1)


def _engine(config: RunConfig, shape: ClusterShape, max_seq_len: int) -> EngineSpec:
    options = config.generation
    on_gpu_with_vllm = shape.device.type == "cuda" and vllm.installed_version()
    if options.backend == "vllm" or (options.backend == "auto" and on_gpu_with_vllm):
        vllm.check(options.vllm_cfg, shape.device)
        return EngineSpec("vllm", config.policy.model_name, config.policy.precision, max_seq_len, options)
    if options.vllm_cfg != VllmConfig():
        log.warning("generation.vllm_cfg has no effect: the engine is builtin.")
    return EngineSpec("builtin", config.policy.model_name, config.policy.precision, max_seq_len, options)


def _budget(config: RunConfig, shape: ClusterShape) -> Budget:
    if config.grpo.micro_batch_size:
        return Budget(config.grpo.micro_batch_size, "samples")
    if config.policy.max_tokens_per_micro_batch:
        return Budget(config.policy.max_tokens_per_micro_batch)
    return _DEFAULT_BUDGET[shape.device.type]


def _order(config: RunConfig, rows: int) -> RowOrder:
    data, per_step = config.data, config.grpo.num_prompts_per_step
    if rows < per_step:
        shortage = f"grpo.num_prompts_per_step is {per_step}, and the data has only {rows} rows"
        if data.drop_last:
            raise UserError(f"{shortage}, which data.drop_last leaves out")
        log.warning("%s. Each step takes them all.", shortage)
    seed = config.seed if data.dataset_cfg.seed is None else data.dataset_cfg.seed
    return RowOrder(rows, per_step, seed=seed, shuffle=data.shuffle, drop_last=data.drop_last)


def update_size(config: RunConfig, workers: int, resumed: Checkpoint | None) -> int:
    """Samples per update. Without `global_batch_size` a resumed run keeps its own, whatever the layout is now."""
    grpo = config.grpo
    derived = (grpo.micro_batch_size or 0) * (grpo.gradient_accumulation_steps or 0) * workers
    if grpo.global_batch_size:
        if grpo.gradient_accumulation_steps and derived != grpo.global_batch_size:
            log.warning("grpo.gradient_accumulation_steps has no effect: grpo.global_batch_size decides.")
        return grpo.global_batch_size
    size = derived or grpo.samples_per_step
    origin = f"micro_batch_size x gradient_accumulation_steps x {workers} workers"
    names = ("global_batch_size", "num_prompts_per_step", "num_generations_per_prompt")
    if resumed and all(resumed.state["description"][f"grpo.{name}"] == getattr(grpo, name) for name in names):
        size, origin = resumed.state["update_size"], "as in the checkpoint"
    if grpo.samples_per_step % size:
        raise UserError(
            f"grpo.global_batch_size ({size}: {origin}) must divide a step's {grpo.samples_per_step} samples"
        )
    if derived or size != grpo.samples_per_step:
        log.warning("grpo.global_batch_size is %d: %s.", size, origin)
    return size
