"""Episodes that an agent runs: the user's own, or a verifiers environment.

The agent calls the policy through an OpenAI-compatible endpoint. Each episode has an API key of its own, by which
the endpoint adds every request to the right episode.
"""

import asyncio
import resource
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from nemo_rl.config.endpoint import EndpointConfig
from nemo_rl.data.task import Chat, Task
from nemo_rl.environments.clock import Clock, OutOfTime
from nemo_rl.environments.reward_function import read_result
from nemo_rl.environments.verifiers.agent import VerifiersAgent
from nemo_rl.errors import ServiceError, UserError
from nemo_rl.metrics import prefixed
from nemo_rl.proxy import loopback_without_a_proxy
from nemo_rl.rollouts.dialogue import Prompt
from nemo_rl.rollouts.endpoint.bodies import Body
from nemo_rl.rollouts.endpoint.server import ALIAS, listen, serving, url_of
from nemo_rl.rollouts.endpoint.service import CompletionService, check_room
from nemo_rl.rollouts.episode_builder import EpisodeBuilder, LimitReached
from nemo_rl.rollouts.reply import Constraint, Reply, ReplyListener
from nemo_rl.rollouts.runner import EpisodeRunner
from nemo_rl.user_code import Custom


@contextmanager
def hosting_agents(runner: EpisodeRunner, model_name: str) -> Iterator[EpisodeRunner]:
    """Serve the agents' endpoint during the block, and yield a runner whose episodes the agent runs."""
    # Each agent has both ends of a connection open, and the usual limit is 1,024 files.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    services: dict[str, CompletionService] = {}
    with (
        loopback_without_a_proxy(),  # or the agent's own client would send its requests to the user's proxy
        listen(EndpointConfig(port=0)) as listener,
        serving(listener, runner.stage.generation.loop, lambda key, host: services.get(key), max_open=None),
    ):
        yield _AgentRunner(runner.stage, runner.environments, url_of(listener), model_name, services)


@dataclass(frozen=True)
class _AgentRunner(EpisodeRunner):
    """A runner that calls the user's agent in place of an environment."""

    url: str
    model_name: str
    services: dict[str, CompletionService]  # of the running episodes, by API key

    async def _run(self, builder: EpisodeBuilder, task: Task, clock: Clock) -> None:
        agent = self.environments.agent
        assert agent
        key = secrets.token_hex(16)
        session = _AgentSession(builder, clock)
        self.services[key] = CompletionService(self.stage, self.model_name, lambda: session)
        inputs: dict[str, Any] = {"task": task, "base_url": self.url, "api_key": key, "model": ALIAS}
        try:
            if isinstance(agent, VerifiersAgent):
                result = await self._ask_verifiers(agent, inputs, session, clock)
            else:
                result = await self._ask_custom(agent, inputs, session, clock)
        finally:
            del self.services[key]
        if session.fault and not isinstance(session.fault, LimitReached):
            raise session.fault  # the agent has carried on without a reply that it was owed
        if not len(builder):
            raise UserError(f"{agent.key}: on {task.location}, the agent had no reply from the base_url it was given")
        if isinstance(session.fault, LimitReached):
            builder.ending = session.fault.ending
        _record_rewards(builder, result, f"{agent.key}, on {task.location}")

    async def _ask_custom(self, agent: Custom, inputs: dict[str, Any], session: "_AgentSession", clock: Clock) -> Any:
        """Return the result of the user's function. It may let a limit end it, and then gives no reward."""
        caller = self.environments.services.caller
        try:
            async with clock.running():
                return await caller.call_custom(agent, inputs["task"].location, apart=True, **inputs)
        except UserError as error:
            raise session.fault or ServiceError(str(error)) from error

    async def _ask_verifiers(
        self, agent: VerifiersAgent, inputs: dict[str, Any], session: "_AgentSession", clock: Clock
    ) -> Any:
        """Return verifiers' result. It also scores an episode that reached a limit, so one with no score has failed."""
        try:
            async with clock.running():
                return await agent.play(**inputs)
        except OutOfTime:
            raise ServiceError(f"{agent.key}: no score within {self.environments.key}.max_seconds") from None
        except ServiceError as error:
            if session.fault and not isinstance(session.fault, LimitReached):
                raise session.fault from error
            raise


def _record_rewards(builder: EpisodeBuilder, result: Any, where: str) -> None:
    """Add what the agent returned to its episode: a score, or a reward for each reply, and any metrics."""
    try:
        numbers, per_turn = read_result(result)
    except UserError as error:
        raise UserError(f"{where}: the agent {error}") from None
    if per_turn is not None and len(per_turn) != len(builder):
        raise UserError(f"{where}: the agent returned {len(per_turn)} rewards for its {len(builder)} replies")
    if per_turn and builder.has_overlapped:
        raise UserError(f"{where}: replies that are sampled at the same time have no order, so return one reward")
    builder.turn_rewards = per_turn or [0.0] * len(builder)
    builder.turn_rewards[-1] += numbers.pop("score")
    builder.metrics |= prefixed("env", numbers)


class _AgentSession:
    """Samples the replies to an agent's requests. Each is a turn of the agent's episode."""

    def __init__(self, builder: EpisodeBuilder, clock: Clock) -> None:
        self._builder = builder
        self._clock = clock
        self.dialogue = builder.dialogue
        self.sampling = builder.sampling
        self.fault: Exception | None = None  # why a request got no reply, kept since the agent may swallow the error
        self._prompt_length: int | None = None  # the number of messages in the first request

    async def sample(
        self, prompt: Prompt, constraint: Constraint, body: Body, index: int, group: int, listener: ReplyListener | None
    ) -> Reply:
        """Sample a turn. `listener` is never called, since a turn is sampled again if the engine fails."""
        builder = self._builder
        limit = self.sampling.max_new_tokens
        if body.limit:
            limit = min(limit, body.limit)
        if ignored := ", ".join(body.differences(self.sampling)):
            why = "what is trained on must be sampled as the run's generation options say"
            builder.stage.warn_once("agent", f"The agent's {ignored} has no effect: {why}.")
        sampling = replace(self.sampling, max_new_tokens=limit, stop_strings=self.sampling.stop_strings + body.stops)
        check_room(constraint, limit)
        builder.check_tokens(prompt)
        try:
            with self._clock.paused():  # the time limit is on the agent, not on the engine
                reply = await builder.sample(prompt, sampling, constraint)
        except LimitReached as limit_reached:
            self.fault = self.fault or limit_reached
            raise UserError(str(limit_reached)) from None
        except asyncio.CancelledError:
            self.fault = ServiceError("the agent's client gave up waiting for the policy; raise its timeout")
            raise
        except Exception as error:
            self.fault = error
            raise
        if self._prompt_length is None:
            self._prompt_length = len(prompt.messages)
        asked = prompt.messages[: self._prompt_length]
        builder.agent_prompt = Chat(asked, tools=prompt.tools, variables=prompt.variables)
        builder.earlier = self.dialogue.as_sampled(prompt.messages)[self._prompt_length :]
        return reply
