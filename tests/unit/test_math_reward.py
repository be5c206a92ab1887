import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemo_rl.environments.math_reward import math_reward
from nemo_rl.environments.math_reward.voting import stated_answer

RIGHT = {
    "42": [
        "#### 42.",
        "#### 42.0",
        "#### $42",
        "**42**",
        "42",
        "A: 42",
        "6 * 7 = <<6*7=42>>42\n#### 42\nThat took 2 steps.",
        "#### Step 1\nTake 6 sevens.\n#### Step 2\nThat makes 42.",
        "The answer is 42, since 6 * 7 is what 1 gets.",
        "**Final Answer:**\n\\[\n42\n\\]",
        "The answer is: **$42**.",
        "Is it 41? <answer>42</answer>",
        "In 3 days she earns $42 a day. I hope that helps!",
        "It weighs 42kg.",
        "So the total is 42!",
        "x = 42",
        "Total:42<|im_end|>",
        r"\boxed{41} No: \boxed{42}",
        r"\boxed{42} is the sum of 40 and 2.",
        r"$\boxed 42$",
        r"\boxed{\$42.00}",
        r"\boxed{42 \text{ cm}^2}",
        r"\boxed{42\text{ m}}",
        r"\boxed{42^\circ}",
        r"\boxed{42\%}",
        r"\boxed{\frac{84}{2}}",
        r"\boxed{\textbf{(42)}}",
        "The answer is found by multiplying 6 by 7.\n6 * 7 = 42",
    ],
    "57": ["28 + 29 = 57", "The answer is 57.", "The sum of 28 and 29 is 57.", "The answer is 28 + 29 = 57"],
    "1000": ["1,000", r"\boxed{1{,}000}", r"\boxed{1,\!000}", r"\boxed{1\,000}", r"\boxed{10^3}", "It costs $1,000."],
    "1,000": ["1000"],
    "18 dollars": ["So she makes 18.", r"\boxed{18}"],
    r"50\%": ["50%", "0.5", "50"],
    "13": [r"\text{13}", r"\boxed{\text{13}}"],
    "-3": ["It is -3.", "2 - 5 = \N{MINUS SIGN}3", "#### -$3", r"\boxed{- 3}"],
    "025": [r"\boxed{25}"],
    27.0: ["27"],
    0: ["5 - 5 = 0"],
    1e-7: ["0.0000001", r"\boxed{10^{-7}}"],
    0.1 + 0.2: ["0.3"],
    "0.5": ["1/2", r"\boxed{\dfrac12}", "50%", r"So it is $\frac{1}{2}$ of the cake.", ".5"],
    "3 + 4 = <<3+4=7>>7 eggs\nTwice that is 14.\n#### 14": ["14"],
    r"So we get $\boxed{\frac{1}{3}}$.": ["0.333333", "The answer is 1/3."],
    r"\frac{1}{2^{98}}": [r"\boxed{2^{-98}}"],
    r"2\sqrt{2}": [r"\boxed{\sqrt{8}}", r"The side is $\sqrt{8}$ units long."],
    "x^2 + 2x + 1": [r"\boxed{(x+1)^2}", "The answer is $(x+1)^2$."],
    r"\{1, 2\}": [r"\boxed{2, 1}", r"\boxed{1 \text{ or } 2}"],
    r"(1, \infty)": [r"\boxed{\left(1,\infty\right)}"],
    r"\begin{pmatrix}1\\(2)\end{pmatrix}": [r"\boxed{\begin{pmatrix} 1 \\ 2 \end{pmatrix}}"],
    r"\text{Evelyn}": [r"\boxed{Evelyn}", "The answer is evelyn."],
    "B": [r"\boxed{\text{(B)}}", "Answer: B"],
}
WRONG = {
    "7": [
        "",
        "I do not know.",
        r"\boxed{}",
        r"\boxed{\pm 7}",
        r"\pm 7",
        "±7",
        "-7",
        "17",
        "0.7",
        "7.0000001",
        "1/7",
        r"\boxed{7} No: \boxed{8}",
        r"\boxed{7}, \boxed{8}",
        r"\boxed{7} No: \boxed{8",
        r"\boxed{7} No: \boxed{\frac{}}",
        r"\boxed{8}, which is not 7",
        r"\boxed{7, 8}",
        r"\boxed{8,7}",
        r"\boxed{3 4}",
        r"\boxed{7 \text{ or } 8}",
        r"\boxed{7 \text{ or 8}}",
        r"\boxed{7 \text{ maybe } 8}",
        r"\boxed{x = 8, x = 7}",
        r"\boxed{7\pi}",
        r"\boxed{7x}",
        r"\boxed{7 i}",
        r"\boxed{7!}",
        r"\boxed{x > 7}",
        r"\boxed{\sqrt{7}}",
        "#### 7\n#### 8",
        "#### 7 8 9",
        "The answer is 7 apples or 8 apples.",
        "It is 5, 6 and 7.",
        "1 2 3 4 5 6 7",
        "3 + 4",
        "What is 14 / 2?",
        r"\boxed{1 \times 7}",
        "7 + 1 = 8",
        "7 + 1 =",
        "9" * 5000,
        "7 " * 20_000,
    ],
    "12": ["1,2", "1 2"],
    "50%": ["0.5%"],
    10**20: [str(10**20 + 1)],
    1e-7: ["0.0000002", "0", r"\boxed{2 \times 10^{-7}}"],
    0: [r"\boxed{2^{-99}}"],
    r"\frac{1}{2^{98}}": [r"\boxed{\frac{1}{2^{99}}}", r"\boxed{0}"],
    r"\frac{1}{2^{2000}}": [r"\boxed{\frac{1}{2^{2001}}}"],
    r"\sqrt{2}": [r"\boxed{\sqrt{2}, \sqrt{3}}", r"\boxed{\pm\sqrt{2}}", r"\boxed{\sqrt{2} \text{ or } 3}", ""],
    "(1, 2)": [r"\boxed{(2, 1)}"],
    "3 + 4 = 7\n#### 14": ["7"],
    "B": [r"\boxed{A}", r"\boxed{A, B}"],
}


