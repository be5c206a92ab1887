"""The rewards that `trl grpo` and `trl rloo` know by name. They are TRL's own, so TRL must be installed."""

from trl import rewards

accuracy_reward = rewards.accuracy_reward
reasoning_accuracy_reward = rewards.reasoning_accuracy_reward
think_format_reward = rewards.think_format_reward
get_soft_overlong_punishment = rewards.get_soft_overlong_punishment(max_completion_len=1280, soft_punish_cache=256)
