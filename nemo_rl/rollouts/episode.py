"""A finished episode, and how episodes become a training batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from nemo_rl.batch import NUM_KEPT, ROUTES, Batch, Hint, Sample
from nemo_rl.config.rollouts import Fault
from nemo_rl.data.task import Chat, Message, Task
from nemo_rl.environments.interface import Score
from nemo_rl.metrics import Metrics, combine
from nemo_rl.models.generation.trace import Trace

# Why an episode ended: by itself ("stop"), or at its limit of tokens, turns, seconds or the length of an observation.
Ending = Literal["stop", "length", "turns", "time", "observation"]


class Turn(NamedTuple):
    """A run of tokens that were sampled in one request to the engine.

    A reply is usually one turn. It is several if tokens were forced into its middle (see `reply.py`).

    Attributes:
        context: The tokens before it that the training sample does not hold yet: the prompt, or a tool's result.
        length: The number of sampled tokens.
        begins_a_sample: Whether it starts a new training sample, rather than continuing the previous turn's.
        begins_a_reply: Whether it is the first turn of its reply.
        forced: The number of tokens at the end of `context` that were forced, and count as part of the reply.
        trace: The engine's choices. Its routes are those of the tokens that were newly fed to the model: all of the
            turn's but the last, and before them the previous turn's last if this one continues its sample.
    """

    context: Sequence[int]
    length: int
    begins_a_sample: bool = True
    begins_a_reply: bool = True
    forced: int = 0
    trace: Trace = Trace()


@dataclass(frozen=True)
class Episode:
    """One finished attempt of the policy at one task: what it sampled, and the reward that it earned.

    An episode is immutable. Use `dataclasses.replace` to get a changed copy.

    Attributes:
        task: The task, with its prompt, its reference answer and the data set's row.
        group: The index that all episodes of the same prompt share. Advantages are computed within a group.
        turns: Where each run of sampled tokens lies, and the context before it.
        tokens: The sampled tokens of all turns, end to end, without the prompt or observations.
        logprobs: The engine's log-probability of each of `tokens`.
        version: The version of the weights that sampled the oldest token.
        stop_reason: "stop" if it ended by itself, and otherwise the limit that ended it.
        message: The last reply as a chat message. `response` and `content` give its text.
        metrics: Numbers for the log, such as `response_length`.
        reward: The total reward.
        token_rewards: The part of the reward that belongs to single tokens, one value for each of `tokens`.
        earlier: The messages between the prompt and the last reply.
        explored: The number of first tokens that were drawn from another distribution on purpose.
        masked: Whether it is left out of the policy's loss.
        parts: The value of each of the rewards by name, as in a `Score`.
        hint: How its prompt differs for a teacher that has a hint.
        agent_prompt: If an agent played it, the tools of its last request and that request's messages before `earlier`.
        faults: What is wrong with the form of each reply, such as "malformed_call".
        fixed_advantages: For each of `tokens`, the advantage that replaces the estimator's, or 0 to keep that.

    Example:
        best = max(episodes, key=lambda episode: episode.reward)
        print(best.task.question, best.response, best.reward)
    """

    task: Task
    group: int
    turns: tuple[Turn, ...]
    tokens: np.ndarray
    logprobs: np.ndarray
    version: int
    stop_reason: Ending
    message: Message
    metrics: Metrics
    reward: float = 0.0
    token_rewards: np.ndarray | None = None
    earlier: Sequence[Message] = ()
    explored: int = 0
    masked: bool = False
    parts: dict[str, float | None] = field(default_factory=dict)
    hint: Hint | None = None
    agent_prompt: Chat | None = None
    faults: tuple[frozenset[Fault], ...] = ()
    fixed_advantages: np.ndarray | None = None

    @property
    def response(self) -> str:
        """The whole text of the last reply, with any reasoning and tool calls."""
        return self.message["response"]

    @property
    def content(self) -> str:
        """The text of the last reply after its reasoning."""
        return self.message["content"]

    @property
    def prompt(self) -> tuple[int, ...]:
        """The tokens that the engine saw before the first reply."""
        return tuple(self.turns[0].context)

    @property
    def reply_lengths(self) -> list[int]:
        """The length of each reply as `max_new_tokens` counts it, which includes forced tokens."""
        lengths: list[int] = []
        for turn in self.turns:
            if turn.begins_a_reply:
                lengths.append(0)
            lengths[-1] += turn.forced + turn.length
        return lengths

    @property
    def sample_lengths(self) -> list[int]:
        """The length of each training sample, with its prompt and observations."""
        lengths: list[int] = []
        for turn in self.turns:
            if turn.begins_a_sample:
                lengths.append(0)
            lengths[-1] += len(turn.context) + turn.length
        return lengths

    @property
    def all_faults(self) -> frozenset[Fault]:
        """The faults of all its replies. Only the last reply owes an answer."""
        earlier = frozenset[Fault]().union(*self.faults[:-1]) - {"no_answer"}
        return earlier.union(*self.faults[-1:])

    @property
    def is_truncated(self) -> bool:
        """Whether a limit ended the episode."""
        return self.stop_reason != "stop"

    @property
    def has_timed_out(self) -> bool:
        """Whether one of its rewards ran out of time."""
        return bool(self.metrics.get("reward_timeouts") or self.metrics.get("env/verifier_timeouts"))

    @property
    def ranks_last(self) -> bool:
        """Whether it got no proper score through the policy's fault: a reward timed out, or an action was malformed."""
        return self.has_timed_out or bool(self.metrics.get("env/forfeited"))

    def rewarded(self, score: Score) -> "Episode":
        """Return a copy with this score added to its reward, and the score's metrics to its metrics."""
        total = Score(self.reward, {}, self.token_rewards) + replace(score, metrics={})
        metrics = combine([self.metrics, score.metrics]) | {"reward": total.value}
        parts = self.parts | score.parts
        return replace(self, reward=total.value, token_rewards=total.token_rewards, metrics=metrics, parts=parts)

    def samples(self, episode: int) -> list[Sample]:
        """Return the episode's training samples, which hold exactly the tokens that the engine saw and sampled.

        Only the sampled tokens are trained. There is one sample, unless a turn's context did not continue the previous
        turn, as under a template that drops earlier reasoning. `episode` is the id that the samples share.
        """
        # The turns are laid end to end (context, sampled, context, sampled, ...), and then cut into samples.
        sizes = [size for turn in self.turns for size in (len(turn.context), turn.length)]
        is_sampled = np.repeat([False, True] * len(self.turns), sizes)
        tokens = _scatter(self.tokens, is_sampled)
        tokens[~is_sampled] = np.concatenate([np.asarray(turn.context, np.int32) for turn in self.turns])

        columns = {"sampler_logprobs": _scatter(self.logprobs, is_sampled)}
        if self.token_rewards is not None:
            columns["token_rewards"] = _scatter(self.token_rewards, is_sampled)
        if self.fixed_advantages is not None:
            columns["fixed_advantages"] = _scatter(self.fixed_advantages, is_sampled)
        if self.explored:
            columns["explored"] = _scatter(np.arange(len(self.tokens)) < self.explored, is_sampled)

        scalars = {"reward": self.reward, "score": self.reward, "version": self.version, "masked": self.masked}
        if "greedy_reward" in self.metrics:
            scalars["greedy_reward"] = self.metrics["greedy_reward"]

        turns_of_samples = [index for index, turn in enumerate(self.turns) if turn.begins_a_sample]
        samples = []
        for first, stop in pairwise([*turns_of_samples, len(self.turns)]):
            own = slice(sum(sizes[: 2 * first]), sum(sizes[: 2 * stop]))
            traced, kept_tokens = _trace_columns(self.turns[first:stop])
            sliced: dict[str, Any] = {name: column[own] for name, column in columns.items()} | traced
            samples.append(
                Sample(tokens[own], is_sampled[own], self.group, episode, sliced, scalars, kept_tokens, self.hint)
            )
        return samples


