"""Recognising credentials by the name that they go by, or by their place in a URL, a connection string or a header."""

import re
from collections.abc import Iterator
from enum import IntEnum

HIDDEN = "<hidden>"


class Secrecy(IntEnum):
    """What a name says of its value."""

    PUBLIC = 0
    UNCLEAR = 1  # `openai_key` is a secret and `target_key` is a column, so both are hidden and compared on resume
    CREDENTIAL = 2  # hidden, and free to change between a checkpoint and its resume


# These three are matched against a name in lower case, with its words joined by `_`.
_PUBLIC_NAME = re.compile(
    r"(answer|prompt|response|label|image|video|\w+_fn|start|end|stop|bos|eos|pad|max|min)_(key|token)"
    r"|(?!.*webhook)(\w+_)?(url|uri|file|path|dir|env|name|type|method|scheme|mode)"
)
_CREDENTIAL_NAME = re.compile(
    r"(^|_)(api_?keys?|password|passwords|passwd|passphrase|authorization|credentials?"
    r"|(access|account|secret|private|subscription|license|signing)_?key"
    r"|(api|access|auth|bearer|refresh|session|security|private|hf|hub|github|gitlab)_?token"
    r"|(api|app|client|consumer|jwt|webhook)_?secret"
    r"|(db|pg|user|admin|proxy|smtp|redis|mysql)_?(pass|pwd|pw|password))(_|$)"
    r"|(^|_)(auth|auth_headers?|cookies?|bearer|pwd|webhook|webhook_url)$"
)
_UNCLEAR_NAME = re.compile(r"(^|_)(key|token|pat|jwt)$|_pass$|(^|_)secrets?(_|$)")
# Within `auth: {...}`, these say who logs in and where.
_PUBLIC_PARTS = ("user", "username", "login", "host", "port", "region")
_QUERY_NAMES = ("sig", "signature", "x_amz_signature", "x_goog_signature", "pass")

_PLACES = [
    re.compile(r"://[^\s/:@\[]*+:(?!\d++[/?#])(?P<secret>[^\s@]{1,2048}+(?:@[^\s@/]*+(?=@))*+)@"),  # user:PASSWORD@
    re.compile(r"https?://(?P<secret>[^\s/:@?#]++)(?::x-oauth-basic|:)?@"),  # TOKEN@
    re.compile(r"^(?:Bearer|Basic(?= (?:<hidden>|\S*[\d=]|\S{16}))) (?P<secret>\S++)\Z"),
    re.compile(r"^(?P<secret>(?:sk-|hf_|gh[pos]_|github_pat_|glpat-|nvapi-|xox[bp]-)(?=.*?[^\W_]{20})[\w-]++)\Z"),
]
_ASSIGNED_NAME = re.compile(r"(?<![\w-])(?P<name>[\w-]++)=")
_ASSIGNED_IN_A_QUERY = re.compile(r"[^\s&#]++")
_ASSIGNED_ELSEWHERE = re.compile(r"'[^']*+'|\"[^\"]*+\"|\{[^{}]*+\}(?=;|\Z)|[^\s;]++")
_HEADER = re.compile(r"(?P<name>[\w-]++): ?(?:Bearer |Basic )?(?P<secret>[^\n]++)")


def secrecy_of(name: str, around: Secrecy = Secrecy.PUBLIC) -> Secrecy:
    """Return what a name says of its value. `around` is the secrecy of the mapping that it is in."""
    words = _words(name)
    if words in _PUBLIC_PARTS or _PUBLIC_NAME.fullmatch(words):
        return Secrecy.PUBLIC
    if _CREDENTIAL_NAME.search(words):
        return Secrecy.CREDENTIAL
    if _UNCLEAR_NAME.search(words):
        return max(around, Secrecy.UNCLEAR)
    return around


def looks_generated(text: str) -> bool:
    """Whether text has a long run of mixed letters and digits, as a key has and a column's name has not."""
    return any(not run.isalpha() and not run.isdigit() for run in re.findall(r"[A-Za-z0-9]{16,}", text))


def credential_spans(text: str) -> list[tuple[int, int]]:
    """Return where credentials stand within a text, in order and without overlaps."""
    found = [match.span("secret") for place in _PLACES for match in place.finditer(text)]
    found += _assigned_credentials(text)
    header = _HEADER.fullmatch(text)
    if header and secrecy_of(header["name"]) is Secrecy.CREDENTIAL:
        found.append(header.span("secret"))
    spans: list[tuple[int, int]] = []
    for start, end in sorted(found):
        if spans and start <= spans[-1][1]:
            spans[-1] = (spans[-1][0], max(end, spans[-1][1]))
        else:
            spans.append((start, end))
    return spans


def without_credentials(text: str) -> str:
    """Return a text with `<hidden>` in place of each credential within it."""
    pieces, position = [], 0
    for start, end in credential_spans(text):
        pieces += [text[position:start], HIDDEN]
        position = end
    return "".join(pieces) + text[position:]


def _assigned_credentials(text: str) -> Iterator[tuple[int, int]]:
    """Find the values of `?key=...` in a URL, and of `password=...` in a connection string."""
    position = 0
    while assignment := _ASSIGNED_NAME.search(text, position):
        name, position = assignment["name"], assignment.end()
        if text.endswith(("?", "&"), 0, assignment.start()):
            is_secret = secrecy_of(name) is not Secrecy.PUBLIC or _words(name) in _QUERY_NAMES
            pattern = _ASSIGNED_IN_A_QUERY
        else:
            is_secret = secrecy_of(name) is Secrecy.CREDENTIAL
            pattern = _ASSIGNED_ELSEWHERE
        if is_secret and (value := pattern.match(text, position)):
            yield value.span()
            position = value.end()


def _words(name: str) -> str:
    """Spell `accessToken` and `X-Api-Key` as `access_token` and `x_api_key`."""
    ending = name[-100:]  # which bounds the work on text that is no name
    return re.sub(r"[\W_]+|(?<=[a-z\d])(?=[A-Z])", "_", ending).lower().strip("_")
