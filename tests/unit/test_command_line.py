"""What `nemo-rl` answers before it runs a command."""

import tomllib
from pathlib import Path

import pytest

from nemo_rl.cli import COMMANDS, main


def answer(capsys, *words):
    with pytest.raises(SystemExit) as ending:
        main(words)
    return ending.value.code, "".join(capsys.readouterr())


def test_the_version_is_the_project_s(capsys):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert answer(capsys, "--version") == (0, f"nemo-rl {project['version']}\n")


def test_without_a_command_it_lists_them(capsys):
    status, printed = answer(capsys)
    assert status == 2
    assert [name for name in COMMANDS if f"\n    {name} " not in printed] == []


@pytest.mark.parametrize(("command", "takes_options"), [("grpo", True), ("doctor", False)])
def test_a_flag_in_place_of_an_option_is_refused_with_the_right_form(capsys, command, takes_options):
    status, printed = answer(capsys, command, "--learning_rate", "1e-5")
    assert status == 2
    assert "unrecognized arguments: --learning_rate" in printed
    assert ("written as key=value" in printed) == takes_options
