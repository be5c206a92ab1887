"""The training and validation tasks that the `data` section describes."""

import hashlib
import json
import logging
import random
import re
from collections.abc import Iterable
from pathlib import Path

from nemo_rl.config.data import DataConfig
from nemo_rl.data.columns import find_answer, find_messages
from nemo_rl.data.files import READERS, Row
from nemo_rl.data.sources import VALIDATION_SPLITS, Source, open_source
from nemo_rl.data.task import Task
from nemo_rl.errors import UserError
from nemo_rl.seeds import derive_seed

logger = logging.getLogger("nemo_rl")

# Why each option does nothing, when nothing has used it.
_UNUSED = {
    "dataset_key": "the training data has no splits",
    "val_dataset_key": "the validation data has no splits",
    "subset": "no data set here has subsets",
    "system_prompt": "every row has its own system message",
}


def load_tasks(config: DataConfig, seed: int) -> tuple[list[Task], list[Task]]:
    """The training tasks, and the validation tasks if any are configured."""
    loader = _Loader(config)
    train = _draw(loader.load("dataset_name", "dataset_key"), config, seed)
    validation = []
    if config.val_dataset_name is not None:
        validation = loader.load("val_dataset_name", "val_dataset_key")
    elif config.val_dataset_key is not None:
        validation = loader.load("dataset_name", "val_dataset_key")
    for key, reason in _UNUSED.items():
        if getattr(config, key) != DataConfig.model_fields[key].default and key not in loader.used:
            logger.warning(f"data.{key} has no effect: {reason}.")
    _warn_of_overlap(train, validation)
    return train, validation


def fingerprint(tasks: Iterable[Task]) -> str:
    """A hash of the tasks' content and order. Moving or renaming their files leaves it the same."""
    digest = hashlib.blake2b(digest_size=16)
    for task in tasks:
        digest.update(json.dumps([task.messages, task.answer, task.row], sort_keys=True, default=str).encode())
    return digest.hexdigest()


class _Loader:
    """Turns sources into tasks, and notes which options took effect."""

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        self.used: set[str] = set()

    def load(self, name_key: str, split_key: str) -> list[Task]:
        names = getattr(self.config, name_key)
        names = [names] if isinstance(names, str) else names
        tasks = []
        for name, label in zip(names, _labels(names), strict=True):
            try:
                source = open_source(name, self.config.subset)
                if not source.splits and (name_key, split_key) == ("dataset_name", "val_dataset_key"):
                    raise UserError(
                        f"{name} has no splits, so data.val_dataset_key would validate on the training rows. "
                        "Name a validation file in data.val_dataset_name, or set data.val_dataset_key=null."
                    )
                found = [self._task(row, label) for row in self._rows(source, name, split_key)]
                if not found:
                    raise UserError(f"{name} is empty: it has no rows")
            except UserError as error:
                raise UserError(f"data.{name_key}: {error}") from error
            tasks += found
        return tasks

    def _rows(self, source: Source, name: str, split_key: str) -> Iterable[Row]:
        if not source.splits:
            return source.rows
        self.used |= {split_key, "subset"} if source.uses_subset else {split_key}
        split = getattr(self.config, split_key)
        if split is None:
            split = next((usual for usual in VALIDATION_SPLITS if usual in source.splits), "validation")
        if split not in source.splits:
            raise UserError(f"{name} has no split {split!r}. Set data.{split_key} to one of {list(source.splits)}.")
        return source.splits[split]

    def _task(self, row: Row, dataset: str) -> Task:
        messages = find_messages(row, self.config.prompt_key)
        if messages is None:
            raise UserError(
                f"{row.location}: the prompt is missing or empty. The row has {list(row.values)}; "
                "data.prompt_key says which column holds the prompt."
            )
        if self.config.system_prompt is not None and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system", "content": self.config.system_prompt})
            self.used.add("system_prompt")
        return Task(messages, find_answer(row, self.config.answer_key), row.values, dataset, row.location)


def _labels(names: list[str]) -> list[str]:
    """The last word of each name; where two would be equal, with their folder, and then with their position."""
    words = []
    for name in names:
        path = Path(name.removeprefix("generated:"))
        parts = (path.with_suffix("") if path.suffix.lower() in READERS else path).parts
        words.append([word for part in parts if (word := re.sub(r"[^\w.-]", "", part).strip("._-"))] or ["data"])
    for length in (1, 2):
        labels = ["_".join(parts[-length:]) for parts in words]
        if len(set(labels)) == len(labels):
            return labels
    return [f"{parts[-1]}_{number}" for number, parts in enumerate(words, 1)]


def _draw(tasks: list[Task], config: DataConfig, seed: int) -> list[Task]:
    options = config.dataset_cfg
    if options.seed is not None and options.max_samples is None and not config.shuffle:
        logger.warning("data.dataset_cfg.seed has no effect: rows are neither drawn nor shuffled.")
    if options.max_samples is None or options.max_samples >= len(tasks):
        return tasks
    generator = random.Random(derive_seed(seed if options.seed is None else options.seed, "max_samples"))
    return [tasks[index] for index in sorted(generator.sample(range(len(tasks)), options.max_samples))]


def _warn_of_overlap(train: list[Task], validation: list[Task]) -> None:
    # By content, which also catches a copied file and a glob that takes in the validation file.
    held_out = {repr(task.messages) for task in validation}
    if held_out and (shared := held_out.intersection(repr(task.messages) for task in train)):
        logger.warning(
            f"{len(shared)} of {len(held_out)} validation prompts are also training prompts, so validation overstates "
            "what is learned. Check data.val_dataset_name and data.val_dataset_key."
        )
