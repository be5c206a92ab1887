"""Seeded properties of the `math` reward. Each test also checks that the unchanged answer is paid."""

import random
import string
from decimal import Decimal
from fractions import Fraction

import pytest

from nemo_rl.environments.math_reward import math_reward

FRAMES = [r"So we get $\boxed{%s}$.", "The answer is $%s$.", "#### %s", "<answer>%s</answer>", "That leaves %s."]
MAGNITUDES = ["", " hundred", " thousand", " million", " billion", " trillion", " dozen"]
WORDS = ["east", "listen", "cat", "on", "Evelyn", "triangle", "no solution", "converges", "Monday", "odd"]
TRIALS = 150


@pytest.fixture
def rng():
    return random.Random(0)


def _score(rng, stated, answer):
    return math_reward(rng.choice(FRAMES) % stated, answer)


def _decimal(rng):
    """A positive number of up to ten digits, from tiny to huge."""
    return Decimal(rng.randrange(1, 10 ** rng.randint(1, 10))).scaleb(rng.randint(-14, 8))


def _notations(number):
    mantissa, exponent = f"{number:e}".split("e")
    fraction = Fraction(number)
    return [
        f"{number:f}",
        f"{number:,f}",
        f"{number:,f}".replace(",", "{,}"),
        f"{number:e}",
        f"{number:E}",
        rf"{mantissa} \times 10^{{{int(exponent)}}}",
        rf"{mantissa}\cdot10^{{{int(exponent)}}}",
        f"{mantissa} \N{MULTIPLICATION SIGN} 10^{int(exponent)}",
        rf"\frac{{{fraction.numerator}}}{{{fraction.denominator}}}",
        rf"\dfrac{{{3 * fraction.numerator}}}{{{3 * fraction.denominator}}}",
        f"{fraction.numerator}/{fraction.denominator}",
        f"{number.scaleb(-3):f} thousand",
        rf"{number.scaleb(-6):f} \text{{ million}}",
    ]


def _signed_answer(rng):
    """An answer that begins with a value other than 0, so that a minus sign changes it."""
    a, b, c = rng.sample([2, 3, 5, 7, 11, 13, 47], 3)
    shapes = [
        rng.choice(_notations(_decimal(rng))),
        rng.choice(_notations(_decimal(rng))),
        rf"{a}\sqrt{{{b}}}",
        f"{a}x^{{{b}}} + {c}",
        rf"\frac{{{a}\pi}}{{{b}}}",
        rf"{a} \text{{ cm}}",
        f"{a} + {b}i",
        f"{a}:{b}",
    ]
    return rng.choice(shapes)


def _answer(rng):
    a, b = sorted(rng.sample(range(1, 13), 2))
    shapes = [f"({a}, {b})", f"[{a}, {b})", f"{a}:{b + 10}", f"2024-{a:02}-{b:02}", f"{b} R {a}", f"x > {a}"]
    return rng.choice([_signed_answer(rng), _signed_answer(rng), rng.choice(shapes)])


def test_a_number_in_another_notation_is_always_paid(rng):
    for _ in range(TRIALS):
        notations = _notations(_decimal(rng))
        sign = rng.choice(["", "-"])
        answer = sign + rng.choice(notations)
        for notation in notations:
            assert _score(rng, sign + notation, answer) == 1, (notation, answer)


def test_a_changed_digit_is_never_paid(rng):
    for _ in range(2 * TRIALS):
        answer = _answer(rng)
        place = rng.choice([index for index, character in enumerate(answer) if character.isdigit()])
        changed = answer[:place] + rng.choice("123456789".replace(answer[place], "")) + answer[place + 1 :]
        if "10^{0}" in answer or answer.endswith("10^0"):  # any base to the power 0 is 1
            continue
        assert _score(rng, answer, answer) == 1, answer
        assert _score(rng, changed, answer) == 0, (changed, answer)


def test_a_changed_sign_is_never_paid(rng):
    for _ in range(TRIALS):
        answer = _signed_answer(rng)
        assert _score(rng, answer, answer) == 1, answer
        assert _score(rng, f"-{answer}", answer) == 0, answer
        assert _score(rng, answer, f"-{answer}") == 0, answer


def test_a_changed_magnitude_word_is_never_paid(rng):
    for _ in range(TRIALS):
        number = rng.randint(1, 999)
        right, wrong = rng.sample(MAGNITUDES, 2)
        noun = rng.choice(["", " dollars", " people", " km"])
        assert _score(rng, f"{number}{right}{noun}", f"{number}{right}") == 1, (number, right, noun)
        assert _score(rng, f"{number}{wrong}{noun}", f"{number}{right}") == 0, (number, right, wrong, noun)


def test_a_changed_added_or_dropped_variable_is_never_paid(rng):
    shapes = ["{n}{v}", "{n}{v}^2", "{n}{v}y", "{v} + {n}", r"\frac{{{v}}}{{{n}}}", r"\sqrt{{{n}{v}}}", "{v} < {n}"]
    for _ in range(TRIALS):
        number = rng.randint(2, 99)
        right, wrong = rng.sample(string.ascii_letters, 2)
        shape = rng.choice(shapes)
        answer = shape.format(n=number, v=right)
        assert _score(rng, answer, answer) == 1, answer
        assert _score(rng, shape.format(n=number, v=wrong), answer) == 0, (wrong, answer)
        assert _score(rng, answer, number) == 0, answer
        assert _score(rng, number, answer) == 0, answer


def test_a_word_with_its_letters_in_another_order_is_never_paid(rng):
    for _ in range(TRIALS):
        word = rng.choice(WORDS)
        shuffled = "".join(rng.sample(word, len(word)))
        answer = rng.choice(["%s", r"\text{%s}"]) % word
        frame = rng.choice([r"\boxed{%s}", r"\boxed{\text{%s}}", "The answer is %s."])
        assert math_reward(frame % word.upper(), answer) == 1, (frame, answer)
        if shuffled.lower().replace(" ", "") != word.lower().replace(" ", ""):
            assert math_reward(frame % shuffled, answer) == 0, (shuffled, answer)
