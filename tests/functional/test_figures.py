"""Figures mean what their names say."""

import pytest

from nemo_rl import UserError, evaluate, train
from nemo_rl.models.policy.policy import Policy
from tests.support.runs import read_rows, write_rows

REWARDS = """
import time

def always(response): return 1
def out_of_ten(response, answer): return 10 if response == "right" else 1
def graded(answer): return answer / 10
def with_a_verdict(answer): return {"score": answer / 10, "correct": answer % 2}
def is_odd(answer): return answer % 2
def signed(answer): return 1 if answer % 2 else -1
def all_right(response, answer): return response != "I do not know."
def slow(response): return time.sleep(60 * (sum(map(ord, response)) % 3 == 0)) or -1 - len(set(response))
def whole(response, answer): return int(answer) > 0
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "mine.py").write_text(REWARDS)
    return f"{tmp_path}/mine.py"


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ("rewards={right: {reward: math}, form: {reward: '@:always', weight: 2}}", {"": 0, "/right": 0}),
        ("rewards={odd: {reward: '@:is_odd', weight: 0.5}, form: {reward: '@:always'}}", {"": 0.5, "/odd": 0.5}),
        ("rewards={odd: {reward: '@:is_odd'}, too: {reward: '@:signed'}}", {}),
        ("reward=@:out_of_ten", {}),
        ("reward=@:graded", {}),
        ("reward=@:with_a_verdict", {"": 0.5}),
        ("reward=@:signed", {"": 0.5}),
        ("reward=@:all_right", {"": 1}),
    ],
)
def test_accuracy_comes_only_from_a_reward_that_is_right_or_wrong(stage, tmp_path, own, env, expected):
    rows = write_rows(tmp_path / "a.jsonl", [{"prompt": f"say {n}", "answer": 10**7 + n} for n in range(4)])
    figures = evaluate(stage("eval", f"eval.dataset_name={rows}", f"eval.env.{env.replace('@', own)}"))
    named = {
        key.removeprefix("val/accuracy"): value for key, value in figures.items() if key.startswith("val/accuracy")
    }
    assert {key: value for key, value in named.items() if not key.startswith("_")} == expected
    assert ("val/pass@1" in figures) == bool(expected) and "val/reward" in figures


def test_validation_names_the_part_that_its_accuracy_comes_from(toy, own, capsys):
    rewards = f"{{odd: {{reward: '{own}:is_odd'}}, form: {{reward: '{own}:always', weight: 2}}}}"
    last = train(toy("grpo.env.reward=null", f"grpo.env.rewards={rewards}", "grpo.max_num_steps=1")).metrics[-1]
    assert last["val/accuracy"] == last["val/accuracy/odd"] == 0.4
    assert "Held-out accuracy by odd: 0.400 before, 0.400 after" in capsys.readouterr().out


@pytest.mark.parametrize("algorithm", ["dpo", "rm"])
def test_a_tie_counts_as_a_half(stage, algorithm):
    assert train(stage(algorithm, f"{algorithm}.max_num_steps=1")).metrics[0]["val/accuracy"] == pytest.approx(0.5)


def test_a_timeout_never_beats_an_answer_and_is_marked_and_warned_of(toy, own, capsys):
    options = ["grpo.env.reward_timeout=0.3", "grpo.max_num_steps=1", "data.val_dataset_name=null"]
    shaping = ["grpo.shaping.overlong_buffer=3", "grpo.shaping.overlong_penalty=5"]
    result = train(toy(f"grpo.env.reward={own}:slow", *options, *shaping))
    rows = read_rows(result.log_dir / "rollouts/step_1.jsonl")
    timed_out, scored = ([row for row in rows if row.get("timed_out", False) == flag] for flag in (True, False))
    assert len(timed_out) == result.metrics[-1]["train/reward_timeouts"] == 12 * result.metrics[-1]["train/timed_out"]
    assert max(row["reward"] for row in timed_out) <= min(row["reward"] for row in scored) < 0
    assert all(
        late["advantage"] <= own["advantage"] for late in timed_out for own in scored if own["group"] == late["group"]
    )
    assert "THE REWARD OFTEN TIMES OUT" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("env", "answer"),
    [
        ("reward=math", {"a": 1}),
        ("reward=math", [1, None]),
        ("reward=math", "\\boxed{}"),
        ("name=math", {"a": 1}),
        ("reward=@:whole", "n/a"),
    ],
)
def test_an_answer_that_the_reward_cannot_take_is_named_before_a_model_loads(
    toy, tmp_path, own, monkeypatch, env, answer
):
    rows = [{"prompt": f"ask {n}", "answer": answer if n == 36 else str(n)} for n in range(40)]
    monkeypatch.setattr(Policy, "__init__", lambda *_: pytest.fail("a model was loaded"))
    with pytest.raises(UserError, match="line 37"):
        train(toy(f"data.dataset_name={write_rows(tmp_path / 'a.jsonl', rows)}", f"grpo.env.{env.replace('@', own)}"))
