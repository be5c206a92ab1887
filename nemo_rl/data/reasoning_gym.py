"""The tasks of reasoning-gym as a data set, named `generated:reasoning-gym/TASK?option=value&...`."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl

import yaml

from nemo_rl.data.files import Row
from nemo_rl.errors import UserError
from nemo_rl.extras import how_to_install

PREFIX = "generated:reasoning-gym/"
TRAIN_SIZE, TEST_SIZE = 2000, 200


def require() -> Any:
    try:
        import reasoning_gym
    except ImportError as error:
        raise UserError(f"reasoning-gym is not installed ({error}). {how_to_install('reasoning-gym')}") from error
    return reasoning_gym


def splits(name: str) -> dict[str, Iterator[Row]]:
    """The first rows are the test split, and no later one with the same question is trained on."""
    task, _, query = name.removeprefix(PREFIX).partition("?")
    try:
        options = {key: yaml.safe_load(value) for key, value in parse_qsl(query, strict_parsing=bool(query))}
        size, seed = options.pop("size", TRAIN_SIZE), options.pop("seed", 0)
        dataset = require().create_dataset(task, size=TEST_SIZE + size, seed=seed, **options)
    except (AssertionError, TypeError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"{name}: {error}") from error

    def row(index: int) -> Row:
        entry = json.loads(json.dumps(dataset[index], default=str))
        return Row(entry | {"task_options": options}, f"{name}, row {index + 1}")

    def train() -> Iterator[Row]:
        tested = {dataset[index]["question"] for index in range(TEST_SIZE)}
        yield from (own for own in map(row, range(TEST_SIZE, len(dataset))) if own.values["question"] not in tested)

    return {"train": train(), "test": map(row, range(TEST_SIZE))}
