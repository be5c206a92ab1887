"""An episode in the making: its turns so far, and its limits."""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from nemo_rl.config.environment import EpisodeConfig
from nemo_rl.data.chat.replies import ReplyReader
from nemo_rl.data.prompts import Renderer
from nemo_rl.data.task import Message, Task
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
class Stage:
    """What all episodes and requests share."""

    generation: Generation
    renderer: Renderer
    replies: ReplyReader
    max_seq_len: int
    vocabulary: int
    _warned: set[str] = field(default_factory=set)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)


class LimitReached(Exception):
    def __init__(self, ending: Ending) -> None:
        super().__init__(f"the episode has reached its limit of {ending}")
        self.ending = ending


class _Sampled(NamedTuple):
    """The sampled tokens of one reply."""

    turns: list[Turn]
    tokens: np.ndarray
    logprobs: np.ndarray
    version: int
    retries: int


class EpisodeBuilder:
    def __init__(self, stage: Stage, options: EpisodeConfig, sampling: Sampling, seed: int, home: Hashable) -> None:
        """Attempts with the same `home` go to the same replica."""
        self.stage, self.options, self.sampling, self._seed, self._home = stage, options, sampling, seed, home
        self.dialogue = Dialogue(stage.renderer, stage.replies, options)
        self.opening: list[Message] | None = None  # if it is not the task's own prompt
        self.earlier: list[Message] = []
        self.message: Message = {}  # the newest turn
        self.metrics = Metrics()
        self.ending: Ending = "stop"
        self.turn_rewards: list[float] = []
        self._sampled: list[_Sampled] = []
        self._last: tuple[Sequence[int], np.ndarray] | None = None  # the newest turn's context and tokens
        self._begun = 0
        self.has_overlapped = False  # then the turns are in the order in which they ended

    def __len__(self) -> int:
        return len(self._sampled)

    async def sample(self, prompt: Prompt, sampling: Sampling, constraint: Constraint = UNCONSTRAINED) -> Reply:
        """Sample and keep a turn, or raise LimitReached."""
        number, options, context = self._begun, self.options, prompt.context.tokens
        room = min(sampling.max_new_tokens, self.stage.max_seq_len - len(context))
        if options.max_episode_tokens:
            room = min(room, options.max_episode_tokens - sum(len(each.tokens) for each in self._sampled))
        if number >= options.max_turns:
            raise LimitReached("turns")
        if room <= len(constraint.start) or (number and len(context) > (options.max_input_length or len(context))):
            raise LimitReached("length")
        self._begun += 1
        self.has_overlapped |= number > len(self._sampled)
        sampling = replace(sampling, max_new_tokens=room, opening=None if number else sampling.opening)
        seed = derive_seed(self._seed, "turn", number) if number else self._seed
        reply = await ReplySampler(self._generate, self.stage.renderer.template, context, sampling, seed).sample(
            constraint
        )
        self._keep(reply)
        self.message = self.dialogue.message(prompt, reply)
        return reply

    def check(self, prompt: Prompt) -> None:
        """If the options ask for it, compare a later turn's context with the whole chat tokenised at once."""
        if not (self.options.check_tokens and self._sampled):
            return
        ours, whole = prompt.context.tokens, self.dialogue.at_once(prompt)
        self.metrics["token_mismatch"] = max(self.metrics.get("token_mismatch", 0), ours != whole)
        if ours != whole:
            at = next((i for i, (a, b) in enumerate(zip(ours, whole, strict=False)) if a != b), len(whole))
            a, b = ([self.stage.renderer.template.decode([t]) for t in x[at : at + 6]] for x in (ours, whole))
            message = f"check_tokens: from token {at}, a turn's context is {a}, and the whole chat gives {b}."
            self.stage.warn_once("tokens", f"{message} The former is what was sampled from, and is trained on.")

    def finish(self, task: Task, group: int) -> Episode:
        replies, tokens, logprobs, versions, retries = zip(*self._sampled, strict=True)
        turns = tuple(turn for reply in replies for turn in reply)
        sampled = np.concatenate(tokens)
        metrics: Metrics = {
            "response_length": len(sampled),
            "truncated": self.ending != "stop",
            "engine_retries": sum(retries),
        }
        episode = Episode(
            task, group, turns, sampled, np.concatenate(logprobs), min(versions), self.ending, self.message, metrics
        )
        earned = None
        if any(self.turn_rewards[: len(replies) - 1]):  # else all falls on the last token anyway
            earned = np.zeros(len(sampled))
            earned[np.cumsum(list(map(len, tokens)))[: len(self.turn_rewards)] - 1] = self.turn_rewards
        episode = replace(episode, earlier=self.earlier, explored=int(bool(self.sampling.opening)))
        total = sum(self.turn_rewards, 0.0)
        return episode.rewarded(Score(total, self.metrics, earned, {ENVIRONMENT: total}))

    async def _generate(self, context: tuple[int, ...], sampling: Sampling, seed: int) -> Completion:
        return await self.stage.generation.generate(context, sampling, seed, self._home)

    def _keep(self, reply: Reply) -> None:
        """Add a reply's sampled tokens to the episode. Its forced tokens are in the contexts."""
        turns: list[Turn] = []
        tokens, logprobs = [], []
        for span in reply.spans:
            turns.append(self._turn(span, begins_a_reply=not turns))
            tokens.append(np.array(span.completion.tokens, np.int32))
            logprobs.append(np.array(span.completion.logprobs, np.float32))
            self._last = span.context, tokens[-1]
        retries = sum(span.completion.retries for span in reply.spans)
        self._sampled.append(_Sampled(turns, np.concatenate(tokens), np.concatenate(logprobs), reply.version, retries))
        self.ending = reply.stop_reason

    def _turn(self, span: Span, *, begins_a_reply: bool) -> Turn:
        """It continues the sample if the engine saw all of that sample first."""
        turn = Turn(span.context, len(span.completion.tokens), begins_a_reply=begins_a_reply, forced=span.forced)
        if self._last and not (self.options.sample_per_turn and begins_a_reply):
            held = (*self._last[0], *self._last[1].tolist())
            if span.context[: len(held)] == held:
                return turn._replace(context=span.context[len(held) :], begins_a_sample=False)
        return turn
