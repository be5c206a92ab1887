"""Episodes that an agent runs: the user's own, or a harness such as verifiers.

The agent calls the policy through an OpenAI-compatible endpoint. Each episode has an API key of its own, by which
the endpoint adds every request to the right episode.
"""

import asyncio
import math
import re
import resource
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from nemo_rl.config.endpoint import EndpointConfig
from nemo_rl.data.chat.variables import settable_variables
from nemo_rl.data.task import Chat, Task
from nemo_rl.environments.clock import Clock, OutOfTime
from nemo_rl.environments.harness.interface import Assignment, Endpoint, Harness, Outcome
from nemo_rl.environments.reward_function import read_result
from nemo_rl.errors import ServiceError, UserError
from nemo_rl.metrics import prefixed
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.proxy import loopback_without_a_proxy
from nemo_rl.rollouts.cohorts import Cohort, Cohorts
from nemo_rl.rollouts.dialogue import Prompt
from nemo_rl.rollouts.endpoint.bodies import Body
from nemo_rl.rollouts.endpoint.server import ALIAS, listen, serving, url_of
from nemo_rl.rollouts.endpoint.service import CompletionService, RequestSession, check_room
from nemo_rl.rollouts.episode_builder import EpisodeBuilder, LimitReached, RolloutContext
from nemo_rl.rollouts.reply import Constraint, Reply, ReplyListener
from nemo_rl.rollouts.runner import EpisodeRunner
from nemo_rl.user_code import Custom

_MAX_UNTRAINED_REQUESTS = 1024  # at a time
_UNFIT_FOR_A_NAME = re.compile(r"[^\w./-]")  # of a metric


@contextmanager
def hosting_agents(runner: EpisodeRunner, model_name: str, sampling: Sampling) -> Iterator[EpisodeRunner]:
    """Serve the agents' endpoint during the block, and yield a runner whose episodes the agent runs.

    `sampling` is for a harness's requests that belong to no episode, where they do not say otherwise.
    """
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
        stage = runner.stage
        if isinstance(harness := runner.environments.agent, Harness):
            key = secrets.token_hex(16)
            seats = asyncio.Semaphore(_MAX_UNTRAINED_REQUESTS)
            session = partial(RequestSession, stage, replace(sampling, traced=False), seats)
            services[key] = CompletionService(stage, model_name, session)
            harness.begin(Endpoint(url_of(listener), key, ALIAS), _template_options(stage))
        yield _AgentRunner(stage, runner.environments, url_of(listener), model_name, services, Cohorts())


def _template_options(stage: RolloutContext) -> set[str]:
    """Return the variables that the chat template takes, whether or not a chat has tools."""
    tokenizer = stage.renderer.template.tokenizer
    return settable_variables(tokenizer, with_tools=True) & settable_variables(tokenizer, with_tools=False)


@dataclass(frozen=True)
class _AgentRunner(EpisodeRunner):
    """A runner that calls the user's agent in place of an environment."""

    url: str
    model_name: str
    services: dict[str, CompletionService]  # of the running episodes, by API key
    cohorts: Cohorts

    async def _run(self, builder: EpisodeBuilder, task: Task, clock: Clock) -> None:
        size = self.environments.cohort_size([task])
        with self.cohorts.joined(builder.routing_key if size > 1 else builder, size, clock) as cohort:
            await self._run_agent(builder, task, clock, cohort)
            await cohort.all_scored()

    async def _run_agent(self, builder: EpisodeBuilder, task: Task, clock: Clock, cohort: Cohort) -> None:
        agent = self.environments.agent
        assert agent
        key = secrets.token_hex(16)
        session = _AgentSession(builder, cohort)
        self.services[key] = CompletionService(self.stage, self.model_name, lambda: session)
        endpoint = Endpoint(self.url, key, ALIAS)
        try:
            if isinstance(agent, Harness):
                assignment = Assignment(task, endpoint, builder.sampling, cohort.number)
                result = await self._ask_harness(agent, assignment, session, clock)
            else:
                result = await self._ask_custom(agent, {"task": task, **asdict(endpoint)}, session, clock)
        finally:
            del self.services[key]
        if session.error and not (isinstance(session.error, LimitReached) and len(builder)):
            raise session.error  # the agent has carried on without a reply that it was owed, or its prompt is too long
        if not len(builder):
            raise UserError(f"{agent.key}: on {task.location}, the agent had no reply from the base_url it was given")
        if isinstance(session.error, LimitReached):
            builder.ending = session.error.ending
        record = _record_outcome if isinstance(result, Outcome) else _record_rewards
        record(builder, result, f"{agent.key}, on {task.location}")

    async def _ask_custom(self, agent: Custom, inputs: dict[str, Any], session: "_AgentSession", clock: Clock) -> Any:
        """Return the result of the user's function. It may let a limit end it, and then gives no reward."""
        caller = self.environments.services.caller
        try:
            async with clock.running():
                return await caller.call_custom(agent, inputs["task"].location, apart=True, **inputs)
        except UserError as error:
            raise session.error or ServiceError(str(error)) from error

    async def _ask_harness(
        self, agent: Harness, assignment: Assignment, session: "_AgentSession", clock: Clock
    ) -> Outcome:
        """Return a harness's result. It also scores an episode at a limit, so one with no score has failed."""
        try:
            async with clock.running():
                return await session.cohort.unless_another_fails(agent.play(assignment))
        except OutOfTime:
            raise ServiceError(f"{agent.key}: no score within {self.environments.key}.max_seconds") from None
        except ServiceError as error:
            if session.error and not isinstance(session.error, LimitReached):
                raise session.error from error
            raise


def _record_outcome(builder: EpisodeBuilder, outcome: Outcome, where: str) -> None:
    """Add a harness's result to its episode."""
    numbers = prefixed("env", outcome.metrics) | prefixed("reward", outcome.parts)
    for name, value in (numbers | {"reward": outcome.reward}).items():
        if not (isinstance(value, int | float) and math.isfinite(value)):
            raise UserError(f"{where}: {name} is {value!r:.60}, and not a finite number")
    builder.turn_rewards = [0.0] * len(builder)
    builder.turn_rewards[-1] = float(outcome.reward)
    for name, value in numbers.items():
        builder.metrics[_UNFIT_FOR_A_NAME.sub("_", name)] = float(value)
    builder.masked = outcome.masked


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

    def __init__(self, builder: EpisodeBuilder, cohort: Cohort) -> None:
        self._builder = builder
        self.cohort = cohort
        self.dialogue = builder.dialogue
        self.sampling = builder.sampling
        self.error: Exception | None = None  # why a request got no reply, kept since the agent may swallow the error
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
            with self.cohort.paused():  # the time limit is on the agent, not on the engine
                reply = await builder.sample(prompt, sampling, constraint)
        except LimitReached as limit_reached:
            self.error = self.error or limit_reached
            raise UserError(str(limit_reached)) from None
        except asyncio.CancelledError:
            self.error = ServiceError("the agent's client gave up waiting for the policy; raise its timeout")
            raise
        except Exception as error:
            self.error = error
            raise
        if self._prompt_length is None:
            self._prompt_length = len(prompt.messages)
        asked = prompt.messages[: self._prompt_length]
        builder.agent_prompt = Chat(asked, tools=prompt.tools, variables=prompt.variables)
        builder.earlier = self.dialogue.as_sampled(prompt.messages)[self._prompt_length :]
        return reply
