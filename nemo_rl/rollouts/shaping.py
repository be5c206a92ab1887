"""Reward shaping: from the rewards that a group earned to those that it is trained on."""

from dataclasses import dataclass, replace

from nemo_rl.config.rollouts import ShapingConfig
from nemo_rl.rollouts.episode import Episode, Group


@dataclass(frozen=True)
class Shaping:
    """Applies the config's `shaping` section to groups of episodes."""

    options: ShapingConfig
    max_new_tokens: int
    max_seq_len: int

    @property
    def changes_rewards(self) -> bool:
        """Whether any option is set that changes a reward. Masking does not."""
        return self.options.changes_rewards

    def __call__(self, group: Group) -> Group:
        """Return the group with its rewards shaped."""
        if not self.changes_rewards:
            return group
        return [self._shaped(episode) for episode in group]

    def masked(self, group: Group) -> Group:
        """Return the group with `masked` set on the episodes that the policy's loss leaves out."""
        if self.options.mask_equal_groups and len({episode.reward for episode in group}) == 1:
            return [replace(episode, masked=True) for episode in group]
        if self.options.mask_truncated:
            return [replace(episode, masked=True) if episode.is_truncated else episode for episode in group]
        return list(group)

    def _tokens_to_spare(self, episode: Episode) -> int:
        """Return how far an episode has stayed below the limit that the length penalty leads up to."""
        if self.options.overlong_counts_prompt:
            return self.max_seq_len - max(episode.sample_lengths)
        return self.max_new_tokens - max(episode.reply_lengths)

    def _shaped(self, episode: Episode) -> Episode:
        """Zero a truncated episode's reward, clip, scale, shift and subtract the length penalty, in that order."""
        options = self.options
        weight = 0.0 if options.zero_truncated and episode.is_truncated else 1.0
        reward = episode.reward * weight
        if options.min is not None:
            reward = max(reward, options.min)
        if options.max is not None:
            reward = min(reward, options.max)
        reward = reward * options.scale + options.shift

        metrics = {"reward": reward}
        if options.overlong_buffer:  # DAPO's soft overlong punishment (Yu et al. 2025)
            excess = max(0, options.overlong_buffer - self._tokens_to_spare(episode))
            penalty = options.overlong_penalty * excess / options.overlong_buffer
            metrics = {"reward": reward - penalty, "length_penalty": penalty, "reward_before_penalty": reward}

        token_rewards = episode.token_rewards
        if token_rewards is not None:
            token_rewards = token_rewards * weight * options.scale
        metrics = episode.metrics | metrics
        return replace(episode, reward=metrics["reward"], token_rewards=token_rewards, metrics=metrics)
