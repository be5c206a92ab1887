"""Wrappers that add tools, a simulated user or the `on_turn` callback to any environment."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nemo_rl.data.task import Message, Task
from nemo_rl.environments.calling import gather_or_cancel
from nemo_rl.environments.custom import checked_transition
from nemo_rl.environments.interface import Environment, Transition
from nemo_rl.environments.services import Services
from nemo_rl.environments.tools.tool import Tool, ToolError
from nemo_rl.user_code import Custom

log = logging.getLogger("nemo_rl")

TURN_INPUTS = ("task", "messages", "response", "turn", "transition")  # what a simulated user or `on_turn` can ask for


class _Wrapper(Environment):
    """Keeps track of the chat and passes all calls on. A subclass overrides `_react`."""

    def __init__(self, inner: Environment) -> None:
        self._inner = inner
        self._turn = 0

    async def reset(self, task: Task) -> list[Message]:
        self.task = task
        self._chat = await self._inner.reset(task)
        return self._chat

    async def step(self, message: Message) -> Transition:
        self._chat = [*self._chat, message]
        self._turn += 1
        transition = await self._react(message)
        self._chat = [*self._chat, *transition.observations]
        return transition

    async def close(self) -> None:
        await self._inner.close()

    async def _react(self, message: Message) -> Transition:
        return await self._inner.step(message)

    async def _call(self, services: Services, custom: Custom, transition: Transition) -> Any:
        """Call the user's function about the turn that has just ended."""
        return await services.caller.call_custom(
            custom,
            self.task.location,
            task=self.task,
            messages=list(self._chat),
            response=self._chat[-1]["response"],
            turn=self._turn,
            transition=transition,
        )

    def _checked(self, custom: Custom, returned: Any) -> Transition:
        with custom.code.blamed(f"{custom.key}, on {self.task.location}"):
            return checked_transition(returned)


class WithTools(_Wrapper):
    """Answers a turn that calls tools with their results. Any other turn goes to the environment."""

    def __init__(self, inner: Environment, tools: dict[str, Tool], max_calls: int, warned_of: set[str]) -> None:
        """`max_calls` is for one turn. All episodes share `warned_of`, the tools whose first error has been logged."""
        super().__init__(inner)
        self._tools = tools
        self._max_calls = max_calls
        self._warned_of = warned_of
        self._counts = Counter(tool_calls=0, tool_errors=0)

    async def _react(self, message: Message) -> Transition:
        if problem := message.get("malformed"):
            self._counts.update(["tool_calls", "tool_errors"])
            complaint = {"role": "tool", "content": f"Error: malformed call: {problem}"}
            transition = Transition(0.0, done=False, observations=[complaint])
        elif calls := message.get("tool_calls"):
            results = await gather_or_cancel(self._answer(index, call) for index, call in enumerate(calls))
            transition = Transition(0.0, done=False, observations=results)
        else:
            transition = await self._inner.step(message)
        return replace(transition, metrics={**transition.metrics, **self._counts})

    async def _answer(self, index: int, call: dict[str, Any]) -> Message:
        """Run one call, and return the message with its result or its error."""
        name = call["function"]["name"]
        self._counts["tool_calls"] += 1
        try:
            if name not in self._tools:
                raise ToolError(f"there is no such tool, only: {', '.join(self._tools)}")
            if index >= self._max_calls:
                raise ToolError(f"the limit of calls in a turn is {self._max_calls}")
            content = await self._tools[name].run(call["function"]["arguments"], self.task)
        except ToolError as error:
            self._counts["tool_errors"] += 1
            content = f"Error: {error}"
            # The tool itself raised. That may be a bug, which the policy would silently learn to work around.
            if error.__cause__ and name not in self._warned_of:
                self._warned_of.add(name)
                log.warning(
                    "The tool `%s` raised %.200r. The policy is told, and env/tool_errors counts.", name, content
                )
        return {"role": "tool", "name": name, "tool_call_id": call["id"], "content": content}


class WithUser(_Wrapper):
    """Lets a simulated user go on with the chat where the environment would end it.

    Only the policy's last answer counts, however the episode ends. So each answer earns the difference between its
    reward and that of the answer before.
    """

    def __init__(self, inner: Environment, services: Services, function: Custom | None) -> None:
        """Without a `function`, the model at `user.url` plays the user."""
        super().__init__(inner)
        self._services = services
        self._function = function
        self._previous_reward = 0.0

    async def _react(self, message: Message) -> Transition:
        transition = await self._inner.step(message)
        if not transition.done:
            return transition
        if self._function:
            reply = await self._call(self._services, self._function, transition)
        else:
            reply = await self._ask_a_model()

        already_paid = self._previous_reward
        self._previous_reward = 0.0
        if isinstance(reply, str):
            self._previous_reward = transition.reward
            transition = replace(transition, done=False, observations=[{"role": "user", "content": reply}])
        elif self._function and reply is not None:
            transition = self._checked(self._function, reply)
        return replace(transition, reward=transition.reward - already_paid)

    async def _ask_a_model(self) -> str | None:
        """Return the simulated user's next message, or None if it is satisfied."""
        options = self._services.options.user
        # To that model the roles are the other way round, and many templates insist that the user speaks first.
        swapped = {"user": "assistant", "assistant": "user"}
        chat = [{"role": "system", "content": options.prompt}, {"role": "user", "content": "Hello."}]
        for message in self._chat:
            if message["role"] in swapped:
                chat.append({"role": swapped[message["role"]], "content": message["content"]})
        read: Callable[[str], str] = str.strip
        reply = await self._services.remote.chat(f"{self._services.key}.user", options, chat, read)
        return None if reply.rstrip(".!*").endswith("DONE") else reply


class WithCallback(_Wrapper):
    """Calls `on_turn` after each turn. A transition that it returns replaces the environment's."""

    def __init__(self, inner: Environment, services: Services, function: Custom) -> None:
        super().__init__(inner)
        self._services = services
        self._function = function

    async def _react(self, message: Message) -> Transition:
        transition = await self._inner.step(message)
        replacement = await self._call(self._services, self._function, transition)
        return transition if replacement is None else self._checked(self._function, replacement)
