"""Tokenising supervised examples, and marking the tokens to train on."""

import hashlib
import logging
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Literal, NamedTuple

import numpy as np

from nemo_rl.config.data import DataConfig
from nemo_rl.data.cache import cached
from nemo_rl.data.chat.shims import Feature, features_of
from nemo_rl.data.chat.turns import Unwritable, write_scored, write_turn
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.media import loses_media
from nemo_rl.data.row_variables import remarks_on_unread
from nemo_rl.data.tally import Remark, Tally, filtered_out
from nemo_rl.data.task import Chat, Example, Text, turn_weight
from nemo_rl.data.template import Template, TemplateRefusal
from nemo_rl.errors import UserError

log = logging.getLogger("nemo_rl")

_NOTHING_TO_TRAIN = Remark("Dropped {rows} with nothing to train on", drops=True)
_WEIGHTED = Remark("Trained the weighted turns of {rows} in full, because any weight above 0 counts as 1", drops=False)
_HIDDEN_REASONING = Remark("The chat template hides the reasoning of {rows} from the reward model", drops=False)
_PROMPT_LIMIT_KEY = "data.tokenization.max_prompt_length"
_CHARACTERS_PER_TOKEN = 16  # far more than usual, so that a text of this many for each token is worth measuring


class TokenSequence(NamedTuple):
    """One sequence of tokens, with the mask of those that are trained.

    A chat becomes several sequences if its template rewrites earlier turns, as by dropping their reasoning.
    """

    side: int  # 0 for a demonstration or a chosen response, and 1 for a rejected one
    tokens: "array[int]"
    trained: bytes  # 1 for each token that is trained, and 0 for each other


@dataclass
class _Rendered:
    """A row as text."""

    # For each sequence, the index of its alternative and its text as segments: context, trained, context and so on.
    sequences: list[tuple[int, list[str]]] = field(default_factory=list)
    remarks: set[Remark] = field(default_factory=set)
    features: frozenset[Feature] = frozenset()


class Encoded(NamedTuple):
    """A row as tokens."""

    sequences: list[TokenSequence]  # none if the row is dropped
    remarks: list[Remark]  # why, or what was changed
    features: frozenset[Feature] = frozenset()


