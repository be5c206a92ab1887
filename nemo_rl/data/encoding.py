"""From examples to tokens, with those to train on marked."""

import logging
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from nemo_rl.config.data import DataConfig
from nemo_rl.data.media import loses_media
from nemo_rl.data.table import Table
from nemo_rl.data.tally import Tally, filtered_out
from nemo_rl.data.task import Chat, Example, Text
from nemo_rl.data.template import Template, says
from nemo_rl.errors import UserError

log = logging.getLogger("nemo_rl")

# A sequence's text, in stretches that are by turns context and trained. The first is context.
Stretches = list[str]


class Marked(NamedTuple):
    """One sequence. A side has several where the template rewrites earlier turns."""

    side: int
    tokens: "array[int]"
    trained: bytes


@dataclass(frozen=True)
class Encoded:
    sequences: list[Marked]  # none if the row is dropped
    remarks: list[str] = field(default_factory=list)  # why, or what was changed


@dataclass(frozen=True)
class Encoder:
    """`target` is the assistant's turns, the last of them, or the token at which a classifier reads its score."""

    template: Template
    config: DataConfig
    max_length: int
    target: Literal["all", "last", "score"]
    pad_token: int | None = None  # a classifier skips these at the end

    def encode(self, examples: Table[Example], key: str) -> tuple[Table[Example], Table[list[Marked]]]:
        """The examples that can be trained on, and their sequences."""
        kept, tally = array("q"), Tally()
        options = self.config.tokenization, self.config.dataset_cfg.filter, self.max_length, self.target, self.pad_token

        def usable() -> Iterator[list[Marked]]:
            settings = f"examples 1 {self.template.fingerprint} {options!r}"
            for index, row in enumerate(examples.map_chunks(self.encode_chunk, settings, self.config)):
                for remark in row.remarks:
                    tally.add(remark, examples[index].location, dropped=not row.sequences)
                if row.sequences:
                    kept.append(index)
                    yield row.sequences

        table = Table(usable())
        if not self.config.tokenization.add_special_tokens and not any(isinstance(e.sides[0], Text) for e in examples):
            log.warning("data.tokenization.add_special_tokens has no effect on %s: its rows are chats.", key)
        tally.report(key, len(examples))
        return examples.select(kept), table

    def encode_chunk(self, examples: list[Example]) -> list[Encoded]:
        rows = [self._render(example) for example in examples]
        # A stretch is tokenised behind the one before it, as some tokenizers treat the start of a text differently.
        texts = {text for row, _ in rows for _, parts in row for a, b in pairwise(parts) for text in (a, a + b)}
        texts |= {parts[0] for row, _ in rows for _, parts in row}
        tokens = dict(zip(texts, self.template.encode(list(texts)), strict=True))
        return [
            self._fit([self._mark(side, parts, tokens, example) for side, parts in row], remarks, example)
            for example, (row, remarks) in zip(examples, rows, strict=True)
        ]

    def _render(self, example: Example) -> tuple[list[tuple[int, Stretches]], list[str]]:
        sequences, remarks = [], set[str]()
        for number, side in enumerate(example.sides):
            try:
                if isinstance(side, Text):
                    texts = [[side.context, side.continuation + self._end_of_text]]
                elif self.target == "score":
                    texts = [[self.template.render(side.messages, side.tools)]]
                else:
                    texts = self._turns(side, remarks)
            except UserError as error:
                raise UserError(f"{example.location}: {error}") from error
            except Exception as error:  # a template is a program, and can raise anything
                return [], [f"the chat template refuses them: {error}"]
            sequences += [(number, ["".join(parts)] if self.target == "score" else parts) for parts in texts]
        return sequences, sorted(remarks)

    @property
    def _end_of_text(self) -> str:
        return (self.template.tokenizer.eos_token or "") if self.config.tokenization.add_special_tokens else ""

    def _turns(self, chat: Chat, remarks: set[str]) -> list[Stretches]:
        """Each turn behind the very prompt that it would be sampled from. Turns that agree share a sequence."""
        sequences: list[Stretches] = []
        so_far = None
        for index in chat.turns[-1:] if self.target == "last" else chat.turns:
            if index == 0:  # a greeting has no prompt
                continue
            prompt, reply = self.template.turn(chat.messages[: index + 1], chat.tools)
            if so_far is not None and prompt.startswith(so_far):
                sequences[-1] += [prompt[len(so_far) :], reply]
            else:
                sequences.append([prompt, reply])
            so_far = prompt + reply
            if not says(so_far, chat.messages[index]["content"]):
                remarks.add("the chat template leaves out part of a reply, which is therefore not trained")
        return sequences

    def _mark(self, side: int, parts: Stretches, known: dict[str, list[int]], example: Example) -> Marked:
        tokens, trained = array("i", known[parts[0]]), bytearray(len(known[parts[0]]))
        for number, (before, part) in enumerate(pairwise(parts), 1):
            start, both = known[before], known[before + part]
            # If a token spans the two, the prompt keeps the tokens that it has at inference.
            own = both[len(start) :] if both[: len(start)] == start else self.template.encode([part])[0]
            tokens.extend(own)
            trained += bytes([number % 2]) * len(own)
        if isinstance(example.sides[side], Text) and self.config.tokenization.add_special_tokens:
            opening = self.template.opening_tokens
            if tokens[: len(opening)].tolist() != opening:
                tokens, trained = array("i", opening) + tokens, bytearray(len(opening)) + trained
        if self.target == "score":
            while len(tokens) > 1 and tokens[-1] == self.pad_token:
                tokens.pop()
            trained = bytearray(len(tokens) - 1) + b"\1"
        return Marked(side, tokens, bytes(trained))

    def _fit(self, sequences: list[Marked], remarks: list[str], example: Example) -> Encoded:
        sides = len(example.sides)
        if not sequences:
            return Encoded([], remarks or ["nothing to train on"])
        longest = max(len(sequence.tokens) for sequence in sequences)
        if reason := filtered_out(self.config.dataset_cfg.filter, longest):
            return Encoded([], [reason])
        too_long = f"longer than {self.max_length} tokens (data.tokenization.max_length or policy.max_seq_len)"
        if is_cut := longest > self.max_length:
            side = self.config.tokenization.truncation_side
            if side is None or (side, self.target) == ("right", "score"):
                return Encoded([], [too_long])
            remarks = [*remarks, f"{too_long}, and truncated on the {side}"]
            # A pair loses as much from each side's left, so that their prompts stay the same.
            cuts = [
                (longest if sides > 1 else len(s.tokens)) - self.max_length if side == "left" else 0 for s in sequences
            ]
            whole, sequences = sequences, [self._cut(s, max(0, cut)) for s, cut in zip(sequences, cuts, strict=True)]
            if any(loses_media(a.tokens, b.tokens) for a, b in zip(whole, sequences, strict=True)):
                raise UserError(
                    f"{example.location} is {too_long}, and the cut would go through an image or a video. Raise the "
                    "limit, or drop such rows with data.tokenization.truncation_side=null."
                )
        # Nothing predicts a sequence's first token.
        sequences = [s._replace(trained=b"\0" + s.trained[1:]) for s in sequences if any(s.trained[1:])]
        if len({sequence.side for sequence in sequences}) < sides:
            return Encoded(
                [], [f"{too_long}, with nothing to train on within that" if is_cut else "nothing to train on"]
            )
        if sides > 1 and len({tuple(s.tokens.tobytes() for s in sequences if s.side == i) for i in (0, 1)}) == 1:
            return Encoded([], ["chosen and rejected are the same" + " once truncated" * is_cut])
        return Encoded(sequences, remarks)

    def _cut(self, sequence: Marked, left: int) -> Marked:
        start = int(left > 0 and sequence.tokens[0] == self.template.tokenizer.bos_token_id)  # which stays
        rest = slice(start + left, left + self.max_length)
        return Marked(
            sequence.side, sequence.tokens[:start] + sequence.tokens[rest], bytes(start) + sequence.trained[rest]
        )
