"""Rules for SkyRL's data sets, and for the sizes of its steps and updates."""

import math

from nemo_rl.compat.recipe import NoEffect, Unsupported, View
from nemo_rl.compat.rules import Values, listed


def val_data(files: str | list[str], view: View) -> Values:
    return {"eval.dataset_name" if view.algorithm == "eval" else "data.val_dataset_name": files}


def shares(weights: list[float] | None, view: View) -> list[float]:
    count = len(listed(view["train_datasets"] or view["dataset_name"], view))
    if count == 1:
        raise NoEffect("there is one data set")
    return weights or [1.0] * count


def split(names: str | list[str], view: View) -> Values:
    """Translate the name of a split, which may take some of its rows as in `train[:100]`."""
    if any("%" in name or "+" in name for name in listed(names, view)):
        raise Unsupported("a split is taken whole, or by the numbers of its rows")
    return {view.row.to: names}


def val_split(names: str | list[str], view: View) -> Values:
    if not (view["eval_dataset_name"] or view["eval_datasets"]):
        raise NoEffect("there is no validation data")
    return split(names, view)


def samples(prompts: int, view: View) -> Values:
    """Translate the size of an update, which SkyRL counts in prompts and we count in samples."""
    size = prompts * view["generator.n_samples_per_prompt"]
    if "critic" in view.key:
        return {"ppo.critic.global_batch_size": size}
    return {"ALGO.global_batch_size": size, "ALGO.shuffle_updates": prompts == view[".train_batch_size"]}


def micro_batch(size: int, view: View) -> int:
    """Translate the samples in a forward pass. SkyRL's last may be smaller, and ours must divide an update."""
    if view.algorithm == "sft":
        return math.gcd(size, view["batch_size"])
    return math.gcd(size, view["trainer.policy_mini_batch_size"] * view["generator.n_samples_per_prompt"])


def warmup(updates: int, view: View) -> int:
    """Translate the warm-up, which SkyRL counts in updates and we count in steps."""
    if view[".optimizer_config.scheduler"] == "constant":
        raise NoEffect("in SkyRL too: the scheduler constant has no warm-up, unlike constant_with_warmup")
    if view.algorithm == "sft":
        return updates
    per_pass = view["trainer.train_batch_size"] // view[f"trainer.{view.row.role}_mini_batch_size"]
    return math.ceil(updates / (max(1, per_pass) * view["trainer.update_epochs_per_batch"]))


def staleness(steps: int, view: View) -> int:
    if not (view[".fully_async.enabled"] or "fully_async" in (view["entry_point"] or "")):
        raise NoEffect("the run is not fully asynchronous")
    return steps
