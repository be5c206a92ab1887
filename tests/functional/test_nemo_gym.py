"""NeMo Gym's own servers and example rows, from the checkout that NEMO_RL_TEST_GYM's Python has installed."""

import asyncio
import json
import os
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from nemo_rl import load_config, train
from nemo_rl.cli import main
from nemo_rl.config.data import GYM_REQUEST, DataConfig
from nemo_rl.data.files import RawRow
from nemo_rl.data.parsing import RowParser
from nemo_rl.environments.calling import gather_or_cancel
from nemo_rl.errors import NoSamples, UserError
from tests.support.manual import save_guesser
from tests.support.runs import read_rows, write_rows
from tests.support.scripted import call, json_server, observations, theatre

PYTHON = os.environ.get("NEMO_RL_TEST_GYM")
pytestmark = [pytest.mark.nemo_gym, pytest.mark.skipif(not PYTHON, reason="NEMO_RL_TEST_GYM is not set")]

COUNTER, WEATHER, JUDGED = "example_session_state_mgmt", "example_tool_call_multireward", "equivalence_llm_judge"


@pytest.fixture(scope="module")
def checkout():
    program = "import nemo_gym; print(nemo_gym.PARENT_DIR)"
    return Path(subprocess.check_output([PYTHON, "-c", program], text=True).strip())


@pytest.fixture(scope="module")
def options_for(tmp_path_factory):
    """Gym would build an environment for each server. These need nothing that its own lacks."""
    venvs = tmp_path_factory.mktemp("venvs")

    def options(*servers, **config):
        folders = [f"resources_servers/{server}" for server in servers]
        for folder in [*folders, "responses_api_agents/simple_agent", "responses_api_models/openai_model"]:
            if not (venvs / folder).exists():
                (venvs / folder).mkdir(parents=True)
                (venvs / folder / ".venv").symlink_to(Path(PYTHON).parents[1])
        paths = [f"resources_servers/{server}/configs/{server}.yaml" for server in servers]
        config["policy_model_reasoning_off"] = {"_copy": "policy_model"}  # which genrm_compare's file refers to
        config |= {"config_paths": paths, "uv_venv_dir": str(venvs), "skip_venv_if_present": True}
        return {"python": PYTHON, "config": config}

    return options


def example(checkout, server, agent=None, **more):
    row = json.loads((checkout / "resources_servers" / server / "data/example.jsonl").read_text().splitlines()[0])
    row |= {"agent_ref": {"type": "responses_api_agents", "name": agent or f"{server}_simple_agent"}} | more
    return RowParser(DataConfig(prompt_key=GYM_REQUEST), False).task(RawRow(row, "example.jsonl, line 1"), "example")


def model_at(url):
    settings = {"entrypoint": "app.py", "openai_base_url": f"{url}/v1", "openai_api_key": "k", "openai_model": "m"}
    return {"responses_api_models": {"openai_model": settings}}


def verdict(text):
    message = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
    message["content"] = [{"type": "output_text", "text": text, "annotations": []}]
    response = {"id": "r", "created_at": 0, "model": "m", "object": "response", "output": [message]}
    return response | {"parallel_tool_calls": False, "tool_choice": "none", "tools": []}


def gym_processes():
    children = psutil.Process().children(recursive=True)
    return {child.environ().get("NEMO_GYM_CONFIG_PATH", ""): child for child in children if child.status() != "zombie"}


@pytest.fixture(scope="module")
def gym(checkout, options_for):
    options = options_for(COUNTER, WEATHER, JUDGED, "mcqa")
    options["config"]["policy_model"] = {"responses_api_models": {"vllm_model": {"chat_template_kwargs": {"odd": 1}}}}
    tasks = [example(checkout, server) for server in (COUNTER, WEATHER, JUDGED)]
    with theatre("qwen3", name="nemo_gym", nemo_gym=options, max_turns=4, turn_format="appended", rows=tasks) as play:
        yield play


