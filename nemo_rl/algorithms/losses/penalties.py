"""The terms beside the policy's own: KL divergences and the entropy bonus."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.models.policy.interface import Output, Outputs

MAX_EXPONENT = 20.0  # clamped before `exp`: afterwards the gradient would already be infinite


def k3(log_ratio: Tensor) -> Tensor:
    """Estimate the KL divergence without bias and never below 0. The estimate is capped at 10."""
    inverse = (-log_ratio).clamp(-MAX_EXPONENT, MAX_EXPONENT)
    return (inverse.expm1() - inverse).clamp(max=10)


_ESTIMATES: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": lambda log_ratio: log_ratio,
    "k2": lambda log_ratio: log_ratio.square() / 2,
    "k3": k3,
    "abs": Tensor.abs,
}


def estimate_kl(name: str, log_ratio: Tensor) -> Tensor:
    """Estimate KL(policy || reference) from a sampled token's log-prob less the reference's (Schulman 2020)."""
    estimate = _ESTIMATES[name.removesuffix("+")](log_ratio)
    if not name.endswith("+"):
        return estimate
    unbiased = _ESTIMATES["k2"](log_ratio)  # of the four, only its gradient is the divergence's in expectation
    return estimate.detach() + (unbiased - unbiased.detach())


@dataclass(frozen=True)
class SampledKL:
    """The KL divergence from the reference, estimated from the sampled tokens."""

    coeff: float
    estimator: str = "k3"
    name = "kl"
    needs: ClassVar[Output] = "logprobs"

    def __call__(self, batch: Batch, outputs: Outputs) -> Tensor:
        return estimate_kl(self.estimator, outputs["logprobs"] - batch["reference_logprobs"])


@dataclass(frozen=True)
class ExactPenalty:
    """An entropy or a KL divergence that the backend sums over the whole vocabulary."""

    coeff: float
    name: Output

    @property
    def needs(self) -> Output:
        return self.name

    def __call__(self, batch: Batch, outputs: Outputs) -> Tensor:
        return outputs[self.name]


Penalty = SampledKL | ExactPenalty


def kl_penalty(coeff: float, estimator: str) -> Penalty:
    return ExactPenalty(coeff, "kl") if estimator == "full" else SampledKL(coeff, estimator)
