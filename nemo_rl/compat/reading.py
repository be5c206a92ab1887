"""Reading a recipe: its keys with every `${...}` resolved, and the defaults of its library's release."""

import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl.compat.identity import Identity, identify
from nemo_rl.compat.launch import Launch, missing, read_launch, read_overrides
from nemo_rl.compat.recipe import Missing, Recipe
from nemo_rl.compat.table import ABSENT, KeyTable
from nemo_rl.compat.translation import translate
from nemo_rl.compat.words import unknown_parts
from nemo_rl.config.files import read_layers, read_text, read_yaml, refuse_explosions
from nemo_rl.config.schema import flatten, nested
from nemo_rl.errors import UserError

_YAML_SUFFIXES = (".yaml", ".yml", ".json")
_MOST_KEYS_SHOWN = 5
_RESOLVERS: dict[str, Any] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": max,
}


def read_recipe(path: Path, arguments: Sequence[str], variables: Mapping[str, str], library: str | None) -> Recipe:
    """Read a launch script, a list of overrides or a YAML config.

    Args:
        path: The recipe's file.
        arguments: The script's own arguments, and any `key=value` overrides, which win over the recipe.
        variables: Values for the script's variables, which win over its own assignments.
        library: The value of `--from`, or None to tell the library from the keys and its version from an installation.
    """
    script_arguments = [word for word in arguments if "=" not in word]
    override_arguments = [word for word in arguments if "=" in word]
    try:
        launch = _find_launch(path, script_arguments, variables)
        layers, config_names = _read_config_files(path, launch)
        values: dict[str, Any] = {}
        for layer in layers:
            _merge(values, layer)
        overrides = [*launch.overrides.items(), *read_overrides(override_arguments, "ARG").items()]
        sections = {key.partition(".")[0] for key, _ in overrides if "." in key}
        for key, value in overrides:
            if key in sections and isinstance(value, str):  # `engine=megatron` beside `engine.dtype=...`
                key = f"{key}@{key}"  # Hydra's long form for the choice of a config, which the section cannot replace
            _merge(values, flatten({key: value}))
        entry_point = {"entry_point": launch.entry_point} if launch.entry_point else {}
        recipes = {}
        for identity in identify(path, library, entry_point | values):
            launch_keys = _launch_keys(launch, config_names, identity.table)
            recipes[identity.choice] = _recipe(path, identity, launch_keys | values, layers, config_names)
    except OmegaConfBaseException as error:
        raise UserError(f"{path}: {error.full_key}: {str(error).splitlines()[0]}") from error
    except RecursionError:
        raise UserError(f"{path} is nested too deeply") from None
    _require_one_meaning(path, recipes)
    return list(recipes.values())[-1]


def _recipe(
    path: Path, identity: Identity, values: dict[str, Any], layers: list[dict[str, Any]], config_names: list[str]
) -> Recipe:
    """Return the recipe under one reading of its library and release."""
    table = identity.table
    inherited, own_defaults = identity.defaults(values)
    for name in [*table.rule("implied_configs")(values), *config_names]:
        inherited |= table.configs.get(name, {})
    if layers and table.spells_out_defaults:
        own_defaults = {table.spelled(key): value for key, value in layers[0].items()}
    resolved = _resolve(values, table, inherited)

    # If the recipe has several spellings of one key, the last that is not null wins.
    nulls_first = sorted(resolved, key=lambda key: resolved[key] is not None)
    written = {table.spelled(key): key for key in nulls_first}
    given = {table.spelled(key): value for key, value in resolved.items() if written[table.spelled(key)] == key}
    return Recipe(
        path, table, identity.release, given, written, inherited, own_defaults, identity.version, identity.origin
    )


def _require_one_meaning(path: Path, recipes: dict[str, Recipe]) -> None:
    """Ask for `--from` unless all readings of a recipe give the same config. `recipes` has each under its `--from`."""
    if len(recipes) == 1:
        return
    outcomes = {choice: _outcome(recipe) for choice, recipe in recipes.items()}
    keys = {key for outcome in outcomes.values() for key in outcome}
    differing = sorted(key for key in keys if len({repr(outcome.get(key)) for outcome in outcomes.values()}) > 1)
    if differing:
        shown = ", ".join(differing[:_MOST_KEYS_SHOWN]) + (" and more" if len(differing) > _MOST_KEYS_SHOWN else "")
        raise UserError(
            f"{path} does not show which release it is for, and that decides {shown}. Import it from within the "
            f"library's checkout, or add --from with one of {', '.join(recipes)}."
        )


def _outcome(recipe: Recipe) -> dict[str, Any]:
    """Return a recipe's native values, with its unsupported keys."""
    translation = translate(recipe)
    refused = {key: "unsupported" for key, verdict in translation.verdicts.items() if verdict.kind == "unsupported"}
    return translation.values | refused


def _launch_keys(launch: Launch, config_names: list[str], table: KeyTable) -> dict[str, Any]:
    """Return the entry point, its flags and any unknown Hydra configs as keys, so that they get verdicts too."""
    keys: dict[str, Any] = {}
    if launch.entry_point:
        keys["entry_point"] = launch.entry_point
    keys |= {flag: True for flag in launch.flags if not _names_a_file(flag)}
    keys |= {f"defaults.{name}": True for name in config_names if name not in table.configs}
    return keys


