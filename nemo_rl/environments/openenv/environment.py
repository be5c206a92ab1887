"""An episode on an OpenEnv server."""

import logging
import math
import re

from nemo_rl.data.task import Message, Task
from nemo_rl.environments.interface import Environment, Transition
from nemo_rl.environments.openenv.actions import ActionForm, Json, MalformedAction
from nemo_rl.environments.openenv.observations import observation_text, tool_result_text
from nemo_rl.environments.openenv.server import PLACEHOLDER, Server
from nemo_rl.environments.openenv.sessions import ServerError
from nemo_rl.environments.services import Services
from nemo_rl.environments.standard.reading import instructed
from nemo_rl.errors import ServiceError, UserError

log = logging.getLogger("nemo_rl")

_UNWRITABLE = re.compile(r"Unable to serialize unknown type: <class .(ValueError|AssertionError).>")


class OpenEnv(Environment):
    """Plays a task in a session of its own. A reply that is no action forfeits the episode."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._options = services.options.openenv
        self._server = services.shared(Server)
        self._session = self._server.session()
        self.server_tools = self._server.tools
        self._first_openings: list[str] = []  # of the first two rows that were prepared
        self._reward = 0.0  # of the current turn
        self._earned = 0.0  # in the whole episode
        self._metrics = {"forfeited": 0.0, "ended_by_server": 0.0}
        if self.server_tools:
            self._metrics |= {"tool_calls": 0.0, "tool_errors": 0.0, "ended_by_policy": 0.0}

    def prepare(self, task: Task) -> Task:
        if not self.server_tools and (instruction := self._server.form.instruction):
            task = instructed(task, instruction)
        arguments = self._server.reset_arguments(task)
        if len(self._first_openings) < 2:
            self._try_out(task, arguments)
        return task

    async def reset(self, task: Task) -> list[Message]:
        arguments = self._server.reset_arguments(task)
        result = await self._services.background.wait_for(self._session.open("reset", arguments))
        if result.get("done"):
            raise ServiceError(f"{self._server.key}.url: the episode is over as soon as it is reset")
        return _with_opening(task.messages, self._text(result["observation"]))

    async def step(self, message: Message) -> Transition:
        self._reward = 0.0
        try:
            if self.server_tools:
                observations = await self._call_tools(message)
            else:
                result = await self._send(self._server.form.read(message["content"]))
                observation = {"role": "user", "content": self._text(result["observation"])}
                observations = [] if result.get("done") else [observation]
        except MalformedAction:
            self._metrics["forfeited"] = 1.0
            observations = []
        return Transition(self._reward, done=not observations, observations=observations, metrics=dict(self._metrics))

    async def close(self) -> None:
        await self._services.background.wait_for(self._session.close())

    async def _call_tools(self, message: Message) -> list[Message]:
        """Make a turn's calls in their order. Return their results, or none if the episode is over."""
        calls = message.get("tool_calls", [])
        if message.get("malformed") or len(calls) > self._services.options.max_calls_per_turn:
            raise MalformedAction
        if not (calls or self._scores_the_reply):
            if self._earned <= 0:  # stopping would only escape the cost of further steps
                raise MalformedAction
            # Many servers pay for a call and never end an episode. `with_failures_last` finds out if this one does.
            self._metrics["ended_by_policy"] = 1.0
        results = []
        for call in calls:
            name = call["function"]["name"]
            self._metrics["tool_calls"] += 1
            result = await self._send(
                {"type": "call_tool", "tool_name": name, "arguments": call["function"]["arguments"]}
            )
            self._check_tool_error(name, result["observation"].get("error"))
            if result.get("done"):
                return []
            content = tool_result_text(result["observation"], self._options.observation_keys)
            results.append({"role": "tool", "name": name, "tool_call_id": call["id"], "content": content})
        return results

    @property
    def _scores_the_reply(self) -> bool:
        """Whether the run has a reward of its own, for which a reply without a call is a final answer."""
        options = self._services.options
        return bool(options.parts or options.on_turn)

    def _check_tool_error(self, name: str, error: object) -> None:
        """Count an error that the policy is told of, and raise one that is the server's own."""
        if not isinstance(error, dict):
            return
        kind = error.get("error_type")
        if kind == "transport_error" or (kind == "timeout" and self._options.step_errors == "failure"):
            raise ServiceError(f"{self._server.key}.url: the tool {name!r:.80} has failed with a {kind}")
        self._metrics["tool_errors"] += 1

    async def _send(self, action: Json) -> Json:
        """Take one step, add its reward to the turn's, and return its result."""
        try:
            result = await self._services.background.wait_for(self._session.step(action))
        except ServerError as error:
            if not self.server_tools and _is_about_the_action(error, self._server.form):
                raise MalformedAction from None
            if error.code not in ("EXECUTION_ERROR", "VALIDATION_ERROR"):
                raise
            if self._options.step_errors == "policy":
                raise MalformedAction from None
            advice = f"If the server raises this for an illegal move, set {self._server.key}.step_errors=policy."
            raise ServiceError(f"{error}. {advice}") from None
        reward = result.get("reward") or 0.0
        if not (isinstance(reward, int | float) and math.isfinite(reward)):
            raise ServiceError(f"{self._server.key}.url: the reward {reward!r:.60} is not a finite number")
        self._reward += reward
        self._earned += reward
        self._metrics["ended_by_server"] = float(bool(result.get("done")))
        return result

    def _text(self, observation: Json) -> str:
        return observation_text(observation, self._options.observation_keys)

    def _try_out(self, task: Task, arguments: Json) -> None:
        """Reset the server for a row, and warn of a sign that the row does not decide the task."""
        key = self._server.key
        opening = self._text(self._server.ask_once("reset", arguments))
        is_the_servers_task = any(PLACEHOLDER.search(message["content"]) for message in task.messages)
        if is_the_servers_task and not opening and PLACEHOLDER.fullmatch(str(task.question)):
            raise UserError(
                f"{key}: the server's first observation is empty, so the policy would have no prompt. "
                "Give it rows in data.dataset_name, or an instruction in data.prompt_template."
            )
        if not self._first_openings and opening != self._text(self._server.ask_once("reset", arguments)):
            log.warning(
                "%s: two sessions with the same seed began differently, so the episodes of a group may not share a "
                "task. The server's `reset` must use its `seed`.",
                key,
            )
        elif is_the_servers_task and self._first_openings == [opening]:
            log.warning("%s: two tasks began alike. Unless the server hides what differs, they are one task.", key)
        self._first_openings.append(opening)


def _is_about_the_action(error: ServerError, form: ActionForm) -> bool:
    """Whether the server has refused an action that does not fit its schema."""
    if error.code == "SESSION_ERROR":  # it cannot write down what an action's own validator has raised, and hangs up
        return bool(_UNWRITABLE.search(str(error.details.get("message"))))
    # The same code stands for an observation that the server has failed to make.
    places = [problem.get("loc") for problem in error.details.get("errors", ())]
    return error.code == "VALIDATION_ERROR" and all(not place or place[0] in form.fields for place in places)


def _with_opening(messages: list[Message], opening: str) -> list[Message]:
    """Put the first observation in the placeholder's place, or else after the row's prompt."""
    if any(PLACEHOLDER.search(message["content"]) for message in messages):
        return [message | {"content": PLACEHOLDER.sub(lambda _: opening, message["content"])} for message in messages]
    if not opening:
        return messages
    return [*messages[:-1], messages[-1] | {"content": f"{messages[-1]['content']}\n\n{opening}"}]
