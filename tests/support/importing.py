"""Importing a recipe in a test, and comparing the config with what it should mean."""

import shlex
from operator import attrgetter
from pathlib import Path

import yaml

from nemo_rl import load_config
from nemo_rl.cli import main


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return str(name)


def attempt(recipe, *arguments):
    return main(["import", recipe, *arguments, "-o", "imported.yaml", "--force"])


def imported(recipe, *arguments):
    assert attempt(recipe, *arguments) == 0
    return load_config(shlex.split(Path("imported.yaml").read_text().splitlines()[0])[2], "imported.yaml")


def assert_options(config, text):
    """`text` has the expected values as `key=value` words."""
    expected = {key: yaml.safe_load(value) for key, value in (word.split("=") for word in text.split())}
    found = {key: attrgetter(key)(config) for key in expected}
    assert {key: list(value) if isinstance(value, tuple) else value for key, value in found.items()} == expected
