"""Watching whether the engines sample from the model that is being trained."""

import logging

from nemo_rl.config.run import RunConfig
from nemo_rl.metrics import Metrics

log = logging.getLogger("nemo_rl")


class GapAlarm:
    """It sounds when the gap first passes the limit, whenever it has doubled since, and in the run's last lines."""

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._key = f"{config.algorithm}.max_logprob_error"
        self._level = config.rl.max_logprob_error

    def check(self, step: int, metrics: Metrics) -> None:
        if (gap := metrics.get("logprob_error", 0.0)) <= self._level:
            return
        self._level = 2 * gap
        causes = "the engine's precision is too low (try policy.precision=fp16 or fp32), or it runs the model otherwise"
        if self._config.max_staleness:
            causes = f"the samples are too stale (lower {self._config.algorithm}.max_staleness), {causes}"
        log.error(
            f"THE SAMPLER AND THE TRAINER DISAGREE. At step {step} their log-probs differ by {gap:.3g} a token, and "
            f"{self._key} is {self._config.rl.max_logprob_error:g}. The run learns from another model's samples. "
            f"Either {causes}."
        )

    def summary(self, history: list[Metrics]) -> list[str]:
        limit = self._config.rl.max_logprob_error
        count = sum((row.get("train/logprob_error") or 0) > limit for row in history)
        return [f"WARNING: train/logprob_error passed {self._key} ({limit:g}) in {count} of the steps."] * bool(count)