def _cases(table):
    return [pytest.param(text, answer, id=f"{text[:40]}|{answer}") for answer in table for text in table[answer]]


def _rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(("response", "answer"), _cases(RIGHT))
def test_a_right_answer_scores_1(response, answer):
    assert math_reward(response, answer) == 1


@pytest.mark.parametrize(("response", "answer"), _cases(WRONG))
def test_a_wrong_answer_scores_0(response, answer):
    assert math_reward(response, answer) == 0


@pytest.mark.parametrize("template", ["{}", "The answer is {}.", "#### {}", r"\boxed{{{}}}"])
@pytest.mark.parametrize("separator", [" ", ", ", "\n", " or ", " maybe ", ". ", " = "])
def test_a_list_of_guesses_matches_at_most_one_answer(template, separator):
    response = template.format(separator.join(map(str, range(20))))
    assert sum(math_reward(response, answer) for answer in range(20)) <= 1


@pytest.mark.parametrize("answer", ["", float("nan"), None, [], ["1", ""], {"value": 1}])
def test_an_unusable_answer_is_refused(answer):
    with pytest.raises(ValueError, match="must be text or a number"):
        math_reward("1", answer)


@pytest.mark.parametrize(
    "answer", [r"So it is \boxed{}.", r"\boxed{1", r"\boxed{" + "1" * 1001 + "}", "**", ["$$", "`"]]
)
def test_an_answer_that_no_response_can_give_is_refused(answer):
    with pytest.raises(ValueError, match="no response can give the answer"):
        math_reward("1", answer)


@pytest.mark.parametrize("ending", [r"So it is \boxed{7}.", "#### 7", "It goes in \\boxed{}.\n#### 7"])
def test_a_long_worked_solution_gives_its_final_answer(ending):
    answer = "First we add 1 and 2.\n" * 1000 + ending
    assert math_reward("7", answer) == 1
    assert math_reward("2", answer) == 0


def test_one_readable_answer_in_a_list_is_enough():
    assert math_reward("7", [r"\boxed{}", "7"]) == 1


@pytest.mark.parametrize("frame", ["%s", "The answer is %s", r"\boxed{%s}", "<answer>%s</answer>"])
@pytest.mark.parametrize("sentences", [2, 1000])
def test_free_text_is_paid_when_it_is_repeated_exactly(frame, sentences):
    answer = "The series converges. " * sentences + "Its sum is small."
    assert math_reward(frame % answer, answer) == 1
    assert math_reward(frame % answer.replace("small", "large"), answer) == 0


def test_a_response_abstains_from_a_vote_if_its_answer_has_no_reading():
    assert stated_answer(r"\boxed{\text{\text{\text{}}}}") == ""


@pytest.mark.parametrize("response", ["6", r"\boxed{\frac{1}{2}}"])
def test_any_of_a_list_of_answers_is_paid(response):
    assert math_reward(response, ["$6$", 0.5]) == 1
    assert math_reward(response, ["$7$", 0.6]) == 0


@pytest.mark.parametrize("formula", ["9^{9^{9^9}}", "(10^{9})!", "{" * 400 + "2" + "}" * 400, "1+" * 600 + "1"])
def test_a_formula_past_the_limits_scores_0(formula):
    assert math_reward(rf"\boxed{{{formula}}}", r"\sqrt{4}") == 0


def test_it_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(math_reward, r"\boxed{\sqrt{4}}", "2").result() == 1


def test_it_agrees_with_the_labels_of_gsm8k(public_data):
    agreed = [
        math_reward(sample["solution"], row["ground_truth"]) == sample["is_correct"]
        for row in _rows(public_data / "gsm8k/model_solutions.jsonl")
        for sample in row.values()
        if isinstance(sample, dict)
    ]
    print(f"agrees with {sum(agreed)} of {len(agreed)} labels")
    assert len(agreed) == 1200
    assert all(agreed)


@pytest.mark.parametrize(("name", "key"), [("aime24", "answer"), ("amc23", "answer"), ("mawps_singleop", "target")])
def test_public_answers_match_themselves_and_not_their_successors(public_data, name, key):
    for answer in (row[key] for row in _rows(public_data / f"math/{name}.jsonl")):
        assert math_reward(rf"\boxed{{{answer}}}", answer) == 1
        assert math_reward(f"So there are {float(answer):.12g} of them.", answer) == 1
        assert math_reward(rf"\boxed{{{float(answer) + 1}}}", answer) == 0
