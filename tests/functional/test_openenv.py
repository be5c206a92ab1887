"""OpenEnv servers, made with the real package. Its pins conflict with ours, so uv builds a Python for it."""

import asyncio
import json
import os
import random
import socket
import subprocess
from dataclasses import replace
from itertools import accumulate, islice
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from nemo_rl import evaluate, generate, load_config, train
from nemo_rl.data.sources import open_source
from nemo_rl.data.task import Task
from nemo_rl.errors import NoSamples, UserError
from nemo_rl.own_python import OwnPython
from nemo_rl.rollouts.failures import with_failures_last
from tests.support.manual import ROOT, save_guesser
from tests.support.runs import read_rows
from tests.support.scripted import call, observations, task, theatre

pytestmark = pytest.mark.openenv


def fetch(url, body=None):
    request = Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=300) as reply:
        return json.load(reply)


@pytest.fixture(scope="module")
def host():
    python = OwnPython("openenv", ["openenv==0.10.0"], "seconds", "openenv", "openenv").find()
    variables = os.environ | {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off", "no_proxy": "*"}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [python, ROOT / "tests/support/for_openenv/servers.py", str(listener.fileno())]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], env=variables)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        fetch(f"{url}/events")
        yield url
    finally:
        server.kill()
        server.wait()


def playing(url, options=None, **more):
    return theatre(name="openenv", openenv={"url": url} | (options or {}), **more)


def direct(host, name, reset, actions):
    """Each step's reward and `done`, as OpenEnv's own client gets them."""
    return fetch(f"{host}/direct", {"url": f"{host}/{name}", "reset": reset, "actions": actions})


def own_tasks(split, count):
    rows = islice(open_source("generated:environment").splits[split], count)
    return [Task([{"role": "user", "content": row.values["prompt"]}], row=row.values) for row in rows]


def move(steps, direction="right"):
    return json.dumps({"direction": direction, "steps": steps})


def test_an_episode_earns_what_openenv_s_client_gets(host):
    lines = [f"I go far. {move(6)}", f"```json\n{move(1, 'left')}\n```", move(2, "left")]
    with playing(f"{host}/walk") as play:
        episode = play.play(*lines, on=task("Walk.", seed=2))
        prompt = play.text(episode.prompt)
    actions = [json.loads(each) for each in (move(6), move(1, "left"), move(2, "left"))]
    steps = direct(host, "walk", {"seed": 2}, actions)
    assert [done for _, done in steps] == [False, False, True] and episode.stop_reason == "stop"
    assert episode.token_rewards[episode.token_rewards != 0].tolist() == [reward for reward, _ in steps]
    assert episode.reward == -4.5 and observations(episode) == ["position: 6\ngoal: 3", "position: 5\ngoal: 3"]
    assert '"enum": ["left", "right"]' in prompt and "position: 0\ngoal: 3" in prompt
    assert "hidden" not in prompt and "metadata" not in prompt


def test_the_fields_that_are_shown_can_be_chosen(host):
    with playing(f"{host}/walk", {"observation_keys": ["metadata.secret"]}, max_turns=2) as play:
        assert observations(play.play(move(0), move(0))) == ["hidden"]
    with pytest.raises(UserError, match=r"observation_keys: an observation has no `gaol`, only: .*goal"):
        playing(f"{host}/walk", {"observation_keys": ["gaol"]}).__enter__()


def test_episodes_have_their_own_sessions_within_the_server_s_limit(host):
    with playing(f"{host}/walk", remote={"max_retries": 0}) as play:
        seeds = [10 + n // 3 for n in range(12)]
        scripts = [[move(0), move(seed % 5 + 1)] for seed in seeds]
        fetch(f"{host}/events")
        episodes = play.play_all([task(seed=seed) for seed in seeds], scripts)
    assert {(each.reward, each.stop_reason, each.metrics["episode_retries"]) for each in episodes} == {(-3, "stop", 0)}
    open_sessions = list(accumulate(1 if kind == "open" else -1 for kind, _ in fetch(f"{host}/events")))
    assert max(open_sessions) >= 2 and open_sessions[-1] == 0


def test_a_row_without_a_seed_gets_one_that_its_group_shares(host):
    with playing(f"{host}/walk", max_turns=1) as play:
        fetch(f"{host}/events")
        play.play_all([task("One."), task("Two.")] * 3, [[move(0)]] * 6)
    assert len({seed for _, seed in fetch(f"{host}/events")}) == 2


def test_a_malformed_action_ends_the_episode_and_never_beats_an_answer(host):
    malformed = ["I give up.", move("far"), move(1, "up"), move(13), '{"steps": 1}', move(1)[:-1] + ', "metadata": {}}']
    with playing(f"{host}/walk", max_episode_retries=0) as play:
        episodes = play.play_all([task(seed=0)] * 7, [[move(0), move(1)], *([line] for line in malformed)])
        late = play.play(move(0), "I give up.", on=task(seed=0))
    assert [episode.metrics["env/forfeited"] for episode in episodes] == [0] + [1] * 6
    assert [episode.reward for episode in episodes] == [-3] + [0] * 6
    assert {episode.reward for episode in with_failures_last(episodes)} == {-3}
    assert [episode.reward for episode in with_failures_last([episodes[1], late])] == [-1.5, -1.5]


def test_a_failure_of_the_server_is_played_again_and_never_scored(host):
    with playing(f"{host}/walk", max_episode_retries=1, remote={"timeout": 30}) as play:
        episode = play.play(move(1), move(1), on=task(seed=100, reset={"fails": 1}))
        assert (episode.reward, episode.metrics["episode_retries"], episode.metrics["turns"]) == (-1.5, 1, 1)
    with playing(f"{host}/walk", max_episode_retries=0) as play:
        with pytest.raises(NoSamples, match=r"the simulator is down.*openenv\.step_errors=policy"):
            play.play(move(1), on=task(seed=105, reset={"fails": 1}))
        with pytest.raises(NoSamples, match="VALIDATION_ERROR"):  # of the server's own observation
            play.play(move(7))
    with playing(f"{host}/walk", {"step_errors": "policy"}) as play:
        assert play.play(move(1), on=task(seed=110, reset={"fails": 1})).metrics["env/forfeited"] == 1


@pytest.mark.slow
def test_a_session_outlasts_a_slow_policy_and_a_slow_step_fails(host):
    with playing(f"{host}/walk", max_episode_retries=0, remote={"timeout": 0.8}) as play:
        generate = play.actor.generate

        async def slowly(*arguments):
            await asyncio.sleep(3)  # longer than the server waits for the answer to a ping
            return await generate(*arguments)

        play.actor.generate = slowly
        assert play.play(move(1), on=task(seed=0)).reward == -1.5
        with pytest.raises(NoSamples, match=r"no reply within 0\.8 seconds"):
            play.play(move(99))


def test_tool_calls_are_the_server_s_steps(host):
    code = random.Random(5).randrange(1000, 9999)
    lines = [call("peek") + "\n" + call("unlock", code="one"), call("smash"), call("unlock", code=code)]
    with playing(f"{host}/safe") as play:
        scripts = [lines, ["I cannot."], ["<tool_call>\n{peek\n</tool_call>"]]
        episode, no_call, broken = play.play_all([task("Open the safe.", seed=5)] * 3, scripts)
        assert "Try a code." in play.text(episode.prompt)
    with playing(f"{host}/safe") as play, pytest.raises(UserError, match="first observation is empty"):
        play.prepare(*own_tasks("train", 1))
    calls = [("peek", {}), ("unlock", {"code": "one"}), ("smash", {}), ("unlock", {"code": code})]
    actions = [{"type": "call_tool", "tool_name": name, "arguments": arguments} for name, arguments in calls]
    assert episode.reward == sum(reward for reward, _ in direct(host, "safe", {"seed": 5}, actions)) == 2.75
    seen = observations(episode)
    assert seen[0] == str(code) and [text[:6] for text in seen[1:]] == ["Error:"] * 2
    assert (episode.metrics["env/tool_calls"], episode.metrics["env/tool_errors"]) == (4, 2)
    assert [(each.reward, each.metrics["env/forfeited"]) for each in (no_call, broken)] == [(0, 1), (0, 1)]
    with pytest.raises(UserError, match=r"env\.tools: this OpenEnv server has tools of its own"):
        playing(f"{host}/safe", tools=["calculator"]).__enter__()


def test_ceasing_to_call_never_beats_steps_that_cost(host):
    costly = task("Open the safe.", seed=5, reset={"step_reward": -3})
    solving = [call("peek"), call("unlock", code=random.Random(5).randrange(1000, 9999))]
    with playing(f"{host}/safe") as play:
        episodes = play.play_all([costly] * 3, [solving, ["I cannot."], [call("peek"), "I cannot."]])
    assert [episode.reward for episode in with_failures_last(episodes)] == [-1, -3, -3]
    with playing(f"{host}/safe", reward="math") as play:  # which scores the final answer
        assert not play.play("It is 7.", on=costly).ranks_last


def test_stopping_while_ahead_never_beats_an_episode_that_the_server_ends(host):
    costly = task("Open the safe.", seed=5, reset={"first_reward": 1, "step_reward": -3})
    solving = [call("peek"), call("peek"), call("unlock", code=random.Random(5).randrange(1000, 9999))]
    with playing(f"{host}/safe") as play:
        solved, stopped, alone = play.play_all([costly] * 3, [solving, *[[call("peek"), "That is all."]] * 2])
    assert (solved.reward, stopped.reward) == (0, 1)
    ranked = with_failures_last([solved, replace(stopped, group=solved.group), alone])
    # In the third's group, nothing shows that the server ever ends an episode.
    assert [(each.reward, each.metrics["env/forfeited"]) for each in ranked] == [(0, 0), (0, 1), (1, 0)]


@pytest.mark.parametrize("limit", [{"max_new_tokens": 60}, {"max_episode_tokens": len(move(0)) + 1}])
def test_an_episode_that_runs_out_of_tokens_never_beats_steps_that_cost(host, limit):
    line = move(0) + (" and so on" * 9 if "max_new_tokens" in limit else "")
    with playing(f"{host}/walk", max_turns=3) as play:
        solved, tired = play.play_all([task(seed=0)] * 2, [[move(0), move(1)], [move(0)] * 3])
    with playing(f"{host}/walk", **limit) as play:
        cut_off = play.play(line, on=task(seed=0))
        arrived = play.play(line.replace("0", "1"), on=task(seed=0))
    assert (cut_off.stop_reason, cut_off.reward, tired.stop_reason) == ("length", -1.5, "turns")
    assert [each.metrics["env/forfeited"] for each in (solved, tired, cut_off, arrived)] == [0, 0, 1, 0]
    assert [each.reward for each in with_failures_last([solved, cut_off, arrived])] == [-3, -3, -1.5]


def test_a_server_that_lists_its_tasks_gives_its_splits(host):
    with playing(f"{host}/quiz") as play:
        tasks = own_tasks("train", 9) + own_tasks("test", 9)
        episodes = play.play_all(tasks, [["train 0"], ["train 0"], ["train 2"], ["test 0"], [" test 1\n"]])
    assert [episode.reward for episode in episodes] == [1, 0, 1, 1, 1]
    assert episodes[-1].task.question == "Say: test 1"


def test_a_server_that_ignores_the_seed_is_warned_of(host, caplog):
    with playing(f"{host}/walk") as play:
        play.prepare(*own_tasks("train", 3))
    assert not caplog.text
    with playing(f"{host}/walk", {"reset": {"drifts": True}}) as play:
        play.prepare(task())
    assert "may not share a task" in caplog.text


def test_mistakes_are_named_before_the_run(host):
    with pytest.raises(UserError, match=r"grpo\.env\.openenv\.url: the server answered 404"):
        playing(f"{host}/nothing").__enter__()
    with playing(f"{host}/walk") as play:
        with pytest.raises(UserError, match="line 1: `seed` must be a whole number"):
            play.prepare(task(seed=-1))
        with pytest.raises(UserError, match="line 1: `reset` must be an object"):
            play.prepare(task(reset="now"))
    with pytest.raises(UserError, match="only the environments openenv and verifiers have tasks"):
        open_source("generated:environment")
    with pytest.raises(UserError, match=r"needs openenv\.url"):
        load_config("grpo", overrides=["policy.model_name=m", "grpo.env.name=openenv"])


def test_training_and_evaluation_need_no_data_file(host, tmp_path):
    common = [f"policy.model_name={save_guesser(tmp_path / 'model')}", "cluster.gpus_per_node=0", "data.read_limit=6"]
    common += ["generation.max_new_tokens=4"]
    url = f"env.openenv.url={host}/guess"
    own = [f"grpo.{url}", "grpo.max_num_steps=1", "grpo.num_generations_per_prompt=8", f"logger.log_dir={tmp_path}/run"]
    train(load_config("grpo", ROOT / "examples/configs/agents/openenv.yaml", [*common, *own]))
    assert read_rows(tmp_path / "run/metrics.jsonl")[-1]["train/grad_norm"] > 0
    rollouts = read_rows(tmp_path / "run/rollouts/step_1.jsonl")
    assert len({(row["group"], row["prompt"]) for row in rollouts}) == 2 and "Guess my number" in rollouts[0]["prompt"]

    own = ["eval.env.name=openenv", f"eval.{url}", "eval.env.max_turns=1", f"logger.log_dir={tmp_path}/eval"]
    assert evaluate(load_config("eval", overrides=[*common, *own]))["val/count"] == 6
    for seed, row in enumerate(read_rows(tmp_path / "eval/validation/step_0.jsonl")):
        assert row["reward"] == direct(host, "guess", {"seed": seed}, [{"number": int(row["response"])}])[0][0]


def test_generate_saves_the_server_s_own_prompt(host, tmp_path):
    keys = [f"policy.model_name={save_guesser(tmp_path / 'model')}", "cluster.gpus_per_node=0", "data.read_limit=2"]
    keys += [
        "generation.max_new_tokens=4",
        f"eval.env={{name: openenv, openenv: {{url: '{host}/guess'}}, max_turns: 1}}",
    ]
    rows = list(generate(load_config("generate", overrides=keys)))
    assert [row["seed"] for row in rows] == [200, 201]
    assert all("Guess my number" in row["sampled_chat"][-1]["content"] for row in rows)
