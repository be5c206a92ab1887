"""From a recipe's file to its library and its keys, with every `${...}` resolved."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from re import search
from typing import Any

from omegaconf import ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl.compat.launch import Launch, missing, read_launch, read_overrides
from nemo_rl.compat.recipe import Missing, Recipe
from nemo_rl.compat.table import ABSENT, TABLES, Table, load_table
from nemo_rl.compat.words import needs
from nemo_rl.config.files import read_layers, read_text, read_yaml, refuse_explosions
from nemo_rl.config.schema import flatten, nested
from nemo_rl.errors import UserError

_YAML = (".yaml", ".yml", ".json")
_RESOLVERS: dict[str, Any] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": max,
}


def read_recipe(path: Path, arguments: Sequence[str], variables: Mapping[str, str], library: str | None) -> Recipe:
    try:
        launch = _launch(path, [word for word in arguments if "=" not in word], variables)
        configs: list[str] = []
        values = _from_files(path, launch, configs)
        for key, value in [
            *launch.overrides.items(),
            *read_overrides([a for a in arguments if "=" in a], "ARG").items(),
        ]:
            _update(values, flatten({key: value}))
        table, release = _library(path, library, launch.entry_point, values)
        extra = {"entry_point": launch.entry_point} | {flag: True for flag in launch.flags if not _names_a_file(flag)}
        extra |= {f"defaults.{name}": True for name in configs if name not in table.configs}
        values = {key: value for key, value in extra.items() if value} | values
        release = release or table.rule("release")(values)
        inherited = table.releases.get(release or "", {}) | {
            k: v for n in configs for k, v in table.configs.get(n, {}).items()
        }
        resolved = _resolved(values, table, inherited)
    except OmegaConfBaseException as error:
        raise UserError(f"{path}: {error.full_key}: {str(error).splitlines()[0]}") from error
    except RecursionError:
        raise UserError(f"{path} is nested too deeply") from None
    written = {table.spelled(key): key for key in sorted(resolved, key=lambda key: resolved[key] is not None)}
    given = {key: resolved[old] for old in resolved if written[key := table.spelled(old)] == old}
    return Recipe(path, table, release, given, written, inherited)


def _launch(path: Path, arguments: list[str], variables: Mapping[str, str]) -> Launch:
    if path.suffix.lower() not in _YAML:
        return read_launch(path, read_text(path), arguments, variables)
    if arguments or variables:
        raise UserError(f"{path} is no script, so it takes no --set, and no arguments but key=value")
    if isinstance(content := read_yaml(path), ListConfig):  # as Hydra saves a run's overrides
        return Launch(None, {}, read_overrides(list(map(str, OmegaConf.to_container(content) or ())), str(path)))
    return Launch(None, {"--config": str(path.absolute())}, {})


def _names_a_file(flag: str) -> bool:
    return flag in ("--config", "--config-name", "-cn", "--config-path", "-cp", "--config-dir", "-cd")


def _from_files(path: Path, launch: Launch, configs: list[str]) -> dict[str, Any]:
    """`configs` gets the names of Hydra configs that are no files here, as the library's own are not."""
    flags = {flag: value for flag, value in launch.flags.items() if _names_a_file(flag)}
    if unknown := next((flag for flag, value in flags.items() if needs(value)), None):
        raise missing(flags[unknown], f"the flag {unknown}")

    def find(name: str, folders: Sequence[Path]) -> Path | None:
        file = name if name.endswith(_YAML) else f"{name}.yaml"
        found = next((folder / file for folder in folders if (folder / file).is_file()), None)
        if not found:
            configs.append(Path(file).stem)
        return found

    def locate(child: Path, entry: Any) -> Path | None:
        if not isinstance(entry, str):  # a choice within one of Hydra's groups
            choices = map(str, entry.values() if isinstance(entry, Mapping) else [entry])
            configs.extend(name for name in choices if "${" not in name)  # which follows another choice
            return None
        if entry.endswith(_YAML):
            return child.parent / Path(entry).expanduser()
        return None if entry == "_self_" else find(entry, [child.parent])

    roots, file = [Path(), *path.absolute().parents], None
    if name := flags.get("--config"):
        file = next((root / name for root in roots if (root / name).is_file()), Path(name))
    elif name := flags.get("--config-name") or flags.get("-cn"):
        given = [value for flag, value in flags.items() if flag not in ("--config-name", "-cn")]
        file = find(name, [root / folder for root in roots for folder in given or ["config"]])
    values: dict[str, Any] = {}
    for _, layer in read_layers(file, locate) if file else ():
        _update(values, flatten(OmegaConf.to_container(layer)))  # type: ignore[arg-type]
    return values


