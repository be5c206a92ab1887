"""Jinja that goes before a chat template and makes up for what it lacks.

A shim rewrites `messages` and `tools`, and does nothing to a chat that does not need it. Since it is part of the
template, an export that carries it renders a chat as training did.
"""

import json
import re
from collections.abc import Callable, Collection
from importlib.resources import files
from typing import Literal

from nemo_rl.data.chat import probes
from nemo_rl.data.chat.reasoning import Marks, reasoning_of
from nemo_rl.data.task import Message, Tool

Feature = Literal["reasoning", "tools"]

# Renders a chat behind a shim. It returns "" if the template refuses the chat.
TryShim = Callable[[str, list[Message]], str]

_SHIM = re.compile(r"\{# nemo_rl: (reasoning|tools) #\}\n.*?\{# nemo_rl: end #\}\n", re.DOTALL)
_HOW_TO_CALL = '\nTo call one, write <tool_call>\n{"name": NAME, "arguments": ARGUMENTS}\n</tool_call>'


def features_of(messages: list[Message], tools: list[Tool] | None) -> frozenset[Feature]:
    """Return what a chat holds beside plain text."""
    features: set[Feature] = set()
    if any(reasoning_of(message) for message in messages):
        features.add("reasoning")
    if tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
        features.add("tools")
    return frozenset(features)


def labelled(feature: Feature, shim: str) -> str:
    """Put comments around a shim, by which a later stage of training finds it."""
    return f"{{# nemo_rl: {feature} #}}\n{shim}{{# nemo_rl: end #}}\n" if shim else ""


def without_shims(source: str) -> str:
    """Return a template without the shims that an earlier stage of training put before it."""
    return _SHIM.sub("", source)


def shimmed_features(source: str) -> Collection[Feature]:
    """Return the features for which a template already has a shim."""
    return _SHIM.findall(source)


def reasoning_shim(marks: Marks) -> str:
    """Return the shim that moves each message's reasoning into its content, between these marks."""
    return _load_shim(
        "reasoning", before=marks.opener + marks.padding, after=marks.padding + marks.closer, gap=marks.gap
    )


def reasoning_key_shim(render: TryShim) -> str:
    """Return what the template needs to find `reasoning_content`, if it reads reasoning under another name."""
    chat = [probes.ASKED, probes.REASONED]
    shim = _load_shim("reasoning_key")
    return shim if render(shim, chat) != render("", chat) else ""


def native_calls_shim(render: TryShim) -> str | None:
    """Return what the template needs to write calls and results in its own form, or None if it has no such form."""
    chat = [probes.ASKED, probes.CALLED, probes.RETURNED]
    for arguments in ("", _load_shim("json_arguments")):
        for ids in ("", _load_shim("call_ids", ids="named")):  # Kimi writes a call's id, which must hold its name
            shim = arguments + ids
            text = render(shim, chat)
            written = text.partition(probes.QUESTION)[2].partition(probes.RESULT)[0]
            is_whole = probes.RESULT in text and probes.NAMES[0] in written and probes.VALUES[0] in written
            if is_whole and str(probes.ARGUMENTS) not in written and _names_the_call(render, shim):
                return shim if ids else shim + _ids_shim(render, shim)
    return None


def tools_shim(render: TryShim, native_calls: str | None) -> str:
    """Return all that the template needs to show tools, calls and results."""
    if native_calls is None:
        return _load_shim("calls_as_text") + _load_shim("tool_list", how_to_call=_HOW_TO_CALL)
    if probes.DESCRIPTION in render(native_calls, [probes.ASKED]):
        return native_calls
    return native_calls + _load_shim("tool_list", how_to_call="")


def _names_the_call(render: TryShim, shim: str) -> bool:
    """Whether the call itself has the tool's name, and not only the header of its result."""
    return probes.NAMES[0] in render(shim, [probes.ASKED, probes.CALLED]).partition(probes.QUESTION)[2]


def _ids_shim(render: TryShim, shim: str) -> str:
    """Return the shim that gives ids to calls and results, or "" if the template does not use ids."""

    def with_id(call_id: str | None) -> str:
        call = {key: value for key, value in probes.CALLED["tool_calls"][0].items() if key != "id"}
        result: Message = {"role": "tool", "content": probes.RESULT}
        if call_id:
            call["id"] = call_id
            result["tool_call_id"] = call_id
            result["name"] = probes.NAMES[0]
        return render(shim, [probes.ASKED, probes.CALLED | {"tool_calls": [call]}, result])

    if with_id(None) == with_id(probes.CALL_IDS[0]):
        return ""
    long_id = "call_0123456789abcdef"
    return _load_shim("call_ids", ids="any" if with_id(long_id) else "nine characters")


def _load_shim(name: str, **settings: str) -> str:
    """Return one of this folder's Jinja files, after a line that sets each of its `shim_` variables."""
    lines = [f"{{%- set shim_{key} = {json.dumps(value, ensure_ascii=False)} %}}\n" for key, value in settings.items()]
    return "".join(lines) + (files(__name__) / f"{name}.jinja").read_text(encoding="utf-8")
