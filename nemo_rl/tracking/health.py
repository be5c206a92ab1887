"""The known ways in which a run dies, read from its metrics. The terminal and the report show the same findings."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any, NamedTuple

_WINDOW = 5  # steps that a mean is taken over, so that one odd batch raises nothing
_QUIET = 20  # steps after which a symptom that returns is news again
_NO_SIGNAL = 0.95
_TRUNCATED = 0.5
_TIMED_OUT = 0.1
_ENTROPY_SHARE, _ENTROPY = 0.1, 0.02
_SPIKE, _SPIKE_BASIS = 10, 50


class Symptom(NamedTuple):
    title: str
    evidence: str
    advice: str
    size: float = 1.0  # it is announced again when this has doubled
    lingers: int = 0  # steps for which it stands after it was last seen


@dataclass
class Finding:
    symptom: Symptom  # as it was last announced
    step: int  # at which that was
    first: int
    last: int
    count: int = 1

    @property
    def message(self) -> str:
        return f"{self.symptom.title.upper()}. At step {self.step} {self.symptom.evidence}. {self.symptom.advice}"


class Health:
    def __init__(self, algorithm: str, config: Mapping[str, Any], history: Iterable[Mapping[str, Any]] = ()) -> None:
        """`config` is the contents of `config.yaml`, perhaps of an earlier release."""
        self._algorithm, self._options = algorithm, config.get(algorithm, {})
        self._rows: deque[Mapping[str, Any]] = deque(maxlen=_SPIKE_BASIS + 1)
        self._first_entropy: float | None = None
        self._step = 0
        self.findings: dict[str, Finding] = {}
        for row in history:
            self.note(row)

    def note(self, row: Mapping[str, Any]) -> list[Finding]:
        """Take the next line of `metrics.jsonl`, and return what is news."""
        self._step, news = (step := row["step"]), []
        self._rows.append(row)
        for symptom in (
            *self._equal_rewards(),
            *self._truncation(),
            *self._timeouts(),
            *self._collapse(),
            *self._drift(),
            *self._spikes(),
        ):
            if not (finding := self.findings.get(symptom.title)):
                news.append(self.findings.setdefault(symptom.title, Finding(symptom, step, step, step)))
                continue
            if step - finding.last > _QUIET or symptom.size > 2 * finding.symptom.size:
                finding.symptom, finding.step = symptom, step
                news.append(finding)
            finding.last, finding.count = step, finding.count + 1
        return news

    def stands(self, finding: Finding) -> bool:
        return self._step - finding.last <= finding.symptom.lingers

    def standing(self) -> list[str]:
        return [
            f"{each.symptom.title} in {each.count} of the steps, up to the end. {each.symptom.advice}"
            for each in self.findings.values()
            if self.stands(each)
        ]

    def passed(self) -> list[str]:
        return [
            f"Resolved: {each.symptom.title.lower()} in {each.count} of the steps, last at step {each.last}."
            for each in self.findings.values()
            if not self.stands(each)
        ]

    def _mean(self, name: str) -> float | None:
        recent = (self._rows[-back].get(f"train/{name}") for back in range(1, min(_WINDOW, len(self._rows)) + 1))
        return fmean(values) if len(values := [v for v in recent if v is not None]) == _WINDOW else None

    def _equal_rewards(self) -> Iterator[Symptom]:
        share, own = self._mean("no_signal_groups") or 0, self._algorithm
        if own == "distill":  # the teacher always has something to say
            return
        if self._options.get("advantage", {}).get("name") in ("gae", "reinforce++", "remax") or own == "ppo":
            # These also learn from the differences between prompts, or from a greedy response.
            share = self._mean("reward_std") == 0
        if share >= _NO_SIGNAL:
            yield Symptom(
                "The rewards are all equal",
                f"the last {_WINDOW} steps had nothing to learn from in {share:.0%} of their groups, and a mean reward "
                f"of {self._mean('reward'):.3g}",
                f"If every response fails, try {own}.env.reward on one with `nemo-rl score`, and use easier prompts or "
                "SFT first. If every one passes, use harder prompts. Else raise generation.temperature or "
                f"{own}.num_generations_per_prompt.",
            )

    def _timeouts(self) -> Iterator[Symptom]:
        share = max(self._rows[-1].get(f"{phase}/timed_out") or 0 for phase in ("train", "val"))
        if share >= _TIMED_OUT:
            yield Symptom(
                "The reward often times out",
                f"it ran out of time on {share:.0%} of the responses, which count as the worst",
                f"Unless the responses are to blame, raise {self._algorithm}.env.reward_timeout.",
            )

    def _truncation(self) -> Iterator[Symptom]:
        if (share := self._mean("truncated") or 0) > _TRUNCATED:
            yield Symptom(
                "Most responses are cut off",
                f"the limit had ended {share:.0%} of the last {_WINDOW} steps' responses",
                "Raise generation.max_new_tokens and policy.max_seq_len. If they run on past their answer, check "
                "policy.chat_template and generation.stop_strings.",
            )

    def _collapse(self) -> Iterator[Symptom]:
        if (entropy := self._mean("entropy")) is None:
            return
        self._first_entropy = first = entropy if self._first_entropy is None else self._first_entropy
        if entropy < min(_ENTROPY, _ENTROPY_SHARE * first):
            yield Symptom(
                "The entropy has collapsed",
                f"it is {entropy:.2g} a token, down from {first:.2g}, so the policy hardly tries anything new",
                f"Unless the task is solved, lower {self._algorithm}.learning_rate, or raise "
                f"{self._algorithm}.kl_coeff or {self._algorithm}.entropy_coeff.",
            )

    def _drift(self) -> Iterator[Symptom]:
        gap, limit = self._rows[-1].get("train/logprob_error"), self._options.get("max_logprob_error")
        if gap and limit and gap > limit:
            causes = (
                "the engine's precision is too low (try policy.precision=fp16 or fp32), or it runs the model otherwise"
            )
            if self._options.get("max_staleness"):
                causes = f"the samples are too stale (lower {self._algorithm}.max_staleness), {causes}"
            yield Symptom(
                "The sampler and the trainer disagree",
                f"their log-probs differ by {gap:.3g} a token, and {self._algorithm}.max_logprob_error is {limit:g}",
                f"The run learns from another model's samples. Either {causes}.",
                size=gap,
            )

    def _spikes(self) -> Iterator[Symptom]:
        *before, row = self._rows
        norms = [norm for earlier in before if (norm := earlier.get("train/grad_norm"))]
        usual, norm = median(norms) if len(norms) >= 2 * _WINDOW else None, row.get("train/grad_norm") or 0
        if row.get("train/skipped_updates"):
            evidence = "its norm was not finite, and the update was left out"
        elif usual and norm > _SPIKE * usual:
            evidence = f"its norm was {norm:.3g}, and {usual:.3g} is usual"
        else:
            return
        yield Symptom(
            "The gradient spikes",
            evidence,
            f"If the loss suffers, lower {self._algorithm}.learning_rate or {self._algorithm}.max_grad_norm, or raise "
            "the batch size. To see a step's rows, set profile.steps and profile.batches.",
            lingers=_WINDOW,
        )
