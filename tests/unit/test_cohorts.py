"""Episodes that a harness scores against each other."""

import asyncio
from collections import defaultdict

import aiohttp
import pytest

from nemo_rl.environments import catalog
from nemo_rl.environments.calling import gather_or_cancel
from nemo_rl.environments.harness.interface import Harness, Outcome
from nemo_rl.errors import ServiceError
from tests.support.scripted import task, theatre


class Pairs(Harness):
    """Pays the longer of two replies. It fails on `fail` once it has entered it, and on `late` after scoring."""

    key = "pairs"

    def __init__(self, services):
        self.entered = defaultdict(list)

    def check(self, task):
        pass

    def cohort_size(self, task):
        return 2

    async def play(self, assignment):
        endpoint = assignment.endpoint
        body = {"model": endpoint.model, "messages": assignment.task.messages}
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {endpoint.api_key}"}) as http:
            response = await (await http.post(f"{endpoint.base_url}/chat/completions", json=body)).json()
        reply = response["choices"][0]["message"]["content"]
        pair = self.entered[assignment.cohort]
        pair.append(reply)
        if reply == "fail":
            raise ServiceError("it failed")
        while len(pair) < 2 or "fail" in pair:
            await asyncio.sleep(0.01)
        if reply == "late":
            await asyncio.sleep(0.1)
            raise ServiceError("it failed")
        return Outcome(float(reply == max(pair, key=len)), {})


@pytest.fixture
def play(monkeypatch):
    monkeypatch.setitem(catalog.HARNESSES, "nemo_gym", Pairs)
    with theatre(name="nemo_gym", nemo_gym={"config": {"a": 1}}, max_seconds=0.5) as play:
        yield play


def rewards(play, *lines):
    play.actor.lines = [iter(lines)]
    episodes = play.actor.loop.run(gather_or_cancel(play.runner.play(task(), play.sampling, "", 0, 0) for _ in "ab"))
    return {episode.response: (episode.reward, episode.metrics["episode_retries"]) for episode in episodes}


def test_waiting_for_the_other_s_sampling_does_not_count(play):
    say = play.actor.generate
    delays = iter([0, 1])

    async def generate(*arguments):
        await asyncio.sleep(next(delays))
        return await say(*arguments)

    play.actor.generate = generate
    assert rewards(play, "a", "bb") == {"a": (0, 0), "bb": (1, 0)}


@pytest.mark.parametrize("failure", ["fail", "late"])
def test_after_one_has_failed_all_start_over(play, failure):
    assert rewards(play, "the abandoned reply", failure, "a", "bb") == {"a": (0, 1), "bb": (1, 1)}
