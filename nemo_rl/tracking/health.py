"""Warnings about the known ways in which a run goes wrong, detected from its metrics.

The terminal and the HTML report show the same findings.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean, median
from typing import Any, NamedTuple

_WINDOW = 5  # steps that a mean is taken over, so that one odd batch raises no warning
_QUIET_STEPS = 20  # a symptom that returns after this many steps is announced again
_NO_SIGNAL_SHARE = 0.95  # of groups whose rewards are all equal
_TRUNCATED_SHARE = 0.5
_TIMED_OUT_SHARE = 0.1
# The entropy has collapsed if it is below both this value and this share of its first value.
_LOW_ENTROPY = 0.02
_LOW_ENTROPY_SHARE = 0.1
# The gradient's norm spikes if it is this many times the median of so many steps before.
_SPIKE_FACTOR = 10
_SPIKE_WINDOW = 50


class Symptom(NamedTuple):
    """A problem that one step's metrics show: what it is, the numbers behind it, and what to do."""

    title: str
    evidence: str
    advice: str
    size: float = 1.0  # how bad it is; it is announced again when this has doubled
    lingers: int = 0  # the number of steps for which it stays active after it was last seen
    is_new: bool = False  # whether it has something new to say, and so is announced in any case


class Diagnosis(NamedTuple):
    """The likely cause of the gap between the sampler and the trainer, as experiments at one step have found it."""

    step: int
    cause: str
    explanation: str  # the evidence, and what to do


@dataclass
class Finding:
    """A symptom's history over a run.

    Attributes:
        symptom: The symptom as it was last announced.
        step: The step of that announcement.
        first: The first step that showed it.
        last: The last step that showed it.
        count: The number of steps that showed it.
    """

    symptom: Symptom
    step: int
    first: int
    last: int
    count: int = 1

    @property
    def message(self) -> str:
        return f"{self.symptom.title.upper()}. At step {self.step} {self.symptom.evidence}. {self.symptom.advice}"


