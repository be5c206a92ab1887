"""Building an episode reply by reply, within its limits."""

import logging
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from nemo_rl.config.environment import EpisodeConfig
from nemo_rl.config.rollouts import Fault
from nemo_rl.data.chat.faults import faults_of
from nemo_rl.data.chat.replies import ReplyReader
from nemo_rl.data.chat.variables import Variables
from nemo_rl.data.prompts import PromptRenderer
from nemo_rl.data.task import Chat, Message, Task
from nemo_rl.environments.interface import ENVIRONMENT, Score
from nemo_rl.metrics import Metrics
from nemo_rl.models.generation.generation import Generation
from nemo_rl.models.generation.interface import Completion, Sampling
from nemo_rl.rollouts.dialogue import Dialogue, Prompt
from nemo_rl.rollouts.episode import Ending, Episode, Turn
from nemo_rl.rollouts.reply import UNCONSTRAINED, Constraint, Reply, ReplySampler, Span
from nemo_rl.seeds import derive_seed

log = logging.getLogger("nemo_rl")


@dataclass(frozen=True)
class RolloutContext:
    """What all episodes and endpoint requests of a run share.

    Attributes:
        generation: The engines.
        renderer: Turns a chat into prompt tokens.
        replies: Reads a reply's reasoning, content and tool calls from its text.
        max_seq_len: The most tokens that a context and its reply may have together.
        vocabulary: The number of tokens in the vocabulary.
    """

    generation: Generation
    renderer: PromptRenderer
    replies: ReplyReader
    max_seq_len: int
    vocabulary: int
    _warned: set[str] = field(default_factory=set)

    def warn_once(self, topic: str, message: str) -> None:
        """Log a warning, unless one on this topic was logged before."""
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)


class LimitReached(Exception):
    """Raised when an episode cannot go on, because it has reached the limit that `ending` names."""

    def __init__(self, ending: Ending) -> None:
        super().__init__(f"the episode has reached its limit of {ending}")
        self.ending = ending


class _SampledReply(NamedTuple):
    """The sampled tokens of one reply."""

    turns: list[Turn]
    tokens: np.ndarray
    logprobs: np.ndarray
    version: int
    retries: int


