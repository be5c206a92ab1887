"""An agent of the user's, which talks to the policy through OpenAI's client."""

import pytest

from nemo_rl import RunError, UserError
from tests.support.scripted import call, task, theatre

AGENTS = """
import json, openai

TOOLS = [{"type": "function", "function": {"name": "double", "description": "", "parameters": {"type": "object"}}}]

def caller(task, base_url, api_key, model):
    client, chat = openai.OpenAI(base_url=base_url, api_key=api_key), list(task.messages)
    ask = client.chat.completions.create
    while (reply := ask(model=model, messages=chat, tools=TOOLS).choices[0].message).tool_calls:
        result = 2 * json.loads(reply.tool_calls[0].function.arguments)["n"]
        chat += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": str(result)}]
    return {"score": float(reply.content), "messages": len(chat)}

async def forgetful(base_url, api_key, model):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    for text in "ab":
        await client.chat.completions.create(model=model, messages=[{"role": "user", "content": text}], temperature=0)
    return [1, 2]

def both(task, base_url, api_key, model):
    openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create(model=model, messages=task.messages, n=2)
    return [0, 1]

def mute():
    return 1

def broken(base_url, model):
    openai.OpenAI(base_url=base_url, api_key="another").models.list()
"""


@pytest.fixture
def agent(tmp_path):
    (tmp_path / "agents.py").write_text(AGENTS)
    return lambda name, **options: theatre(agent=f"{tmp_path}/agents.py:{name}", **options)


def test_an_agent_is_trained_on_the_very_tokens_that_it_was_served(agent):
    odd = '<tool_call>{"arguments":{"n":%d},  "name":"double"}</tool_call>'  # the template would write it otherwise
    with agent("caller") as play:
        episodes = play.play_all([task()] * 3, [[odd % n, str(n)] for n in range(3)])
    for n, episode in enumerate(episodes):
        (sample,) = episode.samples(0)
        assert play.text(sample.tokens[sample.trained]) == f"{odd % n}<|im_end|>{n}<|im_end|>"
        assert f"<tool_response>\n{2 * n}\n" in play.text(sample.tokens[~sample.trained])
        assert (episode.reward, episode.metrics["env/messages"]) == (n, 3)


def test_separate_chats_are_samples_of_one_episode_with_a_reward_each(agent, caplog):
    with agent("forgetful") as play:
        episode = play.play("x", "y")
    assert [sample.columns["token_rewards"].sum() for sample in episode.samples(0)] == [1, 2]
    assert "The agent's temperature has no effect" in caplog.text


def test_an_agent_that_reaches_a_limit_ends_there(agent):
    with agent("caller", max_turns=2) as play:
        episode = play.play(*[call("double", n=1)] * 3)
    assert (episode.stop_reason, len(episode.turns), episode.reward) == ("turns", 2, 0)


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [("both", UserError, "no order"), ("mute", UserError, "no reply"), ("broken", RunError, "401")],
)
def test_an_agent_s_own_fault_is_never_a_reward(agent, name, kind, message):
    with agent(name, max_episode_retries=0) as play, pytest.raises(kind, match=message):
        play.play("a", "b")
