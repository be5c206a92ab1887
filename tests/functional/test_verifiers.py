"""verifiers' environments of both forms, with the real package in the Python that a run builds for it."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from uv import find_uv_bin

from nemo_rl import evaluate, load_config, train
from nemo_rl.config.endpoint import EndpointConfig
from nemo_rl.config.services import VerifiersConfig
from nemo_rl.data.sources import open_source
from nemo_rl.data.task import Task
from nemo_rl.distributed.event_loop import EventLoop
from nemo_rl.environments.verifiers.program import Module, find_python
from nemo_rl.errors import NoSamples, UserError
from nemo_rl.rollouts.endpoint.server import authenticator, listen, serving, url_of
from nemo_rl.rollouts.endpoint.service import CompletionService, RequestSession
from tests.support.manual import ROOT, save_guesser
from tests.support.runs import read_rows
from tests.support.scripted import call, observations, task, theatre

pytestmark = pytest.mark.verifiers

FOLDER = ROOT / "tests/support/for_verifiers"
CLASSIC = str(FOLDER / "classic_sums.py")
LOCKERS = str(FOLDER / "lockers_taskset.py")
SUMS = str(ROOT / "examples/agents/sums_taskset.py")
CLASSIC_SCRIPTS = [["70"], ["75", "no", "73"], [call("add", a=30, b=42), "72"]]
LOCKER_SCRIPT = [call("lockers_look_up", locker=0), "999", "1000"]


@pytest.fixture(scope="module", autouse=True)
def nothing_is_contacted(tmp_path_factory):
    home = tmp_path_factory.mktemp("verifiers")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTACTS_FILE", str(home / "contacts"))
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # each further process then starts in half the time
        for name in ("OPENAI_BASE_URL", "PRIME_INFERENCE_URL"):
            patch.delenv(name, raising=False)
        yield
    assert not (home / "contacts").exists()


def playing(module, args=None, **more):
    return theatre(name="verifiers", verifiers={"id": module, "args": args or {}}, max_episode_retries=0, **more)


def own_tasks(split=None):
    source = open_source("generated:environment")
    rows = source.splits[split] if split else source.rows
    return [Task(row.values["prompt"], row.values["answer"], row.values, location=row.location) for row in rows]


def python_for(module):
    return find_python(VerifiersConfig(), Module(module, "key"), "key")


@contextmanager
def plain_server(lines):
    """The URL of an OpenAI-compatible server that says these lines, and knows nothing of episodes."""
    with theatre() as play, EventLoop(background=True) as loop, listen(EndpointConfig(port=0)) as listener:
        say = play.actor.generate
        play.actor.lines = [iter(lines)]
        play.actor.generate = lambda tokens, sampling, seed, home, **_: say(tokens, sampling, seed, home)
        stage = play.runner.stage
        service = CompletionService(stage, "m", lambda: RequestSession(stage, play.sampling, asyncio.Semaphore()))
        with serving(listener, loop, authenticator(service, None)):
            yield url_of(listener)


def directly(module, program, lines, argument, **variables):
    """What verifiers gives when it plays by itself."""
    variables |= {"PYTHONPATH": str(FOLDER), "no_proxy": "127.0.0.1,localhost"}
    variables["PATH"] = f"{Path(find_uv_bin()).parent}:{os.environ['PATH']}"
    with plain_server(lines) as url:
        command = [python_for(module), program, url, argument]
        output = subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])


def parts(episode, *names):
    return [episode.metrics[f"env/{name}"] for name in names]


class TestTheClassicForm:
    @pytest.fixture(scope="class")
    @classmethod
    def play(cls):
        with playing(CLASSIC, {"weight": 2.0}, max_turns=3) as play:
            yield play

    def test_one_turn_several_turns_and_tools(self, play):
        single, several, tool = play.play_all(own_tasks("train"), CLASSIC_SCRIPTS)
        assert [each.reward for each in (single, several, tool)] == [2, -0.125, 2]
        assert parts(single, "correct", "near") == [1, 0] and parts(several, "correct", "near") == [0, -0.25]
        assert "Be brief." in play.text(single.prompt) and "Add two numbers." in play.text(tool.prompt)
        assert observations(several) == ["Are you sure?"] * 2 and observations(tool) == ["72"]
        assert [each.metrics["samples"] for each in (several, tool)] == [1, 1]
        assert play.text(several.tokens) == "75<|im_end|>no<|im_end|>73<|im_end|>"
        assert [each.answer for each in own_tasks("test")] == ["31", "32"]

    def test_the_rewards_are_those_of_verifiers_alone(self, play):
        episodes = play.play_all(own_tasks("train"), CLASSIC_SCRIPTS)
        lines = [line for script in CLASSIC_SCRIPTS for line in script]
        outputs = directly(CLASSIC, CLASSIC, lines, '{"weight": 2.0}')
        for episode, (reward, metrics) in zip(episodes, outputs, strict=True):
            assert episode.reward == reward and parts(episode, *metrics) == list(metrics.values())

    def test_the_policy_s_faults_are_scored(self, play):
        single, _, tool = own_tasks("train")
        scripts = [["seventy"], [""], [call("add", a=1, b=2)] * 3]
        words, empty, endless = play.play_all([single, single, tool], scripts)
        assert (words.reward, *parts(words, "reward_errors", "forfeited")) == (0, 1, 0)
        assert empty.ranks_last and not words.ranks_last
        assert endless.stop_reason == "turns" and parts(endless, "add_calls") == [3]

    def test_a_judge_that_fails_is_not_a_reward_of_0(self, play):
        with pytest.raises(NoSamples, match="a reward function raised APIConnectionError"):
            play.play("judge", on=own_tasks("train")[0])

    def test_other_rows_are_refused(self, play):
        for row in (task(), task(verifiers_id="train/3"), task(verifiers_id="0")):
            with pytest.raises(UserError, match="line 1 has no `verifiers_id` that names"):
                play.prepare(row)

    @pytest.mark.slow
    def test_a_process_that_died_is_started_again(self, play):
        single = own_tasks("train")[0]
        with pytest.raises(NoSamples, match="the process that runs verifiers has ended"):
            play.play("crash", on=single)
        assert play.play("70", on=single).reward == 2


class TestATaskSet:
    @pytest.fixture(scope="class")
    @classmethod
    def play(cls):
        with playing(LOCKERS, max_turns=4) as play:
            yield play

    def test_a_tool_and_a_user(self, play):
        tasks = own_tasks()
        assert len({each.question for each in tasks}) == 3  # none has a prompt, and yet they can be held out
        right, wrong = play.play_all(tasks[:2], [LOCKER_SCRIPT, ["no", "never"]])
        assert (right.reward, wrong.reward) == (2 - 0.75, -0.5)
        assert parts(right, "correct", "turns", "score") == [1, 3, 4]
        assert observations(right) == ["1000", "Are you sure?"] and right.metrics["samples"] == 1
        assert all(text in play.text(wrong.prompt) for text in ("Be brief.", "Get a locker's code.", "locker 1?"))

    def test_an_episode_that_reaches_a_limit_is_scored(self, play):
        episode = play.play(*[call("lockers_look_up", locker=0)] * 4, on=own_tasks()[0])
        assert (episode.stop_reason, episode.reward) == ("turns", -1)

    def test_a_judge_without_an_address_fails_and_is_not_scored(self, play):
        with pytest.raises(NoSamples, match="APIConnectionError"):
            play.play("no", "judge", on=own_tasks()[0])

    def test_no_process_is_given_a_key(self, play, monkeypatch):
        generate = play.actor.generate
        keys = []
        exposed = []

        def watching(*arguments):
            keys.extend(play.runner.services)
            for child in psutil.Process().children(recursive=True):
                exposed.extend([*child.cmdline(), *child.environ().values()])
            return generate(*arguments)

        monkeypatch.setattr(play.actor, "generate", watching)
        play.play("no", "no", on=own_tasks()[0])
        assert keys and "lockers_taskset" in exposed
        assert not [text for text in exposed if keys[0] in text or "--api-key" in text]

    @pytest.mark.slow
    def test_the_rewards_are_those_of_verifiers_own_chat_program(self, play):
        episode = play.play(*LOCKER_SCRIPT, on=own_tasks()[0])
        reward, rewards, texts = directly(LOCKERS, FOLDER / "play_taskset.py", LOCKER_SCRIPT, "lockers_taskset")
        assert episode.reward == reward and parts(episode, *rewards) == list(rewards.values())
        assert [texts[3], texts[5]] == observations(episode)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "args", "message"),
    [
        (CLASSIC, {"kind": "group"}, r"verifiers\.id: its reward `longest` scores a whole group"),
        (CLASSIC, {"kind": "judge"}, r"verifiers\.id: its judge has no address"),
        (CLASSIC, {"knid": "all"}, r"loading `classic_sums` raised TypeError.*knid"),
        (SUMS, {"taskset": {"cuont": 1}}, r"verifiers\.args\.taskset\.cuont: Extra inputs"),
        (SUMS, {"agent": {"harness": {"id": "bash"}}}, r"runs the model's commands.*sandbox\.backend=unprotected"),
        (SUMS, {"taskset": {"task": {"judges": [{"id": "reference"}]}}}, r"args\.taskset\.task\.judges\.0\.base_url"),
        (SUMS, {"id": "user_sim"}, "the policy plays exactly one of the roles"),
        ("no-such-environment", {}, r"verifiers\.id: `no_such_environment` is not installed"),
    ],
    ids=["group", "judge", "argument", "key", "bash", "plugged", "roles", "id"],
)
def test_what_cannot_be_played_is_refused_at_the_start(module, args, message):
    with pytest.raises(UserError, match=message), playing(module, args):
        pass


def test_mistakes_in_the_config_are_named():
    base = ["policy.model_name=m", "grpo.env.name=verifiers", "grpo.env.verifiers.id=sums"]
    assert load_config("grpo", overrides=base).data.dataset_name == "generated:environment"
    mistakes = {
        "grpo.env.verifiers.id=null": r"needs verifiers\.id",
        "data.system_prompt=Hi": r"data\.system_prompt: a verifiers environment has its own prompts",
        "grpo.env.tools=[calculator]": "verifiers conducts the whole chat itself",
    }
    for override, message in mistakes.items():
        with pytest.raises(UserError, match=message):
            load_config("grpo", overrides=[*base, override])
    with pytest.raises(UserError, match=r"verifiers\.id: there is no .*missing\.py"), playing("missing.py"):
        pass
    options = {"id": SUMS, "python": sys.executable}
    with pytest.raises(UserError, match=r"verifiers\.python: verifiers is not installed there"):
        theatre(name="verifiers", verifiers=options).__enter__()


def test_a_training_step(tmp_path):
    own = [f"policy.model_name={save_guesser(tmp_path / 'model')}", "cluster.gpus_per_node=0"]
    own += [f"grpo.env.verifiers.id={SUMS}", "grpo.max_num_steps=1", "grpo.num_prompts_per_step=12"]
    own += ["generation.max_new_tokens=4", "data.val_fraction=0.25", f"logger.log_dir={tmp_path}/run"]
    train(load_config("grpo", ROOT / "examples/configs/agents/verifiers.yaml", own))
    metrics = read_rows(tmp_path / "run/metrics.jsonl")[-1]
    assert metrics["train/grad_norm"] > 0 and {"train/env/correct", "train/env/brief", "val/accuracy"} <= metrics.keys()
    for row in read_rows(tmp_path / "run/rollouts/step_1.jsonl"):
        expected = (str(row["answer"]) in row["response"]) + 0.25 / (1 + len(row["response"].strip()))
        assert row["reward"] == pytest.approx(expected)
    assert "has no effect" not in (tmp_path / "run/training.log").read_text()


@pytest.mark.slow
def test_an_installed_environment_is_evaluated_by_its_id(tmp_path, tiny_model):
    project = tmp_path / "project"
    project.mkdir()
    (project / "my_sums.py").write_text(Path(SUMS).read_text())
    (project / "pyproject.toml").write_text(
        '[project]\nname = "my-sums"\nversion = "1"\n'
        '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
        '[tool.hatch.build]\ninclude = ["my_sums.py"]\n'
    )
    options = {"id": "owner/my-sums", "packages": [str(project)], "args": {"taskset": {"count": 3}}}
    overrides = {"policy.model_name": str(tiny_model()), "cluster.gpus_per_node": 0, "generation.max_new_tokens": 4}
    overrides |= {"eval.env": {"name": "verifiers", "verifiers": options}, "logger.log_dir": str(tmp_path / "run")}
    figures = evaluate(load_config("eval", overrides=overrides))
    assert figures["val/count"] == 3 and 0 < figures["val/env/brief"] <= 1
