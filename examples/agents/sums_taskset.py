"""A verifiers task set of sums, with two rewards."""

import verifiers.v1 as vf

__all__ = ["SumsTaskset"]


class SumData(vf.TaskData):
    answer: int


class SumTask(vf.Task[SumData]):
    @vf.reward
    async def correct(self, trace: vf.Trace) -> float:
        return float(str(self.data.answer) in trace.last_reply)

    @vf.reward(weight=0.25)
    async def brief(self, trace: vf.Trace) -> float:
        return 1 / (1 + len(trace.last_reply))


class SumsConfig(vf.TasksetConfig):
    count: int = 20


class SumsTaskset(vf.Taskset[SumTask, SumsConfig]):
    def load(self) -> list[SumTask]:
        rows = [SumData(prompt=f"What is 30 + {n}?", answer=30 + n) for n in range(30, 30 + self.config.count)]
        return [SumTask(row, self.config.task) for row in rows]
