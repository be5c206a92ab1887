"""Reward functions that were written for TRL."""

import asyncio
from contextlib import contextmanager

import pytest

from nemo_rl import UserError, load_config
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.task import Task
from nemo_rl.environments.interface import Exchange, as_reply
from nemo_rl.environments.rewards import Rewards

CHAT = [{"role": "user", "content": "6 * 7?"}]


def row(location="line 1", **columns):
    return Task(CHAT, None, columns, "rows", location)


@contextmanager
def opened(reward):
    options = {"policy.model_name": "m", "data.dataset_name": "d", "grpo.env": {"reward": reward, "num_workers": 1}}
    config = load_config("grpo", overrides=options | {"grpo.env.reward_timeout": 120})
    with Rewards.open(config.env, "grpo.env", ()) as rewards:
        yield rewards


def score(rewards, *pairs):
    rewards.check(DiskList(task for task, _ in pairs))
    assert not rewards.has_functions_of("response")
    exchanges = [Exchange(task, as_reply(text), list(text.encode())) for task, text in pairs]
    return asyncio.run(rewards.score(exchanges, "batch"))


def test_arguments_are_lists_in_the_form_of_the_row():
    def reward(prompts, completions, completion_ids, level, log_metric, **kwargs):
        if len(prompts) == 3:  # and not a trial
            assert prompts == ["6 * 7?", CHAT, CHAT]
            assert completions == ["a", [{"role": "assistant", "content": "<think>b</think>c"}], completions[2]]
            assert completion_ids[0] == [97] and level == [1, None, None] and "prompt" not in kwargs
            assert kwargs["messages"] == [None, None, CHAT]
        log_metric("calls", len(prompts))
        return list(range(len(prompts)))

    pairs = (row(prompt="6 * 7?", level=1), "a"), (row(prompt=CHAT), "<think>b</think>c"), (row(messages=CHAT), "d")
    with opened(reward) as rewards:
        scores = score(rewards, *pairs)
        assert [(each.value, each.metrics["reward/calls"]) for each in scores] == [(0, 3), (1, 3), (2, 3)]
    with opened(reward) as rewards, pytest.raises(UserError, match="asks for `level`, which line 1 lacks"):
        rewards.check(DiskList([row(prompt="a")]))


def test_none_adds_nothing_and_a_response_with_nothing_else_has_no_advantage():
    def number(completions, **kwargs):
        return [-int(text) if text.isdigit() else None for text in completions]

    async def shout(completions, **kwargs):
        return [-5 if text.isupper() else None for text in completions]

    first, second = row(prompt="a"), row("line 2", prompt="b")
    with opened([number, shout]) as rewards:
        scores = score(rewards, (first, "1"), (first, "NO"), (first, "neither"), (second, "neither"))
    assert [each.value for each in scores] == [-1, -5, -3, 0]
    logged = [[key for key in each.metrics if key.startswith("reward/")] for each in scores]
    assert logged == [["reward/number"], ["reward/shout"], [], []]


@pytest.mark.slow
def test_trls_own_rewards_give_what_they_give_in_trl():
    from trl import rewards as trl

    functions = [
        trl.accuracy_reward,
        trl.reasoning_accuracy_reward,
        trl.think_format_reward,
        trl.get_cosine_scaled_reward(max_len=40),
        trl.get_repetition_penalty_reward(),
        trl.get_soft_overlong_punishment(max_completion_len=30, soft_punish_cache=20),
    ]
    texts = [r"<think>so so so</think>\boxed{42}", r"\boxed{41}", r"<think>hm</think>\boxed{42}"]
    solutions = ["42", "42", ""]
    with opened(functions) as rewards:
        scores = score(rewards, *zip([row(prompt=CHAT, solution=each) for each in solutions], texts, strict=True))
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    ids = [list(text.encode()) for text in texts]
    for function in functions:
        expected = function(completions=completions, completion_ids=ids, solution=solutions)
        assert [each.metrics.get(f"reward/{function.__name__}") for each in scores] == expected
    assert [each.metrics.get("reward/accuracy_reward") for each in scores] == [1, 0, None]
