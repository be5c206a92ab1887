"""How a model is trained: its workers, its micro-batches, its optimizer and which of its weights."""

import importlib.util
import logging
from dataclasses import replace
from fnmatch import fnmatchcase

from nemo_rl.config.policy import ModelConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.config.training import UpdateConfig
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.errors import UserError
from nemo_rl.extras import how_to_install
from nemo_rl.models.experts.balancing import rate_for, router_biases
from nemo_rl.models.huggingface import shapes_of, skeleton
from nemo_rl.models.modalities import frozen_encoders, unused_towers
from nemo_rl.models.policy.interface import BACKEND_INPUTS, ModelSpec, OptimizerSpec
from nemo_rl.models.policy.layout import check_layout
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.recipe import Recipe
from nemo_rl.runtime.plan.placement import policy_shape
from nemo_rl.user_code import Custom

log = logging.getLogger("nemo_rl")

# A pass over the weights takes a CPU as long as some 32 tokens do. A GPU is idle while it waits for kernels to launch.
_DEFAULT_BUDGET = {"cpu": Budget(2048, ample=1024, overhead=32), "cuda": Budget(8192, overhead=512)}


def plan_shape(config: RunConfig, recipe: Recipe) -> ClusterShape:
    """Return the policy's devices, after checking that its backend loads and its layout fits them."""
    shape = policy_shape(config)
    policy = config.policy
    _custom_backend(policy, "policy")
    _check_optimizers(config)
    spec = ModelSpec(recipe, policy.precision, layout=policy.layout)
    check_layout(replace(spec, gradient_checkpointing=bool(policy.gradient_checkpointing)), shape, "policy")
    return shape


def describe_workers(config: RunConfig, shape: ClusterShape) -> str:
    """Describe the policy's workers for the log, with their layout if it is not the default."""
    layout = config.policy.layout
    if layout.is_default:
        return str(shape)
    sizes = [f"{name} {size}" for name, size in layout.sizes._asdict().items() if size > 1]
    return f"{shape} ({', '.join([layout.backend, *sizes])})"


def plan_budget(model: ModelConfig, samples: int | None, shape: ClusterShape) -> Budget:
    """Return the limit on a micro-batch: `samples` if that is given, and otherwise a number of tokens."""
    default = _DEFAULT_BUDGET[shape.device.type]
    if samples:
        return Budget(samples, "samples", overhead=default.overhead)
    if model.max_tokens_per_micro_batch:
        return Budget(model.max_tokens_per_micro_batch, overhead=default.overhead)
    return default


def trained_spec(frozen: ModelSpec, model: ModelConfig, updates: UpdateConfig) -> ModelSpec:
    """Turn a frozen model's spec into a trained model's, by adding the optimizer and the training options."""
    spec = replace(
        frozen,
        optimizer=_optimizer_spec(updates),
        gradient_checkpointing=bool(model.gradient_checkpointing),
        offload=model.offload,
        backend=_custom_backend(model, frozen.recipe.section),
        frozen=_frozen_patterns(model, frozen.recipe),
    )
    return replace(spec, router_bias_update_rate=_router_bias_rate(model, spec))


def _optimizer_spec(updates: UpdateConfig) -> OptimizerSpec:
    return OptimizerSpec(
        name=updates.optimizer,
        betas=updates.adam_betas,
        eps=updates.adam_eps,
        weight_decay=updates.weight_decay,
        decay_norms_and_biases=updates.decay_norms_and_biases,
        max_grad_norm=updates.max_grad_norm,
        muon_momentum=updates.muon_momentum,
        muon_nesterov=updates.muon_nesterov,
        muon_scale=updates.muon_scale,
    )


def _check_optimizers(config: RunConfig) -> None:
    """Raise a `UserError` if a model's optimizer needs a package that is missing."""
    sections: dict[str, UpdateConfig] = {config.algorithm: config.training}
    if config.algorithm == "ppo":
        sections["ppo.critic"] = config.ppo.critic
    for section, updates in sections.items():
        if updates.optimizer == "adamw_8bit" and not importlib.util.find_spec("bitsandbytes"):
            raise UserError(f"{section}.optimizer: adamw_8bit needs bitsandbytes. {how_to_install('bitsandbytes')}")


def _frozen_patterns(model: ModelConfig, recipe: Recipe) -> tuple[str, ...]:
    """Return the glob patterns of the weights that are not trained, after checking them against the model."""
    patterns = tuple(model.frozen)
    if not recipe.lora.rank:
        config = recipe.config()
        patterns += tuple(frozen_encoders(model, config))
        patterns += tuple(f"{path}.*" for path in unused_towers(config))  # or weight decay would shrink them
    if not patterns:
        return ()
    key = f"{recipe.section}.frozen"
    if recipe.lora.rank:
        log.warning("%s has no effect: only the adapter is trained, on the layers in lora.target_modules.", key)
        return ()
    names = list(shapes_of(skeleton(recipe.config())))
    matches = {pattern: [name for name in names if fnmatchcase(name, pattern)] for pattern in patterns}
    if unmatched := [pattern for pattern, matched in matches.items() if not matched]:
        log.warning("%s: no weight's name matches %s. One of the names is %s.", key, " or ".join(unmatched), names[1])
    if set(names) == set().union(*matches.values()):
        raise UserError(f"{key} matches every weight, so there is nothing to train")
    return patterns


def _router_bias_rate(model: ModelConfig, spec: ModelSpec) -> float:
    """Return the rate at which this model's router biases are updated, or 0 if none is."""
    if not model.router_bias_update_rate:
        return 0.0
    section = spec.recipe.section
    key = f"{section}.router_bias_update_rate"
    config = spec.recipe.config()
    rate = rate_for(config, model.router_bias_update_rate)
    biases = router_biases(skeleton(config))
    trained = [name for name in biases if spec.trains(name, None)]
    if not biases:
        log.warning("%s has no effect: this %s model has no router with a bias.", key, config.model_type)
    elif not rate:
        log.warning("%s has no effect: its rate for a %s model is 0.", key, config.model_type)
    elif not trained:
        log.warning("%s has no effect: %s.frozen matches every router's bias.", key, section)
    elif spec.recipe.lora.rank:
        raise UserError(
            f"{key}: a router's bias is part of the base model, which LoRA neither changes nor saves. "
            f"Set this or {section}.lora.rank to 0."
        )
    elif unusual := [name for name in trained if biases[name] is None]:
        raise UserError(
            f"{key}: {unusual[0]} cannot be updated, because it is not a buffer with an entry for each of its layer's "
            "stacked experts. Set the rate to 0."
        )
    return rate if trained else 0.0


def _custom_backend(model: ModelConfig, section: str) -> Custom | None:
    """Load the user's own training backend, if the config names one."""
    key = f"{section}.backend"
    return Custom.read(model.backend, key, model.backend_kwargs, BACKEND_INPUTS) if model.backend else None
