"""What the players of verifiers' two forms share. The prefix keeps these modules apart from an environment's own."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from nrl_worker import Json, causes

NO_ADDRESS = "unset:"  # how a client's address begins if the user has given it none
ONLY_ONE_ROLE = "Every reply of the policy would be trained with the one reward."
# The errors of the usual clients, by package and class, since an environment need not have these installed.
_SERVICE_ERRORS = {
    ("builtins", "ConnectionError"),
    ("builtins", "TimeoutError"),
    ("socket", "gaierror"),
    ("http", "HTTPException"),
    ("urllib", "URLError"),
    ("urllib3", "HTTPError"),
    ("requests", "RequestException"),
    ("httpx", "HTTPError"),
    ("aiohttp", "ClientError"),
    ("openai", "APIError"),
    ("anthropic", "APIError"),
    ("verifiers", "InfraError"),
}


def is_of_a_service(error: BaseException) -> bool:
    """Whether an error is that of a connection or an API, or was caused by one."""
    classes = (kind for cause in causes(error) for kind in type(cause).__mro__)
    return any((kind.__module__.partition(".")[0], kind.__name__) in _SERVICE_ERRORS for kind in classes)


def as_row(messages: list[Mapping[str, Any]], answer: Any, content: Any) -> Json:
    """Return the text of a task's prompt and answer, which the run shows and measures, and a hash of its `content`."""
    prompt = [{"role": message["role"], "content": _text(message.get("content"))} for message in messages]
    digest = hashlib.sha256(json.dumps(content, sort_keys=True, default=_type_name).encode()).hexdigest()[:16]
    is_plain = isinstance(answer, str | int | float) and answer != ""
    return {"prompt": prompt, "answer": answer if is_plain else None, "content": digest}


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return content or ""


def _type_name(value: Any) -> str:
    """Stand in for an object, whose `repr` may hold its address."""
    return type(value).__name__