def _update(values: dict[str, Any], layer: dict[str, Any]) -> None:
    """A value takes the place of a whole section, as does a section that is marked `_override_`."""
    marked = {key.removesuffix("._override_") for key in layer if key.endswith("._override_") and layer[key]}
    replaced = marked | {key for key, value in layer.items() if value != {}}
    sections = {section for key in layer for section in _sections(key)}
    for key in [key for key in values if key in sections or replaced.intersection(_sections(key))]:
        del values[key]
    taken = {section for key in values for section in _sections(key)}
    values |= {key: value for key, value in layer.items() if not key.endswith("._override_") and key not in taken}


def _sections(key: str) -> list[str]:
    return [key[:index] for index, character in enumerate(key) if character == "."]


def _library(
    path: Path, chosen: str | None, entry_point: str | None, values: dict[str, Any]
) -> tuple[Table, str | None]:
    tables = list(map(load_table, TABLES))
    names = {t.name: (t, None) for t in tables} | {f"{t.name}-{own}": (t, own) for t in tables for own in t.releases}
    if chosen:
        if chosen.lower() not in names:
            raise UserError(f"--from: choose from {', '.join(names)}, not {chosen!r}")
        table, release = names[chosen.lower()]
        return table, release or "newest"

    def fit(table: Table) -> tuple[bool, int]:
        rows = [table.row(table.spelled(key)) for key in values]
        return bool(search(table.entry_points, entry_point or "")), sum(1 + 2 * ("*" not in r.key) for r in rows if r)

    if not any(fit(best := max(tables, key=fit))):
        raise UserError(f"{path} has no key of verl, SkyRL or NeMo RL")
    return best, None


def _resolved(values: dict[str, Any], table: Table, inherited: dict[str, Any]) -> dict[str, Any]:
    pending = [
        key for key, value in values.items() if not isinstance(value, Missing) and search(r"\$\{|^\?\?\?$", str(value))
    ]
    if not pending:
        return values
    defaults = {key: row.default for key, row in table.rows.items() if row.default is not ABSENT and "*" not in key}
    _update(known := defaults | inherited, {k: "???" if isinstance(v, Missing) else v for k, v in values.items()})
    refuse_explosions(known)
    tree, resolved = OmegaConf.create(nested(known)), dict[str, Any]()
    with _resolvers():
        for key, value in values.items():
            try:
                value = OmegaConf.select(tree, key, throw_on_missing=True) if key in pending else value
                resolved |= flatten(
                    {key: OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value}
                )
            except OmegaConfBaseException as error:
                resolved[key] = Missing(f"{key}: {str(error).splitlines()[0]}. Give it with {key}=VALUE.")
    return resolved


@contextmanager
def _resolvers() -> Iterator[None]:
    """Those of NeMo RL. They are global, and a native config must not come to depend on them."""
    added = [name for name in _RESOLVERS if not OmegaConf.has_resolver(name)]
    for name in added:
        OmegaConf.register_resolver(name, lambda a, b, name=name: _RESOLVERS[name](a - 0, b - 0))  # which refuses text
    try:
        yield
    finally:
        for name in added:
            OmegaConf.clear_resolver(name)
