"""Held-out rows share no conversation with training rows."""

import json

import pytest

from nemo_rl.config.data import DataConfig
from nemo_rl.data.loading import Loader
from nemo_rl.data.parsing import RowParser
from nemo_rl.errors import UserError


def exchanges(*names):
    return [
        {"role": role, "content": f"{letter}{name}"}
        for name in names
        for role, letter in (("user", "Q"), ("assistant", "A"))
    ]


def turn_by_turn(opening=(), conversations=20):
    return [
        {"id": number, "messages": [*opening, *exchanges(*(f"{number}.{turn}" for turn in range(length)))]}
        for number in range(conversations)
        for length in (1, 2, 3)
    ]


@pytest.fixture
def split(tmp_path):
    def write(name, rows):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / name)

    def split(rows, shape=RowParser.demonstration, validation=None, seed=0):
        options = {"val_dataset_name": write("b.jsonl", validation)} if validation else {"val_fraction": 0.2}
        parts = Loader(DataConfig(dataset_name=write("a.jsonl", rows), **options), seed, shape).load()
        return [[record.row["id"] for record in part.table] for part in parts]

    return split


@pytest.mark.parametrize("shape", [RowParser.demonstration, RowParser.task])
@pytest.mark.parametrize("opening", [[], [{"role": "system", "content": "Be brief."}], exchanges("shot 1", "shot 2")])
def test_a_conversation_saved_turn_by_turn_stays_together(split, opening, shape, caplog):
    train, held = split(turn_by_turn(opening), shape)
    assert (len(train), len(held)) == (48, 12)
    assert not set(train) & set(held)
    assert not caplog.messages


def test_a_greeting_that_is_a_row_of_its_own_ties_nothing_together_and_is_trained(split):
    rows = [{"id": "greeting", "messages": exchanges("hi")}] * 20 + turn_by_turn(exchanges("hi"))
    for seed in range(8):
        train, held = split(rows, seed=seed)
        assert (len(held), train.count("greeting")) == (18, 20)
        assert not set(train) & set(held)


def test_pairs_cut_from_the_branches_of_one_conversation_stay_together(split):
    rows = [
        {"id": number, "prompt": exchanges(number, f"{number} {branch}")[:-1], "chosen": "x", "rejected": "y"}
        for number in range(20)
        for branch in range(3)
    ]
    train, held = split(rows, RowParser.pair)
    assert len(held) == 12
    assert not set(train) & set(held)


@pytest.mark.parametrize("turns", [1, 2])
def test_separate_conversations_are_held_out_as_in_earlier_releases(split, turns):
    system = {"role": "system", "content": "Be brief."}
    rows = [{"id": n, "messages": [system, *exchanges(*[n] * turns)]} for n in range(20)]
    assert split(rows)[1] == {1: [6, 12, 13, 16], 2: [3, 8, 11, 12]}[turns]


def test_one_conversation_cannot_be_split(split):
    with pytest.raises(UserError, match=r"leaves none to train on.*same conversation"):
        split(turn_by_turn(conversations=1))


def test_a_validation_file_that_shares_conversations_is_reported(split, caplog):
    rows = turn_by_turn(exchanges("hi"))
    greeting = {"id": "greeting", "messages": exchanges("hi")}
    split([greeting, *rows[:30]], validation=rows[30:])
    assert not caplog.messages
    split([rows[1], *rows[3:30]], validation=[rows[0], rows[2], *rows[30:]])
    (warning,) = caplog.messages
    assert "2 of 32 validation rows share a conversation with training rows" in warning


@pytest.mark.parametrize("shape", [RowParser.demonstration, RowParser.task])
def test_rows_with_only_the_last_turns_of_a_conversation_stay_together(split, shape):
    system = {"role": "system", "content": "Be brief."}
    rows = [
        {"id": number, "messages": [system, *exchanges(f"{number}.{turn}", f"{number}.{turn + 1}")]}
        for number in range(20)
        for turn in range(5)
    ]
    train, held = split(rows, shape)
    assert (len(train), len(held)) == (80, 20)
    assert not set(train) & set(held)


def test_a_common_later_turn_or_a_chain_of_examples_joins_no_rows(split):
    thanked = [{"id": number, "messages": exchanges(number, "thanks")} for number in range(9)]
    opened = [{"id": 9, "messages": exchanges("thanks", "more")}]
    chained = [{"id": number, "messages": exchanges(number, number + 1)} for number in range(10)]
    for rows in (thanked + opened, chained):
        assert [len(part) for part in split(rows)] == [8, 2]


def test_each_source_has_its_own_fraction_beside_named_validation_rows(tmp_path):
    def write(name, prompts):
        rows = [{"prompt": prompt, "answer": "1"} for prompt in prompts]
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / f"{name}.jsonl")

    def load(names, **options):
        parts = Loader(DataConfig(dataset_name=names, **options), 0, RowParser.task).load()
        return [[task.row["prompt"] for task in part.table] for part in parts]

    first = write("a", [f"a{number}" for number in range(20)])
    kept, held = load(first, val_fraction=0.2)
    others = ["b0", "b1", held[0]]  # so one held-out prompt is trained on after all
    sources = [first, write("b", others)]
    named = write("c", ["c0", "b1", "c1"])
    assert len(held) == 4
    assert load(sources, val_fraction=[0.2, 0]) == [kept + others, held[1:]]
    assert load(sources, val_fraction=[0.2, 0], val_dataset_name=named) == [kept + others, [*held[1:], "c0", "c1"]]
    assert load(first, val_fraction=0.2, val_dataset_name=named) == [kept, [*held, "c0", "b1", "c1"]]
    drawn = load(first, val_fraction=0.2, val_dataset_name=named, val_max_samples=6)[1]
    assert len(drawn) == 6 and set(drawn) < {*held, "c0", "b1", "c1"}
    for fractions, message in [([0.2], "each of the 2 sources"), ([0, 0], "holds out no row")]:
        with pytest.raises(ValueError, match=message):
            load(sources, val_fraction=fractions)
