"""Finding out by experiment why the sampler's and the trainer's log-probs differ.

A step's own samples cannot tell, because the policy has been updated since. So the engines continue the worst of them
with the newest weights, the trainer scores those new tokens, and the weights of the two are compared. This uses seeds
of its own and no reward, environment or data, and it leaves the engines as a weight sync does.
"""

import asyncio
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_rl.algorithms.losses.importance import sampler_gap
from nemo_rl.batch import ROUTES, Batch
from nemo_rl.models.experts.routing import layers_with_experts
from nemo_rl.models.generation.interface import Completion, Sampling
from nemo_rl.models.generation.weight_check import WeightDifferences
from nemo_rl.models.huggingface import skeleton
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.precision import compute_dtype
from nemo_rl.rollouts.episode import Episode, Turn, batch_from_episodes
from nemo_rl.rollouts.rollouts import Rollouts
from nemo_rl.seeds import derive_seed
from nemo_rl.tracking.health import Diagnosis

log = logging.getLogger("nemo_rl")

_SCORED_EPISODES = 32  # of the step, among which the worst are sought
_CONTEXTS = 8  # the worst samples, each up to its worst token
_CONTINUATIONS = 4  # of each context
_NEW_TOKENS = 16  # in each continuation

_EXPLAINED = 0.5  # a change explains the gap if it leaves less than this share of it
_VANISHED = 0.1  # the gap has vanished if less than this share of it is left
_ONE_SIDED = 0.9  # the sampler is systematically higher if the mean of the gap is this share of the mean of its size
# The largest mean gap that rounding explains at a temperature of 1: some 20 times each type's epsilon. In fp32 it is
# more, because the order of long sums matters too.
_ROUNDING = {torch.bfloat16: 0.15, torch.float16: 0.02, torch.float32: 1e-4}


class _Context(NamedTuple):
    """The tokens before a large gap, and the episode that they are from."""

    tokens: list[int]
    episode: Episode


@dataclass(frozen=True)
class _Evidence:
    """What the experiments have shown. A gap is the mean absolute difference of log-probs.

    Attributes:
        step_gap: The step's `train/logprob_error`.
        least_gap: The least of any step so far.
        age: How many steps the step's oldest sample lagged behind the trainer.
        fresh: The new samples, of which only the new tokens are left.
        excess: The sampler's log-prob of each of those tokens less the trainer's, as the run computes it.
        replays: Whether the run replays routes.
        gap_with_other_routes: The new samples' gap with replay switched the other way, if the engine reported routes.
        weights: How the engines' weights differ from the trainer's.
        dtype: The coarser of the engines' and the trainer's.
    """

    step_gap: float
    least_gap: float
    age: int
    fresh: Batch
    excess: Tensor
    replays: bool
    gap_with_other_routes: float | None
    weights: WeightDifferences
    dtype: torch.dtype

    @property
    def fresh_gap(self) -> float:
        return float(self.excess.abs().mean())


