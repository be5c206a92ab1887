"""A task set with a tool, and a user who asks again. Run as a program, this is the tool's server."""

import loopback_only  # noqa: F401
import verifiers.v1 as vf

__all__ = ["LockersEnv", "LockersTaskset"]


class Tools(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "lockers"

    @vf.tool
    async def look_up(self, locker: int) -> int:
        """Get a locker's code."""
        return 1000 + 7 * locker


class LockerData(vf.TaskData):
    code: int


class LockerTask(vf.Task[LockerData]):
    @vf.reward(weight=2.0)
    async def correct(self, trace: vf.Trace) -> float:
        if trace.last_reply == "judge":
            await vf.Judge(vf.JudgeConfig()).complete("Is it right?")
        return float(trace.last_reply == str(self.data.code))

    @vf.reward(weight=-0.25)
    async def turns(self, trace: vf.Trace) -> float:
        return trace.num_turns

    @vf.metric
    async def score_length(self, trace: vf.Trace) -> dict:
        return {"score": len(trace.last_reply)}


class LockersTaskset(vf.Taskset[LockerTask, vf.TasksetConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Tools(vf.SharedToolsetConfig())]

    def load(self):
        rows = [LockerData(system_prompt="Be brief.", code=1000 + 7 * locker) for locker in range(3)]
        return [LockerTask(row, self.config.task) for row in rows]


class LockersConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig()


class LockersEnv(vf.Env[LockersConfig]):
    async def run(self, task, agents):
        async with agents.agent.interaction(task) as interaction:
            segment = await interaction.turn(f"What opens locker {task.data.idx}?")
            if not segment.terminated:
                await interaction.turn("Are you sure?")


if __name__ == "__main__":
    Tools.run()
