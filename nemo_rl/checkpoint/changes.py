"""Check that a checkpoint belongs to the run that is about to resume it.

Every option is compared, except those whose field is marked `SAME_RESULT` or `BY_CONTENT`.
"""

import re
from typing import Any

from nemo_rl.checkpoint.digests import Digest, is_digest, is_digest_of
from nemo_rl.config.credentials import HIDDEN, without_credentials
from nemo_rl.config.expressions import escaped
from nemo_rl.config.hiding import hide_secrets
from nemo_rl.config.meaning import changes_the_result
from nemo_rl.config.run import ALGORITHMS, RunConfig
from nemo_rl.config.schema import flatten
from nemo_rl.errors import UserError


def describe(config: RunConfig, contents: dict[str, str]) -> dict[str, Any]:
    """Return all that decides what a run learns, for its checkpoints. `contents` holds hashes of its inputs.

    A credential is only `<hidden>`. Any other value that `config.yaml` does not show is a `Digest`.
    """
    algorithm = config.algorithm
    others = set(ALGORITHMS) - {algorithm}
    flat = flatten({name: value for name, value in config.as_compared().items() if name not in others})
    options = {key: value for key, value in flat.items() if changes_the_result(key)}
    shown = flatten(config.as_saved())
    options = {key: _storable(key, value, shown) for key, value in options.items()}
    return {"the algorithm": algorithm} | options | contents


def refuse_changes(saved: dict[str, Any], current: dict[str, Any], checkpoint: str) -> None:
    """Raise a `UserError` that lists how a checkpoint's description differs from this run's, if it does."""
    keys = [key for key in saved | current if _is_compared(key, saved, current)]
    changed = [key for key in keys if not _is_unchanged(key, saved, current)]
    changes = [f"  {key}: {_change(saved.get(key), current.get(key), key)}" for key in changed]
    if changes:
        raise UserError(
            "\n".join([f"this run differs from the one in {checkpoint}:", *changes])
            + "\nSet checkpoint.allow_changes=true to resume anyway, checkpoint.resume=never to start afresh, "
            "or another name or logger.log_dir to keep the two apart."
        )


def _is_compared(key: str, saved: dict[str, Any], current: dict[str, Any]) -> bool:
    """Whether a difference in this key counts as a change.

    An option that the checkpoint's release did not have is no change, but a new argument to the reward is.
    """
    if key in saved and key in current:
        return True
    if key not in saved and re.search(r"\.max_calls_per_minute$|\.(cluster|offload)\.", key):
        return False  # format 2 did not store an argument of such a name
    return bool(re.search("kwargs.|_overrides", key))


def _storable(key: str, value: Any, shown: dict[str, Any]) -> Any:
    """Return the value if the saved config shows it, and else its digest."""
    if value == HIDDEN:
        return value
    while key not in shown:  # one expression gave the whole section
        key = key.rpartition(".")[0]
    if shown[key] == value or (isinstance(value, str) and shown[key] == escaped(value)):
        return value
    return Digest(value, str(shown[key]))


def _is_unchanged(key: str, saved: dict[str, Any], current: dict[str, Any]) -> bool:
    before = saved.get(key)
    now = current.get(key)
    if isinstance(now, Digest):
        now = now.value
    if is_digest(before):
        return now == HIDDEN or is_digest_of(before, now)
    # The first release hid a whole mapping for its name, so nothing is known of the keys in it.
    if any(key.startswith(f"{other}.") for other, value in saved.items() if value == HIDDEN):
        return True
    return _is_equal_where_known(before, now)


def _is_equal_where_known(before: Any, now: Any) -> bool:
    if HIDDEN in (before, now):
        return True
    if isinstance(before, list) and isinstance(now, list):
        return len(before) == len(now) and all(map(_is_equal_where_known, before, now))
    if isinstance(before, dict) and isinstance(now, dict):
        return before.keys() == now.keys() and all(_is_equal_where_known(before[key], now[key]) for key in before)
    if isinstance(before, str):  # the first release stored a URL's query and a connection string whole
        return without_credentials(before) == now
    return before == now


def _change(before: Any, now: Any, key: str) -> str:
    """Word a change without showing a hidden value, of which an earlier release may have stored the old one."""
    if is_digest(now):
        return f"{now['shown']} has another value than it had"
    if is_digest(before):
        return f"{before['shown']} -> {now!r}"
    name = key.rpartition(".")[2] if "kwargs." in key else ""
    return f"{hide_secrets(before, name)!r} -> {now!r}"
