"""Choosing the fastest values that fit the GPUs, for the options that the user has left null.

The search starts from the values that take the least memory. It then tries each speed-up, the most valuable first,
and keeps it if every phase of a step still fits and the engine's cache is still large enough.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from nemo_rl.config.cluster import GIB
from nemo_rl.config.generation import USUAL_MAX_NUM_SEQS
from nemo_rl.runtime.plan.memory.engine_memory import EngineMemory
from nemo_rl.runtime.plan.memory.fitting import shortages
from nemo_rl.runtime.plan.memory.memory import Phase, phases, room
from nemo_rl.runtime.plan.memory.open_options import (
    BUCKET,
    ENGINE_OFFLOAD,
    MAX_NUM_SEQS,
    RoleKeys,
    Values,
    open_options,
    share_key,
    with_values,
)
from nemo_rl.runtime.plan.run_plan import RunPlan

# The safety margin. Weights and optimizer state are known exactly, and what comes and goes is not.
_FILL = 0.9  # of a device's room
_TRANSIENT = ("activations", "key copies", "logits", "gathered weights", "cache", "buckets")
_TRANSIENT_FACTOR = 1.25

_NUM_SEQS = (4, 8, 16, 32, 64, 128, 256, 512, 1024)  # up to vLLM's own default on the largest GPUs
_FEW_SAMPLES = 16  # with a smaller cache than for these, sampling loses more time than any speed-up gains
_USUAL_PROGRESS = 0.25  # a running response has about half its final length, which is about half the limit
# Moving AdamW's moments to the GPU and back at 20 GB/s takes as long as recomputing this many tokens at 400 TFLOP/s,
# if samples have half their full length.
_TOKENS_PER_TRANSFER = 320_000
_SLACK = 0.5 * GIB  # above the least share that the engine is thought to start with


class _Speedup(NamedTuple):
    """A faster value for one option, and the conditions for taking it."""

    key: str
    value: Any
    cache_tokens: float  # that the cache of vLLM or SGLang must still hold
    cache_loss: float | None = 0.05  # or else the part of that cache which it may take, if any
    unless: str = ""  # the key of an offload that it would slow down


def choose(plan: RunPlan) -> RunPlan:
    """Return the plan with a value for every open option. Its `chosen` lists them.

    On GPUs of unknown size they get their usual values. None of them changes what is learned.
    """
    usual = open_options(plan)
    if any(shape.gpus_per_node and home not in plan.gpus for home, shape in plan.shapes.items()):
        return with_values(plan, usual)
    if not usual:
        return plan

    lean = usual | {key: value for key, value in _leanest(plan) if key in usual}
    best = _with_share(with_values(plan, lean), usual)
    # A phase that is past its budget even so may not grow much more, but it does not hold the others back.
    limits = [max(_budget(best, phase), 1.02 * _with_margin(phase)) for phase in _on_gpus(best)]
    overflowing = len(shortages(best))
    is_modelled = _is_modelled(plan)
    for speedup in _speedups(plan):
        if speedup.key not in usual or not (is_modelled or _is_usual(speedup.value, usual[speedup.key])):
            continue
        if best.chosen.get(speedup.unless):
            continue
        faster = _with_share(with_values(best, {speedup.key: speedup.value}), usual)
        fits = all(_with_margin(phase) <= limit for phase, limit in zip(_on_gpus(faster), limits, strict=True))
        if fits and len(shortages(faster)) <= overflowing and _keeps_the_cache(best, faster, speedup):
            best = faster
    return best


def _leanest(plan: RunPlan) -> Iterator[tuple[str, Any]]:
    """Yield each option with the value that takes the least memory."""
    yield MAX_NUM_SEQS, min(_NUM_SEQS[0], _most_sequences(plan))
    yield ENGINE_OFFLOAD, True
    for keys in map(RoleKeys.of, plan.roles):
        yield keys.micro_batch, 2048
        for key in (keys.parameters, keys.optimizer, keys.activations, keys.checkpointing):
            yield key, True


def _speedups(plan: RunPlan) -> Iterator[_Speedup]:
    """Yield the speed-ups to try, the most valuable first."""
    few = _FEW_SAMPLES * plan.sample_length
    step_tokens = plan.loads[0].tokens if plan.engine else 0
    step_sequences = plan.loads[0].sequences if plan.engine else 0
    trained = [RoleKeys.of(role) for role in plan.roles if role.spec.optimizer]
    frozen = [RoleKeys.of(role) for role in plan.roles if not role.spec.optimizer]

    # These save work in every pass.
    yield from _more_sequences(plan, step_sequences)
    yield from (_Speedup(keys.activations, False, few) for keys in trained)
    yield from (_Speedup(keys.micro_batch, 4096, few) for keys in trained)
    no_recomputation = [_Speedup(keys.checkpointing, False, few, unless=keys.activations) for keys in trained]
    resident_moments = [_Speedup(keys.optimizer, False, few) for keys in trained]
    if plan.update_size * plan.sample_length > _TOKENS_PER_TRANSFER:
        yield from no_recomputation + resident_moments
    else:
        yield from resident_moments + no_recomputation
    yield from (_Speedup(keys.micro_batch, 8192, few) for keys in trained)

    # These save seconds in a step at most, so none is worth making the step's responses wait for the cache.
    yield from (_Speedup(keys.parameters, False, step_tokens) for keys in [*trained, *frozen])
    yield _Speedup(BUCKET, 1024, step_tokens)
    # Validation may have more responses than a step, and so may agents and the endpoint.
    all_sequences = max([USUAL_MAX_NUM_SEQS, *(load.sequences for load in plan.loads)])
    for speedup in _more_sequences(plan, all_sequences):
        if speedup.value > step_sequences:
            yield speedup._replace(cache_tokens=max(step_tokens, speedup.cache_tokens))
    yield _Speedup(ENGINE_OFFLOAD, False, _wanted_tokens(plan))


def _more_sequences(plan: RunPlan, wanted: int) -> Iterator[_Speedup]:
    """Raise `max_num_seqs` until it covers so many responses."""
    for fewer, count in pairwise(_NUM_SEQS):
        if fewer >= wanted or fewer >= _most_sequences(plan):
            return
        value = min(count, _most_sequences(plan))
        if count <= USUAL_MAX_NUM_SEQS:
            yield _Speedup(MAX_NUM_SEQS, value, _FEW_SAMPLES * plan.sample_length, cache_loss=0.25)
        else:  # an engine that admits more responses than its cache holds drops some, and computes them again
            yield _Speedup(MAX_NUM_SEQS, value, count * plan.sample_length * _USUAL_PROGRESS, cache_loss=None)


def _most_sequences(plan: RunPlan) -> int:
    """Return the highest `max_num_seqs` to try. vLLM refuses more sequences than a pass has tokens."""
    if plan.engine and plan.engine.backend == "vllm":
        return plan.engine.options.vllm_cfg.tokens_per_pass or _NUM_SEQS[-1]
    return _NUM_SEQS[-1]


def _wanted_tokens(plan: RunPlan) -> float:
    """Return the tokens of a cache with which no response of a step waits, and few of a validation's do."""
    if not plan.engine:
        return 0
    running = min(_NUM_SEQS[-1], max(load.sequences for load in plan.loads))
    return max(plan.loads[0].tokens, running * plan.sample_length * _USUAL_PROGRESS)


