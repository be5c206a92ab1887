"""From examples to tokens, with those to train on marked."""

import logging
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Literal, NamedTuple

from nemo_rl.config.data import DataConfig
from nemo_rl.data.chat.shims import Feature, features_of
from nemo_rl.data.chat.turns import Unwritable, write_scored, write_turn
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.media import loses_media
from nemo_rl.data.tally import Remark, Tally, filtered_out
from nemo_rl.data.task import Chat, Example, Text, turn_weight
from nemo_rl.data.template import Template, TemplateRefusal
from nemo_rl.errors import UserError

log = logging.getLogger("nemo_rl")

_NOTHING_TO_TRAIN = Remark("Dropped {rows} with nothing to train on", drops=True)
_WEIGHTED = Remark("Trained the weighted turns of {rows} in full: a weight only says whether a turn is", drops=False)
_HIDDEN_REASONING = Remark("The chat template hides the reasoning of {rows} from the reward model", drops=False)
_CHARACTERS_A_TOKEN = 16  # far more than usual, so that a text of this many for each token is worth measuring


class Marked(NamedTuple):
    """One sequence. A side has several where the template rewrites earlier turns."""

    side: int
    tokens: "array[int]"
    trained: bytes


@dataclass
class _Rendered:
    """A row as text."""

    # Each sequence has its side, and its text in stretches that are by turns context and trained, context first.
    sequences: list[tuple[int, list[str]]] = field(default_factory=list)
    remarks: set[Remark] = field(default_factory=set)
    features: frozenset[Feature] = frozenset()


class Encoded(NamedTuple):
    """A row as tokens."""

    sequences: list[Marked]  # none if the row is dropped
    remarks: list[Remark]  # why, or what was changed
    features: frozenset[Feature] = frozenset()


