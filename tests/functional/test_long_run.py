import asyncio
import gc
from contextlib import suppress

import pytest
from rich.progress import ProgressSample

from nemo_rl import train
from nemo_rl.models.generation.generation import Generation
from nemo_rl.tracking.run_folder import RunFolder

FAILS_NOW_AND_THEN = """
import itertools
calls = itertools.count(1)

def reward(response):
    if next(calls) % 100 == 0:
        raise ConnectionError
    return len(set(response))
"""


@pytest.mark.slow
def test_nothing_piles_up_over_300_steps_with_failed_and_cancelled_rollouts(toy, tmp_path, monkeypatch):
    (tmp_path / "reward.py").write_text(FAILS_NOW_AND_THEN)
    alive, log, generate = {}, RunFolder.log, Generation.generate

    def counting(self, step, metrics):
        if step in (60, 300):
            gc.collect()
            # rich keeps the last 1,000 steps for its estimate of the time left.
            alive[step] = sum(type(thing) is not ProgressSample for thing in gc.get_objects())
        return log(self, step, metrics)

    async def with_a_cancelled_twin(self, *arguments):
        twin = asyncio.create_task(generate(self, *arguments))
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        twin.cancel()
        with suppress(asyncio.CancelledError):
            await twin
        return await generate(self, *arguments)

    monkeypatch.setattr(RunFolder, "log", counting)
    monkeypatch.setattr(Generation, "generate", with_a_cancelled_twin)
    result = train(toy("grpo.max_num_steps=300", "grpo.kl_coeff=0.1", "data.val_dataset_name=null"))
    assert sum(row["train/reward_retries"] for row in result.metrics) > 20
    assert alive[300] - alive[60] < 240  # less than one object a step