class Health:
    """Watches a run's metrics step by step, and keeps a finding for each kind of problem that they show."""

    def __init__(
        self,
        algorithm: str,
        config: Mapping[str, Any],
        history: Iterable[Mapping[str, Any]] = (),
        diagnoses: Sequence[Diagnosis] = (),
    ) -> None:
        """`config` is the contents of `config.yaml`, perhaps of an earlier release. `history` is the earlier steps."""
        self._algorithm = algorithm
        self._options = config.get(algorithm, {})
        self._rows: deque[Mapping[str, Any]] = deque(maxlen=_SPIKE_WINDOW + 1)
        self._first_entropy: float | None = None
        self._step = 0
        self._diagnosis: Diagnosis | None = None  # the newest
        self.findings: dict[str, Finding] = {}
        for row in history:
            self.record(row, diagnoses)

    def record(self, row: Mapping[str, Any], diagnoses: Sequence[Diagnosis] = ()) -> list[Finding]:
        """Take the next line of `metrics.jsonl` and the run's diagnoses, and return the findings to announce now."""
        step = row["step"]
        self._step = step
        self._rows.append(row)
        self._diagnosis = next((each for each in reversed(diagnoses) if each.step <= step), None)
        to_announce = []
        for symptom in self._symptoms():
            finding = self.findings.get(symptom.title)
            if finding is None:
                finding = Finding(symptom, step=step, first=step, last=step)
                self.findings[symptom.title] = finding
                to_announce.append(finding)
                continue
            has_returned = step - finding.last > _QUIET_STEPS
            has_doubled = symptom.size > 2 * finding.symptom.size
            if has_returned or has_doubled or symptom.is_new:
                finding.symptom = symptom
                finding.step = step
                to_announce.append(finding)
            finding.last = step
            finding.count += 1
        return to_announce

    def is_active(self, finding: Finding) -> bool:
        """Return whether a finding is still active at the newest step."""
        return self._step - finding.last <= finding.symptom.lingers

    def active_warnings(self) -> list[str]:
        """Return a warning for each finding that is still active, for the end of a run."""
        return [
            f"{finding.symptom.title} in {finding.count} of the steps, up to the end. {finding.symptom.advice}"
            for finding in self.findings.values()
            if self.is_active(finding)
        ]

    def resolved_warnings(self) -> list[str]:
        """Return a line for each finding that has been resolved, for the end of a run."""
        return [
            f"Resolved: {finding.symptom.title.lower()} in {finding.count} of the steps, last at step {finding.last}."
            for finding in self.findings.values()
            if not self.is_active(finding)
        ]

    def _symptoms(self) -> Iterator[Symptom]:
        yield from self._equal_rewards()
        yield from self._truncation()
        yield from self._timeouts()
        yield from self._entropy_collapse()
        yield from self._logprob_gap()
        yield from self._gradient_spike()

    def _mean(self, name: str) -> float | None:
        """Return a training metric's mean over the last steps, or None unless all of them have it."""
        recent = [row.get(f"train/{name}") for row in islice(reversed(self._rows), _WINDOW)]
        values = [value for value in recent if value is not None]
        return fmean(values) if len(values) == _WINDOW else None

    def _equal_rewards(self) -> Iterator[Symptom]:
        algorithm = self._algorithm
        if algorithm == "distill":  # it learns from the teacher, whatever the rewards are
            return
        estimator = self._options.get("advantage", {}).get("name")
        if algorithm == "ppo" or estimator in ("gae", "reinforce++", "remax"):
            # These also learn from the differences between prompts, or from a greedy response.
            share = 1.0 if self._mean("reward_std") == 0 else 0.0
        else:
            share = self._mean("no_signal_groups") or 0
        if share >= _NO_SIGNAL_SHARE:
            yield Symptom(
                "The rewards are all equal",
                f"the last {_WINDOW} steps had nothing to learn from in {share:.0%} of their groups, and a mean reward "
                f"of {self._mean('reward'):.3g}",
                f"If every response fails, try {algorithm}.env.reward on one with `nemo-rl score`, and use easier "
                "prompts or SFT first. If every one passes, use harder prompts. Otherwise raise "
                f"generation.temperature or {algorithm}.num_generations_per_prompt.",
            )

    def _timeouts(self) -> Iterator[Symptom]:
        share = max(self._rows[-1].get(f"{phase}/timed_out") or 0 for phase in ("train", "val"))
        if share >= _TIMED_OUT_SHARE:
            yield Symptom(
                "The reward often times out",
                f"it ran out of time on {share:.0%} of the responses, which count as the worst",
                f"Unless the responses are to blame, raise {self._algorithm}.env.reward_timeout.",
            )

    def _truncation(self) -> Iterator[Symptom]:
        share = self._mean("truncated") or 0
        # A policy that is learning to stop needs no help, so the latest step must be over the share too.
        if share > _TRUNCATED_SHARE and self._rows[-1]["train/truncated"] > _TRUNCATED_SHARE:
            yield Symptom(
                "Most responses are cut off",
                f"{share:.0%} of the responses of the last {_WINDOW} steps had hit the token limit",
                "Raise generation.max_new_tokens and policy.max_seq_len. If they run on past their answer, check "
                "policy.chat_template and generation.stop_strings.",
            )

    def _entropy_collapse(self) -> Iterator[Symptom]:
        entropy = self._mean("entropy")
        if entropy is None:
            return
        if self._first_entropy is None:
            self._first_entropy = entropy
        first = self._first_entropy
        if entropy < min(_LOW_ENTROPY, _LOW_ENTROPY_SHARE * first):
            yield Symptom(
                "The entropy has collapsed",
                f"it is {entropy:.2g} per token, down from {first:.2g}, so the policy hardly tries anything new",
                f"Unless the task is solved, lower {self._algorithm}.learning_rate, or raise "
                f"{self._algorithm}.kl_coeff or {self._algorithm}.entropy_coeff.",
            )

    def _logprob_gap(self) -> Iterator[Symptom]:
        gap = self._rows[-1].get("train/logprob_error")
        limit = self._options.get("max_logprob_error")
        if not (gap and limit and gap > limit):
            return
        causes = (
            "the engine's precision is too low (try policy.precision=fp16 or fp32), or the engine computes the model "
            "differently"
        )
        if self._options.get("max_staleness"):
            causes = f"the samples are too stale (lower {self._algorithm}.max_staleness), {causes}"
        advice = f"Either {causes}."
        diagnosis = self._diagnosis
        if diagnosis:
            advice = f"The likely cause, found at step {diagnosis.step}, is {diagnosis.cause}. {diagnosis.explanation}"
        yield Symptom(
            "The sampler and the trainer disagree",
            f"their log-probs differ by {gap:.3g} a token, and {self._algorithm}.max_logprob_error is {limit:g}",
            f"The run learns from another model's samples. {advice}",
            size=gap,
            is_new=diagnosis is not None and diagnosis.step == self._step,
        )

    def _gradient_spike(self) -> Iterator[Symptom]:
        *earlier_rows, row = self._rows
        earlier_norms = [earlier["train/grad_norm"] for earlier in earlier_rows if earlier.get("train/grad_norm")]
        usual = median(earlier_norms) if len(earlier_norms) >= 2 * _WINDOW else None
        norm = row.get("train/grad_norm") or 0
        if row.get("train/skipped_updates"):
            evidence = "its norm was not finite, and the update was left out"
        elif usual and norm > _SPIKE_FACTOR * usual:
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
