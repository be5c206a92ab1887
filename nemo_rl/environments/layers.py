"""What any environment can be wrapped in: tools, a simulated user and a callback."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nemo_rl.data.task import Message, Task
from nemo_rl.environments.calling import together
from nemo_rl.environments.custom import checked
from nemo_rl.environments.interface import Environment, Transition
from nemo_rl.environments.services import Services
from nemo_rl.environments.tools.tool import Tool, ToolError
from nemo_rl.user_code import Custom

log = logging.getLogger("nemo_rl")

TURN_INPUTS = ("task", "messages", "response", "turn", "transition")


class _Layer(Environment):
    def __init__(self, inner: Environment) -> None:
        self._inner, self._turn = inner, 0

    async def reset(self, task: Task) -> list[Message]:
        self.task, self._chat = task, await self._inner.reset(task)
        return self._chat

    async def step(self, message: Message) -> Transition:
        self._chat, self._turn = [*self._chat, message], self._turn + 1
        transition = await self._react(message)
        self._chat = [*self._chat, *transition.observations]
        return transition

    async def close(self) -> None:
        await self._inner.close()

    async def _react(self, message: Message) -> Transition:
        return await self._inner.step(message)

    async def _ask(self, services: Services, custom: Custom, transition: Transition) -> Any:
        inputs = self.task, list(self._chat), self._chat[-1]["response"], self._turn, transition
        named: dict[str, Any] = dict(zip(TURN_INPUTS, inputs, strict=True))
        return await services.caller.call_custom(custom, self.task.location, **named)

    def _checked(self, custom: Custom, given: Any) -> Transition:
        with custom.code.blamed(f"{custom.key}, on {self.task.location}"):
            return checked(given)


class WithTools(_Layer):
    """A turn with calls is answered with their results. Any other goes to the environment."""

    def __init__(self, inner: Environment, tools: dict[str, Tool], limit: int, failed: set[str]) -> None:
        """`limit` is of the calls in one turn. `failed` are the tools that have gone wrong in this run."""
        super().__init__(inner)
        self._tools, self._failed, self._counts = tools, failed, Counter(tool_calls=0, tool_errors=0)
        self._limit = limit

    async def _react(self, message: Message) -> Transition:
        if problem := message.get("malformed"):
            self._counts.update(["tool_calls", "tool_errors"])
            transition = Transition(0.0, False, [{"role": "tool", "content": f"Error: malformed call: {problem}"}])
        elif calls := message.get("tool_calls"):
            transition = Transition(0.0, False, await together(self._answer(*each) for each in enumerate(calls)))
        else:
            transition = await self._inner.step(message)
        return replace(transition, metrics={**transition.metrics, **self._counts})

    async def _answer(self, index: int, call: dict[str, Any]) -> Message:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        self._counts["tool_calls"] += 1
        try:
            if name not in self._tools:
                raise ToolError(f"there is no such tool, only: {', '.join(self._tools)}")
            if index >= self._limit:
                raise ToolError(f"the limit of calls in a turn is {self._limit}")
            content = await self._tools[name].run(arguments, self.task)
        except ToolError as error:
            self._counts["tool_errors"] += 1
            content = f"Error: {error}"
            if error.__cause__ and name not in self._failed:  # it may be a bug, which the policy would learn around
                self._failed.add(name)
                log.warning(
                    "The tool `%s` raised %.200r. The policy is told, and env/tool_errors counts.", name, content
                )
        return {"role": "tool", "name": name, "tool_call_id": call["id"], "content": content}


class WithUser(_Layer):
    """Where the environment would end, the user may go on. Only the last answer counts, however the episode ends:
    each earns the difference from the one before."""

    def __init__(self, inner: Environment, services: Services, function: Custom | None) -> None:
        super().__init__(inner)
        self._services, self._function, self._held = services, function, 0.0

    async def _react(self, message: Message) -> Transition:
        if not (transition := await self._inner.step(message)).done:
            return transition
        reply = await (self._ask(self._services, self._function, transition) if self._function else self._ask_a_model())
        held, self._held = self._held, transition.reward * isinstance(reply, str)
        if isinstance(reply, str):
            transition = replace(transition, done=False, observations=[{"role": "user", "content": reply}])
        elif self._function and reply is not None:
            transition = self._checked(self._function, reply)
        return replace(transition, reward=transition.reward - held)

    async def _ask_a_model(self) -> str | None:
        """To that model the roles are the other way round, and many templates insist that the user speaks first."""
        services, swapped = self._services, {"user": "assistant", "assistant": "user"}
        chat = [{"role": "system", "content": services.options.user.prompt}, {"role": "user", "content": "Hello."}]
        chat += [{"role": swapped[m["role"]], "content": m["content"]} for m in self._chat if m["role"] in swapped]
        read: Callable[[str], str] = str.strip
        reply = await services.remote.chat(f"{services.key}.user", services.options.user, chat, read)
        return None if reply.rstrip(".!*").endswith("DONE") else reply


class WithCallback(_Layer):
    def __init__(self, inner: Environment, services: Services, function: Custom) -> None:
        super().__init__(inner)
        self._services, self._function = services, function

    async def _react(self, message: Message) -> Transition:
        transition = await self._inner.step(message)
        changed = await self._ask(self._services, self._function, transition)
        return transition if changed is None else self._checked(self._function, changed)
