"""The tasks of reasoning-gym as a data set, named `generated:reasoning-gym/TASK?option=value&...`."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl

import yaml

from nemo_rl.data.files import RawRow
from nemo_rl.errors import UserError
from nemo_rl.extras import how_to_install

PREFIX = "generated:reasoning-gym/"
TRAIN_SIZE = 2000
TEST_SIZE = 200


def require() -> Any:
    """Import and return reasoning-gym, or say how to install it."""
    try:
        import reasoning_gym
    except ImportError as error:
        raise UserError(f"reasoning-gym is not installed ({error}). {how_to_install('reasoning-gym')}") from error
    return reasoning_gym


def splits(name: str) -> dict[str, Iterator[RawRow]]:
    """Return the train and test rows of a task.

    The first rows are the test split. A later row with one of their questions is left out of the train split.
    """
    task, _, query = name.removeprefix(PREFIX).partition("?")
    try:
        options = {key: yaml.safe_load(value) for key, value in parse_qsl(query, strict_parsing=bool(query))}
        size = options.pop("size", TRAIN_SIZE)
        seed = options.pop("seed", 0)
        dataset = require().create_dataset(task, size=TEST_SIZE + size, seed=seed, **options)
    except (AssertionError, TypeError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"{name}: {error}") from error

    def row(index: int) -> RawRow:
        entry = json.loads(json.dumps(dataset[index], default=str))
        return RawRow(entry | {"task_options": options}, f"{name}, row {index + 1}")

    def train() -> Iterator[RawRow]:
        test_questions = {dataset[index]["question"] for index in range(TEST_SIZE)}
        for index in range(TEST_SIZE, len(dataset)):
            candidate = row(index)
            if candidate.values["question"] not in test_questions:
                yield candidate

    return {"train": train(), "test": map(row, range(TEST_SIZE))}
