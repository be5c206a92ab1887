"""The advantage estimators. In their batch, each row is a whole episode's trained tokens.

`batch.scalars["reward"]` has each episode's total, and `batch["rewards"]` where it falls.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemo_rl.batch import Batch
from nemo_rl.errors import UserError

_EPSILON = 1e-6


def grpo(batch: Batch, normalize: bool, leave_one_out: bool) -> Tensor:
    """The reward's standard score within its group (Shao et al. 2024)."""

    def score(rewards: Tensor, _: Tensor) -> Tensor:
        peers = _others(rewards) if leave_one_out else rewards[None]
        centred = rewards - peers.mean(1)
        if not normalize or peers.shape[1] == 1:
            return centred
        return torch.where(peers.amax(1) > peers.amin(1), centred / (peers.std(1) + _EPSILON), centred)

    return _within_groups(batch, score)


def rloo(batch: Batch) -> Tensor:
    """The reward less the mean of the group's others (Ahmadian et al. 2024)."""
    return grpo(batch, normalize=False, leave_one_out=True)


def group_baseline(batch: Batch) -> Tensor:
    """The reward less the group's mean. Whitened, it is REINFORCE++ with a baseline (Hu et al. 2025)."""
    return grpo(batch, normalize=False, leave_one_out=False)


def opo(batch: Batch) -> Tensor:
    """The reward less the group's mean, weighted by length (Hao et al. 2025)."""
    return _within_groups(batch, lambda rewards, lengths: rewards - (rewards * lengths).sum() / lengths.sum())


def gpg(batch: Batch) -> Tensor:
    """The centred reward, scaled up for the episodes that scored 0 (Chu et al. 2025)."""
    return group_baseline(batch) * len(batch) / batch.scalars["reward"].count_nonzero().clamp(min=1)


def gdpo(batch: Batch, parts: dict[str, float] | list[float], normalize: bool, leave_one_out: bool) -> Tensor:
    """The weighted sum of each reward's own standard score, so that none drowns another (arXiv:2601.05242).

    `parts` that name no reward stand for all the scalars `reward/NAME`, in the order of their names.
    """
    if isinstance(parts, list) or not parts:
        parts = _weights_in_order(batch, parts or [])
    advantages = torch.zeros(batch.num_tokens, dtype=torch.float64)
    for name, weight in parts.items():
        if f"reward/{name}" not in batch.scalars:
            raise UserError(f"gdpo needs the scalar `reward/{name}`, which a batch from `run.sample()` has.")
        advantages += weight * grpo(
            batch.with_scalars(reward=batch.scalars[f"reward/{name}"]), normalize, leave_one_out
        )
    return advantages


def _weights_in_order(batch: Batch, weights: list[float]) -> dict[str, float]:
    """Pair the names of a batch's rewards with these weights, or with 1 if there are none."""
    names = sorted(name.removeprefix("reward/") for name in batch.scalars if name.startswith("reward/"))
    if not names or len(weights) not in (0, len(names)):
        raise UserError(f"advantage.parts has {len(weights)} weights, and the reward's parts are: {names or 'none'}.")
    return dict(zip(names, weights or [1.0] * len(names), strict=True))


def maxrl(batch: Batch) -> Tensor:
    """The centred reward over the group's mean, which gives a rare success the most weight (MaxRL)."""
    if (batch.scalars["reward"] < 0).any():
        raise UserError(
            "advantage.name: maxrl divides by a group's mean reward, so no reward may be below 0. "
            "Set shaping.min=0, or shaping.shift."
        )
    return _within_groups(batch, lambda rewards, _: (rewards - rewards.mean()) / (rewards.mean() + _EPSILON))


def no_advantage(batch: Batch) -> Tensor:
    """0 for every token. In distillation the rewards are then only logged, and the teacher alone is learned from."""
    return torch.zeros(batch.num_tokens, dtype=torch.float64)