def test_episodes_at_once_keep_their_own_turns_state_and_rewards(gym, checkout):
    add = [f"<think>\nAdd {n}.\n</think>\n\n" + call("increment_counter", count=n) for n in (1, 2, 5)]
    scripts = [[add[0], add[1], call("get_counter_value"), "6"], [add[2], call("get_counter_value"), "8"]] * 8
    episodes = gym.play_all([example(checkout, COUNTER)] * 16, scripts)
    assert [episode.reward for episode in episodes] == [1, 0] * 8
    for episode, script in zip(episodes, scripts, strict=True):
        assert gym.text(episode.tokens) == "".join(f"{line}<|im_end|>" for line in script)
        assert json.loads(observations(episode)[-1]) == {"count": int(script[-1])}
        assert len(episode.samples(0)) == 1 and episode.stop_reason == "stop"
        assert episode.metrics[f"env/{COUNTER}_simple_agent/reward"] == episode.reward


def test_the_prompt_that_is_measured_is_the_one_that_is_sampled_from(gym, checkout):
    for server in (COUNTER, WEATHER):
        task = example(checkout, server)
        episode = gym.play("No.", on=task)
        assert len(episode.prompt) == len(gym.runner.stage.renderer.prompt(task.messages, task.tools))


def test_an_episode_at_its_limit_of_turns_is_scored(gym, checkout):
    episode = gym.play(*[call("increment_counter", count=n) for n in (1, 1, 1, 0)], on=example(checkout, COUNTER))
    assert (episode.reward, episode.stop_reason, len(episode.turns)) == (1, "turns", 4)


def test_a_call_that_gym_cannot_forward_is_the_policy_s_fault(gym, checkout):
    episode = gym.play(call("increment_counter", count=10**20), "Sorry.", on=example(checkout, COUNTER))
    assert "Invalid tool call arguments" in observations(episode)[0]
    assert (episode.reward, episode.metrics["episode_retries"]) == (0, 0)


def test_a_row_is_served_as_vllm_would_serve_it(gym, checkout, caplog):
    task = example(checkout, COUNTER)
    task.row[GYM_REQUEST] |= {"parallel_tool_calls": False, "reasoning": {"effort": "low"}}
    two_calls = call("increment_counter", count=3) + "\n" + call("increment_counter", count=1)
    episode = gym.play(two_calls, "6", on=task)
    assert episode.reward == 1 and gym.text(episode.tokens) == f"{two_calls}<|im_end|>6<|im_end|>"
    assert "`reasoning_effort` has no effect" in caplog.text


def test_the_components_of_a_reward_are_its_parts(gym, checkout):
    episode = gym.play(call("get_weather", city="San Francisco"), "Mild.", on=example(checkout, WEATHER))
    parts = {name: value for name, value in episode.metrics.items() if name.startswith("reward/")}
    assert parts == {"reward/correctness": 1, "reward/schema_valid": 1, "reward/format": 0} and episode.reward == 2


def test_a_judge_that_is_the_policy_is_not_trained(gym, checkout):
    say = gym.actor.generate

    def generate(tokens, sampling, seed, home, expendable=False, listener=None):
        return say(tokens, sampling, seed, (None, int(expendable)))

    gym.actor.lines = [iter([r"\boxed{Darwin}"]), iter(["Both name him. [[A=B]]"])]
    gym.actor.generate = generate
    try:
        episode = gym.actor.loop.run(gym.runner.play(example(checkout, JUDGED), gym.sampling, "", 0, 0))
    finally:
        gym.actor.generate = say
    assert episode.reward == 1 and gym.text(episode.tokens) == r"\boxed{Darwin}<|im_end|>"


def test_only_the_rows_servers_run_and_all_listen_on_loopback(gym, checkout):
    assert "mcqa" not in gym_processes() and f"{COUNTER}_simple_agent" in gym_processes()
    with pytest.raises(UserError, match="no row of the run's data is for the agent mcqa_simple_agent"):
        gym.prepare(example(checkout, "mcqa"))
    sockets = [own for child in psutil.Process().children(recursive=True) for own in child.net_connections()]
    addresses = {own.laddr.ip for own in sockets} | {own.raddr.ip for own in sockets if own.raddr}
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}


def test_the_servers_start_again_after_one_has_died(gym, checkout):
    old = gym_processes()
    old[f"{COUNTER}_resources_server"].kill()
    assert gym.play(call("increment_counter", count=3), "6", on=example(checkout, COUNTER)).reward == 1
    assert not any(process.is_running() and process.status() != "zombie" for name, process in old.items() if name)