def _with_share(plan: RunPlan, usual: Values) -> RunPlan:
    """Give vLLM or SGLang the memory that the other values leave, unless the user has set its share."""
    if not plan.engine or (key := share_key(plan.engine)) not in usual:
        return plan
    engine = EngineMemory(plan)
    backend = plan.engine.backend
    awake = [phase for phase in phases(plan) if backend in phase.parts]
    spare = min(_budget(plan, phase) - _with_margin(phase) + phase.parts[backend] for phase in awake)
    if plan.engine_home == "policy" and not plan.engine.options.offload:
        # It stays beside the trainer, so what neither needs is split between them, as more margin for both.
        wanted = engine.overhead + engine.cache_for(_wanted_tokens(plan))
        spare = min(spare, (spare + wanted) / 2)
    percent = math.floor(100 * spare / engine.whole)
    if not _is_modelled(plan):
        percent = min(percent, round(100 * usual[key]))
    least = math.ceil(100 * (engine.least + _SLACK) / engine.whole)
    most = math.floor(100 * (room(plan, plan.engine_home) or 0) / engine.whole)  # vLLM wants it free at its start
    return with_values(plan, {key: max(1, min(most, max(least, percent))) / 100})


def _keeps_the_cache(before: RunPlan, after: RunPlan, speedup: _Speedup) -> bool:
    """Whether the cache holds the tokens that the speed-up asks for, or else has hardly shrunk."""
    old = EngineMemory(before)
    new = EngineMemory(after)
    if not after.engine or not new.has_a_share:
        return True
    old_cache = old.share - old.overhead
    new_cache = new.share - new.overhead
    if new_cache >= new.cache_for(speedup.cache_tokens):
        return True
    return speedup.cache_loss is not None and old_cache - new_cache <= speedup.cache_loss * abs(old_cache)


def _is_modelled(plan: RunPlan) -> bool:
    """Whether the estimate covers this run. If not, no value is faster than its usual one."""
    if engine := plan.engine:
        arguments = engine.options.vllm_cfg.engine_kwargs if engine.backend == "vllm" else {}
        if engine.custom or arguments.keys() & {"kv_cache_memory_bytes", "num_gpu_blocks_override"}:
            return False
    if any(role.spec.backend or role.spec.recipe.attention for role in plan.roles):
        return False
    return all(model_sizes.is_plain for model_sizes in plan.sizes_by_role.values())


def _is_usual(value: bool | int, usual: bool | int) -> bool:
    """Whether a value is no more demanding than the usual one."""
    return value == usual if isinstance(value, bool) else value <= usual


def _on_gpus(plan: RunPlan) -> list[Phase]:
    return [phase for phase in phases(plan) if phase.home in plan.gpus]


def _budget(plan: RunPlan, phase: Phase) -> float:
    """Return the bytes that the planner lets a phase fill."""
    return _FILL * (room(plan, phase.home) or 0)


def _with_margin(phase: Phase) -> float:
    """Return a phase's bytes, with a safety margin on the parts that are only estimated."""
    return sum(size * _TRANSIENT_FACTOR if name in _TRANSIENT else size for name, size in phase.parts.items())
