"""The policy losses, for each trained token. `ratio` is its probability now over that before the step's updates."""

import torch
from torch import Tensor

from nemo_rl.algorithms.losses.importance import MAX_EXPONENT
from nemo_rl.batch import Batch

Terms = dict[str, Tensor]


def policy_gradient(logprobs: Tensor, advantages: Tensor) -> Tensor:
    """REINFORCE (Williams 1992)."""
    return -advantages * logprobs


def ppo_clip(ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Terms:
    """PPO (Schulman et al. 2017), with DAPO's separate bounds (Yu et al. 2025)."""
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    return {"loss": torch.maximum(plain, clipped), "clip_fraction": clipped > plain}


def dual_clip(ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float, dual_clip_ratio: float) -> Terms:
    """PPO with a bound on the loss of a negative advantage as well (Ye et al. 2020)."""
    terms = ppo_clip(ratio, advantages, clip_low, clip_high)
    beyond = (advantages < 0) & (ratio > dual_clip_ratio)
    return terms | {"loss": terms["loss"].where(~beyond, -advantages * dual_clip_ratio), "dual_clip_fraction": beyond}


def gspo(
    batch: Batch, logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> Terms:
    """PPO on the geometric mean of a response's ratios, with each token's own gradient (Zheng et al. 2025)."""
    mean = batch.spread(batch.mean_per_sample(logprobs.detach() - old_logprobs))
    return ppo_clip((mean + (logprobs - logprobs.detach())).clamp(max=10).exp(), advantages, clip_low, clip_high)


def cispo(ratio: Tensor, logprobs: Tensor, advantages: Tensor, min_ratio: float, max_ratio: float) -> Terms:
    """The ratio is a clipped constant weight, so that no token loses its gradient (MiniMax 2025)."""
    weight = ratio.detach().clamp(min_ratio, max_ratio)
    return {"loss": -weight * advantages * logprobs, "clip_fraction": weight != ratio}


def sapo(ratio: Tensor, advantages: Tensor, tau_pos: float, tau_neg: float) -> Tensor:
    """A smooth gate in place of the clip (Gao et al. 2025)."""
    tau = torch.where(advantages > 0, tau_pos, tau_neg)
    return -advantages * 4 / tau * torch.sigmoid(tau * (ratio - 1))


def clip_cov(batch: Batch, ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Terms:
    """PPO without a few of the tokens that would lower the entropy the most (Cui et al. 2025)."""
    terms = ppo_clip(ratio, advantages, clip_low, clip_high)
    return terms | {"loss": terms["loss"] * ~batch["chosen"], "cov_fraction": batch["chosen"]}


def kl_cov(
    batch: Batch, ratio: Tensor, logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, cov_kl_coeff: float
) -> Terms:
    """No clip, and a penalty on the tokens that would lower the entropy the most (Cui et al. 2025)."""
    penalty = cov_kl_coeff * (logprobs - old_logprobs).abs() * batch["chosen"]
    return {"loss": -advantages * ratio + penalty, "cov_fraction": batch["chosen"]}


def dppo(
    ratio: Tensor,
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
    divergence: str,
    ratio_cap: float | None = None,
) -> Terms:
    """A token's gradient stops once its probability has moved too far, whatever its ratio (arXiv:2602.04879)."""
    new, old = logprobs.detach().exp(), old_logprobs.exp()
    binary_kl = old * (old_logprobs - logprobs.detach()) + (1 - old) * ((1 - old + 1e-8) / (1 - new + 1e-8)).log()
    distance = binary_kl if divergence == "kl" else (new - old).abs()
    beyond = ((new - old) * advantages > 0) & (distance > torch.where(advantages > 0, clip_high, clip_low))
    if ratio_cap:  # a constant factor, so a capped token keeps a gradient
        ratio = ratio * (ratio_cap / ratio.detach()).clamp(max=1)
    return {"loss": -advantages * ratio * ~beyond, "clip_fraction": beyond}


def gmpo(
    batch: Batch, logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> Terms:
    """The geometric mean of a response's ratios, each clipped on its own and in log space (Zhao et al. 2025)."""
    log_ratios = logprobs - old_logprobs
    kept = torch.where(advantages > 0, log_ratios.clamp(max=clip_high), log_ratios.clamp(min=-clip_low))
    mean_ratio = batch.spread(batch.mean_per_sample(kept)).clamp(max=MAX_EXPONENT).exp()
    return {"loss": -advantages * mean_ratio, "clip_fraction": kept != log_ratios}


def dro(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, dro_beta: float) -> Tensor:
    """Direct reward optimisation: REINFORCE, with a squared penalty for leaving the old policy."""
    return -advantages * logprobs + dro_beta / 2 * (logprobs - old_logprobs).square()


def unclipped(ratio: Tensor, advantages: Tensor) -> Tensor:
    """The importance-weighted policy gradient."""
    return -advantages * ratio


def masked_ratio(ratio: Tensor, advantages: Tensor, min_ratio: float, max_ratio: float) -> Terms:
    """A token whose ratio is out of bounds has no gradient, whatever the sign of its advantage."""
    outside = (ratio <= min_ratio) | (ratio >= max_ratio)
    return {"loss": -advantages * ratio * ~outside, "clip_fraction": outside}
