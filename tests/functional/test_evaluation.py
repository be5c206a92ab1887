import asyncio

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from nemo_rl import UserError, evaluate, train
from nemo_rl.config.environment import RewardConfig
from nemo_rl.environments.math_reward import voting
from nemo_rl.environments.reward_pool import RewardPool
from nemo_rl.environments.text_match import bleu, matches, rouge
from nemo_rl.runtime.evaluation.statistics import confidence_interval, majority_vote, pass_at
from tests.support.runs import read_rows, write_rows


def test_the_interval_is_wilson_s_and_repeats_of_a_prompt_do_not_narrow_it():
    one_each = confidence_interval([1] * 8 + [0] * 2, 1)
    assert one_each == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert confidence_interval([0] * 10, 1) == pytest.approx((0, 0.2775), abs=1e-4)
    assert confidence_interval([1] * 8 + [0] * 2, 16) == one_each
    assert confidence_interval([0.75, 0.85] * 5, 20)[0] > 0.7


def test_pass_at_k_by_hand():
    assert [pass_at(k, [True, False, False, True, False]) for k in (1, 2, 4)] == pytest.approx([0.4, 0.7, 1])


def _votes(responses, timeout=10):
    with RewardPool(RewardConfig(num_workers=1, reward_timeout=timeout)) as pool:
        return asyncio.run(voting.votes(pool, responses))


def test_responses_vote_together_when_the_reward_finds_their_answers_equal():
    groups = [
        ["It is 1,000.", r"\boxed{10^3}", "The answer is $1 thousand"],
        ["#### 7", "so 3 + 4 = 7"],
        [r"\boxed{(x+1)^2}", "The answer is $x^2 + 2x + 1$."],
        [r"\boxed{5 \text{ cm}}", "The answer is 50 mm."],
        [r"\boxed{5 \text{ m}}"],
        [r"\boxed{\text{(C) } 40}", "Answer: C"],
        [r"\boxed{\text{east}}", "The answer is East."],
        [r"\boxed{\text{seat}}"],
    ]
    responses = [response for group in groups for response in group]
    expected = [responses.index(group[0]) for group in groups for _ in group]
    assert _votes([*responses, "", "The answer is not 7."]) == [*expected, None, None]


def test_an_answer_that_cannot_be_worked_out_in_time_does_not_stop_the_vote():
    endless = r"\boxed{\binom{1000000000}{500000000}}"
    assert _votes([endless, r"\boxed{0.5}", "1/2", endless], timeout=1) == [0, 1, 1, 0]


def test_tied_answers_share_the_vote_and_a_response_without_one_abstains():
    assert majority_vote([0, 0, 2, 2, 0, None], [True, True, False, False, True, False]) == 1
    assert majority_vote([0, 0, 2, 2], [True, True, False, False]) == 0.5
    assert majority_vote([None, None, 2], [False, False, True]) == 1
    assert majority_vote([None], [False]) == 0


def test_text_comparisons():
    assert matches(" Paris\n", ["Rome", "Paris"]) and matches("14", 14.0) and not matches("paris", "Paris")
    assert matches("The  Eiffel Tower!", "eiffel tower", normalize=True) and matches("A.", "a", normalize=True)
    assert not matches("-1.5", "15", normalize=True) and not matches("-15", "15", normalize=True)
    assert matches("it is 42.", 42, part=True) and not matches("it is 421", 42, part=True)
    assert not any(matches(text, 5, part=True) for text in ("0.5", "-5", "5,000", "5.1"))
    assert rouge("это так", "Это так")["rouge2"] == 1 and bleu(["今天天气很好"], ["今天天气很好"]) == pytest.approx(100)
    assert bleu(["a b c d", "e f g h"], [["x", "a b c d"], "e f g h"]) == pytest.approx(100)


