import asyncio
import math
import re
import shutil
import tarfile
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from nemo_rl import UserError, compare, evaluate, main, train
from nemo_rl.config.environment import RewardConfig
from nemo_rl.environments.math_reward import voting
from nemo_rl.environments.reward_pool import RewardPool
from nemo_rl.environments.text_match import bleu, matches, rouge
from nemo_rl.runtime.evaluation.statistics import confidence_interval, majority_vote, pass_at, t_quantile
from tests.support.models import load_plain, plain_logprobs, tiny_tokenizer
from tests.support.runs import demonstrations, read_rows, write_rows


def test_the_interval_is_wilson_s_and_repeats_of_a_prompt_do_not_narrow_it():
    one_each = confidence_interval([1] * 8 + [0] * 2, 1)
    assert one_each == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert confidence_interval([0] * 10, 1) == pytest.approx((0, 0.2775), abs=1e-4)
    assert confidence_interval([0] * 5, 1)[0] == 0 and confidence_interval([1] * 7, 1)[1] == 1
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
        return [row["question"] for row in read_rows(tmp_path / "eval/validation/step_0.jsonl")]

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


def _plain_losses(folder, texts):
    """Each row's summed loss and its number of tokens, from transformers. A text is a context and its reply."""
    model, tokenizer = load_plain(folder), tiny_tokenizer()
    pairs = [[tokenizer.encode(part, add_special_tokens=False) for part in text] for text in texts]
    return np.array([[-plain_logprobs(model, *pair).sum(), len(pair[1])] for pair in pairs])


def _chat_texts(rows):
    return [(f"<bos><user>{row['prompt']}<eos><assistant>", f"{row['response']}<eos>") for row in rows]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 2e-3)])
def test_the_loss_and_the_perplexity_are_those_of_transformers(precision, tolerance, stage, tiny_model, tmp_path):
    chats = write_rows(tmp_path / "chats.jsonl", demonstrations(6))
    texts = write_rows(tmp_path / "texts.jsonl", [{"text": "a plain text"}, {"text": "12"}])
    options = [f"eval.dataset_name=[{chats},{texts}]", "eval.metrics=[loss]", f"policy.precision={precision}"]
    figures = evaluate(stage("eval", *options, "data.tokenization.max_length=64"))

    plain = [("<bos>", "a plain text<eos>"), ("<bos>", "12<eos>")]
    losses = _plain_losses(tiny_model(), [*_chat_texts(demonstrations(6)), *plain])
    for prefix, rows in {"val": losses, "val/chats": losses[:6], "val/texts": losses[6:]}.items():
        total, tokens = rows.sum(0)
        assert figures[f"{prefix}/loss"] == pytest.approx(total / tokens, rel=tolerance)
        assert figures[f"{prefix}/perplexity"] == pytest.approx(math.exp(figures[f"{prefix}/loss"]))
        assert (figures[f"{prefix}/loss_tokens"], figures[f"{prefix}/count"]) == (tokens, len(rows))
    log = (tmp_path / "eval/training.log").read_text()
    assert re.findall(r"(\S+) has no effect", log) == ["generation.max_new_tokens"]