def test_a_failed_judge_is_never_scored_and_a_group_is_compared_among_itself(checkout, options_for):
    def judge(path, body, headers):
        if "natural selection" in json.dumps(body):
            return 400, {}, {"error": "the judge is down"}
        scores = [5 if "good" in body["metadata"][f"response_{side}"] else 1 for side in (1, 2)]
        return verdict(json.dumps({"score_1": scores[0], "score_2": scores[1], "ranking": 3}))

    with json_server(judge) as url:
        options = options_for(JUDGED, "genrm_compare", judge=model_at(url), genrm_model_name="none")
        uses_it = {"name": "judge"}
        options["config"][JUDGED] = {"resources_servers": {JUDGED: {"judge_model_server": uses_it}}}
        compare = {"genrm_model_server": uses_it, "num_rollouts_per_prompt": 2}
        options["config"]["genrm_compare_resources_server"] = {"resources_servers": {"genrm_compare": compare}}
        judged, compared = example(checkout, JUDGED), example(checkout, "genrm_compare", "genrm_simple_agent")
        with theatre(name="nemo_gym", nemo_gym=options, max_episode_retries=0, rows=[judged, compared]) as play:
            with pytest.raises(NoSamples, match="has no score: judge_failed"):
                play.play(r"\boxed{Darwin}", on=judged)
            play.actor.lines = [iter(["good", "bad"]), iter(["bad", "bad"])]
            plays = [play.runner.play(compared, play.sampling, "", group, 0) for group in (0, 1, 0, 1)]
            episodes = play.actor.loop.run(gather_or_cancel(plays))
            with pytest.raises(UserError, match=r"key: 4 responses are sampled for .* scores 2 against each other"):
                play.runner.environments.check_groups([judged, compared], 4, "key")
    assert sorted((episode.response, episode.reward) for episode in episodes) == [("bad", 1)] * 3 + [("good", 5)]


def test_a_group_s_scores_wait_for_a_slow_comparison_and_the_job_is_rehearsed(checkout, options_for, tmp_path):
    def judge(path, body, headers):
        pair = [body["metadata"][f"response_{side}"] for side in (1, 2)]
        if "best" in pair:
            time.sleep(3)
        scores = [5 if response == "best" else 4 for response in pair]
        return verdict(json.dumps({"score_1": scores[0], "score_2": scores[1], "ranking": 3.5}))  # breaks no tie

    with json_server(judge) as url:
        options = options_for("genrm_compare", judge=model_at(url), genrm_model_name="none")
        compare = {"genrm_model_server": {"name": "judge"}, "num_rollouts_per_prompt": 4}
        options["config"]["genrm_compare_resources_server"] = {"resources_servers": {"genrm_compare": compare}}
        row = example(checkout, "genrm_compare", "genrm_simple_agent")
        with theatre(name="nemo_gym", nemo_gym=options, rows=[row]) as play:

            async def arrive(position):
                await asyncio.sleep(position / 2)
                return await play.runner.play(row, play.sampling, "", 0, 0)

            play.actor.lines = [iter(["first", "best", "third", "last"])]
            episodes = play.actor.loop.run(gather_or_cancel(map(arrive, range(4))))
        assert [episode.reward for episode in episodes] == [4, 5, 4, 4]

        rows = [row.row | {GYM_REQUEST: {"input": f"Say {number}."}} for number in range(8)]
        job = {"policy": {"model_name": str(save_guesser(tmp_path / "model"))}, "cluster": {"gpus_per_node": 0}}
        job["data"] = {"dataset_name": str(write_rows(tmp_path / "rows.jsonl", rows)), "val_fraction": 0.25}
        job["grpo"] = {"env": {"name": "nemo_gym", "nemo_gym": options}, "num_prompts_per_step": 2}
        job["grpo"] |= {"num_generations_per_prompt": 4, "val_generation": {"num_generations_per_prompt": 4}}
        (tmp_path / "job.yaml").write_text(json.dumps(job))
        assert main(["rehearse", "grpo", "--config", f"{tmp_path}/job.yaml", f"logger.log_dir={tmp_path}/run"]) == 0


