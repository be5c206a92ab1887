"""NeMo RL's multiple-choice evaluations: their rows, their prompts and their rewards."""

import csv
from collections import Counter
from pathlib import Path

import pytest

from nemo_rl import load_config
from nemo_rl.cli import main
from nemo_rl.compat.nemo import rewards, rows
from nemo_rl.data.prompt_template import PromptTemplate
from tests.support.runs import read_rows, write_rows

RECIPE = """
eval: {metric: pass@k, k_value: 1, num_tests_per_prompt: 1}
generation: {backend: hf, model_name: m, max_new_tokens: 4, temperature: 0.0, vllm_cfg: {max_model_len: 256}}
data: {dataset_name: mmlu_ZH-CN, prompt_file: prompt.txt}
env: {math: {verifier_type: multilingual_multichoice, num_workers: 1}}
"""


@pytest.mark.parametrize(
    ("response", "english", "multilingual"),
    [
        ("A is wrong.\nAnswer: B", 1, 1),
        ("**Answer:** $\\boxed{B}$", 1, 1),
        ("Answer: B) Both A and C", 1, 1),
        ("Answer: B (Both A and C)", 1, 1),
        ("Answer: B. Both A and C", 1, 1),
        ("Answer: B\n\nThe answer is thus clear.", 1, 1),
        ("Answer: C\nOn second thought, no.\nAnswer: B", 1, 1),
        ("答案：B。", 0, 1),  # noqa: RUF001
        ("答え：Ｂです", 0, 1),  # noqa: RUF001
        ("정답: B입니다", 0, 1),
        ("الإجابة النهائية: ب", 0, 1),
        ("উত্তর: ব", 0, 1),
        ("\\boxed{B}", 0, 0),
        ("Answer:", 0, 0),
        ("Answer: C", 0, 0),
        ("Answer: Because of that, C", 0, 0),
        ("Answer: B or C", 0, 0),
        ("Answer: B) Both A and C or D", 0, 0),
        ("Answer: B\nAnswer: C", 0, 0),
        ("答案：B或C", 0, 0),  # noqa: RUF001
        ("Antwort: B oder C", 0, 0),
        ("উত্তর: বা", 0, 0),
    ],
)
def test_only_one_right_letter_is_paid(response, english, multilingual):
    assert rewards.choice_reward(response, "B", "Both A and C") == english
    assert rewards.multilingual_choice_reward(response, "B", "Both A and C") == multilingual


def test_gpqas_right_answer_may_be_any_letter_and_stays_there(tmp_path):
    wrong = {f"Incorrect Answer {number}": f"no {number}" for number in (1, 2, 3)}
    write_rows(tmp_path / "train.jsonl", [{"Question": f"q{i}", "Correct Answer": "yes", **wrong} for i in range(200)])
    questions = list(rows.gpqa_main(f"{tmp_path}:train"))
    assert questions == list(rows.gpqa_diamond(f"{tmp_path}:train"))
    assert all(f"\n{row['answer']}) yes" in row["prompt"] and row["prompt"].count(") no ") == 3 for row in questions)
    counts = Counter(row["answer"] for row in questions)
    assert min(counts[letter] for letter in "ABCD") > 30


def test_mmlu_pro_has_a_letter_for_each_option(tmp_path):
    row = {"question": "Which?", "options": list("0123456789"), "answer": "J", "answer_index": 9, "category": "math"}
    write_rows(tmp_path / "test.jsonl", [row])
    (question,) = rows.mmlu_pro(f"{tmp_path}:test")
    assert question["prompt"].endswith("\nH) 7\nI) 8\nJ) 9")
    assert (question["answer"], question["right_option"]) == ("J", "9")


def test_an_imported_mmlu_recipe_asks_as_nemo_rl_does(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("recipe.yaml").write_text(RECIPE)
    Path("prompt.txt").write_text("End with {Answer}: $X.\n")
    assert main(["import", "recipe.yaml", "data.prompt_file=null", "-o", "mmlu.yaml"]) == 2
    assert "shows the model no choices" in capsys.readouterr().err
    assert main(["import", "recipe.yaml", "-o", "mmlu.yaml"]) == 0
    config = load_config("eval", "mmlu.yaml")
    assert config.eval.dataset_name.endswith("/simple-evals/mmlu_ZH-CN.csv")
    assert PromptTemplate(config.data.prompt_template).fill("Question", str) == "End with {Answer}: $X.\n\n\nQuestion"

    with Path("mmlu.csv").open("w", newline="") as file:
        header = ["", "Question", "A", "B", "C", "D", "Answer", "Subject"]
        csv.writer(file).writerows([header, [0, "1 + 1?", "None", "2", "2.50", "N/A", "B", "sums"]])
    own = [f"policy.model_name={tiny_model()}", "eval.dataset_name=mmlu.csv", "logger.log_dir=run"]
    assert main(["eval", "--config", "mmlu.yaml", *own]) == 0
    (row,) = read_rows(Path("run/validation/step_0.jsonl"))
    assert row["prompt"] == "Question: 1 + 1?\nOptions:\nA) None\nB) 2\nC) 2.50\nD) N/A"
    assert (row["answer"], row["subject"], row["reward"]) == ("B", "sums", 0)
