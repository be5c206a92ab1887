"""Turn a launch script or a config of verl, SkyRL, TRL or NeMo RL into a native config. Nothing in it is run."""

import argparse
import sys
from pathlib import Path

from nemo_rl.errors import UserError
from nemo_rl.tracking.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recipe", type=Path, help="a shell script, a list of overrides, or a YAML file")
    add(
        "arguments", nargs="*", default=[], metavar="ARG", help="the script's arguments; key=value wins over the recipe"
    )
    add("-o", "--output", type=Path, metavar="FILE", help="where to write the config, in place of standard output")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="the value of one of the script's variables")
    add("--accept", action="append", default=[], metavar="KEY[,KEY]", help="go without these unsupported keys")
    add("--from", dest="library", help="the library, with a trainer or a version: verl-0.9, skyrl-0.3, trl-dpo")
    add("--force", action="store_true", help="replace FILE if it exists")


def run(args: argparse.Namespace) -> None:
    from nemo_rl.compat.model_family import check_family
    from nemo_rl.compat.reading import read_recipe
    from nemo_rl.compat.translation import translate
    from nemo_rl.compat.writing import config_text, refuse_problems, report

    variables = _parse_variables(args.set)
    recipe = read_recipe(args.recipe.expanduser(), args.arguments, variables, args.library)
    accepted = [key.strip() for keys in args.accept for key in keys.split(",")]
    translation = translate(recipe, accepted)
    about_the_model = check_family(translation)
    print(printable(f"{report(translation)}\n\n{about_the_model}"), file=sys.stderr)
    refuse_problems(translation)
    text = config_text(translation, args.output)
    if args.output:
        _write(args.output.expanduser(), text, args.recipe, args.force)
        command = text.splitlines()[0].removeprefix("# ")  # the config's first line is a comment that holds it
        print(printable(f"\nWrote {args.output}. Run it with:\n  {command}"), file=sys.stderr)
    else:
        sys.stdout.buffer.write(text.encode())


def _parse_variables(entries: list[str]) -> dict[str, str]:
    """Return the script's variables that `--set` gives."""
    variables = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not (name.isidentifier() and equals):
            raise UserError(f"--set takes NAME=VALUE, not {name!r}. A key=value needs no --set.")
        variables[name] = value
    return variables


def _write(path: Path, text: str, recipe: Path, force: bool) -> None:
    """Write the config, but never over the recipe, and over a different file only with `--force`."""
    try:
        if path.is_file() and path.samefile(recipe.expanduser()):
            raise UserError(f"-o {path} is the recipe itself")
        if path.is_file() and path.read_bytes() not in (b"", text.encode()) and not force:
            raise UserError(f"-o {path} exists, and holds something else. Name another file, or add --force.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    except OSError as error:
        raise UserError(f"-o {path}: {error.strerror}") from error
