"""Overrides that are given as a dict, in which some keys take a Python object."""

import os
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache
from numbers import Integral, Real
from typing import Any

from omegaconf import OmegaConf

from nemo_rl.config.objects import Kind, PythonObject, find, is_instance_of, is_reference, readable
from nemo_rl.config.schema import options
from nemo_rl.errors import UserError

# The keys that take an object. A list's items have their position as a last part, as in `grpo.env.tools.0`.
_REWARD_KEYS = re.compile(r"\w+\.env\.(reward(\.\d+(\.reward)?)?|rewards\.[\w-]+(\.reward)?)")
_CODE_KEYS = re.compile(
    r"\w+\.(loss|advantage)\.name|\w+\.loss"
    r"|\w+\.env\.(name|agent|on_turn|user\.function|tools\.\d+(\.function)?|skyrl_gym\.classes\..+)"
    r"|\w+\.env\.mix\.(?!.*\.kwargs\.).+"
    r"|eval\.custom_metrics\.(?!.*\.metric_kwargs\.).+"
    r"|data\.(dataset_class|sampler)"
    r"|(policy|generation|ppo\.critic|distill\.teacher)\.backend"
)
_DATA_KEYS = re.compile(r"(data\.(val_)?dataset_name|eval\.dataset_name)(\.\d+)?|\w+\.env\.search\.corpus")
_MODEL_KEYS = re.compile(r"(policy|generation|ppo\.critic|(distill|sft)\.teacher)\.model_name")
_TOKENIZER_KEY = "policy.tokenizer_name"
_MAX_DEPTH = 50


def read_overrides(overrides: Mapping[str, Any]) -> tuple[dict[str, Any], list[PythonObject]]:
    """Return the overrides as nested sections of plain values, and the objects that references in it stand for."""
    tree: dict[str, Any] = {}
    objects: list[PythonObject] = []
    for key, value in _dotted(overrides, ""):
        if key.endswith(".env.rewards") and isinstance(value, list | tuple):
            key = key.removesuffix("s")  # `reward` is the key that takes a list
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = _as_section(node, section)
        _merge(node, name, _to_plain(value, key, objects))
    return tree, objects


def referenced_objects(tree: dict[str, Any]) -> list[PythonObject]:
    """Return the objects that a composed config refers to. One that was read from a saved config has none."""
    references = dict(_references(tree, ""))
    missing = [f"  {key}: {readable(reference)}" for key, reference in references.items() if not find(reference)]
    if missing:
        raise UserError(
            "\n".join(["These keys held Python objects, which a saved config only names:", *missing])
            + "\nGive each object again, as in load_config(algorithm, path, overrides={KEY: OBJECT})."
        )
    return [found for reference in references.values() if (found := find(reference))]


