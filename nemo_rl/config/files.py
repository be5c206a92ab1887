"""Reading YAML files, with those that they inherit from, within limits."""

import io
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf

from nemo_rl.errors import UserError

MAX_FILE_BYTES = 1 << 20
MAX_FILES = 64
MAX_REFERENCES = 1000  # that resolving one value follows

Locate = Callable[[Path, Any], Path | None]  # from a file and an entry of its `defaults:` to the file that it names


def read_text(path: Path, where: str = "") -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise UserError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, which is too large for a config")
        return re.sub(r"\r\n?", "\n", content.decode("utf-8-sig"))
    except OSError as error:
        raise UserError(f"{path}{where}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not valid UTF-8: {error}") from error


def read_yaml(path: Path, where: str = "") -> DictConfig | ListConfig:
    stream = io.StringIO(read_text(path, where))
    stream.name = str(path)
    try:
        return OmegaConf.load(stream)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    except OSError as error:  # OmegaConf's way to refuse a lone number
        raise UserError(f"{path} must hold `key: value` pairs") from error


def beside(path: Path, entry: Any) -> Path:
    if not isinstance(entry, str):
        raise UserError(f"{path}: `defaults:` takes a path or a list of paths, not {entry!r}")
    return path.parent / Path(entry).expanduser()


def read_layers(path: Path, locate: Locate = beside) -> list[tuple[str, DictConfig]]:
    """The file's `defaults:` chain and then the file, each with its name."""
    layers = list(islice(_layers(path, locate, ()), MAX_FILES + 1))
    if len(layers) > MAX_FILES:
        raise UserError(f"{path} inherits from over {MAX_FILES} files through `defaults:`")
    return layers


def _layers(path: Path, locate: Locate, children: tuple[Path, ...]) -> Iterator[tuple[str, DictConfig]]:
    if path.resolve() in children or len(children) > MAX_FILES:
        raise UserError(f"{path} inherits from itself through `defaults:`")
    layer = read_yaml(path, f" (in `defaults:` of {children[-1]})" if children else "")
    if not isinstance(layer, DictConfig):
        raise UserError(f"{path} must hold `key: value` pairs")
    entries = OmegaConf.to_container(layer).get("defaults") or []  # type: ignore[union-attr]
    layer = OmegaConf.masked_copy(layer, [key for key in layer if key != "defaults"])  # type: ignore[misc]
    for entry in entries if isinstance(entries, list) else [entries]:
        if parent := locate(path, entry):
            yield from _layers(parent, locate, (*children, path.resolve()))
    yield str(path), layer


def refuse_explosions(flat: dict[str, Any]) -> None:
    """Thirty values that each repeat the one before, as `${a}${a}`, would fill the memory."""

    @cache
    def cost(key: str) -> int:
        total = 1
        for own in [key] if key in flat else [other for other in flat if other.startswith(f"{key}.")]:
            for dots, name in re.findall(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.]+)(?=\s*[},\[])", str(flat[own])):
                total += cost(".".join([*own.split(".")[: -len(dots)], name]))
        return total

    for key in flat:
        try:
            if cost(key) > MAX_REFERENCES:
                raise UserError(f"{key}: resolving it would follow over {MAX_REFERENCES} references")
        except RecursionError:
            raise UserError(f"{key}: its `${{...}}` leads in a circle") from None
