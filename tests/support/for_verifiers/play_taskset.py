"""Play a task set's first task as verifiers does by itself, with its own chat program, against a server."""

import asyncio
import json
import sys

from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.utils.loaders import load_environment, resolve_env_config


async def main(url, name):
    agent = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
    env = load_environment(resolve_env_config({"taskset": {"id": name}, "agent": agent}))
    context = ModelContext("policy", EvalClientConfig(base_url=url, api_key_var="NO_KEY"))
    async with env.serving():
        episode = await env.run_episode(next(iter(env.taskset)), context)
    (trace,) = episode.traces
    assert episode.ok, trace.errors
    rewards = {name: reward.score for name, reward in trace.rewards.items()}
    print(json.dumps([trace.reward, rewards, [message.content for message in trace.branches[-1].messages]]))


asyncio.run(main(*sys.argv[1:]))
