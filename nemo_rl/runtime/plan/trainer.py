"""How a model is trained: its workers, its micro-batches, its optimizer and which of its weights."""

import logging
from dataclasses import replace
from fnmatch import fnmatchcase

from nemo_rl.config.policy import ModelConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.config.training import UpdateConfig
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.errors import UserError
from nemo_rl.models.huggingface import shapes_of, skeleton
from nemo_rl.models.modalities import frozen_encoders
from nemo_rl.models.policy.interface import BACKEND_INPUTS, ModelSpec, OptimizerSpec
from nemo_rl.models.policy.layout import check_layout
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.recipe import Recipe
from nemo_rl.runtime.plan.placement import policy_shape
from nemo_rl.user_code import Custom

log = logging.getLogger("nemo_rl")

_DEFAULT_BUDGET = {"cpu": Budget(2048, ample=1024), "cuda": Budget(8192)}


def plan_shape(config: RunConfig, recipe: Recipe) -> ClusterShape:
    shape = policy_shape(config)
    policy = config.policy
    _own_backend(policy, "policy")
    spec = ModelSpec(recipe, policy.precision, layout=policy.layout)
    check_layout(replace(spec, gradient_checkpointing=bool(policy.gradient_checkpointing)), shape, "policy")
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
    spec = replace(frozen, optimizer=optimizer, gradient_checkpointing=bool(model.gradient_checkpointing))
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
