"""Environments in verifiers' classic form. Run as a program, this plays one by itself against a server."""

import asyncio
import json
import os
import sys

import loopback_only  # noqa: F401
import verifiers as vf
from datasets import Dataset
from openai import AsyncOpenAI


def rows(numbers):
    return Dataset.from_list([{"question": f"What is 30 + {n}?", "answer": str(30 + n)} for n in numbers])


def said(completion):
    return [message.content or "" for message in completion if message.role == "assistant"]


def correct(completion, answer):
    return float(said(completion)[-1] == answer)


def near(completion, answer):
    return -abs(int(said(completion)[-1]) - int(answer)) / 8  # this raises for words, which verifiers counts as 0


async def judged(completion):
    if said(completion)[-1:] == ["judge"]:
        await AsyncOpenAI(api_key="none", max_retries=0).chat.completions.create(model="judge", messages=[])
    if said(completion)[-1:] == ["crash"]:
        os._exit(1)
    return 0.0


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One
        b: The other
    """
    return a + b


def longest(completions) -> list[float]:
    return [0.0] * len(completions)


class AskAgain(vf.MultiTurnEnv):
    async def env_response(self, messages, state):
        return [vf.UserMessage(content="Are you sure?")]


def load_environment(kind="all", weight=1.0):
    print("loading")  # on standard output, which must not disturb the requests

    def parts(numbers):
        return dict(dataset=rows(numbers), rubric=vf.Rubric([correct, near, judged], [weight, 0.5, 1.0]))

    if kind == "group":
        return vf.SingleTurnEnv(dataset=rows([1]), rubric=vf.Rubric([correct, longest]))
    if kind == "judge":
        return vf.SingleTurnEnv(dataset=rows([1]), rubric=vf.JudgeRubric(judge_client=AsyncOpenAI(api_key="none")))
    single = vf.SingleTurnEnv(**parts([40]), eval_dataset=rows([1, 2]), system_prompt="Be brief.")
    return vf.EnvGroup([single, AskAgain(**parts([41]), max_turns=3), vf.ToolEnv(**parts([42]), tools=[add])])


async def play_directly(url, args):
    env = load_environment(**args)
    client = vf.ClientConfig(api_base_url=url, api_key_var="NO_KEY")
    outputs = [await env.run_rollout(row, client, "policy", {}) for row in env.get_dataset()]
    print(json.dumps([[output["reward"], output["metrics"]] for output in outputs]))


if __name__ == "__main__":
    asyncio.run(play_directly(sys.argv[1], json.loads(sys.argv[2])))