class GapDiagnosis:
    """Examines the log-prob gap when it first passes the limit, and again whenever it has doubled.

    Args:
        rollouts: The run's engines.
        policy: The trainer's model.
        sampling: How the run samples for training.
        algorithm: The config's section, for the keys in the advice.
        limit: `max_logprob_error`.
    """

    def __init__(self, rollouts: Rollouts, policy: Policy, sampling: Sampling, algorithm: str, limit: float) -> None:
        self._rollouts = rollouts
        self._policy = policy
        self._sampling = sampling
        self._algorithm = algorithm
        self._threshold = limit
        self._least_gap = math.inf

    def examine(self, step: int, gap: float, episodes: Sequence[Episode]) -> Diagnosis | None:
        """Return the likely cause of a step's gap, if that is due and succeeds. The step's weight sync must be done."""
        self._least_gap = min(self._least_gap, gap)
        if not (episodes and gap > self._threshold):
            return None
        self._threshold = 2 * gap
        try:
            evidence = self._experiment(step, gap, episodes)
            cause, explanation = self._explain(evidence)
        except Exception as error:  # the run matters more, and a lasting fault will show in its next step
            log.warning("The log-prob gap could not be examined: %s", error)
            return None
        return Diagnosis(step, cause, explanation)

    def _experiment(self, step: int, gap: float, episodes: Sequence[Episode]) -> _Evidence:
        generation = self._rollouts.generation
        contexts = self._worst_contexts(episodes)
        if not generation.awake:  # the trainer has had their devices
            self._rollouts.publish(step)
        fresh = self._continue(contexts, step)
        generation.begin_weight_check()
        try:
            excess = self._excess(fresh)
            excess_with_own_routes = self._excess(fresh.without(ROUTES)) if ROUTES in fresh.columns else None
        finally:
            # This also empties the prefix cache, which could otherwise change how the next step's samples are rounded.
            self._rollouts.publish(step)

        replays = any(turn.trace.routes is not None for episode in episodes for turn in episode.turns)
        gap_with_other_routes = None
        if excess_with_own_routes is not None and replays:
            gap_with_other_routes = float(excess_with_own_routes.abs().mean())
        elif excess_with_own_routes is not None:
            gap_with_other_routes = float(excess.abs().mean())
            excess = excess_with_own_routes
        trainer_dtype = compute_dtype(self._policy.precision, self._policy.workers.slots[0].device)
        return _Evidence(
            step_gap=gap,
            least_gap=self._least_gap,
            age=step - 1 - min(episode.version for episode in episodes),
            fresh=fresh.trained_only(),
            excess=excess,
            replays=replays,
            gap_with_other_routes=gap_with_other_routes,
            weights=generation.weight_differences(),
            dtype=max(trainer_dtype, generation.dtype(), key=lambda dtype: torch.finfo(dtype).eps),
        )

    def _worst_contexts(self, episodes: Sequence[Episode]) -> list[_Context]:
        """Return the samples with the largest gaps, each up to the token at which its own is largest."""
        episodes = episodes[:: math.ceil(len(episodes) / _SCORED_EPISODES)]
        batch = batch_from_episodes(episodes)
        gaps = sampler_gap(batch, self._policy.forward(batch, "logprobs")["logprobs"]).abs()
        means = batch.sum_per_sample(gaps) / batch.sum_per_sample(batch["trained"].float()).clamp(min=1)
        batch = batch.with_columns(gap=gaps.where(batch["trained"], -1))
        worst = batch.select(means.argsort(descending=True)[:_CONTEXTS])
        contexts = []
        for tokens, gap, index in zip(worst.split("tokens"), worst.split("gap"), worst.scalars["episode"], strict=True):
            if gap.max() >= 0:  # it has a sampled token
                contexts.append(_Context(tokens[: gap.argmax()].tolist(), episodes[int(index)]))
        return contexts

    def _continue(self, contexts: list[_Context], step: int) -> Batch:
        """Sample a group of short continuations of each context."""
        generation = self._rollouts.generation

        async def continuation(group: int, member: int) -> Episode:
            context = contexts[group]
            length = min(_NEW_TOKENS, generation.spec.max_seq_len - len(context.tokens))
            sampling = replace(self._sampling, max_new_tokens=length, stop_strings=(), asks_for_routes=True)
            seed = derive_seed(0, "diagnosis", step, group, member)
            completion = await generation.generate(
                context.tokens, sampling, seed, ("diagnosis", group), expendable=True
            )
            return _as_episode(context, completion, group)

        async def everything() -> list[Episode]:
            members = [(group, member) for group in range(len(contexts)) for member in range(_CONTINUATIONS)]
            return await asyncio.gather(*(continuation(group, member) for group, member in members))

        return batch_from_episodes(generation.loop.run(everything()))

    def _excess(self, batch: Batch) -> Tensor:
        """Return the sampler's log-prob of each sampled token less the trainer's."""
        logprobs = self._policy.forward(batch, "logprobs")["logprobs"]
        return -sampler_gap(batch, logprobs)[batch["trained"]]

    def _explain(self, evidence: _Evidence) -> tuple[str, str]:
        """Return the name of the likely cause, and the evidence and advice. The most direct evidence comes first."""
        if evidence.weights.names:
            return _other_weights(evidence)
        gap = evidence.fresh_gap
        # One update can halve the gap by itself, so samples that should have been new need stronger evidence.
        share = _EXPLAINED if evidence.age > 0 else _VANISHED
        if gap < share * evidence.step_gap:
            return "stale weights", self._about_stale_samples(evidence)
        other = evidence.gap_with_other_routes
        if other is not None and other < _EXPLAINED * gap:
            return "routing", self._about_routing(evidence.replays, gap, other)
        if _is_renormalised(evidence):
            return "a cut-off", (
                f"The sampler's log-probs are higher by {float(evidence.excess.mean()):.3g} a token, and by the same "
                "amount whichever token it draws. So it draws from a part of the vocabulary that the trainer is not "
                "told of. Remove any top-p, top-k or min-p that the engine or its server applies by itself."
            )
        dtype = str(evidence.dtype).removeprefix("torch.")
        has_untested_routes = other is None and self._has_experts
        if gap <= _ROUNDING.get(evidence.dtype, math.inf) / min(1.0, self._sampling.temperature):
            finer = "fp16 or fp32" if evidence.dtype == torch.bfloat16 else "fp32"
            advice = f"Use {finer} as policy.precision and in the engine, or raise"
            if evidence.dtype == torch.float32:
                advice = "Raise"
            return "rounding", (
                f"New samples have a gap of {gap:.3g}, which is usual in {dtype}. "
                f"{advice} {self._algorithm}.max_logprob_error."
            )
        if has_untested_routes and evidence.dtype != torch.float32:
            return "routing", (
                f"New samples have a gap of {gap:.3g}, which is too much for rounding in {dtype} unless it sends "
                "tokens to other experts. This engine reported no routes, so that is untested. Use "
                f"{self._algorithm}.router_replay with the built-in engine or vLLM."
            )
        weights = "its weights are the trainer's" if evidence.weights.num_compared else "its weights cannot be read"
        return "an engine that computes the model differently", (
            f"New samples have a gap of {gap:.3g}, which is too much for rounding in {dtype}, and {weights}. Check the "
            "engine's own options, such as a quantised cache, and compare it with generation.backend=builtin."
        )

    @property
    def _has_experts(self) -> bool:
        return bool(layers_with_experts(skeleton(self._policy.recipe.config())))

    def _about_stale_samples(self, evidence: _Evidence) -> str:
        found = f"New samples from the newest weights have a gap of only {evidence.fresh_gap:.3g}"
        if evidence.age > 0:
            return (
                f"{found}, and the step's samples had a staleness of up to {evidence.age}. "
                f"Lower {self._algorithm}.max_staleness or {self._algorithm}.learning_rate."
            )
        return f"{found}. The step's samples should have been as new, so the engine takes up weights late."

    def _about_routing(self, replays: bool, gap: float, other_gap: float) -> str:
        if replays:
            return (
                f"New samples have a gap of {gap:.3g} with the routes that the engine reports, and of {other_gap:.3g} "
                f"with the trainer's own, so those reports are wrong. Set {self._algorithm}.router_replay=false."
            )
        return (
            f"New samples have a gap of {gap:.3g}, which falls to {other_gap:.3g} when the trainer uses the experts "
            f"that the engine chose. Set {self._algorithm}.router_replay=true, with the built-in engine or vLLM."
        )