def test_the_figures_follow_from_the_saved_answers(stage, tmp_path, capsys):
    code = "def digit(response):\n    return response[:1].isdigit()\n"
    code += "def size(response, unit):\n    return len(response) * unit\n"
    (tmp_path / "mine.py").write_text(code)
    sft = train(stage("sft", "sft.max_num_steps=20", "sft.learning_rate=5e-3"))
    other = write_rows(tmp_path / "other.jsonl", [{"prompt": f"say {i}?", "answer": "ok"} for i in range(7)])
    custom = f"{{length: {{type: '{tmp_path}/mine.py:size', metric_kwargs: {{unit: 2}}}}, has: {{type: contains}}}}"
    options = [f"policy.model_name={sft.checkpoint}", f"eval.dataset_name=[{tmp_path}/eval_val.jsonl,{other}]"]
    options += ["eval.num_tests_per_prompt=3", f"eval.env.reward={tmp_path}/mine.py:digit", "eval.env.num_workers=1"]
    options += ["eval.metrics=[accuracy,exact_match,bleu,rouge]", f"eval.custom_metrics={custom}"]
    figures = evaluate(stage("eval", *options, "generation.max_new_tokens=12"))

    assert read_rows(tmp_path / "eval/metrics.jsonl") == [{"step": 0} | figures]
    rows = read_rows(tmp_path / "eval/validation/step_0.jsonl")
    responses, answers = ([row[key] for row in rows] for key in ("response", "answer"))
    right = [response[:1].isdigit() for response in responses]
    assert (len(rows), figures["val/count"], figures["val/other/count"]) == (36, 12, 7)
    assert 0 < figures["val/accuracy_low"] < figures["val/accuracy"] < figures["val/accuracy_high"] <= 1
    expected = {
        "accuracy": sum(right) / 36,
        "other/accuracy": sum(right[15:]) / 21,
        "pass@1": sum(right) / 36,
        "pass@3": sum(any(right[i : i + 3]) for i in range(0, 36, 3)) / 12,
        "length": sum(map(len, responses)) / 18,
        "other/has": sum("ok" in response.replace(".", " ").split() for response in responses[15:]) / 21,
        "bleu": sacrebleu.corpus_bleu(responses, [answers]).score,
        "rougeL": sum(
            RougeScorer(["rougeL"]).score(a, r)["rougeL"].fmeasure for a, r in zip(answers, responses, strict=True)
        )
        / 36,
    }
    assert {key: figures[f"val/{key}"] for key in expected} == pytest.approx(expected)
    assert expected["rougeL"] > 0 and "val/majority@3" in figures and "val/pass@2" in figures
    assert rows[0]["metrics"]["length"] == 2 * len(responses[0])
    assert "95%" in capsys.readouterr().out


def test_a_checkpoint_and_its_export_get_the_run_s_own_validation_figure(toy, stage, tmp_path):
    result = train(toy("checkpoint.export_final=true", "grpo.learning_rate=1e-2"))
    options = [f"eval.dataset_name={tmp_path}/val.jsonl", f"eval.env.reward={tmp_path}/reward.py:reward"]
    for model in (result.log_dir, result.model):
        figures = evaluate(stage("eval", f"policy.model_name={model}", *options))
        assert figures["val/reward"] == result.metrics[-1]["val/reward"] != result.metrics[0]["val/reward"]
    assert len(list(tmp_path.glob("eval/replaced_*/validation/step_0.jsonl"))) == 1


def test_rows_are_drawn_from_the_test_split_by_the_seed(stage, tmp_path):
    def prompts(seed):
        options = ["eval.dataset_name=generated:arithmetic", "eval.metrics=[exact_match]", "eval.max_samples=3"]
        assert evaluate(stage("eval", *options, f"eval.seed={seed}"))["val/count"] == 3
        return [row["prompt"] for row in read_rows(tmp_path / "eval/validation/step_0.jsonl")]

    assert prompts(1) == prompts(1) != prompts(2)


def test_mistakes_are_named(stage, tmp_path):
    bare = write_rows(tmp_path / "bare.jsonl", [{"prompt": "a"}])
    for options, message in [
        ([f"eval.dataset_name={bare}", "eval.metrics=[bleu]"], "line 1 has no answer for bleu"),
        (["eval.pass_k=[2]"], "pass_k cannot exceed"),
        (["eval.metrics=[meteor]"], "eval.metrics"),
        (["eval.custom_metrics.accuracy.type=contains"], "no other metric has"),
        (["eval.dataset_name=null"], "eval.dataset_name: this key is required"),
    ]:
        with pytest.raises(UserError, match=message):
            evaluate(stage("eval", *options))