class EpisodeBuilder:
    """Samples and collects the replies of one episode. `finish` turns them into an `Episode`."""

    def __init__(
        self,
        stage: RolloutContext,
        options: EpisodeConfig,
        sampling: Sampling,
        seed: int,
        routing_key: Hashable,
        variables: Variables | None = None,
    ) -> None:
        """Episodes with the same `routing_key` go to the same engine replica, which computes their prompt once.

        `variables` are the task's own for the chat template.
        """
        self.stage = stage
        self.options = options
        self.sampling = sampling
        self.dialogue = Dialogue(stage.renderer, stage.replies, options, variables)
        self.opening: list[Message] | None = None  # the first chat, if the environment has changed the task's prompt
        self.agent_prompt: Chat | None = None  # as in `Episode`
        self.earlier: list[Message] = []  # the messages between the prompt and the newest reply
        self.message: Message = {}  # the newest reply
        self.metrics = Metrics()
        self.ending: Ending = "stop"
        self.turn_rewards: list[float] = []
        self.masked = False  # as in `Episode`
        self.has_overlapped = False  # whether replies were sampled at once; they are kept in the order they ended in
        self._seed = seed
        self.routing_key = routing_key
        self._replies: list[_SampledReply] = []
        self._faults: list[frozenset[Fault]] = []  # of each reply
        self._last_sample: array[int] | None = None  # the newest span's context and sampled tokens
        self._num_started = 0

    def __len__(self) -> int:
        """Return the number of replies so far."""
        return len(self._replies)

    async def sample(self, prompt: Prompt, sampling: Sampling, constraint: Constraint = UNCONSTRAINED) -> Reply:
        """Sample a reply and add it to the episode. Raise `LimitReached` if a limit allows no further reply."""
        options = self.options
        context = prompt.context.tokens
        index = self._num_started
        is_first = index == 0

        room = min(sampling.max_new_tokens, self.stage.max_seq_len - len(context))
        if options.max_episode_tokens:
            already_sampled = sum(len(reply.tokens) for reply in self._replies)
            room = min(room, options.max_episode_tokens - already_sampled)
        if index >= options.max_turns:
            raise LimitReached("turns")
        if room <= len(constraint.start):
            raise LimitReached("length")
        if not is_first and options.max_input_length and len(context) > options.max_input_length:
            raise LimitReached("length")

        self._num_started += 1
        if index > len(self._replies):
            self.has_overlapped = True
        sampling = replace(sampling, max_new_tokens=room, first_token=sampling.first_token if is_first else None)
        seed = self._seed if is_first else derive_seed(self._seed, "turn", index)
        sampler = ReplySampler(self._generate, self.stage.renderer.template, context, sampling, seed)
        reply = await sampler.sample(constraint)
        self._add_reply(reply)
        self.message = self.dialogue.message(prompt, reply)
        form = self.stage.renderer.template.form
        self._faults.append(faults_of(self.message, self.dialogue.prompt_end(prompt), form))
        return reply

    def check_tokens(self, prompt: Prompt) -> None:
        """Compare a later turn's context with the whole chat tokenised at once, if `check_tokens` is set."""
        if not (self.options.check_tokens and self._replies):
            return
        context = prompt.context.tokens
        retokenized = self.dialogue.tokenize_whole_chat(prompt)
        self.metrics["token_mismatch"] = max(self.metrics.get("token_mismatch", 0), context != retokenized)
        if context == retokenized:
            return
        pairs = enumerate(zip(context, retokenized, strict=False))
        start = next((index for index, (ours, theirs) in pairs if ours != theirs), len(retokenized))

        def excerpt(tokens: Sequence[int]) -> list[str]:
            return [self.stage.renderer.template.decode([token]) for token in tokens[start : start + 6]]

        self.stage.warn_once(
            "tokens",
            f"check_tokens: from token {start}, a turn's context is {excerpt(context)}, and the whole chat gives "
            f"{excerpt(retokenized)}. The policy sampled from the turn's context, so that is what is trained on.",
        )

    def finish(self, task: Task, group: int) -> Episode:
        """Return the finished episode, with the rewards that the environment gave."""
        tokens = np.concatenate([reply.tokens for reply in self._replies])
        episode = Episode(
            task=task,
            group=group,
            turns=tuple(turn for reply in self._replies for turn in reply.turns),
            tokens=tokens,
            logprobs=np.concatenate([reply.logprobs for reply in self._replies]),
            version=min(reply.version for reply in self._replies),
            stop_reason=self.ending,
            message=self.message,
            metrics={
                "response_length": len(tokens),
                "truncated": self.ending != "stop",
                "engine_retries": sum(reply.retries for reply in self._replies),
            },
            earlier=self.earlier,
            agent_prompt=self.agent_prompt,
            masked=self.masked,
            faults=tuple(self._faults),
            explored=1 if self.sampling.first_token else 0,
        )
        total = sum(self.turn_rewards, 0.0)
        return episode.rewarded(Score(total, self.metrics, self._token_rewards(), {ENVIRONMENT: total}))

    def _token_rewards(self) -> np.ndarray | None:
        """Put each reply's reward on its last token. Return None if only the last reply has one, as is usual."""
        if not any(self.turn_rewards[: len(self._replies) - 1]):
            return None
        ends = np.cumsum([len(reply.tokens) for reply in self._replies])
        rewards = np.zeros(ends[-1])
        rewards[ends[: len(self.turn_rewards)] - 1] = self.turn_rewards
        return rewards

    async def _generate(self, context: Sequence[int], sampling: Sampling, seed: int) -> Completion:
        return await self.stage.generation.generate(context, sampling, seed, self.routing_key)

    def _add_reply(self, reply: Reply) -> None:
        """Add a reply's sampled tokens to the episode. Its forced tokens are in the contexts."""
        turns: list[Turn] = []
        tokens = []
        logprobs = []
        for span in reply.spans:
            turns.append(self._turn(span, begins_a_reply=not turns))
            tokens.append(np.array(span.completion.tokens, np.int32))
            logprobs.append(np.array(span.completion.logprobs, np.float32))
            self._last_sample = span.context + array("i", span.completion.tokens)
        retries = sum(span.completion.retries for span in reply.spans)
        self._replies.append(
            _SampledReply(turns, np.concatenate(tokens), np.concatenate(logprobs), reply.version, retries)
        )
        self.ending = reply.stop_reason

    def _turn(self, span: Span, *, begins_a_reply: bool) -> Turn:
        """Return a span as a turn. It continues the current sample if its context begins with all of that sample."""
        known = self._continued_length(span, begins_a_reply=begins_a_reply)
        length = len(span.completion.tokens)
        trace = span.completion.trace
        # Earlier turns keep the routes under which they were sampled.
        routes = trace.routes_between(max(0, known - 1), len(span.context) + length - 1)
        return Turn(
            context=span.context[known:],
            length=length,
            begins_a_sample=not known,
            begins_a_reply=begins_a_reply,
            forced=span.forced,
            trace=replace(trace, routes=routes),
        )

    def _continued_length(self, span: Span, *, begins_a_reply: bool) -> int:
        """Return the length so far of the sample that a span continues, or 0 if it begins a new one."""
        sample = self._last_sample
        if sample is None or (self.options.sample_per_turn and begins_a_reply):
            return 0
        return len(sample) if span.context[: len(sample)] == sample else 0
