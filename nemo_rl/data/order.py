"""Which rows each step takes."""

import math
import operator
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, islice
from typing import Any, Protocol

import numpy as np
import torch

from nemo_rl.config.data import DataConfig
from nemo_rl.errors import UserError
from nemo_rl.seeds import derive_seed
from nemo_rl.user_code import UserCode
from nemo_rl.user_options import call_by_name, validated


class Order(Protocol):
    """Chooses the rows of each step, without end."""

    @property
    def steps_per_epoch(self) -> int:
        """The number of steps in one pass over the rows."""

    def next_step(self) -> list[int]:
        """Return the numbers of the next step's rows."""

    def feed_back(self, rewards: list[float]) -> None:
        """Take each row's mean reward, for the oldest step that has had none. Later steps may have been drawn."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint needs to continue with the next step."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a state that `state_dict` has returned."""


class RowOrder:
    """Goes through all rows, epoch after epoch. An epoch's order depends only on the seed and the epoch.

    With `chances`, which has a probability for each row, an epoch is instead as many independent draws.
    """

    def __init__(
        self, rows: int, per_step: int, *, seed: int, shuffle: bool, drop_last: bool, chances: np.ndarray | None = None
    ) -> None:
        self._chances = chances
        self._rows = rows
        self._per_step = per_step
        self._seed = seed
        self._shuffle = shuffle
        self._rows_per_epoch = rows - rows % per_step if drop_last else rows
        self._epoch = 0
        self._position = 0
        self._order = self._order_of_epoch()

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self._rows_per_epoch / self._per_step)

    def next_step(self) -> list[int]:
        if self._position >= self._rows_per_epoch:
            self.load_state_dict({"epoch": self._epoch + 1, "position": 0})
        start = self._position
        self._position = min(start + self._per_step, self._rows_per_epoch)
        return self._order[start : self._position].tolist()

    def feed_back(self, rewards: list[float]) -> None:
        """Do nothing, since rewards do not change this order."""

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "position": self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "epoch" not in state:
            raise UserError("data.sampler: the checkpoint's run had a sampler, so this one needs it too")
        self._epoch = state["epoch"]
        self._position = state["position"]
        self._order = self._order_of_epoch()

    def _order_of_epoch(self) -> np.ndarray:
        # NumPy keeps RandomState's streams the same in every release.
        generator = np.random.RandomState(derive_seed(self._seed, "order", self._epoch) % 2**32)
        if self._chances is not None:
            return generator.choice(self._rows, self._rows, p=self._chances)
        order = np.arange(self._rows)
        if self._shuffle:
            generator.shuffle(order)
        return order


def chances_by_share(records: Sequence[Any], shares: Sequence[float]) -> np.ndarray:
    """Return each row's probability in a draw that gives each source its share. The rows come source by source."""
    sizes = np.array([sum(1 for _ in rows) for _, rows in groupby(record.dataset for record in records)])
    if len(sizes) != len(shares):
        raise UserError(f"data.dataset_shares: only {len(sizes)} of the {len(shares)} sources have any rows left")
    return np.repeat(np.array(shares) / sum(shares) / sizes, sizes)


class SamplerOrder:
    """Takes the order from the user's sampler.

    A checkpoint holds the steps that were drawn and the rewards that were fed back. Resuming builds a new sampler and
    replays those, so the sampler needs no code to save its state.
    """

    _sampler: Any
    _indices: Iterator[Any]
    _history: list[list[Any]]  # each step's rows, its rewards, and how many steps had been drawn when those came
    _steps_fed_back: int

    def __init__(self, records: Sequence[Any], per_step: int, config: DataConfig, seed: int) -> None:
        self._code = UserCode.read(str(config.sampler), "data.sampler")
        self._records = records
        self._per_step = per_step
        self._config = config
        self._seed = seed
        self.load_state_dict({"history": []})

    @property
    def steps_per_epoch(self) -> int:
        with self._calling_sampler("len"):
            rows = len(self._sampler) if hasattr(self._sampler, "__len__") else len(self._records)
        steps = rows // self._per_step if self._config.drop_last else math.ceil(rows / self._per_step)
        return max(1, steps)

    def next_step(self) -> list[int]:
        count = len(self._records)
        with self._calling_sampler("next"):
            rows = self._take_step()
            if not rows:  # the epoch is over
                self._indices = iter(self._sampler)
                rows = self._take_step()
            if not rows or not all(0 <= row < count for row in rows):
                raise UserError(f"it must give a step's row numbers, from 0 to {count - 1}, and gave {rows}")
        self._history.append([rows, None])
        return rows

    def feed_back(self, rewards: list[float]) -> None:
        rows = self._history[self._steps_fed_back][0]
        self._history[self._steps_fed_back] = [rows, rewards, len(self._history)]
        self._steps_fed_back += 1
        if hasattr(self._sampler, "update"):
            with self._calling_sampler("update"):
                self._sampler.update(list(rows), list(rewards))

    def state_dict(self) -> dict[str, Any]:
        return {"history": list(self._history)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Build a new sampler, and replay the saved steps and rewards in the order in which they happened."""
        self._history = []
        self._indices = iter(())
        self._steps_fed_back = 0
        with self._calling_sampler("build"):
            self._sampler = self._build_sampler()
        rewards_due = defaultdict(list)  # by the number of steps that had been drawn when they came
        for step, (rows, rewards, *drawn) in enumerate(state.get("history", ()), 1):
            self.next_step()
            self._history[-1][0] = rows  # the rows that were trained, in case the sampler has changed since
            if rewards is not None:
                steps_drawn = drawn[0] if drawn else step  # checkpoints without this count were all synchronous
                rewards_due[steps_drawn].append(rewards)
            for due in rewards_due.pop(step, ()):
                self.feed_back(due)

    def _build_sampler(self) -> Any:
        sampler_class = self._code.load()
        inputs = {"data_source": _RowView(self._records), "data_config": self._config, "seed": self._seed}
        options = validated(sampler_class, self._config.sampler_kwargs, "data.sampler_kwargs", inputs)
        return call_by_name(sampler_class, inputs, options)

    def _take_step(self) -> list[int]:
        """Return the sampler's next rows for one step, or an empty list if its epoch is over."""
        rows = [operator.index(row) for row in islice(self._indices, self._per_step)]  # they may be tensors
        if self._config.drop_last and len(rows) < self._per_step:
            return []
        return rows

    @contextmanager
    def _calling_sampler(self, occasion: str) -> Iterator[None]:
        """Seed the global random generators for one call of the sampler, and restore them afterwards."""
        seed = derive_seed(self._seed, "sampler", occasion, len(self._history))
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        torch_state = torch.get_rng_state()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        try:
            with self._code.blamed("data.sampler"):
                yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            torch.set_rng_state(torch_state)


class _RowView(Sequence[dict[str, Any]]):
    """Shows tasks or examples as the rows that they were read from."""

    def __init__(self, records: Sequence[Any]) -> None:
        self._records = records

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _RowView(self._records[index])
        return self._records[index].row
