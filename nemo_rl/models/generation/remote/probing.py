"""Helpers that check a running server against the run, and report a mismatch as a mistake in `generation.urls`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nemo_rl.errors import UserError
from nemo_rl.models.generation.interface import EngineSpec
from nemo_rl.models.generation.remote.http import ServerClient, ServerError
from nemo_rl.models.generation.remote.settings import KEY_VARIABLES


@contextmanager
def probing(spec: EngineSpec, http: ServerClient, how_to_start: str) -> Iterator[None]:
    """Turn errors in the block into a `UserError` about this server.

    A `UserError` in the block should continue a sentence whose subject is the server, as in "needs --some-flag".
    """
    try:
        yield
    except ServerError as error:
        is_key = error.status == 401
        advice = f"Keys are read from {KEY_VARIABLES[spec.backend]}." if is_key else f"Start it with {how_to_start}."
        raise UserError(f"generation.urls: {error}\n{advice}") from None
    except UserError as error:
        raise UserError(f"generation.urls: {http.name} {error}") from None
    except (KeyError, TypeError):
        raise UserError(f"generation.urls: this is not {http.name}, or not a version that is supported") from None


def dtype_named(name: str) -> torch.dtype:
    """Return the type that a server says it computes in, to which a merged adapter is rounded."""
    return vars(torch)[name.removeprefix("torch.")]


def check_length(spec: EngineSpec, longest: int, option: str) -> None:
    """Raise a `UserError` if the server's context is too short for the run. `option` is the flag that sets it."""
    if longest < spec.max_seq_len:
        raise UserError(
            f"has room for samples of {longest} tokens. Raise its {option}, "
            f"or lower policy.max_seq_len ({spec.max_seq_len})."
        )
