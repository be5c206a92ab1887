"""Hashes of what a run reads. They tell two runs apart that have the same command but different data or code."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nemo_rl.checkpoint.changes import describe
from nemo_rl.config.run import RunConfig
from nemo_rl.config.schema import flatten
from nemo_rl.config.section import is_custom
from nemo_rl.errors import UserError
from nemo_rl.models.copies import ModelCopies
from nemo_rl.user_code import UserCode

_VALIDATION_SCHEDULE = ("val_period", "val_at_start")  # these say when validation runs, and do not change its metrics


@dataclass(frozen=True)
class Inputs:
    """The hashes of a run's data and code."""

    contents: dict[str, str]  # of the training rows, the reward and the like, by their names in a message
    validation: str  # of its rows and options; empty if the run has none

    @classmethod
    def of(cls, config: RunConfig, contents: dict[str, str], validation_rows: str) -> "Inputs":
        options = config.training.model_dump(mode="json")
        validation_options = {
            key: value for key, value in options.items() if key.startswith("val_") and key not in _VALIDATION_SCHEDULE
        }
        validation = _hash([validation_rows, validation_options]) if config.data.has_validation else ""
        return cls(contents | dict(_imported_code(config)), validation)

    def description(self, config: RunConfig, copies: ModelCopies) -> dict[str, Any]:
        """Return all that decides what the run learns. A local model counts by its files, and not by its path."""
        files = {f"the files of {key}": fingerprint for key, fingerprint in copies.fingerprints().items()}
        described = describe(config, self.contents | files)
        return {key: value for key, value in described.items() if key not in copies.starts}


def _imported_code(config: RunConfig) -> Iterator[tuple[str, str]]:
    """Yield a hash of the neighbouring files that each piece of the user's code imports.

    `data.dataset_class` is left out, because the rows that it yields are hashed instead.
    """
    sections = config.model_dump(mode="json", include={config.algorithm, "data", "policy"})
    for key, value in flatten(sections).items():
        if key == "data.dataset_class":
            continue
        codes = []
        for reference in value if isinstance(value, list) else [value]:
            if isinstance(reference, str) and is_custom(reference):
                with suppress(UserError):  # it may be plain text that only looks like PATH.py:NAME
                    codes.append(UserCode.read(reference, key))
        if codes:
            yield f"the hash of what {key} imports", _hash([code.neighbours() for code in codes])
        if codes and key == "policy.backend":
            yield f"the hash of {key}", codes[0].fingerprint


def _hash(value: Any) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()
