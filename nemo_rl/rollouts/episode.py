"""One attempt at one task, once it is over."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from nemo_rl.batch import Batch, Sample
from nemo_rl.data.task import Message, Task
from nemo_rl.environments.interface import Score
from nemo_rl.metrics import Metrics, combine

Ending = Literal["stop", "length", "turns", "time", "observation"]


class Turn(NamedTuple):
    """Tokens that were sampled in one go. A reply with forced tokens in its middle takes more than one."""

    context: Sequence[int]  # what the engine saw before it, and the sample does not hold yet
    length: int  # in sampled tokens
    begins_a_sample: bool = True
    begins_a_reply: bool = True
    forced: int = 0  # tokens at the end of the context that count as part of the reply


@dataclass(frozen=True)
class Episode:
    task: Task
    group: int
    turns: tuple[Turn, ...]
    tokens: np.ndarray  # that were sampled, all turns end to end
    logprobs: np.ndarray
    version: int  # of the weights that sampled its oldest token
    stop_reason: Ending
    message: Message  # the last turn, with its whole text as `response`
    metrics: Metrics
    reward: float = 0.0
    token_rewards: np.ndarray | None = None  # the part of the reward that single tokens have earned
    earlier: Sequence[Message] = ()  # between the prompt and the last turn
    explored: int = 0  # first tokens that were drawn from another distribution on purpose
    masked: bool = False  # from the policy's loss
    parts: dict[str, float | None] = field(default_factory=dict)  # of the reward, as in a `Score`

    @property
    def response(self) -> str:
        return self.message["response"]

    @property
    def content(self) -> str:
        """What the last turn says after its reasoning."""
        return self.message["content"]

    @property
    def prompt(self) -> Sequence[int]:
        return self.turns[0].context

    @property
    def reply_lengths(self) -> list[int]:
        """The tokens of each reply that count towards `max_new_tokens`, forced ones included."""
        lengths: list[int] = []
        for turn in self.turns:
            if turn.begins_a_reply:
                lengths.append(0)
            lengths[-1] += turn.forced + turn.length
        return lengths

    @property
    def is_truncated(self) -> bool:
        return self.stop_reason != "stop"

    @property
    def has_timed_out(self) -> bool:
        """Whether one of its rewards ran out of time."""
        return bool(self.metrics.get("reward_timeouts") or self.metrics.get("env/verifier_timeouts"))

    def rewarded(self, score: Score) -> "Episode":
        """With this added to what it has earned."""
        total = Score(self.reward, {}, self.token_rewards) + replace(score, metrics={})
        metrics = combine([self.metrics, score.metrics]) | {"reward": total.value}
        parts = self.parts | score.parts
        return replace(self, reward=total.value, token_rewards=total.token_rewards, metrics=metrics, parts=parts)

    def samples(self, episode: int) -> list[Sample]:
        """The very tokens that the engine saw and sampled. Only the sampled ones are trained."""
        columns = {"sampler_logprobs": self.logprobs, "token_rewards": self.token_rewards}
        columns |= {"explored": np.arange(len(self.tokens)) < self.explored} if self.explored else {}
        scalars = {"reward": self.reward, "score": self.reward, "version": self.version, "masked": self.masked}
        scalars |= {name: self.metrics[name] for name in self.metrics.keys() & {"greedy_reward"}}
        sizes = [size for turn in self.turns for size in (len(turn.context), turn.length)]
        trained = np.repeat([False, True] * len(self.turns), sizes)
        tokens = _placed(self.tokens, trained)
        tokens[~trained] = np.concatenate([np.asarray(turn.context, np.int32) for turn in self.turns])
        placed = {name: _placed(own, trained) for name, own in columns.items() if own is not None}
        starts = [sum(sizes[: 2 * index]) for index, turn in enumerate(self.turns) if turn.begins_a_sample]
        return [
            Sample(tokens[own], trained[own], self.group, episode, {n: c[own] for n, c in placed.items()}, scalars)
            for own in map(slice, starts, [*starts[1:], None])
        ]


def _placed(values: np.ndarray, where: np.ndarray) -> np.ndarray:
    column = np.zeros(len(where), values.dtype)
    column[where] = values
    return column


Group = list[Episode]


def batch_from_episodes(episodes: Sequence[Episode]) -> Batch:
    return Batch.from_samples([sample for index, episode in enumerate(episodes) for sample in episode.samples(index)])
