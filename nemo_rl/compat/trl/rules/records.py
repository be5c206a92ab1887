"""Validation, checkpoints and trackers."""

from nemo_rl.compat.recipe import NoEffect, View
from nemo_rl.compat.rules import Values, listed, trackers
from nemo_rl.compat.trl.rules.batches import steps


def validation(strategy: str | bool, view: View) -> Values:
    if strategy in ("no", False):  # YAML reads a bare `no` as false
        raise NoEffect("there is no validation")
    values: Values = {}
    if not (view["datasets"] or view["dataset_mixture.datasets"]):
        values["data.val_dataset_key"] = view["dataset_test_split"]
    period = view["eval_steps"] or view["logging_steps"]
    if strategy == "steps" and period >= 1:
        values["ALGO.val_period"] = steps(int(period), view)
    return values


def output(folder: str, view: View) -> Values:
    return {"logger.log_dir": str(folder), "checkpoint.export_final": True}


def save_period(updates: float, view: View) -> int:
    if updates < 1:
        raise NoEffect("checkpoint.save_minutes sets how often to save")
    return steps(int(updates), view)


def resume(checkpoint: str | bool, view: View) -> str:
    if isinstance(checkpoint, bool):
        raise NoEffect("a run always resumes from its own newest checkpoint")
    return checkpoint


def report_to(names: str | list[str], view: View) -> Values:
    return trackers([name for name in listed(names, view) if name != "none"], view)
