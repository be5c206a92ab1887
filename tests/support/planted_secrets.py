"""Planting a distinct value in the environment for each option."""

import json
from typing import Annotated, get_args, get_origin

from nemo_rl.config.run import ALGORITHMS
from nemo_rl.config.schema import options

MARK = "plant3d"
FIELDS = dict(options())


def forms(annotation):
    """Yield each form in which a type takes free text, with VALUE in the text's place."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if annotation is str:
        yield "VALUE"
    elif origin is Annotated:
        yield from forms(parts[0])
    elif origin is list:
        yield from ([form] for form in forms(parts[0]))
    elif origin is dict:
        yield {"anything": "VALUE"}
    else:
        for part in parts:
            yield from forms(part)


def keys_of(algorithm):
    return [key for key in FIELDS if key.partition(".")[0] not in set(ALGORITHMS) - {algorithm}]


def text_keys(algorithm):
    return [key for key in keys_of(algorithm) if any(forms(FIELDS[key].annotation))]


def variable_of(key):
    return f"V{list(FIELDS).index(key)}"


def plant(monkeypatch, key, value=None):
    """Set a variable for a key, and return the value that reads it."""
    variable = variable_of(key)
    monkeypatch.setenv(variable, value or f"{MARK}{variable.lower()}value")  # which the tiny tokenizer can spell
    form = next(forms(FIELDS[key].annotation), "VALUE")
    return json.loads(json.dumps(form).replace("VALUE", f"${{oc.env:{variable}}}"))