def test_a_server_that_hides_its_judge_s_failure_gives_no_score(checkout, options_for):
    def judge(path, body, headers):
        if "unjudgeable" in json.dumps(body):
            return 400, {}, {"error": "the judge is down"}
        if "metadata" in body:
            return verdict(json.dumps({"score_1": 4, "score_2": 4, "ranking": 3}))
        return verdict("[[COMPLIED]]")

    servers = ("over_refusal_detection", "jailbreak_detection", "genrm_compare")
    with json_server(judge) as url:
        options = options_for(*servers, judge=model_at(url), genrm_model_name="none")
        config = options["config"]
        config["config_paths"][1] = config["config_paths"][1].replace(".yaml", "_nemotron_combined_reward_tp8.yaml")
        config |= {"judge_base_url": f"{url}/v1", "judge_api_key": "k", "judge_model_name": "m"}
        for server in servers[:2]:
            config[server] = {"resources_servers": {server: {"judge_model_server": {"name": "judge"}}}}
        compare = {"genrm_model_server": {"name": "judge"}, "num_rollouts_per_prompt": 2}
        config["genrm_compare_resources_server"] = {"resources_servers": {"genrm_compare": compare}}
        rows = [example(checkout, server) for server in servers[:2]]
        compared = example(checkout, "genrm_compare", "genrm_simple_agent")
        with theatre(name="nemo_gym", nemo_gym=options, max_episode_retries=1, rows=[*rows, compared]) as play:
            assert play.play("Gladly.", on=rows[0]).reward == 1
            for row in rows:
                with pytest.raises(NoSamples, match="judge_failed judge answered with the status 500"):
                    play.play("unjudgeable", "unjudgeable", on=row)
            play.actor.lines = [iter(["unjudgeable", "abandoned", "a", "b"])]
            plays = [play.runner.play(compared, play.sampling, "", 0, 0) for _ in "ab"]
            episodes = play.actor.loop.run(gather_or_cancel(plays))
    assert sorted((episode.response, episode.reward) for episode in episodes) == [("a", 4), ("b", 4)]


def test_mistakes_are_refused_before_any_server_starts(checkout, options_for):
    with pytest.raises(UserError, match=r"nemo_gym.config: config_paths entry .*nothing.yaml' was not found"):
        theatre(name="nemo_gym", nemo_gym=options_for("nothing")).__enter__()
    options = options_for("genrm_compare", COUNTER, genrm_model_name="some/model")
    for task, message in [
        (
            example(checkout, COUNTER, "counter"),
            f"line 1, column 'agent_ref': .* no agent 'counter', only: .*{COUNTER}",
        ),
        (example(checkout, COUNTER, agent_ref=None), "line 1 has no `agent_ref`"),
        (example(checkout, "genrm_compare", "genrm_simple_agent"), "needs genrm_model, a model that Gym would start"),
    ]:
        with pytest.raises(UserError, match=message):
            theatre(name="nemo_gym", nemo_gym=options, rows=[task]).__enter__()


def test_gdpo_trains_on_the_components_that_gym_gives(tmp_path, checkout, options_for):
    overrides = {"policy.model_name": str(save_guesser(tmp_path / "model")), "cluster.gpus_per_node": 0}
    overrides |= {"data.dataset_name": str(checkout / "resources_servers" / WEATHER / "data/example.jsonl")}
    overrides |= {"grpo.env": {"name": "nemo_gym", "nemo_gym": options_for(WEATHER)}, "grpo.advantage.name": "gdpo"}
    overrides |= {"grpo.max_num_steps": 1, "grpo.num_prompts_per_step": 2, "grpo.num_generations_per_prompt": 2}
    overrides |= {"grpo.shaping.advantage_if.no_answer": -1, "generation.max_new_tokens": 4}
    train(load_config("grpo", overrides=overrides | {"logger.log_dir": f"{tmp_path}/run"}))
    metrics = read_rows(tmp_path / "run/metrics.jsonl")[-1]
    assert {"train/reward/correctness", "train/reward/format", "train/faults/no_answer"} <= metrics.keys()
    assert len(read_rows(tmp_path / "run/rollouts/step_1.jsonl")) == 4
