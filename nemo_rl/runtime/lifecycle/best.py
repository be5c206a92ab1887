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
    """The best step so far. It stays on record, and so is kept, also while a resumed run does not ask for one."""

    def __init__(self, settings: RunSettings, validation: str) -> None:
        """`validation` is a hash of the rows and options that validation uses."""
        options = settings.checkpoint
        self._is_wanted = options.save_best
        self.metric = options.best_metric or _usual_metric(settings)
        self._mode = options.best_mode or ("min" if "loss" in self.metric or self.metric.endswith("_kl") else "max")
        self.step: int | None = None
        self._value = math.nan
        self._basis = {"by": [self.metric, self._mode], "on": validation if self.metric.startswith("val/") else None}
        self._earlier_basis: dict[str, Any] = {}
        if self._is_wanted and self.metric.startswith("val/") and not settings.validates:
            raise UserError(
                f"checkpoint.save_best goes by {self.metric}, and there is no validation data. "
                "Set data.val_dataset_name or data.val_fraction, or another checkpoint.best_metric."
            )

    def note(self, step: int, metrics: Metrics) -> None:
        """The initial model is no candidate."""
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
            self.step, self._value = step, value

    def state_dict(self) -> dict[str, Any]:
        basis = self._basis if self._is_wanted else self._earlier_basis
        return basis | {"step": self.step, "value": self._value} if self.step else {}

    def load_state_dict(self, state: dict[str, Any], kept: Container[int]) -> None:
        """A value of another metric, or on other rows, cannot be compared, so the search then begins anew."""
        self._earlier_basis = {key: state[key] for key in self._basis if key in state}
        is_comparable = not self._is_wanted or self._basis | self._earlier_basis == self._basis
        holds = bool(state) and is_comparable and state["step"] in kept
        self.step, self._value = (state["step"], state["value"]) if holds else (None, math.nan)
