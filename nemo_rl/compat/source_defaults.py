"""Reading a library's defaults from its own files: YAML, or dataclasses that are parsed and never imported."""

import ast
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from nemo_rl.config.files import read_text
from nemo_rl.config.schema import flatten
from nemo_rl.errors import UserError

_COMPUTED: Any = object()  # a default that only running the code would give


def yaml_defaults(path: Path) -> dict[str, Any]:
    """Return the values of a Hydra config by dotted key, except those that refer to others or are required."""
    if not path.is_file():
        return {}
    try:  # OmegaConf takes a second for a file of this size
        content = yaml.load(read_text(path), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    defaults = {}
    for key, value in flatten(content if isinstance(content, dict) else {}).items():
        if key == "defaults" or (isinstance(value, str) and re.search(r"\$\{|^\?\?\?$", value)):
            continue
        is_float = isinstance(value, str) and re.fullmatch(r"\d+e-?\d+", value)  # which PyYAML takes for text
        defaults[key] = float(value) if is_float else value
    return defaults


def dataclass_defaults(paths: Iterable[Path], name: str) -> dict[str, Any]:
    """Return the defaults of a dataclass by dotted key, with those of its bases and of the dataclasses within it.

    The classes are looked up in those of `paths` that exist. A default that is computed is left out.
    """
    classes: dict[str, ast.ClassDef] = {}
    for path in filter(Path.is_file, paths):
        try:
            module = ast.parse(read_text(path))
        except SyntaxError as error:
            raise UserError(f"{path}, line {error.lineno}, is not valid Python") from None
        classes |= {node.name: node for node in module.body if isinstance(node, ast.ClassDef)}
    return {key: value for key, value in flatten(_fields(name, classes)).items() if value is not _COMPUTED}


def _fields(name: str, classes: dict[str, ast.ClassDef]) -> dict[str, Any]:
    if name not in classes:
        return {}
    fields: dict[str, Any] = {}
    for base in classes[name].bases:
        fields |= _fields(ast.unparse(base), classes)
    for node in classes[name].body:
        if isinstance(node, ast.AnnAssign) and node.value:
            fields[ast.unparse(node.target)] = _value(node.value, classes)
    return fields


def _value(node: ast.expr, classes: dict[str, ast.ClassDef]) -> Any:
    """Return what a default or a `default_factory` gives, with a dict for each dataclass."""
    match node:
        case ast.Lambda(body=inner) | ast.Call(func=ast.Attribute(attr="deepcopy"), args=[inner]):
            return _value(inner, classes)
        case ast.Call(func=ast.Name(id="field"), keywords=keywords):
            given = [keyword.value for keyword in keywords if keyword.arg in ("default", "default_factory")]
            return _value(given[0], classes) if given else _COMPUTED
        case ast.Call(func=ast.Name(id=name), keywords=keywords) if name in classes:
            return _fields(name, classes) | {str(keyword.arg): _value(keyword.value, classes) for keyword in keywords}
        case ast.Name(id=name) if name in classes:
            return _fields(name, classes)
        case ast.Name(id="list"):
            return []
        case ast.Name(id="dict"):
            return {}
    try:
        return ast.literal_eval(node)
    except (TypeError, ValueError):
        return _COMPUTED