def pass_at_k(batch: Batch, normalize: bool) -> Tensor:
    """What a response adds to its group's best reward, which is 0 for all but the best (Tang et al. 2025)."""

    def lead(rewards: Tensor, _: Tensor) -> Tensor:
        leads = (rewards - rewards.topk(2).values[1]).clamp(min=0)
        return leads / (rewards.std() + _EPSILON) if normalize else leads

    return _within_groups(batch, lead)


def optimal_token_baseline(batch: Batch, squared_probs: Tensor) -> Tensor:
    """The return less the group's mean return at that position, weighted by each response's gradient noise so far.

    `squared_probs` is the sum of p² over the vocabulary. Where only one response is left, there is no baseline.
    """
    # The squared norm of the gradient of a token's log-prob with respect to the logits.
    noise = (1 - 2 * batch["old_logprobs"].double().exp() + squared_probs).clamp(min=0)
    lengths = batch.lengths.tolist()
    noises = noise.split(lengths)
    advantages = reinforce(batch, gamma=1)
    returns = advantages.split(lengths)  # views, through which the baselines are subtracted
    for group in batch.groups():
        weights = pad_sequence([noises[episode].cumsum(0) for episode in group])
        baselines = (pad_sequence([returns[episode] for episode in group]) * weights).sum(1) / (weights.sum(1) + 1e-8)
        second_longest = sorted([0, *(lengths[episode] for episode in group)])[-2]
        baselines[second_longest:] = 0
        for episode in group:
            returns[episode].sub_(baselines[: lengths[episode]])
    return advantages


def reinforce(batch: Batch, gamma: float) -> Tensor:
    """The discounted return. Whitened, it is REINFORCE++ (Hu et al. 2025)."""
    return _discounted(batch, batch["rewards"], gamma)


def remax(batch: Batch, greedy_rewards: Tensor) -> Tensor:
    """The return less the reward of the prompt's greedy response (Li et al. 2024)."""
    return reinforce(batch, gamma=1) - batch.spread(greedy_rewards)


def gae(
    batch: Batch, values: Tensor, gamma: float, lam: float, lam_by_length: float | None, return_lam: float | None
) -> dict[str, Tensor]:
    """Generalised advantage estimation (Schulman et al. 2015), with the two lambdas of VAPO (Yue et al. 2025)."""
    following = values.roll(-1).index_fill(0, _ends(batch), 0)
    errors = batch["rewards"] + gamma * following - values
    decay = 1 - 1 / (lam_by_length * batch.lengths.double()).clamp(min=1) if lam_by_length else lam
    advantages = _discounted(batch, errors, gamma * decay)
    surprise = advantages if return_lam is None else _discounted(batch, errors, gamma * return_lam)
    return {"advantages": advantages, "returns": values + surprise}


def _within_groups(batch: Batch, compare: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`compare` gets one group's rewards and lengths."""
    rewards = batch.scalars["reward"]
    advantages = torch.zeros_like(rewards)
    for group in batch.groups():
        if rewards[group].max() > rewards[group].min():  # else exactly 0, not rounding noise over a tiny deviation
            advantages[group] = compare(rewards[group], batch.lengths[group])
    return batch.spread(advantages)


def _others(values: Tensor) -> Tensor:
    """Row i has all but value i."""
    count = len(values)
    return values.expand(count, count)[~torch.eye(count, dtype=torch.bool)].view(count, count - 1)


def _ends(batch: Batch) -> Tensor:
    return batch.lengths.cumsum(0) - 1


def _discounted(batch: Batch, terms: Tensor, factor: float | Tensor) -> Tensor:
    """Each token's term plus `factor` times the next token's sum. All episodes advance at once, from their ends."""
    sums, ends, lengths = terms.clone(), _ends(batch), batch.lengths
    factors = torch.as_tensor(factor, dtype=terms.dtype).expand(len(batch))
    for back in range(1, int(lengths.max())):
        longer = lengths > back
        ends, lengths, factors = ends[longer], lengths[longer], factors[longer]
        sums[ends - back] += factors * sums[ends - back + 1]
    return sums
