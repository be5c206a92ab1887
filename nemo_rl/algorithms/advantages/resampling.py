"""PF-PPO (Zhang et al. 2024): train more often on the samples whose rewards are the most reliable."""

import torch
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.config.objective import ResamplingConfig


def resampled(batch: Batch, options: ResamplingConfig, seed: int) -> Batch:
    """As many episodes, drawn with replacement by `score`, which is the reward before any KL penalty."""
    if options.method == "none":
        return batch
    # In the order of their ids, so that the draw does not depend on the batch's.
    episodes = sorted(batch.episodes(), key=lambda samples: int(batch.scalars["episode"][samples[0]]))
    weights = resampling_weights(batch.scalars["score"][[samples[0] for samples in episodes]], options)
    drawn = torch.multinomial(weights, len(episodes), replacement=True, generator=torch.Generator().manual_seed(seed))
    chosen = [episodes[index] for index in sorted(drawn.tolist())]
    ids = torch.tensor([number for number, samples in enumerate(chosen) for _ in samples])  # a copy is one more episode
    return batch.select([sample for samples in chosen for sample in samples]).with_scalars(episode=ids)


def resampling_weights(scores: Tensor, options: ResamplingConfig) -> Tensor:
    is_best, is_worst = scores == scores.max(), scores == scores.min()
    by_method = {
        "pow": scores.abs() ** options.power,
        "max_min": (is_best | is_worst).double(),
        "max_random": 0.1 + 0.3 * is_best.double(),
    }
    return by_method[options.method] + 1e-8
