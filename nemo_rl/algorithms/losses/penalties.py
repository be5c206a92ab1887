"""The terms beside the policy's own: KL divergences and the entropy bonus."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import Tensor

from nemo_rl.algorithms.losses.importance import MAX_EXPONENT, logprobs_of, token_ratio
from nemo_rl.batch import Batch
from nemo_rl.models.policy.interface import Output, Outputs

Clip = float | Literal["auto"] | None


def _unbounded_k3(log_ratio: Tensor) -> Tensor:
    """Estimate the KL divergence without bias and never below 0."""
    inverse = (-log_ratio).clamp(-MAX_EXPONENT, MAX_EXPONENT)
    return inverse.expm1() - inverse


_ESTIMATES: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": lambda log_ratio: log_ratio,
    "k2": lambda log_ratio: log_ratio.square() / 2,
    "k3": _unbounded_k3,
    "abs": Tensor.abs,
}


def clipped(values: Tensor, limit: float | None) -> Tensor:
    """Return the values with their size bounded, if there is a limit."""
    return values if limit is None else values.clamp(-limit, limit)


def estimate_kl(name: str, log_ratio: Tensor, clip: Clip = "auto", weight: Tensor | None = None) -> Tensor:
    """Estimate KL(policy || reference) from a sampled token's log-prob less the reference's (Schulman 2020).

    The estimate is multiplied by any `weight`, and then its size is bounded by `clip`. By default only k3 is, at 10.
    """
    plain_name = name.removesuffix("+")
    estimate = _ESTIMATES[plain_name](log_ratio)
    if weight is not None:
        estimate = weight * estimate
    if clip == "auto":
        clip = 10.0 if plain_name == "k3" else None
    estimate = clipped(estimate, clip)
    if name == plain_name:
        return estimate
    unbiased = _ESTIMATES["k2"](log_ratio)  # of the four, only its gradient is the divergence's in expectation
    return estimate.detach() + (unbiased - unbiased.detach())


def k3(log_ratio: Tensor) -> Tensor:
    """Return the usual estimate, which is between 0 and 10."""
    return estimate_kl("k3", log_ratio)


@dataclass(frozen=True)
class SampledKL:
    """The KL divergence from the reference, estimated from the sampled tokens."""

    coeff: float
    estimator: str = "k3"
    clip: Clip = "auto"
    weighting: str = "none"  # whose probability the policy's is divided by, to weight the estimate
    name = "kl"
    needs: ClassVar[Output] = "logprobs"

    def __call__(self, batch: Batch, outputs: Outputs) -> Tensor:
        logprobs = outputs["logprobs"]
        weight = None
        if self.weighting != "none":
            weight = token_ratio(logprobs, logprobs_of(self.weighting, batch, logprobs))
        return estimate_kl(self.estimator, logprobs - batch["reference_logprobs"], self.clip, weight)


@dataclass(frozen=True)
class ExactPenalty:
    """An entropy or a KL divergence that the backend sums over the whole vocabulary."""

    coeff: float
    name: Output
    clip: float | None = None

    @property
    def needs(self) -> Output:
        return self.name

    def __call__(self, batch: Batch, outputs: Outputs) -> Tensor:
        return clipped(outputs[self.name], self.clip)


Penalty = SampledKL | ExactPenalty


def kl_penalty(coeff: float, estimator: str, clip: Clip = "auto", weighting: str = "none") -> Penalty:
    if estimator == "full":
        return ExactPenalty(coeff, "kl", None if clip == "auto" else clip)
    return SampledKL(coeff, estimator, clip, weighting)
