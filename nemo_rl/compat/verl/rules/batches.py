"""The sizes of a step, an update, a micro-batch and a sample, and how far the sampler runs ahead."""

from typing import Any

from nemo_rl.compat.model_family import is_known_to_be_dense
from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import Values
from nemo_rl.compat.verl.rules.programs import ACTOR, ROLLOUT, is_fully_async, model_of

# The estimators whose advantage is one number for a response, and depends on its group's rewards alone.
WITHIN_GROUPS = ("grpo", "grpo_vectorized", "grpo_passk", "rloo", "rloo_vectorized")


def batches_per_sync(view: View) -> int:
    """Return how many of verl's training batches make one step here, which lasts from one weight sync to the next."""
    return view["async_training.trigger_parameter_sync_step"] if is_fully_async(view) else 1


def _prompts_per_step(view: View) -> int:
    if not is_fully_async(view):
        return view["data.train_batch_size"]
    return view[f"{ACTOR}.ppo_mini_batch_size"] * view["async_training.require_batches"] * batches_per_sync(view)


def is_one_update(view: View) -> bool:
    """Return whether a pass over a step's samples is a single update."""
    return bool(view[f"{ACTOR}.ppo_mini_batch_size"] == _prompts_per_step(view))


def replay_mode(mode: str, view: View) -> Any:
    """Translate which routes are replayed: the sampler's in R3, and in R2 those of the old log-probs' pass."""
    if mode not in ("R2", "R3", "disabled"):
        raise Unsupported(f"{mode!r:.60} is none of R2, R3, disabled")
    if view.row.role == "critic" or view.algorithm == "sft":
        raise NoEffect("in verl too, only the actor replays routes")
    if mode != "R2":
        return True if mode == "R3" else {}
    if is_known_to_be_dense(str(model_of(view))):
        raise NoEffect("the model has no experts")
    if is_one_update(view) and view[f"{ACTOR}.ppo_epochs"] == 1:  # whose own pass gives the old log-probs
        return False
    raise Unsupported("R2 keeps the old policy's routes over a step's updates. Only the sampler's are replayed: use R3")


def prompts(count: int, view: View) -> Values:
    return {"ALGO.num_prompts_per_step": _prompts_per_step(view), "data.drop_last": True}


def rows(count: int, view: View) -> Values:
    return {"sft.global_batch_size": count, "data.drop_last": True}


def _role_value(name: str, view: View) -> Any:
    """Return an option of the row's role. The critic takes the actor's value for what it does not set."""
    return view[f".{name}"] if view.has(f".{name}") else view[f"{ACTOR}.{name}"]


def samples(count: int, view: View) -> int:
    """Translate the size of an update, which verl counts in prompts and we count in samples."""
    return _role_value("ppo_mini_batch_size", view) * view[f"{ROLLOUT}.n"]


def epochs(count: int, view: View) -> int:
    return _role_value("ppo_epochs", view)


def token_budget(tokens: int, view: View) -> int:
    if not _role_value("use_dynamic_bsz", view):
        raise NoEffect("use_dynamic_bsz is off")
    return tokens


def micro_batch(count: int, view: View) -> int:
    if _role_value("use_dynamic_bsz", view):
        raise NoEffect("use_dynamic_bsz is on")
    if not view.key.endswith("per_gpu"):
        nodes = view["trainer.nnodes"] or 1
        gpus = nodes * view["trainer.n_gpus_per_node"]
        count = max(1, count // gpus)
    update = samples(0, view)
    # Ours must divide the update. A smaller micro-batch gives the same result.
    return next(size for size in range(min(count, update), 0, -1) if update % size == 0)


def shuffle(is_on: bool, view: View) -> Any:
    """Translate shuffling between updates, which is left at our default if a step is a single update."""
    return {} if is_one_update(view) and view.algorithm != "ppo" else is_on


def as_the_actor(value: Any, view: View) -> Values:
    """Refuse an option of the critic that differs from the actor's."""
    if value != view[f"{ACTOR}.{view.key.removeprefix('critic.')}"] and view.algorithm == "ppo":
        raise Unsupported("the critic follows the actor in this")
    return {}


def has_a_critic(is_on: bool, view: View) -> Values:
    if is_on != (view["algorithm.adv_estimator"] == "gae"):
        raise Unsupported("there is a critic with gae, and only then")
    return {}


def warm_critic(step: int, view: View) -> int:
    """Translate the critic's warm-up. verl names the first step that trains the policy, and we count those before."""
    return max(0, step - 1)


# The fully asynchronous trainer


def _require_fully_async(view: View) -> None:
    if not is_fully_async(view):
        raise NoEffect("only verl's fully asynchronous trainer reads it")


def staleness(threshold: float, view: View) -> float:
    """Translate how far the sampler may run ahead, which verl too measures in the prompts between two syncs."""
    _require_fully_async(view)
    if threshold and not view["async_training.partial_rollout"]:
        raise Unsupported("a response in flight always goes on under the new weights, as with partial_rollout")
    return threshold


def sync_period(count: int, view: View) -> Values:
    """Refuse what would change if verl's batches between two weight syncs became one step."""
    _require_fully_async(view)
    optimizer = f"{ACTOR}.optim"
    schedules = {view[f"{optimizer}.{name}"] for name in ("lr_scheduler_type", "lr_decay_style", "warmup_style")}
    spans_a_batch = {
        "ppo_epochs": view[f"{ACTOR}.ppo_epochs"] > 1,
        "the estimator": view["algorithm.adv_estimator"] not in WITHIN_GROUPS,
        "rollout_is_batch_normalize": view["algorithm.rollout_correction.rollout_is_batch_normalize"],
        "the learning rate's schedule": schedules - {None, "constant"} or view[f"{optimizer}.lr_warmup_steps_ratio"],
    }
    for name, is_on in spans_a_batch.items():
        if is_on and count > 1:
            raise Unsupported(f"the {count} batches between two syncs are one step here, which would change {name}")
    return {}


def run_length(num_prompts: int, view: View) -> int:
    _require_fully_async(view)
    if num_prompts < _prompts_per_step(view):
        raise Unsupported(f"{num_prompts} prompts are fewer than the {_prompts_per_step(view)} of one step")
    return num_prompts // _prompts_per_step(view)


# Lengths


def length_limit(side: str, view: View) -> int:
    """Return the limit on a "prompt" or a "response". The engine's own limit wins over the data's."""
    keys = (f"{ROLLOUT}.{side}_length", f"{ROLLOUT}.max_{side}_length", f"data.max_{side}_length")
    return next(view[key] for key in keys if view[key])


def prompt_length(tokens: int, view: View) -> Values:
    prompt = length_limit("prompt", view)
    return {"data.max_prompt_length": prompt, "policy.max_seq_len": prompt + length_limit("response", view)}


def response_length(tokens: int, view: View) -> int:
    return length_limit("response", view)


def own_length(tokens: int, view: View) -> Any:
    return prompt_length(tokens, view) if view.key.endswith("prompt_length") else response_length(tokens, view)