def test_a_loss_needs_no_chat_template_and_no_engine(stage, tiny_model, tmp_path, capsys):
    base = shutil.copytree(tiny_model(), tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    (tmp_path / "engine.py").write_text(
        "class Engine:\n    def __init__(self, spec, slot):\n        raise SystemExit\n"
    )
    texts = write_rows(tmp_path / "texts.jsonl", [{"body": "12"}])
    options = [f"policy.model_name={base}", f"eval.dataset_name={texts}", "eval.metrics=[loss]", "data.text_key=body"]
    figures = evaluate(stage("eval", *options, f"generation.backend={tmp_path}/engine.py:Engine"))
    assert figures["val/loss_tokens"] == 3
    capsys.readouterr()
    assert main(["data", "eval", *options]) == 0 and "⟦12<eos>⟧" in capsys.readouterr().out
    assert main(["download", "eval", *options]) == 0 and main(["plan", "eval", *options]) == 0
    with pytest.raises(UserError, match="has no chat template"):
        evaluate(stage("eval", f"policy.model_name={base}", "eval.metrics=[exact_match]"))


def test_student_s_t_is_that_of_the_tables():
    expected = {1: 12.706205, 2: 4.302653, 5: 2.570582, 30: 2.042272, 1000: 1.962339, 10**7: 1.959964}
    assert {degrees: t_quantile(degrees) for degrees in expected} == pytest.approx(expected, rel=1e-6)


def test_two_runs_are_compared_prompt_by_prompt(stage, tiny_model, tmp_path, capsys):
    (tmp_path / "odd.py").write_text("def odd(response):\n    return len(response) % 2\n")
    rows = demonstrations(11)
    models = {"a": tiny_model(), "b": tiny_model(seed=1)}
    options = [f"eval.env={{reward: '{tmp_path}/odd.py:odd', num_workers: 1}}", "eval.metrics=[accuracy,loss,bleu]"]
    shares = {}
    for (name, model), order, size in zip(models.items(), (rows, rows[::-1]), (4, 2), strict=True):
        own = [f"eval.dataset_name={write_rows(tmp_path / 'rows.jsonl', order)}", f"eval.num_tests_per_prompt={size}"]
        evaluate(stage("eval", *options, *own, f"policy.model_name={model}", f"logger.log_dir={tmp_path}/{name}"))
        saved = read_rows(tmp_path / name / "validation/step_0.jsonl")
        shares[name] = np.array([fmean(s["reward"] for s in saved if s["prompt"] == row["prompt"]) for row in rows])
    differences = compare(tmp_path / "a", tmp_path / "b")

    t = 2.228139  # for 10 degrees of freedom
    gaps = shares["b"] - shares["a"]
    radius = t * gaps.std(ddof=1) / math.sqrt(11)
    assert differences["val/accuracy"].interval == pytest.approx((gaps.mean() - radius, gaps.mean() + radius))
    (first, tokens), (second, _) = (_plain_losses(model, _chat_texts(rows)).T for model in models.values())
    gap = (second - first).sum() / tokens.sum()
    radius = t * (second - first - gap * tokens).std(ddof=1) / math.sqrt(11) / tokens.mean()  # of a ratio's estimate
    assert differences["val/loss"].interval == pytest.approx((gap - radius, gap + radius), abs=1e-5)
    before = math.exp(first.sum() / tokens.sum())
    bounds = [before * math.exp(bound) - before for bound in (gap - radius, gap + radius)]
    assert differences["val/perplexity"].interval == pytest.approx(bounds, abs=1e-3)
    assert differences["val/bleu"].interval is None and "val/pass@4" not in differences
    assert compare(tmp_path / "a", tmp_path / "a")["val/accuracy"][2:] == (0, None, 11, "no row differs")

    capsys.readouterr()
    assert main(["compare", f"{tmp_path}/a", f"{tmp_path}/b"]) == 0
    assert re.search(rf"(?m)^accuracy .* {re.escape(f'{gaps.mean():+.4g}')} +11  \S+ to ", capsys.readouterr().out)

    write_rows(tmp_path / "rows.jsonl", demonstrations(11, start=1))
    evaluate(stage("eval", f"eval.dataset_name={tmp_path}/rows.jsonl", "eval.metrics=[loss]"))
    for other, message in [(tmp_path / "eval", "other rows .* share 10"), (tmp_path, "not the folder of an eval")]:
        with pytest.raises(UserError, match=message):
            compare(tmp_path / "a", other)


def test_an_evaluation_of_the_first_format_still_opens(tmp_path):
    """The first release wrote this folder, for two rows with a `question` and an `answer`."""
    with tarfile.open(Path(__file__).parents[1] / "released/eval/format_1.tar.gz") as tar:
        tar.extractall(tmp_path, filter="data")
    (tmp_path / "eval").rename(tmp_path / "old")
    (row, *_) = read_rows(tmp_path / "old/validation/step_0.jsonl")
    assert main(["report", f"{tmp_path}/old"]) == 0
    assert row["prompt"].replace("<", "\\u003c") in (tmp_path / "old/report.html").read_text()
    with pytest.raises(UserError, match="earlier release"):
        compare(tmp_path / "old", tmp_path / "old")