def _trace_columns(turns: Sequence[Turn]) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    """Return the columns that replay the engine's choices in one sample's turns, and the sample's kept tokens."""
    columns = {}
    routes = [turn.trace.routes for turn in turns if turn.trace.routes is not None]
    if routes:
        unknown = np.zeros_like(routes[0], shape=(1, *routes[0].shape[1:]))
        pieces = []
        for turn in turns:
            fed = len(turn.context) + turn.length - int(turn.begins_a_sample)
            pieces.append(unknown.repeat(fed, axis=0) if turn.trace.routes is None else turn.trace.routes)
        columns[ROUTES] = np.concatenate([*pieces, unknown])  # the last token is never fed to the model
    kept = [turn.trace.kept_tokens for turn in turns if turn.trace.kept_tokens is not None]
    if not kept:
        return columns, None
    counts = []
    for turn in turns:
        counts.append(np.zeros(len(turn.context), np.int32))
        counts.append(np.zeros(turn.length, np.int32) if turn.trace.num_kept is None else turn.trace.num_kept)
    columns[NUM_KEPT] = np.concatenate(counts)
    return columns, np.concatenate(kept)


def _scatter(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return an array as long as `mask`, with the values where it is true and zeros elsewhere."""
    column = np.zeros(len(mask), values.dtype)
    column[mask] = values
    return column


Group = list[Episode]  # the episodes of one prompt


def batch_from_episodes(episodes: Sequence[Episode]) -> Batch:
    """Return a training batch of these episodes, in which only the sampled tokens are trained.

    The batch has the engine's log-probabilities as the column `sampler_logprobs`, and each episode's `reward` and
    group. An episode is one sequence, or several if its turns do not continue each other.

    Example:
        solved = [episode for episode in episodes if episode.reward > 0]
        batch = batch_from_episodes(solved)
    """
    return Batch.from_samples(sample for index, episode in enumerate(episodes) for sample in episode.samples(index))