@dataclass(frozen=True)
class Encoder:
    """`target` is the assistant's turns, the last of them, or the token at which a classifier reads its score."""

    template: Template
    config: DataConfig
    max_length: int
    target: Literal["all", "last", "score"]
    pad_token: int | None = None  # a classifier skips these at the end

    def encode(self, examples: DiskList[Example], key: str) -> tuple[DiskList[Example], DiskList[list[Marked]]]:
        """Return the examples that can be trained on, and their sequences."""
        kept = array("q")
        tally = Tally()
        options = self.config.tokenization, self.config.dataset_cfg.filter, self.max_length, self.target, self.pad_token

        def usable() -> Iterator[list[Marked]]:
            settings = f"examples 3 {self.template.fingerprint} {options!r}"
            for index, row in enumerate(examples.map_chunks(self.encode_chunk, settings, self.config)):
                self.template.used_features |= row.features
                for remark in row.remarks:
                    tally.add(remark, examples[index].location)
                if row.sequences:
                    kept.append(index)
                    yield row.sequences

        table = DiskList(usable())
        if not self.config.tokenization.add_special_tokens and not any(
            isinstance(e.alternatives[0], Text) for e in examples
        ):
            log.warning("data.tokenization.add_special_tokens has no effect on %s: its rows are chats.", key)
        tally.report(key, len(examples))
        return examples.select(kept), table

    def encode_chunk(self, examples: list[Example]) -> list[Encoded]:
        rows = [self._render(example) for example in examples]
        in_place = [pair for row in rows for _, stretches in row.sequences for pair in pairwise(["", *stretches])]
        tokens = iter(self.template.encode_in_place(in_place))
        encoded = []
        for example, row in zip(examples, rows, strict=True):
            sequences = [self._mark(side, list(islice(tokens, len(own))), example) for side, own in row.sequences]
            encoded.append(self._fit(sequences, sorted(row.remarks), example)._replace(features=row.features))
        return encoded

    def _render(self, example: Example) -> _Rendered:
        row = _Rendered()
        for number, side in enumerate(example.alternatives):
            try:
                sequences = self._plain(side) if isinstance(side, Text) else self._chat(side, row)
            except UserError as error:
                raise UserError(f"{example.location}: {error}") from error
            except TemplateRefusal as error:
                return _Rendered(remarks={Remark(f"Dropped {{rows}} that the chat template refuses: {error}", True)})
            except Unwritable as error:
                return _Rendered(remarks={Remark(f"Dropped {{rows}} because {error}", True)})
            row.sequences += [(number, stretches) for stretches in sequences]
        return row

    def _plain(self, text: Text) -> list[list[str]]:
        end = (self.template.tokenizer.eos_token or "") if self.config.tokenization.add_special_tokens else ""
        stretches = [text.context, text.continuation + end]
        return [["".join(stretches)] if self.target == "score" else stretches]

    def _chat(self, chat: Chat, row: _Rendered) -> list[list[str]]:
        """Write each turn behind the very prompt that it would be sampled from. Turns that agree share a sequence."""
        messages = [self.template.structured(message, chat.tools) for message in chat.messages]
        row.features |= features_of(messages, chat.tools)
        if self.target == "score":
            scored = write_scored(self.template, messages, chat.tools)
            if scored.hides_reasoning:
                row.remarks.add(_HIDDEN_REASONING)
            return [[scored.text]]
        sequences: list[list[str]] = []
        so_far = None
        turns = chat.turns[-1:] if self.target == "last" else chat.turns
        for index in turns:
            if index == 0:  # a greeting has no prompt
                continue
            prompt, reply, omitted_roles = write_turn(self.template, messages[: index + 1], chat.tools)
            if so_far is not None and prompt.startswith(so_far):
                sequences[-1] += [prompt[len(so_far) :], reply]
            else:
                sequences.append([prompt, reply])
            so_far = prompt + reply
            for role in omitted_roles:
                row.remarks.add(Remark(f"The chat template leaves a {role} message out of {{rows}}", drops=False))
            if turn_weight(messages[index]) != 1:
                row.remarks.add(_WEIGHTED)
            # A template may drop reasoning when the user speaks, so only then are all later prompts longer.
            if index != chat.turns[-1] and messages[index - 1]["role"] == "user" and self._is_past_the_cut(prompt):
                break
        return sequences

    def _is_past_the_cut(self, prompt: str) -> bool:
        """Whether nothing behind this prompt can be trained, or change what the filter says of the row."""
        if self.config.tokenization.truncation_side == "left":
            return False
        bounds = self.config.dataset_cfg.filter
        limit = max(self.max_length, bounds.min_length, bounds.max_length or 0)
        return len(prompt) > _CHARACTERS_A_TOKEN * limit and len(self.template.encode_after("", prompt)) > limit

    def _mark(self, side: int, stretches: list["array[int]"], example: Example) -> Marked:
        tokens = array("i")
        trained = bytearray()
        for number, own in enumerate(stretches):
            tokens.extend(own)
            trained += bytes([number % 2]) * len(own)
        if isinstance(example.alternatives[side], Text) and self.config.tokenization.add_special_tokens:
            opening = self.template.opening_tokens
            if tokens[: len(opening)].tolist() != opening:
                tokens[:0] = array("i", opening)
                trained[:0] = bytes(len(opening))
        if self.target == "score":
            while len(tokens) > 1 and tokens[-1] == self.pad_token:
                tokens.pop()
            trained = bytearray(len(tokens) - 1) + b"\1"
        return Marked(side, tokens, bytes(trained))

    def _fit(self, sequences: list[Marked], remarks: list[Remark], example: Example) -> Encoded:
        """Apply the limits of length, and drop a row that then has nothing to learn from."""
        if not sequences:
            return Encoded([], [remark for remark in remarks if remark.drops] or [_NOTHING_TO_TRAIN])
        longest = max(len(sequence.tokens) for sequence in sequences)
        if reason := filtered_out(self.config.dataset_cfg.filter, longest):
            return _dropped(f"that are {reason}")
        limit = f"{self.max_length} tokens ({self._limit_key})"
        is_cut = longest > self.max_length
        if is_cut:
            side = self.config.tokenization.truncation_side
            if side is None or (side, self.target) == ("right", "score"):
                return _dropped(f"that are longer than {limit}")
            remarks = [*remarks, Remark(f"Truncated {{rows}} on the {side} to {limit}", drops=False)]
            sequences = self._truncated(sequences, longest, example)
        # Nothing predicts a sequence's first token.
        sequences = [s._replace(trained=b"\0" + s.trained[1:]) for s in sequences if any(s.trained[1:])]
        if len({sequence.side for sequence in sequences}) < len(example.alternatives):
            return _dropped(f"with nothing to train on within {limit}") if is_cut else Encoded([], [_NOTHING_TO_TRAIN])
        by_side = {
            tuple(s.tokens.tobytes() for s in sequences if s.side == i) for i in range(len(example.alternatives))
        }
        if len(by_side) < len(example.alternatives):
            return _dropped(f"in which chosen and rejected are the same{' once truncated' if is_cut else ''}")
        return Encoded(sequences, remarks)

    @property
    def _limit_key(self) -> str:
        return "data.tokenization.max_length" if self.config.tokenization.max_length else "policy.max_seq_len"

    def _truncated(self, sequences: list[Marked], longest: int, example: Example) -> list[Marked]:
        kept = []
        for sequence in sequences:
            # A pair loses as much from each side's left, so that their prompts stay the same.
            length = longest if len(example.alternatives) > 1 else len(sequence.tokens)
            left = max(0, length - self.max_length) if self.config.tokenization.truncation_side == "left" else 0
            kept.append(self._cut(sequence, left))
            if loses_media(sequence.tokens, kept[-1].tokens):
                raise UserError(
                    f"{example.location} is longer than {self.max_length} tokens ({self._limit_key}), and the cut "
                    "would go through an image or a video. Raise the limit, or drop such rows with "
                    "data.tokenization.truncation_side=null."
                )
        return kept

    def _cut(self, sequence: Marked, left: int) -> Marked:
        start = int(left > 0 and sequence.tokens[0] == self.template.tokenizer.bos_token_id)  # which stays
        rest = slice(start + left, left + self.max_length)
        return Marked(
            sequence.side, sequence.tokens[:start] + sequence.tokens[rest], bytes(start) + sequence.trained[rest]
        )


def _dropped(which: str) -> Encoded:
    return Encoded([], [Remark(f"Dropped {{rows}} {which}", drops=True)])
