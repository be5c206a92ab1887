"""Reasoning that a reply holds between think tags."""

THINK_START = "<think>"
THINK_END = "</think>"


def split_reasoning(text: str) -> tuple[str, str]:
    """Return a reply's reasoning and its answer, without the tags. The prompt may have held the first tag."""
    reasoning, _, answer = text.rpartition(THINK_END)
    return reasoning.strip().removeprefix(THINK_START).strip(), answer.strip()


def starts_in_reasoning(prompt: str) -> bool:
    """Whether the template's generation prompt has opened the reasoning for the reply."""
    return prompt.rstrip().endswith(THINK_START)


def is_still_reasoning(prompt: str, reply: str) -> bool:
    """Whether a reply has begun to reason, and has not finished."""
    has_begun = starts_in_reasoning(prompt) or reply.lstrip().startswith(THINK_START)
    return has_begun and THINK_END not in reply
