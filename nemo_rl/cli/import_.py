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
    from nemo_rl.compat.checking import check_launch
    from nemo_rl.compat.layouts import fit_layouts
    from nemo_rl.compat.model_family import check_family
    from nemo_rl.compat.reading import read_recipe
    from nemo_rl.compat.translation import translate
    from nemo_rl.compat.writing import config_text, refuse_problems, report

    variables = _parse_variables(args.set)
    recipe = read_recipe(args.recipe.expanduser(), args.arguments, variables, args.library)
    accepted = [key.strip() for keys in args.accept for key in keys.split(",")]
    translation = translate(recipe, accepted)
    fit_layouts(translation)
    about_the_model = check_family(translation)
    print(printable("\n\n".join(filter(None, [report(translation), about_the_model]))), file=sys.stderr)
    refuse_problems(translation)
    unchecked = check_launch(translation)
    text = config_text(translation, args.output)
    if args.output:
        _write(args.output.expanduser(), text, args.recipe, args.force)
    else:
        sys.stdout.buffer.write(text.encode())
    command = text.splitlines()[0].removeprefix("# ")  # the config's first line is a comment that holds it
    print(printable(_closing_words(args.output, command, unchecked)), file=sys.stderr)


def _closing_words(output: Path | None, command: str, unchecked: str | None) -> str:
    """Say what to do next. `unchecked` is the reason if only a part of the plan was checked."""
    wrote = f"Wrote {output}." if output else "Save the config."
    if not unchecked:
        return f"\n{wrote} Run it with:\n  {command}"
    plan = command.replace("nemo-rl", "nemo-rl plan", 1)
    advice = f"Its plan is only partly checked: {unchecked}. Check the rest, and then start it:"
    return f"\n{wrote} {advice}\n  {plan}\n  {command}"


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
