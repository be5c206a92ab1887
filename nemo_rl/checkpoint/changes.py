"""Check that a checkpoint belongs to the run that is about to resume it.

Every option is compared, except those whose field is marked `SAME_RESULT` or `BY_CONTENT`.
"""

import re
from typing import Any

from pydantic_core import to_jsonable_python

from nemo_rl.checkpoint.digests import Digest, is_digest, is_digest_of
from nemo_rl.checkpoint.store import Checkpoint
from nemo_rl.config.credentials import HIDDEN, without_credentials
from nemo_rl.config.expressions import escaped
from nemo_rl.config.hiding import hide_secrets, hide_secrets_around_expressions
from nemo_rl.config.masking import mask
from nemo_rl.config.meaning import changes_the_result, fields_along
from nemo_rl.config.run import ALGORITHMS, RunConfig
from nemo_rl.config.schema import flatten, options
from nemo_rl.errors import UserError

_ABOUT_RESUMING = ("checkpoint.resume", "checkpoint.load_path", "checkpoint.allow_changes")
# A run from before these options was not trained with their defaults. Those of `data` change what rows are read as,
# which the hash of the rows shows. It does not show how they are drawn or cut.
_NEW_WITH_ANOTHER_DEFAULT = re.compile(r"data\.(?!dataset_shares|tokenization\.).*|\w+\.router_replay")


def describe(config: RunConfig, contents: dict[str, str]) -> dict[str, Any]:
    """Return everything that decides what a run learns, as a flat dict to store in its checkpoints.

    `contents` holds the hashes of the run's inputs. No secret is stored: a credential becomes `<hidden>`, and any other
    value that `config.yaml` does not show becomes a `Digest`.
    """
    other_algorithms = set(ALGORITHMS) - {config.algorithm}
    sections = {name: value for name, value in config.as_compared().items() if name not in other_algorithms}
    shown = flatten(config.as_saved())
    description: dict[str, Any] = {"the algorithm": config.algorithm}
    for key, value in flatten(sections).items():
        if changes_the_result(key):
            description[key] = _value_or_digest(key, value, shown)
    return description | contents


