"""Several OpenEnv servers under one port, whose socket is the first argument. This runs in OpenEnv's Python.

`POST /direct` plays an episode with OpenEnv's own client, and `GET /events` tells what the servers have seen.
"""

import random
import socket
import sys
import time
import uuid
from pathlib import Path
from typing import Literal

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core import GenericEnvClient
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import field_validator

sys.path.append(str(Path(__file__).parents[3] / "examples/agents"))
import openenv_server as guessing

events = []
failures = {}  # how many more steps raise, by seed


class Stateless:
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()


class Move(Action):
    direction: Literal["left", "right"]
    steps: int

    @field_validator("steps")
    @classmethod
    def _is_not_13(cls, steps):
        if steps == 13:
            raise ValueError("unlucky")
        return steps


class Place(Observation):
    position: int
    goal: int
    note: str = ""


class Walk(Stateless, Environment):
    """Every move costs. The seed places the goal, unless `drifts`."""

    seed = None

    def reset(self, seed=None, fails=0, drifts=False):
        self.seed = seed
        self.position = 0
        self.goal = uuid.uuid4().int if drifts else seed % 5 + 1
        failures.setdefault(seed, fails)
        events.append(["open", seed])
        return self._place()

    def step(self, action):
        if failures[self.seed]:
            failures[self.seed] -= 1
            raise RuntimeError("the simulator is down")
        if action.steps == 99:
            time.sleep(1)
        if action.steps == 7:
            return Place(position="lost", goal=0)
        self.position += action.steps * (1 if action.direction == "right" else -1)
        return self._place(reward=-1.5, done=self.position == self.goal)

    def _place(self, **outcome):
        return Place(position=self.position, goal=self.goal, metadata={"secret": "hidden"}, **outcome)

    def close(self):
        if self.seed is not None:
            events.append(["close", self.seed])


class Answer(Action):
    answer: str


class Question(Observation):
    question: str = ""


class Quiz(Stateless, Environment):
    """It lists its tasks."""

    def list_splits(self):
        return ["train", "test"]

    def num_tasks(self, split):
        return {"train": 3, "test": 2}[split]

    def reset(self, split="train", index=0):
        self.word = f"{split} {index}"
        return Question(question=f"Say: {self.word}")

    def step(self, action):
        return Question(reward=action.answer == self.word, done=True)


class Safe(Stateless, MCPEnvironment):
    def __init__(self):
        tools = FastMCP("safe")
        self.is_open = False
        self.step_reward = self.next_reward = None  # the tools are listed before any reset

        @tools.tool
        def peek() -> int:
            """Get the code."""
            return self.code

        @tools.tool
        def unlock(code: int) -> str:
            """Try a code."""
            self.is_open = code == self.code
            return "shut"

        super().__init__(tools)

    def reset(self, seed=None, step_reward=0.25, first_reward=None, **_):
        self.next_reward = first_reward or step_reward
        self.step_reward = step_reward
        self.code = random.Random(seed).randrange(1000, 9999)
        return Observation()

    def _step_impl(self, action, **_):
        raise NotImplementedError

    async def step_async(self, action, **_):
        observation = await super().step_async(action)
        reward, self.next_reward = self.next_reward, self.step_reward
        return observation.model_copy(update={"reward": 2 if self.is_open else reward, "done": self.is_open})


app = FastAPI()
app.mount("/guess", guessing.app)
app.mount("/walk", create_fastapi_app(Walk, Move, Place, max_concurrent_envs=2))
app.mount("/quiz", create_fastapi_app(Quiz, Answer, Question))
app.mount("/safe", create_fastapi_app(Safe, CallToolAction, CallToolObservation, max_concurrent_envs=4))


@app.get("/events")
def take_events():
    taken = list(events)
    events.clear()
    return taken


@app.post("/direct")
async def play_directly(episode: dict):
    async with GenericEnvClient(base_url=episode["url"]) as client:
        await client.reset(**episode["reset"])
        results = [await client.step(action) for action in episode["actions"]]
    return [[result.reward, result.done] for result in results]


# It pings as often as a test can wait for.
config = uvicorn.Config(app, log_level="critical", ws_ping_interval=0.5, ws_ping_timeout=2)
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
