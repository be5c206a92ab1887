"""Reading rows that a loop brings, in the same way as those of the run's data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from nemo_rl.batch import Batch
from nemo_rl.config.data import DataConfig
from nemo_rl.config.objects import is_instance_of
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.encoding import Encoder
from nemo_rl.data.hints import HintWriter
from nemo_rl.data.in_memory import read_object
from nemo_rl.data.loaded import T
from nemo_rl.data.loading import Shape
from nemo_rl.data.parsing import DroppedRow, RowParser
from nemo_rl.data.task import Task
from nemo_rl.errors import UserError
from nemo_rl.runtime.plan.model import ModelPlan
from nemo_rl.runtime.supervised.examples import Examples


@dataclass(frozen=True)
class RowReader:
    """Unlike the run's data, these rows are never dropped: the caller counts on one result for each."""

    options: DataConfig
    model: ModelPlan
    target: Literal["all", "last", "every_token", "score"] = "all"
    hints: HintWriter | None = None

    def encoder(self) -> Encoder:
        limit = self.options.tokenization.max_length or self.model.max_seq_len
        pad_token = self.model.config.get_text_config().pad_token_id
        return Encoder(self.model.template, self.options, limit, self.target, pad_token)

    def batch(self, rows: Iterable[Mapping[str, Any]], *, pairs: bool) -> Batch:
        """Return the rows as a batch, in which each is a group."""
        key = "run.batch_from_rows"
        records = self._read(rows, RowParser.pair if pairs else RowParser.demonstration, key)
        examples = Examples(*self.encoder().encode(records, key), hints=self.hints)
        require_all(len(examples), len(records), key)
        return examples.batch(range(len(examples)))

    def tasks(self, prompts: Iterable[Any], key: str) -> DiskList[Task]:
        """Read prompts to sample from. Each is a row, a user's message as text, or a list of messages."""
        if isinstance(prompts, str | Mapping):
            raise UserError(f"{key} takes a list of prompts. Put a single one in brackets.")
        if not is_instance_of(prompts, "pandas", "DataFrame"):  # which yields the names of its columns
            column = self.options.prompt_key or "prompt"
            prompts = [own if isinstance(own, Mapping) else {column: own} for own in prompts]
            if prompts and all(own.keys() == {"role", "content"} for own in prompts):
                raise UserError(f"{key} takes a list of prompts, and was given one chat. Put it in brackets.")
        return self._read(prompts, RowParser.task, key)

    def _read(self, rows: Iterable[Mapping[str, Any]], shape: Shape[T], key: str) -> DiskList[T]:
        located = list(read_object(rows, key))
        if not located:
            raise UserError(f"{key} was given no rows.")
        template = self.model.template
        shapes = RowParser(self.options, is_vision_model=bool(template.processor), why_no_images=template.why_no_images)
        records = []
        for row in shapes.survey(located):
            try:
                records.append(shape(shapes, row, ""))
            except DroppedRow as reason:
                raise UserError(f"{row.location}: {reason}") from None
        return DiskList(records)


def require_all(kept: int, given: int, key: str) -> None:
    if kept != given:
        raise UserError(f"{key}: {given - kept} of the {given} rows cannot be used, for the reason given above.")
