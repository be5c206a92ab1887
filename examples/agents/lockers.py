"""Questions that only a tool can answer: the codes of lockers."""

import zlib

LOCKERS = {"test": range(100, 160), "warm-up": range(160, 260), "train": range(260, 1000)}
PARAMETERS = {"properties": {"locker": {"type": "integer"}}, "required": ["locker"], "type": "object"}


def look_up(locker: int) -> int:
    """Get a locker's code."""
    return 1000 + zlib.crc32(str(locker).encode()) % 9000


def questions(path: str) -> list[dict]:
    return [{"question": f"What is the code of locker {n}?", "answer": look_up(n)} for n in LOCKERS[path]]


def demonstrations(path: str) -> list[dict]:
    """A sloppy assistant, which shows how a call is written. One time in five it makes one, and else it guesses."""
    schema = {"name": "look_up", "description": look_up.__doc__, "parameters": PARAMETERS}
    rows = []
    for locker, row in zip(LOCKERS[path], questions(path), strict=True):
        chat, code = [{"role": "user", "content": row["question"]}], look_up(-locker)
        if locker % 5 == 0:
            call, code = {"function": {"name": "look_up", "arguments": {"locker": locker}}}, row["answer"]
            chat += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(code)}]
        chat += [{"role": "assistant", "content": f"The code is {code}."}]
        rows.append({"messages": chat, "tools": [{"type": "function", "function": schema}]})
    return rows
