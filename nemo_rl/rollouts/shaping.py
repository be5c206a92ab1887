"""From the rewards that a group earned to those that it is trained on."""

import math
from dataclasses import dataclass, replace

from nemo_rl.config.rollouts import ShapingConfig
from nemo_rl.rollouts.episode import Episode, Group


@dataclass(frozen=True)
class Shaping:
    options: ShapingConfig
    max_new_tokens: int

    @property
    def changes_rewards(self) -> bool:
        return self.options.model_copy(update={"mask_truncated": False, "mask_equal_groups": False}) != ShapingConfig()

    def __call__(self, group: Group) -> Group:
        return list(map(self._shaped, group)) if self.changes_rewards else group

    def masked(self, group: Group) -> Group:
        is_flat = self.options.mask_equal_groups and len({episode.reward for episode in group}) == 1
        masks_cut = self.options.mask_truncated
        return [replace(e, masked=True) if is_flat or (masks_cut and e.is_truncated) else e for e in group]

    def _shaped(self, episode: Episode) -> Episode:
        own = self.options
        kept = float(not (own.zero_truncated and episode.is_truncated))
        low, high = -math.inf if own.min is None else own.min, math.inf if own.max is None else own.max
        plain = min(max(episode.reward * kept, low), high) * own.scale + own.shift
        metrics = {"reward": plain}
        if own.overlong_buffer:  # DAPO's soft punishment (Yu et al. 2025)
            excess = max(0, max(episode.reply_lengths) - (self.max_new_tokens - own.overlong_buffer))
            penalty = own.overlong_penalty * excess / own.overlong_buffer
            metrics = {"reward": plain - penalty, "length_penalty": penalty, "reward_before_penalty": plain}
        earned = None if episode.token_rewards is None else episode.token_rewards * kept * own.scale
        return replace(episode, reward=metrics["reward"], token_rewards=earned, metrics=episode.metrics | metrics)
