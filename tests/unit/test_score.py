import argparse
import json
from pathlib import Path

import pytest

from nemo_rl.cli import score
from nemo_rl.errors import UserError
from tests.support.runs import read_rows


@pytest.fixture
def run(tmp_path, capfd):
    def run(rows, *options, reward=None):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        if reward:
            (tmp_path / "mine.py").write_text(reward)
            options += ("--reward", f"{tmp_path}/mine.py:reward")
        parser = argparse.ArgumentParser()
        score.add_arguments(parser)
        score.run(parser.parse_args([str(tmp_path / "rows.jsonl"), *options]))
        out, err = capfd.readouterr()
        return [json.loads(line) for line in out.splitlines()], err

    return run


def test_math_scores_every_row_in_order(run):
    rows = [{"id": i, "response": f"The answer is {i % 2}.", "answer": "2 - 1 = 1\n#### 1"} for i in range(70)]
    printed, summary = run(rows)
    assert printed == [row | {"reward": row["id"] % 2} for row in rows]
    assert summary == "rows 70, mean reward 0.5000, timeouts 0, retries 0\n"


def test_a_users_reward_with_every_option(run):
    reward = """
def reward(prompt, response, answer, scale):
    print("this is not a row")
    while response == "hang":
        pass
    return {"score": scale * (response == answer), "length": len(prompt)}
"""
    rows = [{"question": "Why?", "output": {"text": text}, "gold": "so"} for text in ("hang", "so")]
    options = ["--response-key=output.text", "--answer-key=gold", "--timeout=0.4", '--reward-kwargs={"scale": 3}']
    printed, summary = run(rows, *options, reward=reward)
    assert printed == [rows[0] | {"reward": 0, "reward_timeouts": 1}, rows[1] | {"reward": 3, "reward/length": 4}]
    assert "timeouts 1" in summary


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no rows"),
        ([{"text": "1", "answer": "1"}], "line 1.*'response'.*text"),
        ([{"response": None, "answer": "1"}], "line 1.*must be text"),
        ([{"response": "1", "answer": "1"}, {"response": "1"}], "`answer`.*line 2.*--answer-key"),
        ([{"response": "nan", "answer": "1"}] * 3, "returned nan.*line 1"),
    ],
)
def test_a_bad_row_is_named(run, rows, message):
    with pytest.raises(UserError, match=message):
        run(rows, reward="def reward(response, answer): return float(response)")


@pytest.mark.parametrize("option", ["--timeout=0", "--timeout=nan", "--reward-kwargs=[1]", "--reward-kwargs={a"])
def test_a_bad_option_is_refused(run, option):
    with pytest.raises(SystemExit, match="2"):
        run([], option)


def test_math_reads_only_what_follows_the_reasoning(run):
    rows = read_rows(Path(__file__).parents[1] / "cases" / "answers" / "reasoning.jsonl")
    others = {
        "[THINK]maybe 12[/THINK]7": 1,
        "[THINK]maybe 7": 0,
        "The answer is 12, in a prompt that opened the reasoning.</think>7": 1,
        "<think>Hm.</think>7<think>or": 0,
        "<|channel>thought\n\\boxed{12}<channel|>7": 1,
        "<|channel|>analysis<|message|>\\boxed{12}<|end|><|start|>assistant<|channel|>final<|message|>7": 1,
        "<|channel|>analysis<|message|>\\boxed{7}": 0,
    }
    rows += [{"response": response, "answer": 7, "want": want} for response, want in others.items()]
    printed, _ = run([row | {"content": "7"} for row in rows])
    assert [row["reward"] for row in printed] == [row["want"] for row in rows]


def test_a_reward_asks_for_the_parts_apart_and_a_column_of_the_same_name_is_never_mistaken_for_one(run):
    row = {"response": "<think>Hm.</think> So."}
    parts = (
        "def reward(response, reasoning, content): return (reasoning, content) == ('Hm.', 'So.') and '<' in response"
    )
    assert run([row], reward=parts)[0][0]["reward"] == 1
    with pytest.raises(
        UserError, match=r"both a part of the response and a column.*`response_reasoning` or `row_reasoning`"
    ):
        run([row | {"reasoning": "Gold."}], reward=parts)
    both = (
        "def reward(response_reasoning, row_reasoning): return (response_reasoning, row_reasoning) == ('Hm.', 'Gold.')"
    )
    assert run([row | {"reasoning": "Gold."}], reward=both)[0][0]["reward"] == 1


def test_the_index_of_a_choice_is_scored_as_its_letter_and_a_response_is_never_its_own_answer(run):
    row = {"question": "A rock?", "choices": ["oak", "granite"], "answer": 0}
    assert [row["reward"] for row in run([row | {"response": "A"}, row | {"response": "B"}])[0]] == [1, 0]
    with pytest.raises(UserError, match="asks for `answer`"):
        run([{"question": "1 + 1?", "response": "3"}])
