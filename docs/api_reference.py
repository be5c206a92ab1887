"""The page of the Python interface, from the docstrings of the names in `nemo_rl.__all__`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import nemo_rl

SECTIONS = {
    "Running": [
        "load_config",
        "RunConfig",
        "train",
        "start",
        "evaluate",
        "compare",
        "generate",
        "export",
        "push_to_hub",
        "main",
        "RunResult",
    ],
    "Runs": ["Run", "RLRun", "PPORun", "SupervisedRun", "Policy"],
    "Batches": ["Batch", "Sample", "Episode", "batch_from_episodes", "batch_of_pairs", "with_mismatches"],
    "Losses and estimators": [
        "Loss",
        "NegativeLogLikelihood",
        "DistillationLoss",
        "PolicyGradientLoss",
        "ValueLoss",
        "PairLoss",
        "Pairs",
        "DPOLoss",
        "SimPOLoss",
        "CPOLoss",
        "ORPOLoss",
        "KTOLoss",
        "BradleyTerryLoss",
        "Estimator",
    ],
    "Environments": ["Task", "Environment", "Transition"],
    "Backends and engines": ["DTensorBackend", "BuiltinEngine"],
    "Errors": ["UserError", "RunError", "ServiceError", "Preempted"],
}
# Of these classes, only the listed members are public. The others serve the library.
_MEMBERS = {
    "Policy": ["forward", "train", "evaluate"],
    "Episode": ["response", "content", "prompt", "is_truncated"],
    "Estimator": ["from_config"],
    "PolicyGradientLoss": ["from_config"],
    "RunConfig": [],
    "DTensorBackend": [],
    "BuiltinEngine": [],
}


def api_page() -> str:
    listed = {name for names in SECTIONS.values() for name in names}
    if listed != set(nemo_rl.__all__):
        raise ValueError(f"SECTIONS and nemo_rl.__all__ differ in {listed ^ set(nemo_rl.__all__)}")
    lines = [
        "# Python interface",
        "Generated from the docstrings. Each name is an attribute of `nemo_rl`. [Training from Python](python.md) and "
        "[Write your own algorithm](loops.md) show them in use.",
    ]
    for title, names in SECTIONS.items():
        lines.append(f"## {title}")
        for name in names:
            lines += _entry(name, getattr(nemo_rl, name))
    return "\n\n".join(lines) + "\n"


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    if not inspect.isclass(value):
        yield f"`{name}{_parameters(value)}`"
        yield _as_markdown(value.__doc__)
        return
    yield _as_markdown(value.__doc__)
    if (base := value.__base__.__name__) in nemo_rl.__all__:
        yield f"It also has all that a [`{base}`](#{base.lower()}) has."
    for member in _MEMBERS.get(name, vars(value)):
        found = vars(value)[member]
        function = getattr(found, "fget", None) or getattr(found, "__func__", found)
        if not member.startswith("_") and inspect.isfunction(function) and function.__doc__:
            yield f"#### `{name}.{member}{'' if isinstance(found, property) else _parameters(function)}`"
            yield _as_markdown(function.__doc__)


def _parameters(function: Any) -> str:
    """Return the parameters without their annotations, which the docstrings say in words."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return str(inspect.Signature(parameters))


def _as_markdown(docstring: str) -> str:
    """Turn the `Args:` and the like of a docstring into lists, and its `Example:` into a block of code."""
    text, *sections = re.split(r"^(Args|Attributes|Returns|Raises|Example):\n", inspect.cleandoc(docstring), flags=re.M)
    parts = [text.strip()]
    for heading, body in zip(sections[::2], sections[1::2], strict=True):
        indented = re.match(r"(?: .*\n?|\n)*", body)
        assert indented
        block = textwrap.dedent(indented[0]).strip()
        if heading == "Example":
            parts.append(f"```py\n{block}\n```")
        elif heading == "Returns":
            parts.append(f"Returns: {block}")
        else:
            items = re.sub(r"\n +", " ", block)
            parts.append(re.sub(r"^([\w*, ]+):", r"- `\1`:", items, flags=re.M))
        parts.append(body[indented.end() :].strip())
    return "\n\n".join(filter(None, parts))
