"""Small chats that are given to a template to learn what it does with each part of a message.

Each part is a made-up word, so searching the rendered text for it shows whether and where the template wrote it.
"""

from typing import Any

from nemo_rl.data.task import Message, Tool

# Words that no template writes by itself. They are ASCII, so that no escaping changes them.
QUESTION = "Qzquestion"
REASONING = "Qzreasoning"
CONTENT = "Qzcontent"
RESULT = "Qzresult"
DESCRIPTION = "Qzdescription"
NAMES = ("qznamea", "qznameb")
KEYS = ("qzkeya", "qzkeyb")  # in this order also where a template sorts them
VALUES = ("Qzvaluea", "Qzvalueb")
CALL_IDS = ("qzcallida", "qzcallidb")  # Mistral's templates insist on nine characters

ASKED: Message = {"role": "user", "content": QUESTION}
ANSWERED: Message = {"role": "assistant", "content": CONTENT}
REASONED: Message = ANSWERED | {"reasoning_content": REASONING}

_PROPERTIES = {key: {"type": "string", "description": "A value"} for key in KEYS}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": [KEYS[0]]}
TOOLS: list[Tool] = [
    {"type": "function", "function": {"name": name, "description": DESCRIPTION, "parameters": _PARAMETERS}}
    for name in NAMES
]
ARGUMENTS = {KEYS[0]: VALUES[0]}


def calling(*arguments: Any) -> Message:
    """Return a reply with a call for each of these arguments, of which there may be two."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": call_arguments}}
        for call_id, name, call_arguments in zip(CALL_IDS, NAMES, arguments, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


CALLED = calling(ARGUMENTS)
RETURNED: Message = {"role": "tool", "content": RESULT, "name": NAMES[0], "tool_call_id": CALL_IDS[0]}
