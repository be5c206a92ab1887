"""Whole runs with episodes of several turns."""

from pathlib import Path

import pytest

from nemo_rl import RunError, UserError, evaluate, load_config, train
from nemo_rl.data.loading import Loader
from nemo_rl.data.parsing import RowParser
from nemo_rl.runtime.plan.sampling import open_environments
from tests.support.runs import read_rows
from tests.support.scripted import chat_reply, json_server

ROOT = Path(__file__).parents[2]
GUESS, AGENT = f"{ROOT}/examples/agents/guess.py:Guess", f"{ROOT}/examples/agents/agent.py:think_twice"


def test_a_sample_for_each_turn_trains_as_the_whole_episode_does(toy, tmp_path):
    def run(apart):
        env = f"grpo.env={{name: {GUESS}, max_turns: 3, sample_per_turn: {apart}}}"
        method = "grpo={global_batch_size: 6, loss: {aggregation: sequence_mean}, kl_reward: {coeff: 0.1}}"
        return train(
            toy(
                env,
                method,
                f"generation.stop_strings={[*'abcdefghijklmnopqrstuvw']}",
                f"logger.log_dir={tmp_path}/{apart}",
            )
        ).metrics

    whole, apart = run(False), run(True)
    for key in ("train/loss", "train/grad_norm", "train/reward", "train/reward_kl", "train/turns"):
        assert [row[key] for row in apart[1:]] == pytest.approx([row[key] for row in whole[1:]], rel=1e-3, abs=1e-5)
    assert apart[1]["train/samples"] == apart[1]["train/turns"] > whole[1]["train/samples"] == 1
    rows = read_rows(tmp_path / "True/rollouts/step_1.jsonl")
    assert len(rows) == 12 and any(row["transcript"][1]["role"] == "user" for row in rows if "transcript" in row)


@pytest.mark.parametrize("staleness", [0, pytest.param(1, id="async")])
def test_an_agent_s_tokens_are_the_trainer_s(toy, staleness):
    own = f"grpo.env.agent={AGENT}", f"grpo.max_staleness={staleness}", "generation.ignore_eos=true"
    metrics = train(toy(*own)).metrics
    assert metrics[1]["train/turns"] == 2 and metrics[1]["train/response_length"] == 12
    assert metrics[1]["train/logprob_error"] < 1e-5 and metrics[1]["train/grad_norm"] > 0
    assert metrics[2]["train/staleness_max"] == staleness


def test_evaluation_plays_episodes(stage, tmp_path):
    rows = tmp_path / "numbers.csv"
    rows.write_text("prompt,answer\nguess,1234567\n")
    own = f"eval.env={{name: {GUESS}, max_turns: 2}}", f"eval.dataset_name={rows}"
    assert evaluate(stage("eval", *own))["val/accuracy"] == 0
    assert read_rows(tmp_path / "eval/validation/step_0.jsonl")[0]["stop_reason"] in ("turns", "length")


def test_a_judge_that_goes_down_costs_no_finished_step(toy, tmp_path):
    left = [1 + 5 + 12]  # the trial, validation and one step

    def answer(path, body, headers):
        left[0] -= 1
        return chat_reply(f"Score: {left[0] % 2}") if left[0] >= 0 else (503, {}, "down")

    with json_server(answer) as url:
        env = f"name: judge, judge: {{url: '{url}', model: j}}, remote: {{max_retries: 0}}, max_episode_retries: 0"
        with pytest.raises(RunError, match="503"):
            train(toy(f"grpo.env={{{env}}}"))
        assert (tmp_path / "run/checkpoints/step_1").is_dir()
        left[0] = 100
        assert [row["step"] for row in train(toy(f"grpo.env={{{env}}}")).metrics] == [0, 1, 2]
    prompts = [{row["prompt"] for row in read_rows(tmp_path / f"run/rollouts/step_{n}.jsonl")} for n in (1, 2)]
    assert len(prompts[0] | prompts[1]) == 6


def test_a_resume_notices_another_environment_and_idle_keys_get_notices(toy, tmp_path, caplog):
    (own := tmp_path / "guess.py").write_text(Path(GUESS.removesuffix(":Guess")).read_text())
    env = f"grpo.env={{name: {own}:Guess, max_turns: 2, sql: {{timeout: 1}}, remote: {{timeout: 1}}}}"
    train(toy(env, "grpo.max_num_steps=1"))
    assert "grpo.env.sql has no effect" in caplog.text and "grpo.env.remote has no effect" in caplog.text
    assert "max_turns has no effect" not in caplog.text
    own.write_text(own.read_text().replace("Higher", "More"))
    with pytest.raises(UserError, match="the environment's hash"):
        train(toy(env))


# test_openenv.py and test_verifiers.py train on the other two.
EXAMPLES = [path for path in ROOT.glob("examples/configs/agents/*.yaml") if path.stem not in ("openenv", "verifiers")]


@pytest.mark.agents
@pytest.mark.sandbox
@pytest.mark.parametrize("path", sorted(EXAMPLES), ids=lambda path: path.stem)
def test_each_example_s_rows_can_be_played(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with json_server(lambda *_: chat_reply("Score: 1")) as url:
        monkeypatch.setenv("JUDGE_URL", url)
        config = load_config("grpo", path)
        with open_environments(config) as environments:
            tasks = environments.prepare(Loader(config.data, 0, RowParser.task).load()[0].table)
    assert len(tasks) >= config.grpo.num_prompts_per_step


@pytest.mark.slow
def test_a_small_model_learns_to_use_a_tool(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    train(load_config("sft", ROOT / "examples/configs/sft_lockers.yaml", [f"logger.log_dir={tmp_path}/sft"]))
    own = [f"policy.model_name={tmp_path}/sft", f"logger.log_dir={tmp_path}/grpo"]
    metrics = train(load_config("grpo", ROOT / "examples/configs/grpo_lockers.yaml", own)).metrics
    assert metrics[0]["val/accuracy"] < 0.2 < 0.7 < metrics[-1]["val/accuracy"]
