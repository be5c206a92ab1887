"""The size of an update and of a round of sampling, and the length of the run."""

import math
from fractions import Fraction

from nemo_rl.compat.recipe import Missing, NoEffect, Unsupported, View
from nemo_rl.compat.rules import Values
from nemo_rl.compat.trl import launcher
from nemo_rl.compat.trl.rules.programs import is_at_most, samples


def _samples_per_pass(view: View) -> int:
    """Return the samples in one forward pass of all processes together."""
    count = launcher.processes(view)
    if count is None:
        raise Missing("num_processes is needed, as TRL's batch grows with the GPUs. Give it with num_processes=VALUE.")
    return int(view["per_device_train_batch_size"]) * count


def _passes_per_generation(view: View) -> int:
    """Return the forward passes that one round of sampling feeds, or those of one update if that takes several."""
    accumulation = view["gradient_accumulation_steps"]
    passes = view["steps_per_generation"] or accumulation
    if view["generation_batch_size"]:
        passes = view["generation_batch_size"] // _samples_per_pass(view)
    if accumulation % passes == 0 and view["num_iterations"] == 1:  # the weights do not change between those rounds
        return int(accumulation)
    return int(passes)


def _updates_per_step(view: View) -> Fraction:
    if view["trainer"] not in ("grpo", "rloo"):
        return Fraction(1)
    return Fraction(_passes_per_generation(view) * view["num_iterations"], view["gradient_accumulation_steps"])


def batch(per_device: int, view: View) -> Values:
    accumulation = view["gradient_accumulation_steps"]
    if view["trainer"] == "sft" and view["packing"]:  # our micro-batch counts rows, so the planner chooses its size
        return {"ALGO.global_batch_size": _samples_per_pass(view) * accumulation}
    values: Values = {"ALGO.micro_batch_size": per_device}
    if not samples(view) and launcher.processes(view) is None:  # ours then grows with the GPUs too
        return values | {"ALGO.gradient_accumulation_steps": accumulation}
    size = _samples_per_pass(view) * accumulation
    if samples(view):
        values["ALGO.router_replay"] = False
    if view["trainer"] == "distillation":
        values["data.drop_last"] = True
    if view.algorithm == "distill":
        return values | {"ALGO.num_prompts_per_step": size, "ALGO.num_generations_per_prompt": 1}
    return values | {"ALGO.global_batch_size": size}


def packing(is_on: bool, view: View) -> str:
    """Translate packing, which makes TRL's batch count packs. Only packs of whole, separate rows are the same here."""
    if not is_on:
        raise NoEffect("its value asks for nothing")
    instead = {"sft.batch_unit": "packs"}
    strategy = view["packing_strategy"]
    if strategy not in ("bfd", "ffd"):  # two names of one method
        raise Unsupported(f"the strategy {strategy} splits rows, and a pack here has only whole ones", instead=instead)
    if view.recipe.release and "flash" not in (view["attn_implementation"] or ""):
        raise Unsupported(
            "without FlashAttention, this release may let a row attend to its neighbours", instead=instead
        )
    return "packs"


def generations(count: int, view: View) -> Values:
    passes = _passes_per_generation(view)
    prompts, rest = divmod(_samples_per_pass(view) * passes, count)
    if rest or passes % view["gradient_accumulation_steps"]:
        raise Unsupported("a round of sampling must hold whole groups and whole updates")
    values = {
        "ALGO.num_generations_per_prompt": count,
        "ALGO.num_prompts_per_step": prompts,
        "ALGO.val_generation.num_generations_per_prompt": view["num_generations_eval"] or count,
        "data.drop_last": True,
    }
    if view["trainer"] == "grpo":
        return values
    values |= {
        "ALGO.advantage.name": "rloo",
        "ALGO.loss.name": "policy_gradient",
        "ALGO.loss.aggregation": "sequence_sum",
    }
    if is_at_most("0.21", view):
        raise Unsupported("until 0.22, RLOOTrainer was another algorithm with other keys", instead=values)
    if _updates_per_step(view) > 1:
        raise Unsupported("with several updates a step, TRL clips the ratio of a whole response", instead=values)
    return values


def steps(updates: int, view: View) -> int:
    """Translate a number of updates into steps, each of which samples once."""
    return math.ceil(updates / _updates_per_step(view))


def epochs(count: float, view: View) -> int:
    if count != int(count):
        raise Unsupported("epochs are whole, so give max_steps", instead={"ALGO.max_num_epochs": math.ceil(count)})
    return int(count)
