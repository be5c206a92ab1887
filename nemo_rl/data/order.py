"""Which rows each step takes."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from operator import index
from typing import Any, Protocol

import numpy as np
import torch

from nemo_rl.config.data import DataConfig
from nemo_rl.errors import UserError
from nemo_rl.seeds import derive_seed
from nemo_rl.user_code import UserCode, call_by_name


class Order(Protocol):
    """An endless series of steps."""

    @property
    def steps_per_epoch(self) -> int: ...

    def next_step(self) -> list[int]: ...

    def feed_back(self, rewards: list[float]) -> None:
        """Take the mean reward of each row of the first step that has had none. Later ones may have been drawn."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class RowOrder:
    """An epoch's order depends on the seed and the epoch alone."""

    def __init__(self, rows: int, per_step: int, *, seed: int, shuffle: bool, drop_last: bool) -> None:
        self._rows, self._per_step, self._seed, self._shuffle = rows, per_step, seed, shuffle
        self._usable = rows - rows % per_step if drop_last else rows
        self._epoch = self._position = 0
        self._order = self._draw()

    @property
    def steps_per_epoch(self) -> int:
        return -(-self._usable // self._per_step)

    def next_step(self) -> list[int]:
        if self._position >= self._usable:
            self.load_state_dict({"epoch": self._epoch + 1, "position": 0})
        start, self._position = self._position, min(self._position + self._per_step, self._usable)
        return self._order[start : self._position].tolist()

    def feed_back(self, rewards: list[float]) -> None:
        """Rewards do not change this order."""

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "position": self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "epoch" not in state:
            raise UserError("data.sampler: the checkpoint's run had a sampler, so this one needs it too")
        self._epoch, self._position = state["epoch"], state["position"]
        self._order = self._draw()

    def _draw(self) -> np.ndarray:
        order = np.arange(self._rows)
        if self._shuffle:  # NumPy keeps RandomState's streams the same in every release
            np.random.RandomState(derive_seed(self._seed, "order", self._epoch) % 2**32).shuffle(order)
        return order


class SamplerOrder:
    """The order of a user's sampler. Its state is what it has been told, so it resumes with no code of its own."""

    _sampler: Any
    _indices: Iterator[Any]
    _history: list[list[Any]]  # each step's rows, its rewards, and how many steps had been drawn when those came
    _fed: int  # steps

    def __init__(self, records: Sequence[Any], per_step: int, config: DataConfig, seed: int) -> None:
        self._code = UserCode.read(str(config.sampler), "data.sampler")
        self._count, self._per_step, self._config, self._seed = len(records), per_step, config, seed
        offered = {"data_source": _Columns(records), "data_config": config, "seed": seed}
        self._build: Callable[[], Any] = lambda: call_by_name(
            self._code.load(), offered, config.sampler_kwargs, "data.sampler_kwargs"
        )
        self.load_state_dict({"history": []})

    @property
    def steps_per_epoch(self) -> int:
        with self._calling("len"):
            rows = len(self._sampler) if hasattr(self._sampler, "__len__") else self._count
        return max(1, rows // self._per_step if self._config.drop_last else -(-rows // self._per_step))

    def next_step(self) -> list[int]:
        with self._calling("next"):
            rows = self._take()
            if not rows:
                self._indices = iter(self._sampler)
                rows = self._take()
            if not rows or not all(0 <= row < self._count for row in rows):
                raise UserError(f"it must give a step's row numbers, from 0 to {self._count - 1}, and gave {rows}")
        self._history.append([rows, None])
        return rows

    def feed_back(self, rewards: list[float]) -> None:
        rows = self._history[self._fed][0]
        self._history[self._fed] = [rows, rewards, len(self._history)]
        self._fed += 1
        if hasattr(self._sampler, "update"):
            with self._calling("update"):
                self._sampler.update(list(rows), list(rewards))

    def state_dict(self) -> dict[str, Any]:
        return {"history": list(self._history)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history, self._indices, self._fed = [], iter(()), 0
        with self._calling("build"):
            self._sampler = self._build()
        due = defaultdict(list)
        for step, (rows, rewards, *drawn) in enumerate(state.get("history", ()), 1):
            self.next_step()
            self._history[-1][0] = rows  # those that were trained, should the sampler have changed since
            if rewards is not None:
                due[drawn[0] if drawn else step].append(rewards)  # older checkpoints were all synchronous
            for each in due.pop(step, ()):
                self.feed_back(each)

    def _take(self) -> list[int]:
        rows = list(map(index, islice(self._indices, self._per_step)))
        return [] if self._config.drop_last and len(rows) < self._per_step else rows

    @contextmanager
    def _calling(self, occasion: str) -> Iterator[None]:
        """The global generators get a seed for this call, and go on as they were afterwards."""
        seed = derive_seed(self._seed, "sampler", occasion, len(self._history))
        python, numpy, tensors = random.getstate(), np.random.get_state(), torch.get_rng_state()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        try:
            with self._code.blamed("data.sampler"):
                yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(tensors)


class _Columns(Sequence[dict[str, Any]]):
    """Records as the rows that they were read from."""

    def __init__(self, records: Sequence[Any]) -> None:
        self._records = records

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, at: Any) -> Any:
        return _Columns(self._records[at]) if isinstance(at, slice) else self._records[at].row