def _references(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for name, item in items:
            yield from _references(item, f"{key}.{name}" if key else str(name))
    elif is_reference(value):
        yield key, value


def _dotted(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Flatten our own sections. A dict of the user's, such as `kwargs`, stays whole, since its names may have dots."""
    for name, value in section.items():
        if not isinstance(name, str) or "" in name.split("."):
            raise UserError(f"overrides: a key is text such as 'grpo.learning_rate', not {name!r:.60}")
        key = prefix + name
        if isinstance(value, Mapping) and key in _section_keys():
            yield from _dotted(OmegaConf.to_container(value) if OmegaConf.is_config(value) else value, f"{key}.")  # type: ignore[arg-type]
        else:
            yield key, value


@cache
def _section_keys() -> frozenset[str]:
    return frozenset(key[: dot.start()] for key, _ in options() for dot in re.finditer(r"\.", key))


def _as_section(node: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(node.get(name), dict):
        node[name] = {}
    return node[name]


def _merge(node: dict[str, Any], name: str, value: Any) -> None:
    if isinstance(value, dict) and isinstance(node.get(name), dict):
        for inner_name, inner_value in value.items():
            _merge(node[name], inner_name, inner_value)
    else:
        node[name] = value


def _to_plain(value: Any, key: str, objects: list[PythonObject], depth: int = 0) -> Any:
    """Return a value as YAML would give it, with a reference for each object. Add those objects to `objects`."""
    if depth > _MAX_DEPTH:
        raise UserError(f"{key:.80}: the value is nested more than {_MAX_DEPTH} levels deep, or contains itself")
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value)
    if kind := _kind_at(key, value):
        objects.append(PythonObject(value, kind))
        return _in_place_of(objects[-1], key)
    if isinstance(value, Enum):
        value = value.value
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if isinstance(value, Real):  # NumPy's numbers too
        return int(value) if isinstance(value, Integral) else float(value)
    if is_instance_of(value, "numpy", "bool"):
        return bool(value)
    if isinstance(value, list | tuple):
        return [_to_plain(item, f"{key}.{index}", objects, depth + 1) for index, item in enumerate(value)]
    if isinstance(value, Mapping) and not _DATA_KEYS.fullmatch(key):
        return {name: _to_plain(item, f"{key}.{name}", objects, depth + 1) for name, item in value.items()}
    raise UserError(f"{key}: {_what_it_takes(key, value)}")


def _kind_at(key: str, value: Any) -> Kind | None:
    """Return the kind of object that a value is, if the key takes that kind."""
    if key in _section_keys():
        return None
    is_reward = _REWARD_KEYS.fullmatch(key)
    if is_instance_of(value, "transformers", "PreTrainedModel") or is_instance_of(value, "peft", "PeftModel"):
        return "model" if is_reward or _MODEL_KEYS.fullmatch(key) else None
    if is_instance_of(value, "transformers", "PreTrainedTokenizerBase", "ProcessorMixin"):
        return "tokenizer" if key == _TOKENIZER_KEY else None
    if _DATA_KEYS.fullmatch(key):
        return "data" if _is_data(value) else None
    if callable(value) and (is_reward or _CODE_KEYS.fullmatch(key)):
        return "class" if isinstance(value, type) else "function"
    return None


def _is_data(value: Any) -> bool:
    if isinstance(value, list | tuple):
        # A list of sources begins with a name or a data set. A `DatasetDict` is a dict too.
        return bool(value) and isinstance(value[0], Mapping) and not _is_data(value[0])
    classes = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
    return is_instance_of(value, "datasets", *classes) or is_instance_of(value, "pandas", "DataFrame")


def _in_place_of(given: PythonObject, key: str) -> Any:
    """Return what stands for an object in the config. In a table of rewards or metrics, that is a whole entry."""
    reference = given.reference
    if given.kind == "model" and _REWARD_KEYS.fullmatch(key):
        reference = f"model:{reference}"
    if re.fullmatch(r"\w+\.env\.rewards\.[\w-]+", key):
        return {"reward": reference}
    if key.startswith("eval.custom_metrics.") and not key.endswith(".type"):
        return {"type": reference}
    if re.fullmatch(r"\w+\.env\.mix\.[^.]+", key):
        return {"name": reference}
    return reference


def _what_it_takes(key: str, value: Any) -> str:
    """Say what to give for a key in place of this value. The value is not shown, because it may hold a secret."""
    given = f"a value of type {type(value).__name__}"
    if key in _section_keys():
        has_a_name = f"{key}.name" in dict(options())
        advice = f" Your own function or class goes in {key}.name." if has_a_name else ""
        return f"this is a section of keys, so it takes a dict, not {given}.{advice}"
    if _DATA_KEYS.fullmatch(key):
        return f"give a name or a path, a Dataset, a DatasetDict, a pandas DataFrame or a list of dicts, not {given}."
    if _MODEL_KEYS.fullmatch(key):
        return f"give a name or a path, or a transformers or peft model with no wrapper around it, not {given}."
    if key == _TOKENIZER_KEY:
        return f"give a name or a path, or a transformers tokenizer or processor, not {given}."
    if _REWARD_KEYS.fullmatch(key) or _CODE_KEYS.fullmatch(key):
        advice = " The run builds its own instances, so pass the class." if _has_methods_of_a_part(value) else ""
        return f"give a function, a class or PATH.py:NAME, not {given}.{advice}"
    if key.endswith(".tools"):
        return f"give a list of tools, not {given}."
    if re.search(r"kwargs(\.|$)", key):
        return (
            f"options are saved with the config, so they are numbers, text, lists and dicts, not {given}. "
            "To give your function an object, use a closure or functools.partial."
        )
    if key not in dict(options()) and not any(key.startswith(f"{option}.") for option, _ in options()):
        return f"unknown key. {_keys_for(value)}"
    return f"this key takes a plain value, as in a YAML file, not {given}."


def _has_methods_of_a_part(value: Any) -> bool:
    """Whether a value looks like an instance of an environment or a sampler."""
    return hasattr(value, "step") or (hasattr(value, "__iter__") and type(value).__module__ != "builtins")


def _keys_for(value: Any) -> str:
    for key in ("policy.model_name", _TOKENIZER_KEY, "data.dataset_name"):
        if kind := _kind_at(key, value):
            return f"The {kind} goes in {key}."
    return "docs/python.md lists the keys that take objects."
