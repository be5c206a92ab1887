"""The step at which a metric was at its best."""

import logging
import math
from collections.abc import Container
from typing import Any

from nemo_rl.config.rl import RLConfig
from nemo_rl.errors import UserError
from nemo_rl.metrics import Metrics
from nemo_rl.runtime.lifecycle.settings import RunSettings

log = logging.getLogger("nemo_rl")


def _usual_metric(settings: RunSettings) -> str:
    if not isinstance(settings.training, RLConfig):
        return "val/loss"
    return "val/reward" if settings.training.env.has_a_reward else "val/teacher_kl"


class Best:
    """Tracks the best step so far, for `checkpoint.save_best`.

    If a resumed run turns that option off, the earlier best step stays on record, and so its checkpoint is kept.
    """

    def __init__(self, settings: RunSettings, validation: str) -> None:
        """`validation` is a hash of the rows and options that validation uses."""
        options = settings.checkpoint
        self._is_wanted = options.save_best
        self.metric = options.best_metric or _usual_metric(settings)
        lower_is_better = "loss" in self.metric or self.metric.endswith("_kl")
        self._mode = options.best_mode or ("min" if lower_is_better else "max")
        self.step: int | None = None
        self._value = math.nan
        # Two values can be compared only if they are of the same metric, on the same validation rows.
        self._basis = {"by": [self.metric, self._mode], "on": validation if self.metric.startswith("val/") else None}
        self._earlier_basis: dict[str, Any] = {}
        if self._is_wanted and self.metric.startswith("val/") and not settings.has_validation:
            raise UserError(
                f"checkpoint.save_best goes by {self.metric}, and there is no validation data. "
                "Set data.val_dataset_name or data.val_fraction, or another checkpoint.best_metric."
            )

    def record(self, step: int, metrics: Metrics) -> None:
        """Make this step the best if its metric is better. Step 0, the initial model, never counts."""
        is_expected = "val/count" in metrics if self.metric.startswith("val/") else step > 0
        if not (self._is_wanted and is_expected):
            return
        if self.metric not in metrics:
            message = f"checkpoint.best_metric: step {step} has no {self.metric}. It has {', '.join(metrics)}."
            if step <= 1:
                raise UserError(message)
            log.warning(message)  # by now there is work to lose
            return
        value = metrics[self.metric]
        is_better = self.step is None or (value < self._value if self._mode == "min" else value > self._value)
        if step and math.isfinite(value) and is_better:
            self.step = step
            self._value = value

    def state_dict(self) -> dict[str, Any]:
        if not self.step:
            return {}
        basis = self._basis if self._is_wanted else self._earlier_basis
        return basis | {"step": self.step, "value": self._value}

    def load_state_dict(self, state: dict[str, Any], kept: Container[int]) -> None:
        """Restore the best step, if it is one of the `kept` checkpoints and its value can still be compared."""
        self._earlier_basis = {key: state[key] for key in self._basis if key in state}
        is_comparable = not self._is_wanted or self._basis | self._earlier_basis == self._basis
        if state and is_comparable and state["step"] in kept:
            self.step = state["step"]
            self._value = state["value"]
        else:
            self.step = None
            self._value = math.nan
