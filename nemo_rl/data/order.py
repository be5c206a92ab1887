"""Which rows each step takes."""

import numpy as np

from nemo_rl.seeds import derive_seed


class RowOrder:
    """An endless series of steps. An epoch's order depends on the seed and the epoch alone."""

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

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self._epoch, "position": self._position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._epoch, self._position = state["epoch"], state["position"]
        self._order = self._draw()

    def _draw(self) -> np.ndarray:
        order = np.arange(self._rows)
        if self._shuffle:  # NumPy keeps RandomState's streams the same in every release
            np.random.RandomState(derive_seed(self._seed, "order", self._epoch) % 2**32).shuffle(order)
        return order
