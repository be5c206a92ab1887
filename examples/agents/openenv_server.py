"""An OpenEnv server on which the policy guesses a number. It needs the package openenv, in a Python of its own:

uv run --no-project --with openenv examples/agents/openenv_server.py
"""

import random

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    number: int


class Hint(Observation):
    text: str


class GuessingGame(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None) -> Hint:
        draws = random.Random(seed)
        lowest = draws.randint(60, 72)
        self._secret = lowest + draws.randrange(8)
        return Hint(text=f"Guess my number from {lowest} to {lowest + 7}.")

    def step(self, action: Guess) -> Hint:
        if action.number == self._secret:
            return Hint(text="Right.", reward=1.0, done=True)
        return Hint(text="Higher." if action.number < self._secret else "Lower.", reward=-0.125)

    @property
    def state(self) -> State:
        return State()


app = create_fastapi_app(GuessingGame, Guess, Hint, max_concurrent_envs=4)

if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=8000)
