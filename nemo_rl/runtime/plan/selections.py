"""Which data sets and splits a run reads."""

from nemo_rl.config.run import RunConfig
from nemo_rl.data.selection import Selection
from nemo_rl.data.splits import VALIDATION_SPLITS

_EVALUATION_SPLITS = sorted(VALIDATION_SPLITS, key=lambda split: split != "test")  # `test` first


def evaluation_selection(config: RunConfig) -> Selection | None:
    """Select `eval.dataset_name`, or else the validation data, or else a held-out split of `data.dataset_name`.

    `generate` makes rows to train on, so it prefers the training rows of `data.dataset_name` to any held-out ones.
    None stands for one side of the division that `data.val_fraction` makes.
    """
    data = config.data
    options = config.eval
    if options.dataset_name:
        return Selection(
            options.dataset_name, "eval.dataset_name", options.dataset_key, "eval.dataset_key", _EVALUATION_SPLITS
        )
    if config.only_generates and data.dataset_name and options.dataset_key:
        return Selection(data.dataset_name, "data.dataset_name", options.dataset_key, "eval.dataset_key")
    if data.val_fraction:
        return None
    if config.only_generates and data.dataset_name:
        return Selection.training(data)
    if data.has_validation:
        return Selection.validation(data)
    assert data.dataset_name
    split = options.dataset_key or (data.dataset_key if data.dataset_key != "train" else None)
    return Selection(data.dataset_name, "data.dataset_name", split, "eval.dataset_key", _EVALUATION_SPLITS)


def all_selections(config: RunConfig) -> list[Selection]:
    """Return all the sources that the run reads."""
    data = config.data
    if config.only_answers:
        return []
    if config.algorithm == "eval":
        if not config.eval_parts.rows:
            return []
        if selection := evaluation_selection(config):
            return [selection]
    if data.names_validation:
        return [Selection.training(data), Selection.validation(data)]
    return [Selection.training(data)]
