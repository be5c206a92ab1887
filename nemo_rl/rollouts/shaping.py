"""Reward shaping: from the rewards that a group earned to those that it is trained on."""

from dataclasses import dataclass, replace

import numpy as np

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
        if self.options.zero_if or self.options.advantage_if:
            group = [self._with_faults(episode) for episode in group]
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

    def _with_faults(self, episode: Episode) -> Episode:
        """Count the faults that the options name, and fix the advantages of the replies that have them."""
        advantages = self.options.advantage_if
        named = [*self.options.zero_if, *advantages]
        metrics = episode.metrics | {f"faults/{fault}": float(fault in episode.all_faults) for fault in named}
        of_replies = [next((advantages[fault] for fault in advantages if fault in own), 0.0) for own in episode.faults]
        if not any(of_replies):
            return replace(episode, metrics=metrics)
        reply_of_turn = np.cumsum([turn.begins_a_reply for turn in episode.turns]) - 1
        of_tokens = np.repeat(np.array(of_replies, np.float32)[reply_of_turn], [turn.length for turn in episode.turns])
        return replace(episode, metrics=metrics, fixed_advantages=of_tokens)

    def _is_zeroed(self, episode: Episode) -> bool:
        options = self.options
        if options.zero_truncated and episode.is_truncated:
            return True
        if options.zero_if_tokens and np.isin(episode.tokens, options.zero_if_tokens).any():
            return True
        return not episode.all_faults.isdisjoint(options.zero_if)

    def _with_brevity(self, episode: Episode) -> float:
        """Return the episode's reward, changed for its length if its prompt asks for little effort."""
        options = self.options.brevity
        if not (options.marker and options.marker in (episode.task.question or "")):
            return episode.reward
        brevity = min(1.0, options.weight * (1 - episode.reply_lengths[-1] / options.length))
        if brevity > 0:
            return episode.reward * (1 + brevity)
        return episode.reward + options.penalty * brevity

    def _shaped(self, episode: Episode) -> Episode:
        """Reward brevity, zero a faulty episode, clip, scale, shift and subtract the length penalty, in that order."""
        options = self.options
        weight = 0.0 if self._is_zeroed(episode) else 1.0
        reward = self._with_brevity(episode) * weight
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