def _find_launch(path: Path, arguments: list[str], variables: Mapping[str, str]) -> Launch:
    """Return the command that a script runs. A YAML file counts as a command that names it as its config."""
    if path.suffix.lower() not in _YAML_SUFFIXES:
        return read_launch(path, read_text(path), arguments, variables)
    if arguments or variables:
        raise UserError(f"{path} is not a script, so it takes no --set, and only key=value arguments")
    content = read_yaml(path)
    if isinstance(content, ListConfig):  # as Hydra saves a run's overrides
        words = [str(word) for word in OmegaConf.to_container(content) or ()]
        return Launch(None, {}, read_overrides(words, str(path)))
    return Launch(None, {"--config": str(path.absolute())}, {})


def _names_a_file(flag: str) -> bool:
    return flag in ("--config", "--config-name", "-cn", "--config-path", "-cp", "--config-dir", "-cd")


def _read_config_files(path: Path, launch: Launch) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the values of each file in the `defaults:` chain of the config that a launch names, and last its own.

    Also return the names of the Hydra configs that have no file here, such as the library's own.
    """
    flags = {flag: value for flag, value in launch.flags.items() if _names_a_file(flag)}
    for flag, value in flags.items():
        if unknown_parts(value):
            raise missing(value, f"the flag {flag}")
    config_names: list[str] = []

    def find(name: str, folders: Sequence[Path]) -> Path | None:
        file = name if name.endswith(_YAML_SUFFIXES) else f"{name}.yaml"
        for folder in folders:
            if (folder / file).is_file():
                return folder / file
        config_names.append(Path(file).stem)
        return None

    def locate(child: Path, entry: Any) -> Path | None:
        """Return the file of one entry of `defaults:`, if it has one here."""
        if not isinstance(entry, str):  # a choice within one of Hydra's groups
            choices = map(str, entry.values() if isinstance(entry, Mapping) else [entry])
            config_names.extend(name for name in choices if "${" not in name)  # `${...}` repeats another choice
            return None
        if entry.endswith(_YAML_SUFFIXES):
            return child.parent / Path(entry).expanduser()
        return None if entry == "_self_" else find(entry, [child.parent])

    roots = [Path(), *path.absolute().parents]
    file = None
    if name := flags.get("--config"):
        file = next((root / name for root in roots if (root / name).is_file()), Path(name))
    elif name := flags.get("--config-name") or flags.get("-cn"):
        config_folders = [value for flag, value in flags.items() if flag not in ("--config-name", "-cn")]
        file = find(name, [root / folder for root in roots for folder in config_folders or ["config"]])
    layers: list[Any] = [OmegaConf.to_container(layer) for _, layer in read_layers(file, locate)] if file else []
    return list(map(flatten, layers)), config_names


def _merge(values: dict[str, Any], layer: dict[str, Any]) -> None:
    """Merge a layer of dotted keys into `values`.

    A plain value replaces a whole section of that name, and so does a section that is marked `_override_`.
    """
    marked = {key.removesuffix("._override_") for key in layer if key.endswith("._override_") and layer[key]}
    replaced = marked | {key for key, value in layer.items() if value != {}}
    sections = {section for key in layer for section in _sections(key)}
    for key in list(values):
        if key in sections or replaced.intersection(_sections(key)):
            del values[key]
    taken = {section for key in values for section in _sections(key)}
    values |= {key: value for key, value in layer.items() if not key.endswith("._override_") and key not in taken}


def _sections(key: str) -> list[str]:
    """Return the sections that a key lies in: `a.b.c` gives `a` and `a.b`."""
    return [key[:index] for index, character in enumerate(key) if character == "."]


def _resolve(values: dict[str, Any], table: KeyTable, inherited: dict[str, Any]) -> dict[str, Any]:
    """Return the values with each `${...}` resolved. One that cannot be resolved becomes a `Missing`."""
    pending = {
        key
        for key, value in values.items()
        if not isinstance(value, Missing) and re.search(r"\$\{|^\?\?\?$", str(value))
    }
    if not pending:
        return values

    # An expression may refer to a key that the recipe leaves at the library's default.
    defaults = {key: row.default for key, row in table.rows.items() if row.default is not ABSENT and "*" not in key}
    known = defaults | inherited
    _merge(known, {key: "???" if isinstance(value, Missing) else value for key, value in values.items()})
    refuse_explosions(known)
    tree = OmegaConf.create(nested(known))

    resolved: dict[str, Any] = {}
    with _resolvers():
        for key, value in values.items():
            try:
                if key in pending:
                    value = OmegaConf.select(tree, key, throw_on_missing=True)
                if OmegaConf.is_config(value):
                    value = OmegaConf.to_container(value, resolve=True)
                resolved |= flatten({key: value})
            except OmegaConfBaseException as error:
                resolved[key] = Missing(f"{key}: {str(error).splitlines()[0]}. Give it with {key}=VALUE.")
    return resolved


@contextmanager
def _resolvers() -> Iterator[None]:
    """Register NeMo RL's resolvers, such as `${mul:a,b}`, during the block.

    OmegaConf's resolvers are global, and a native config must not come to depend on these.
    """
    added = [name for name in _RESOLVERS if not OmegaConf.has_resolver(name)]
    for name in added:
        # Subtracting 0 refuses text and lists, which `add` would join and `mul` would repeat.
        OmegaConf.register_resolver(name, lambda a, b, name=name: _RESOLVERS[name](a - 0, b - 0))
    try:
        yield
    finally:
        for name in added:
            OmegaConf.clear_resolver(name)