def described_now(checkpoint: Checkpoint, current: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's description, with the default of each option of `current` that its release did not have."""
    saved = checkpoint.state["description"]
    known = flatten(checkpoint.options()) | saved  # a description leaves out the name of a local model
    defaults = {}
    for key in current:
        is_an_option = key.partition(".")[0] in RunConfig.model_fields
        if not is_an_option or key in known or _NEW_WITH_ANOTHER_DEFAULT.fullmatch(key):
            continue
        *_, (option, field) = fields_along(key)
        is_missing = option not in known and not any(other.startswith(f"{option}.") for other in known)
        if is_missing and not field.is_required():
            default = flatten({option: to_jsonable_python(field.get_default(call_default_factory=True))})
            defaults[key] = default.get(key)
    return defaults | saved


def refuse_changes(saved: dict[str, Any], current: dict[str, Any], checkpoint: str) -> None:
    """Compare two results of `describe`, a checkpoint's and this run's, and raise a `UserError` if they differ."""
    changes = [f"  {key}: {change}" for key, change in _changes(saved, current).items()]
    if changes:
        advice = (
            "Set checkpoint.allow_changes=true to resume anyway, checkpoint.resume=never to start afresh, "
            "or another name or logger.log_dir to keep the two apart."
        )
        raise UserError("\n".join([f"this run differs from the one in {checkpoint}:", *changes, advice]))


def all_changes(checkpoint: Checkpoint, description: dict[str, Any], shown: dict[str, Any]) -> dict[str, str]:
    """Return how a run differs from its checkpoint, also in the options that are free to change. No secret is shown.

    `description` is the run's result of `describe`, and `shown` its config as it is saved.
    """
    saved = described_now(checkpoint, description)
    before = flatten(checkpoint.options())
    now = flatten(shown)
    mappings = tuple(f"{key}." for key, _ in options())  # the keys in these are the user's, and may come and go
    changes = {}
    for key in before | now:
        if key in _ABOUT_RESUMING or (key in saved and key in description):
            continue
        if (key in before and key in now) or key.startswith(mappings):
            old, new = _as_shown_now(key, before.get(key), now.get(key)), now.get(key)
            if not _is_equal_where_known(old, new):
                changes[key] = f"{old!r} -> {new!r}"
    changes = _changes(saved, description) | changes
    return {key: mask(change) for key, change in changes.items()}


def _as_shown_now(key: str, before: Any, now: Any) -> Any:
    """Return an option's earlier value without the secrets that an earlier release may have stored in plain text."""
    if "${" in str(now) and "${" not in str(before):  # that release stored what the expression gave
        return HIDDEN
    if before == now:
        return before
    name = "" if key in dict(options()) else key.rpartition(".")[2]
    return hide_secrets_around_expressions(before, name)


def _changes(saved: dict[str, Any], current: dict[str, Any]) -> dict[str, str]:
    """Compare two results of `describe`, and return each change as text, by its key."""
    changes = {}
    for key in saved | current:
        if _is_compared(key, saved, current) and not _is_unchanged(key, saved, current):
            changes[key] = _describe_change(key, saved.get(key), current.get(key))
    return changes


def _is_compared(key: str, saved: dict[str, Any], current: dict[str, Any]) -> bool:
    """Return whether a difference in this key counts as a change.

    A key that only one side has is usually an option or an input that the other release lacked, which is no change.
    It does count in a section whose keys the user chooses, such as the arguments to a reward.
    """
    if key in saved and key in current:
        return True
    if key not in saved and re.search(r"\.max_calls_per_minute$|\.(cluster|offload)\.", key):
        return False  # format 2 did not store an argument of such a name
    return bool(re.search("kwargs.|_overrides", key))


def _value_or_digest(key: str, value: Any, shown: dict[str, Any]) -> Any:
    """Return the value if the saved config shows it, and else its digest."""
    if value == HIDDEN:
        return value
    while key not in shown:  # one expression gave the whole section
        key = key.rpartition(".")[0]
    if shown[key] == value or (isinstance(value, str) and shown[key] == escaped(value)):
        return value
    return Digest(value, str(shown[key]))


def _is_unchanged(key: str, saved: dict[str, Any], current: dict[str, Any]) -> bool:
    """Return whether a key still has its saved value, as far as the checkpoint lets us tell."""
    before = saved.get(key)
    now = current.get(key)
    if isinstance(now, Digest):
        now = now.value
    if is_digest(before):
        return now == HIDDEN or is_digest_of(before, now)
    # The first release hid a whole mapping if its name looked secret, so nothing is known of the keys in it.
    if any(key.startswith(f"{other}.") for other, value in saved.items() if value == HIDDEN):
        return True
    return _is_equal_where_known(before, now)


def _is_equal_where_known(before: Any, now: Any) -> bool:
    """Compare two values, and let `<hidden>` at any depth equal anything."""
    if HIDDEN in (before, now):
        return True
    if isinstance(before, list) and isinstance(now, list):
        return len(before) == len(now) and all(map(_is_equal_where_known, before, now))
    if isinstance(before, dict) and isinstance(now, dict):
        return before.keys() == now.keys() and all(_is_equal_where_known(before[key], now[key]) for key in before)
    if isinstance(before, str):  # the first release stored a URL's query and a connection string whole
        return without_credentials(before) == now
    return before == now


def _describe_change(key: str, before: Any, now: Any) -> str:
    """Return a change as `old -> new`, without showing a secret."""
    if is_digest(now):
        return f"{now['shown']} has another value than it had"
    if is_digest(before):
        return f"{before['shown']} -> {now!r}"
    # An earlier release may have stored a secret in plain text.
    name = key.rpartition(".")[2] if "kwargs." in key else ""
    return f"{hide_secrets(before, name)!r} -> {now!r}"
