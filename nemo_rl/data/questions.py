"""What each row asks, kept as hashes, by which `held_out` finds the rows that share a prompt or a conversation."""

import hashlib
import json
from array import array
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nemo_rl.data.task import Message

_ENCODER = json.JSONEncoder(sort_keys=True, default=str)


def stable_hash(value: Any) -> int:
    """Return a 64-bit hash of a value, which is the same in every process and release."""
    return int.from_bytes(hashlib.blake2b(_ENCODER.encode(value).encode(), digest_size=8).digest(), signed=True)


class Question(NamedTuple):
    """What a row asks, whichever algorithm reads it."""

    whole: Any  # equal for rows with the same prompt
    turns: list[list[Any]]  # at least one, each a message after any system message or picture that precedes it

    @classmethod
    def of_text(cls, text: str) -> "Question":
        """Return the question of a plain text, which is one turn."""
        return cls(whole=text, turns=[[text]])

    @classmethod
    def of_chat(cls, messages: list[Message], media: list[list[str]]) -> "Question":
        """Return the question of a chat. `media` has the markers of its images and those of its videos."""
        asked = [message for message in messages if message["role"] != "assistant"]
        whole = [message["content"] for message in asked] + media

        # A system message or a picture is no turn of its own: it sets the turn after it apart from the same words.
        turns = []
        pending = [markers[0] for markers in media]
        for message in asked:
            pending.append(message["content"])
            if message["role"] != "system":
                turns.append(pending)
                pending = []
        if not turns:
            turns.append(pending or [""])
        return cls(whole, turns)


@dataclass(frozen=True)
class Questions:
    """Hashes of many rows' questions."""

    prompts: np.ndarray  # a hash of each row's whole question
    turn_counts: np.ndarray  # how many turns each row has
    # These two are flat arrays, with an entry for each turn of each row.
    prefixes: np.ndarray  # a hash of the row's turns up to and including this one
    turns: np.ndarray  # a hash of this turn alone

    def select(self, rows: np.ndarray) -> "Questions":
        """Return the questions of the rows with these indices."""
        counts = self.turn_counts[rows]
        shifts = start_offsets(self.turn_counts)[rows] - start_offsets(counts)
        positions = np.repeat(shifts, counts) + np.arange(counts.sum())
        return Questions(self.prompts[rows], counts, self.prefixes[positions], self.turns[positions])

    def followed_by(self, other: "Questions") -> "Questions":
        """Return these rows' questions, and after them the other's."""
        return Questions(
            np.concatenate([self.prompts, other.prompts]),
            np.concatenate([self.turn_counts, other.turn_counts]),
            np.concatenate([self.prefixes, other.prefixes]),
            np.concatenate([self.turns, other.turns]),
        )


class QuestionHasher:
    """Makes `Questions` of rows as they are read, without keeping their text."""

    def __init__(self) -> None:
        self._prompts = array("q")
        self._turn_counts = array("q")
        self._prefixes = array("q")
        self._turns = array("q")

    def add(self, question: Question) -> None:
        """Hash the next row's question."""
        self._prompts.append(stable_hash(question.whole))
        self._turn_counts.append(len(question.turns))
        prefix = 0
        for turn in question.turns:
            prefix = stable_hash([prefix, turn])
            self._prefixes.append(prefix)
            self._turns.append(stable_hash(turn[-1]))

    def finish(self) -> Questions:
        """Return the hashes of all the rows that were added."""
        return Questions(
            prompts=np.asarray(self._prompts),
            turn_counts=np.asarray(self._turn_counts),
            prefixes=np.asarray(self._prefixes),
            turns=np.asarray(self._turns),
        )


def start_offsets(counts: np.ndarray) -> np.ndarray:
    """Return the position at which each row's entries start in a flat array, given how many each row has."""
    return np.cumsum(counts) - counts