def _as_episode(context: _Context, completion: Completion, group: int) -> Episode:
    """Return an episode of one turn, in which the completion follows the context."""
    length = len(completion.tokens)
    routes = completion.trace.routes_between(0, len(context.tokens) + length - 1)
    return replace(
        context.episode,
        group=group,
        turns=(Turn(context.tokens, length, trace=replace(completion.trace, routes=routes)),),
        tokens=np.array(completion.tokens, np.int32),
        logprobs=np.array(completion.logprobs, np.float32),
        token_rewards=None,
        explored=0,
    )


def _other_weights(evidence: _Evidence) -> tuple[str, str]:
    """Explain weights that differ. If most do, and the two sides agreed at first, the engine has missed updates."""
    names, num_compared = evidence.weights
    found = f"{len(names)} of the engine's {num_compared} tensors are not the trainer's, and the first is {names[0]}."
    if len(names) > num_compared / 2 and evidence.least_gap < _EXPLAINED * evidence.step_gap:
        return "stale weights", f"{found} The two agreed earlier, so the engine does not take up the new weights."
    return "a tensor that differs", f"{found} The engine loads it wrongly, or changes it afterwards."


def _is_renormalised(evidence: _Evidence) -> bool:
    """Return whether the sampler's distribution is the trainer's, restricted to some tokens and scaled up.

    Then no token is less likely for the sampler, and all that can follow one context gain the same amount.
    """
    if evidence.excess.mean() < _ONE_SIDED * evidence.fresh_gap:
        return False
    fresh = evidence.fresh
    starts = fresh.lengths.cumsum(0) - fresh.lengths
    first_tokens = [starts[members] for members in fresh.groups()]
    varied = [places for places in first_tokens if len(fresh["tokens"][places].unique()) > 1]
    if not varied:  # which a cut-off explains only if it has left a single token
        return bool((fresh["sampler_logprobs"][starts] == 0).all())
    gains = torch.stack([evidence.excess[places] for places in varied])
    unexplained = (gains - gains.mean(1, keepdim=True)).abs().mean()
    return bool(unexplained < (1 - _ONE_SIDED) * gains.mean())
