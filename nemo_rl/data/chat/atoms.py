"""Splitting a template's text into atoms, to compare it and to make patterns of it that ignore its spacing.

An atom is a mark such as `<tool_call>`, a word, or one sign of punctuation.
"""

import re

from nemo_rl.data.chat import probes

Atoms = list[str]

_ANY_WORD = "\0"  # stands for what differs from call to call
_ANY_NUMBER = "\1"
_PROBE_WORD = re.compile("|".join([*probes.NAMES, *probes.KEYS, *probes.CALL_IDS]))
_MARK = re.compile(r"<[^<>\n]+>|\[[A-Z_/]+\]")
_ATOM = re.compile(rf"{_MARK.pattern}|\w+|\S")


def atoms(text: str) -> Atoms:
    """Split a piece of an example call. A number on its own counts calls, so any other may take its place."""
    found = _ATOM.findall(_PROBE_WORD.sub(_ANY_WORD, text))
    return [_ANY_NUMBER if atom.isdigit() else atom for atom in found]


def pattern(parts: Atoms) -> str:
    """Return a regular expression for these atoms, with any space between them.

    Space is matched possessively, here and in the readers: a policy that loops can write any amount of it.
    """
    joined = r"\s*+".join(map(re.escape, parts))
    return joined.replace(_ANY_WORD, r"[\w./-]+").replace(_ANY_NUMBER, r"\d+")


def is_mark(atom: str) -> bool:
    """Whether an atom is like `<tool_call>` or `[ARGS]`, which no prose holds."""
    return bool(_MARK.fullmatch(atom))


def common_start(first: Atoms, second: Atoms) -> Atoms:
    """Return the atoms with which both lists begin."""
    shared = []
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        shared.append(one)
    return shared


def common_end(first: Atoms, second: Atoms) -> Atoms:
    """Return the atoms with which both lists end."""
    return common_start(first[::-1], second[::-1])[::-1]
