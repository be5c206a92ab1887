"""An environment: find a number from hints."""

import re

from nemo_rl import Environment, Transition


class Guess(Environment):
    async def step(self, message: dict) -> Transition:
        numbers, secret = re.findall(r"\d{1,9}", message["content"]), int(self.task.answer)
        if numbers and int(numbers[-1]) == secret:
            return Transition(reward=1, done=True)
        hint = "Say a number." if not numbers else "Higher." if int(numbers[-1]) < secret else "Lower."
        return Transition(reward=0, done=False, observations=[{"role": "user", "content": hint}])


def rows() -> list[dict]:
    return [{"prompt": "Guess my number, from 1 to 8.", "answer": number} for number in range(1, 9)]
