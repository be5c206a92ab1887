"""Adding to a step's samples what the estimator and the loss compare with."""

from collections.abc import Sequence
from dataclasses import dataclass

from nemo_rl.batch import Batch
from nemo_rl.metrics import Metrics
from nemo_rl.models.policy.policy import Policy
from nemo_rl.rollouts.episode import Episode, batch_from_episodes
from nemo_rl.runtime.rl.critic import Critic
from nemo_rl.runtime.rl.method import Method
from nemo_rl.runtime.rl.reference import Reference


@dataclass(frozen=True)
class Annotator:
    method: Method
    policy: Policy
    reference: Reference | None
    teacher: Policy | None
    critic: Critic | None
    trusts_the_sampler: bool  # that its log-probs are of the trainer's distribution

    def __call__(self, episodes: Sequence[Episode]) -> tuple[Batch, Metrics]:
        batch, loss, kl_reward = batch_from_episodes(episodes), self.method.loss, self.method.kl_reward
        if not self.trusts_the_sampler:
            batch = batch.without("sampler_logprobs")
        if self.reference and self.method.reads_the_reference:
            batch = self.reference.annotate(batch)
        if self.teacher and loss.teacher_coeff:
            batch = batch.with_columns(teacher_logprobs=self.teacher.forward(batch, "logprobs")["logprobs"])
        if self.critic:
            batch = self.critic.annotate(batch)
        return kl_reward.charge(batch, self.policy.forward(batch, *kl_reward.needs)) if kl_reward else (batch, {})

    def teacher_gap(self, episodes: Sequence[Episode]) -> list[float] | None:
        """For each episode, the sum of its tokens' log-probs less the teacher's."""
        if not self.teacher:
            return None
        batch = batch_from_episodes(episodes)
        ours, theirs = (model.forward(batch, "logprobs")["logprobs"] for model in (self.policy, self.teacher))
        return batch.sum_per_episode(ours - theirs)[[samples[0] for samples in batch.episodes()]].tolist()
