"""The rows that an evaluation or `generate` reads."""

from nemo_rl.config.run import RunConfig
from nemo_rl.data.loaded import LoadedData, T
from nemo_rl.data.loading import Loader, Shape
from nemo_rl.data.own_columns import task_with_own_columns
from nemo_rl.data.parsing import RowParser
from nemo_rl.data.task import Task
from nemo_rl.data.template import Template
from nemo_rl.runtime.plan.model import ModelPlan
from nemo_rl.runtime.plan.selections import evaluation_selection
from nemo_rl.runtime.rows import RowReader
from nemo_rl.runtime.supervised.examples import Examples
from nemo_rl.runtime.supervised.launch import check_row_length


def read_prompts(config: RunConfig, template: Template) -> dict[str, LoadedData[Task]]:
    """Return the rows of an evaluation, or the training and the validation rows of RL, by their names in messages."""
    if config.algorithm == "eval":
        return {name_of_rows(config): read_rows(config, template)}
    training, validation = Loader(config.data, config.data_seed, RowParser.task, template).load()
    return {"data.dataset_name": training, "the validation data": validation}


def read_rows(config: RunConfig, template: Template) -> LoadedData[Task]:
    """Return the rows to sample responses for."""
    return _read(config, template, task_with_own_columns)


def read_replies(config: RunConfig, model: ModelPlan) -> Examples:
    """Return the rows to measure the loss on, read and tokenised as for SFT."""
    check_row_length(config, model)
    rows = _read(config, model.template, RowParser.demonstration)
    return Examples(*RowReader(config.data, model).encoder().encode(rows.table, name_of_rows(config)))


def name_of_rows(config: RunConfig) -> str:
    """Return what messages call the rows."""
    return "the prompts" if config.only_generates else "the evaluation data"


def seed_of(config: RunConfig) -> int:
    return config.seed if config.eval.seed is None else config.eval.seed


def _read(config: RunConfig, template: Template, shape: Shape[T]) -> LoadedData[T]:
    """Read the rows that `evaluation_selection` names, and draw `eval.max_samples` of them."""
    all_rows = config.data.dataset_cfg.model_copy(update={"max_samples": None})
    data = config.data.model_copy(update={"val_max_samples": None, "dataset_weights": None, "dataset_cfg": all_rows})
    loader = Loader(data, config.data_seed, shape, template)
    if selection := evaluation_selection(config):
        rows = loader.read(selection)
    else:
        training, validation = loader.load()
        rows = training if config.only_generates else validation
    return rows.draw(config.eval.max_samples, seed_of(config))