@dataclass(frozen=True)
class Encoder:
    """Turns examples into sequences of tokens within the limit on length, and reports the rows that it drops or cuts.

    Attributes:
        template: The tokenizer with its chat template.
        config: The `data` section.
        max_length: The most tokens that a sequence may have.
        target: What is trained: "all" of the assistant's turns, only the "last" of them, "every_token" of a
            conversation, or for "score" the one token at which a reward model reads its score.
        pad_token: The token that a reward model skips at the end of a sequence.
    """

    template: Template
    config: DataConfig
    max_length: int
    target: Literal["all", "last", "every_token", "score"]
    pad_token: int | None = None  # a classifier skips these at the end

    def encode(self, examples: DiskList[Example], key: str) -> tuple[DiskList[Example], DiskList[list[TokenSequence]]]:
        """Return the examples that can be trained on, and their sequences. `key` names the data in messages."""
        settings = [
            self.template.fingerprint,
            self.config.tokenization.model_dump(exclude={"padding_side"}),
            self.config.dataset_cfg.filter.model_dump(),
            [self.max_length, self.target, self.pad_token, key],
        ]
        kept, sequences, features = cached(examples, "tokens", settings, lambda: self._encode_all(examples, key))
        self.template.used_features |= features
        return examples.select(kept), sequences

    def _encode_all(
        self, examples: DiskList[Example], key: str
    ) -> tuple[np.ndarray, DiskList[list[TokenSequence]], set[Feature]]:
        """Return the indices of the examples that are kept, their sequences, and the features that any example uses."""
        kept = array("q")
        features: set[Feature] = set()
        tally = Tally()

        def usable() -> Iterator[list[TokenSequence]]:
            for index, row in enumerate(examples.map_chunks(self.encode_chunk, self.config.num_workers)):
                features.update(row.features)
                for remark in row.remarks:
                    tally.add(remark, examples[index].location)
                if row.sequences:
                    kept.append(index)
                    yield row.sequences

        sequences = DiskList(usable(), examples.cache_folder)
        if not self.config.tokenization.add_special_tokens:
            has_plain_text = any(isinstance(example.alternatives[0], Text) for example in examples)
            if not has_plain_text:
                log.warning("data.tokenization.add_special_tokens has no effect on %s: its rows are chats.", key)
        tally.report(key, len(examples))
        return np.asarray(kept), sequences, features

    def encode_chunk(self, examples: list[Example]) -> list[Encoded]:
        """Render and tokenise some examples. All their segments go to the tokenizer together, which is faster."""
        rows = [self._render(example) for example in examples]
        pairs: list[tuple[str, str]] = []  # each segment, after the one that precedes it
        for row in rows:
            for _, segments in row.sequences:
                pairs += pairwise(["", *segments])
        tokenized = iter(self.template.encode_in_place(pairs))

        encoded = []
        for example, row in zip(examples, rows, strict=True):
            sequences = []
            for alternative, segments in row.sequences:
                segment_tokens = list(islice(tokenized, len(segments)))
                sequences.append(self._mark(alternative, segment_tokens, example))
            limited = self._apply_length_limits(sequences, sorted(row.remarks), example)
            encoded.append(limited._replace(features=row.features))
        return encoded

    def _render(self, example: Example) -> _Rendered:
        """Write an example as text. If the template cannot write it, the result has only the reason."""
        row = _Rendered()
        for index, alternative in enumerate(example.alternatives):
            try:
                if isinstance(alternative, Text):
                    sequences = self._render_text(alternative)
                else:
                    sequences = self._render_chat(alternative, row)
            except UserError as error:
                raise UserError(f"{example.location}: {error}") from error
            except TemplateRefusal as error:
                remark = Remark(f"Dropped {{rows}} that the chat template refuses: {error}", drops=True)
                return _Rendered(remarks={remark})
            except Unwritable as error:
                remark = Remark(f"Dropped {{rows}} because {error}", drops=True)
                return _Rendered(remarks={remark})
            row.sequences += [(index, segments) for segments in sequences]
        return row

    def _render_text(self, text: Text) -> list[list[str]]:
        """Return the segments of a plain text's one sequence."""
        continuation = text.continuation
        if self.config.tokenization.add_special_tokens:
            continuation += self.template.tokenizer.eos_token or ""
        if self.target == "score":
            return [[text.context + continuation]]
        return [[text.context, continuation]]

    def _render_chat(self, chat: Chat, row: _Rendered) -> list[list[str]]:
        """Return the segments of each of a chat's sequences, and add any remarks and features to `row`.

        Each turn is written after the very prompt that it would be sampled from. It joins the previous sequence if that
        prompt continues it, and otherwise starts a new one.
        """
        messages = [self.template.structured(message, chat.tools) for message in chat.messages]
        row.features |= features_of(messages, chat.tools)
        variables = self.template.variables_read(chat.variables, chat.tools)
        row.remarks.update(remarks_on_unread(chat.variables, variables))
        if self.target == "score":
            scored = write_scored(self.template, messages, chat.tools, variables)
            if scored.hides_reasoning:
                row.remarks.add(_HIDDEN_REASONING)
            return [[scored.text]]
        if self.target == "every_token" and chat.start == 0:  # a prompt with a response of its own starts later
            return [["", write_scored(self.template, messages, chat.tools, variables).text]]
        sequences: list[list[str]] = []
        previous_text = None
        turns = chat.turns[-1:] if self.target == "last" else chat.turns
        for index in turns:
            if index == 0:  # a greeting has no prompt
                continue
            prompt, reply, omitted_roles = write_turn(self.template, messages[: index + 1], chat.tools, variables)
            if previous_text is not None and prompt.startswith(previous_text):
                sequences[-1] += [prompt[len(previous_text) :], reply]
            else:
                sequences.append([prompt, reply])
            previous_text = prompt + reply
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
        if self.config.tokenization.cuts_prompts:
            return False
        bounds = self.config.dataset_cfg.filter
        limit = max(self.max_length, bounds.min_length, bounds.max_length or 0)
        return len(prompt) > _CHARACTERS_PER_TOKEN * limit and len(self.template.encode_after("", prompt)) > limit

    def _mark(self, alternative: int, segments: list["array[int]"], example: Example) -> TokenSequence:
        """Join the tokens of a sequence's segments, and mark those of every second one as trained."""
        tokens = array("i")
        trained = bytearray()
        for index, segment in enumerate(segments):
            mask = b"\0" if index % 2 == 0 else b"\1"
            tokens.extend(segment)
            trained += mask * len(segment)
        if isinstance(example.alternatives[alternative], Text) and self.config.tokenization.add_special_tokens:
            opening = self.template.opening_tokens
            if tokens[: len(opening)].tolist() != opening:
                tokens[:0] = array("i", opening)
                trained[:0] = bytes(len(opening))
        if self.target == "score":  # only the last token that is not padding
            while len(tokens) > 1 and tokens[-1] == self.pad_token:
                tokens.pop()
            trained = bytearray(len(tokens) - 1) + b"\1"
        return TokenSequence(alternative, tokens, bytes(trained))

    def _apply_length_limits(self, sequences: list[TokenSequence], remarks: list[Remark], example: Example) -> Encoded:
        """Filter and truncate a row's sequences, and drop the row if it then has nothing to learn from."""
        if not sequences:
            reasons = [remark for remark in remarks if remark.drops]
            return Encoded([], reasons or [_NOTHING_TO_TRAIN])
        longest = max(len(sequence.tokens) for sequence in sequences)
        if reason := filtered_out(self.config.dataset_cfg.filter, longest):
            return _dropped(f"that are {reason}")

        prompt_limit = self.config.tokenization.max_prompt_length
        if prompt_limit and self.target != "score" and max(map(_prompt_length, sequences)) > prompt_limit:
            remark = f"Cut the prompts of {{rows}} to their last {prompt_limit} tokens ({_PROMPT_LIMIT_KEY})"
            remarks = [*remarks, Remark(remark, drops=False)]
            sequences = [_with_short_prompt(sequence, prompt_limit, example) for sequence in sequences]
            longest = max(len(sequence.tokens) for sequence in sequences)

        limit = f"{self.max_length} tokens ({self._limit_key})"
        is_truncated = longest > self.max_length
        if is_truncated:
            truncation_side = self.config.tokenization.truncation_side
            would_lose_score_token = truncation_side == "right" and self.target == "score"
            if truncation_side is None or would_lose_score_token:
                return _dropped(f"that are longer than {limit}")
            side = "right" if truncation_side == "right" else "left"
            remarks = [*remarks, Remark(f"Truncated {{rows}} on the {side} to {limit}", drops=False)]
            sequences = self._truncated(sequences, longest, example)

        trainable = []
        tokens_by_alternative: list[list[bytes]] = [[] for _ in example.alternatives]
        for sequence in sequences:
            # Nothing predicts a sequence's first token, so it is never trained.
            if any(sequence.trained[1:]):
                trainable.append(sequence._replace(trained=b"\0" + sequence.trained[1:]))
                tokens_by_alternative[sequence.side].append(sequence.tokens.tobytes())
        if not all(tokens_by_alternative):
            if is_truncated:
                return _dropped(f"with nothing to train on within {limit}")
            return Encoded([], [_NOTHING_TO_TRAIN])
        if len(tokens_by_alternative) == 2 and tokens_by_alternative[0] == tokens_by_alternative[1]:
            if is_truncated:
                return _dropped("in which chosen and rejected are the same once truncated")
            return _dropped("in which chosen and rejected are the same")
        if example.is_rejected:
            trainable = [sequence._replace(side=1) for sequence in trainable]
        return Encoded(trainable, remarks)

    @property
    def _limit_key(self) -> str:
        return "data.tokenization.max_length" if self.config.tokenization.max_length else "policy.max_seq_len"

    def _truncated(self, sequences: list[TokenSequence], longest: int, example: Example) -> list[TokenSequence]:
        """Cut each of a row's sequences to `max_length`, on the side that `truncation_side` names."""
        side = self.config.tokenization.truncation_side
        kept = []
        for sequence in sequences:
            if side == "keep_end":
                kept.append(_last_tokens(sequence, self.max_length))
            elif side == "left":
                # Chosen and rejected lose the same number of tokens, so that their prompts stay the same.
                length = longest if len(example.alternatives) > 1 else len(sequence.tokens)
                kept.append(self._cut(sequence, max(0, length - self.max_length)))
            else:
                kept.append(self._cut(sequence, 0))
            if loses_media(sequence.tokens, kept[-1].tokens):
                raise UserError(
                    f"{example.location} is longer than {self.max_length} tokens ({self._limit_key}), and the cut "
                    "would go through an image or a video. Raise the limit, or drop such rows with "
                    "data.tokenization.truncation_side=null."
                )
        return kept

    def _cut(self, sequence: TokenSequence, left: int) -> TokenSequence:
        """Remove `left` tokens from the start, after any BOS token, and then all beyond `max_length`."""
        keeps_bos = left > 0 and sequence.tokens[0] == self.template.tokenizer.bos_token_id
        num_bos = 1 if keeps_bos else 0
        rest = slice(num_bos + left, left + self.max_length)
        tokens = sequence.tokens[:num_bos] + sequence.tokens[rest]
        trained = bytes(num_bos) + sequence.trained[rest]
        return TokenSequence(sequence.side, tokens, trained)


