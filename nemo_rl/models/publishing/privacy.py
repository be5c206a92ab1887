"""Keeping local paths and secrets out of the files that are pushed."""

import ast
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nemo_rl.config.credentials import HIDDEN, Secrecy, secrecy_of, without_credentials
from nemo_rl.config.masking import is_distinctive
from nemo_rl.config.schema import flatten
from nemo_rl.errors import UserError
from nemo_rl.models.publishing.lineage import Lineage, Stage

# Two folders deep, so that a token such as `/think` or `//` is none.
_LOCAL_PATH = re.compile(r"(?:file://|[~.]{0,2}|[A-Z]:)[/\\][\w.@${][^/\\\n]*[/\\][^\n]+|[~.]{1,2}/\w[^\n]*")
_IN_THE_HUB_CACHE = re.compile(r".*/models--(?P<org>[\w.-]+?)--(?P<name>[\w.-]+)/snapshots/(?P<commit>[0-9a-f]{40})/?")
# These hold a model's vocabulary or template, in which anything may look like a path.
_TEXT_KEY = re.compile(r"added_tokens_decoder|(chat|response)_(template|schema)|\w*special_tokens|\w+_token")
_TEMPLATE_DEFAULT = re.compile(r"\{% if (\w+) is not defined %\}\{% set \1 = (.*?) %\}\{% endif %\}")


class PublicFiles(NamedTuple):
    """A folder as it may be pushed.

    Attributes:
        files: By its name in the repository, each file or the contents that take its place.
        left_out: The keys that those contents lack, by the file's name.
    """

    files: dict[str, Path | bytes]
    left_out: dict[str, list[str]]


def public_files(folder: Path, secrets: Mapping[str, str]) -> PublicFiles:
    """Return a model's files without the settings that hold a path or a credential. The folder is not changed.

    Raise UserError if a file still holds one of `secrets`, which says for each value where it came from.
    """
    result = PublicFiles({}, {})
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        name = path.relative_to(folder).as_posix()
        if path.suffix == ".safetensors":  # an export writes these with no metadata but their format
            result.files[name] = path
            continue
        content = path.read_bytes()
        if name.endswith("config.json"):
            content, keys = _public_settings(content)
            if keys:
                result.left_out[name] = keys
        _refuse_secrets(name, content, secrets)
        result.files[name] = content
    return result


def secrets_of(lineage: Lineage, token: str) -> dict[str, str]:
    """Return the values that must not be pushed, each with a description of where it is from."""
    secrets = {}
    for name, value in os.environ.items():
        if secrecy_of(name) is Secrecy.CREDENTIAL and is_distinctive(value) and not name.endswith("PWD"):
            secrets[value] = f"the variable {name}"
    for stage in lineage.stages:
        secrets |= dict(_private_options(stage))
    return secrets | {token: "your Hub token"}


def hub_model_at(path: str) -> tuple[str, str] | None:
    """Return the id and the commit of the model whose folder in a Hub cache this is, if it is one."""
    cached = _IN_THE_HUB_CACHE.fullmatch(path)
    return (f"{cached['org']}/{cached['name']}", cached["commit"]) if cached else None


def public_base(adapter_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return how an exported adapter names its base for others: by its id on the Hub, or else not at all."""
    base = adapter_config["base_model_name_or_path"]
    if cached := hub_model_at(base):
        return {"base_model_name_or_path": cached[0], "revision": cached[1]}
    if Path(base).is_absolute():
        return {"base_model_name_or_path": None, "revision": None}
    return {"base_model_name_or_path": base, "revision": adapter_config.get("revision")}


def _public_settings(content: bytes) -> tuple[bytes, list[str]]:
    """Return a file of settings without its private values, and their keys. Many published configs have some."""
    original = json.loads(content)
    settings = original | public_base(original) if "peft_type" in original else original
    left_out: list[str] = []
    settings = _without_private_values(settings, left_out)
    if settings == original:
        return content, []
    return json.dumps(settings, indent=2).encode() + b"\n", left_out


def _without_private_values(value: Any, left_out: list[str]) -> Any:
    """Return a tree without the keys that have a private value, and add those keys to `left_out`."""
    if isinstance(value, list):
        return [_without_private_values(item, left_out) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        if _TEXT_KEY.fullmatch(key) and secrecy_of(key) is not Secrecy.CREDENTIAL:
            kept[key] = item
        elif _is_private(key, item):
            left_out.append(key)
        else:
            kept[key] = _without_private_values(item, left_out)
    return kept


def _is_private(key: str, value: Any) -> bool:
    if isinstance(value, list):
        return any(_is_private(key, item) for item in value)
    if not isinstance(value, str) or not value:
        return False
    is_credential = secrecy_of(key) is Secrecy.CREDENTIAL or without_credentials(value) != value
    is_named_a_path = key.endswith(("path", "dir", "file", "folder")) and value.startswith(("/", "~"))
    return is_credential or is_named_a_path or _LOCAL_PATH.fullmatch(value) is not None


def _private_options(stage: Stage) -> Iterator[tuple[str, str]]:
    """Yield the texts that a run has built into its model though they are paths, or its saved config hides them."""
    built_in = {
        "policy.hf_config_overrides": stage.recipe.overrides,
        "policy.processor_kwargs": stage.recipe.processor_kwargs,
        "policy.chat_template_kwargs": _template_defaults(stage.checkpoint / "policy" / "huggingface"),
    }
    for section, values in built_in.items():
        for key, value in flatten(values, f"{section}.").items():
            saved = str(stage.options.get(key, stage.options.get(section)))  # one expression may give the section
            for text in value if isinstance(value, list) else [value]:
                if not (isinstance(text, str) and text):
                    continue
                is_hidden = HIDDEN in saved or ("${" in saved and is_distinctive(text))
                if is_hidden or _is_private(key.rpartition(".")[2], text):
                    yield text, f"the private value of {key}"


def _template_defaults(folder: Path) -> dict[str, Any]:
    """Read back the `policy.chat_template_kwargs` that have been written into a chat template."""
    defaults = {}
    for path in folder.glob("chat_template.jinja"):
        # The newest stage's default comes first, and an earlier one's is still in the text.
        for name, value in reversed(_TEMPLATE_DEFAULT.findall(path.read_text(encoding="utf-8"))):
            with suppress(ValueError, SyntaxError):  # the template's own author may have written any expression
                defaults[name] = ast.literal_eval(value)
    return defaults


def _refuse_secrets(name: str, content: bytes, secrets: Mapping[str, str]) -> None:
    for value, source in secrets.items():
        spellings = {value, repr(value)[1:-1], json.dumps(value)[1:-1]}
        if any(spelling.encode(errors="replace") in content for spelling in spellings):
            raise UserError(
                f"--push-to-hub: {name} holds {source}, so nothing was pushed. Export to a folder, take the value "
                "out of that file, and push the folder with `hf upload`."
            )
