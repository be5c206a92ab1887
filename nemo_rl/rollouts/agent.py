"""Episodes that the user's agent conducts, through an endpoint that knows each of them by its key."""

import asyncio
import resource
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from nemo_rl.config.endpoint import EndpointConfig
from nemo_rl.data.task import Task
from nemo_rl.environments.clock import Clock
from nemo_rl.environments.reward_function import read_result
from nemo_rl.errors import ServiceError, UserError
from nemo_rl.metrics import prefixed
from nemo_rl.proxy import loopback_without_a_proxy
from nemo_rl.rollouts.dialogue import Prompt
from nemo_rl.rollouts.endpoint.bodies import Body
from nemo_rl.rollouts.endpoint.server import ALIAS, listen, serving, url_of
from nemo_rl.rollouts.endpoint.service import Service, check_room
from nemo_rl.rollouts.episode_builder import EpisodeBuilder, LimitReached
from nemo_rl.rollouts.reply import Constraint, Reply
from nemo_rl.rollouts.runner import EpisodeRunner


@contextmanager
def hosting_agents(runner: EpisodeRunner, model_name: str) -> Iterator[EpisodeRunner]:
    with suppress(ValueError):  # each agent has both ends of a connection open, and the usual limit is 1,024 files
        resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    services: dict[str, Service] = {}
    with (
        loopback_without_a_proxy(),  # the agent's own client would send its requests there
        listen(EndpointConfig(port=0)) as listener,
        serving(listener, runner.stage.generation.loop, lambda key, host: services.get(key), max_open=None),
    ):
        yield _AgentRunner(runner.stage, runner.environments, url_of(listener), model_name, services)


@dataclass(frozen=True)
class _AgentRunner(EpisodeRunner):
    url: str
    model_name: str
    services: dict[str, Service]  # of the episodes that are open, by key

    async def _conduct(self, attempt: EpisodeBuilder, task: Task, clock: Clock) -> None:
        agent, key, session = self.environments.agent, secrets.token_hex(16), _Session(attempt, clock)
        assert agent
        self.services[key] = Service(self.stage, self.model_name, lambda: session)
        inputs: dict[str, Any] = {"task": task, "base_url": self.url, "api_key": key, "model": ALIAS}
        try:
            async with clock.running():
                result = await self.environments.services.caller.call_custom(agent, task.location, apart=True, **inputs)
        except UserError as error:
            raise session.fault or ServiceError(str(error)) from error
        finally:
            del self.services[key]
        if session.fault and not isinstance(session.fault, LimitReached):
            raise session.fault  # the agent has carried on without a reply that it was owed
        if not len(attempt):
            raise UserError(f"{agent.key}: on {task.location}, the agent had no reply from the base_url it was given")
        attempt.ending = session.fault.ending if isinstance(session.fault, LimitReached) else attempt.ending
        _reward(attempt, result, f"{agent.key}, on {task.location}")


def _reward(attempt: EpisodeBuilder, result: Any, where: str) -> None:
    try:
        numbers, per_turn = read_result(result)
    except UserError as error:
        raise UserError(f"{where}: the agent {error}") from None
    if per_turn is not None and len(per_turn) != len(attempt):
        raise UserError(f"{where}: the agent returned {len(per_turn)} rewards for its {len(attempt)} replies")
    if per_turn and attempt.has_overlapped:
        raise UserError(f"{where}: replies that are sampled at the same time have no order, so return one reward")
    attempt.turn_rewards = per_turn or [0.0] * len(attempt)
    attempt.turn_rewards[-1] += numbers.pop("score")
    attempt.metrics |= prefixed("env", numbers)


class _Session:
    """An agent's requests, each of which is a turn of its episode."""

    def __init__(self, attempt: EpisodeBuilder, clock: Clock) -> None:
        self._attempt, self._clock = attempt, clock
        self.dialogue, self.sampling = attempt.dialogue, attempt.sampling
        self.fault: Exception | None = None
        self._start: int | None = None  # the length of the first request's chat

    async def sample(self, prompt: Prompt, constraint: Constraint, body: Body, index: int, group: int) -> Reply:
        attempt, limit = self._attempt, min(self.sampling.max_new_tokens, body.limit or self.sampling.max_new_tokens)
        if ignored := ", ".join(body.differences(self.sampling)):
            why = "what is trained on must be sampled as the run's generation options say"
            attempt.stage.warn_once("agent", f"The agent's {ignored} has no effect: {why}.")
        sampling = replace(self.sampling, max_new_tokens=limit, stop_strings=self.sampling.stop_strings + body.stops)
        check_room(constraint, limit)
        attempt.check(prompt)
        try:
            with self._clock.paused():
                reply = await attempt.sample(prompt, sampling, constraint)
        except LimitReached as limit_reached:
            self.fault = self.fault or limit_reached
            raise UserError(str(limit_reached)) from None
        except asyncio.CancelledError:
            self.fault = ServiceError("the agent's client gave up waiting for the policy; raise its timeout")
            raise
        except Exception as error:
            self.fault = error
            raise
        self._start = len(prompt.messages) if self._start is None else self._start
        attempt.earlier = self.dialogue.as_sampled(prompt.messages)[self._start :]
        return reply
