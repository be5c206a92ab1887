"""The environment of the workload `agent`, in which a user asks for one more step after each of the policy's turns."""

import zlib

from nemo_rl import Environment, Transition


class StepByStep(Environment):
    turns = 0

    async def step(self, message: dict) -> Transition:
        self.turns += 1
        reward = zlib.crc32(message["content"].encode()) / 2**32  # so that every group has advantages
        request = f"That was step {self.turns}. Check it against the question, and give the next step in one sentence."
        return Transition(reward, done=False, observations=[{"role": "user", "content": request}])