def fingerprint_of_tokens(rows: DiskList[list[TokenSequence]]) -> str:
    """Return a hash of all tokens, and of which are trained. It is the same in every release."""

    def compute() -> str:
        digest = hashlib.blake2b(digest_size=16)
        for row in rows:
            digest.update(b"".join(tokens.tobytes() + trained for _, tokens, trained in row))
        return digest.hexdigest()

    return cached(rows, "fingerprint", [], compute)


def count_sides(rows: DiskList[list[TokenSequence]]) -> tuple[int, int]:
    """Return how many rows have a chosen or good response, and how many a rejected or bad one."""

    def compute() -> tuple[int, int]:
        counts = Counter(side for row in rows for side in {sequence.side for sequence in row})
        return counts[0], counts[1]

    return cached(rows, "sides", [], compute)


def _prompt_length(sequence: TokenSequence) -> int:
    return max(0, sequence.trained.find(1))


def _last_tokens(sequence: TokenSequence, count: int) -> TokenSequence:
    return TokenSequence(sequence.side, sequence.tokens[-count:], sequence.trained[-count:])


def _with_short_prompt(sequence: TokenSequence, limit: int, example: Example) -> TokenSequence:
    """Remove all but the last `limit` tokens of a sequence's prompt."""
    cut = _last_tokens(sequence, limit + len(sequence.tokens) - _prompt_length(sequence))
    if loses_media(sequence.tokens, cut.tokens):
        raise UserError(
            f"{example.location} has a prompt of more than {limit} tokens ({_PROMPT_LIMIT_KEY}), and the cut would go "
            "through an image or a video. Raise the limit."
        )
    return cut


def _dropped(which: str) -> Encoded:
    """Return a dropped row. `which` completes the sentence "Dropped 3 of 10 rows ..."."""
    return Encoded([], [Remark(f"Dropped {{rows}} {which}", drops=True)])
