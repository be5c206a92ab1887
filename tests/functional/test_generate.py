"""`nemo-rl generate`, and training on the rows that it and `eval` write."""

import datetime
import decimal
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pyarrow
import pyarrow.parquet
import pytest
import torch

from nemo_rl import UserError, compare, evaluate, generate, load_config, main, train
from nemo_rl.cpu_kernels import vllm_settings
from nemo_rl.runtime.plan.model import plan_model
from nemo_rl.runtime.plan.planning import make_objective
from nemo_rl.runtime.supervised.launch import prepare_examples
from tests.support.hub import logged_in_hub
from tests.support.models import EOS, load_plain, tiny_tokenizer
from tests.support.runs import read_rows, say, write_rows

PROMPTS = [{"id": number, "question": f"say {7**number}?"} for number in range(5)]
COUNTING_ENGINE = """
import os
import nemo_rl

class Engine(nemo_rl.BuiltinEngine):
    def add(self, request):
        os.write(1, b"a request\\n")
        super().add(request)
"""
DYING_ENGINE = """
import os
import nemo_rl

class Engine(nemo_rl.BuiltinEngine):
    requests = 0

    def add(self, request):
        self.requests += 1
        if self.requests == 8 and not os.path.exists("{marker}"):
            open("{marker}", "w").close()
            os._exit(1)
        super().add(request)
"""


@pytest.fixture
def keys(tiny_model):
    model = [f"policy.model_name={tiny_model()}", "policy.precision=fp32", "cluster.gpus_per_node=0"]
    return lambda data, *more: [*model, f"data.dataset_name={data}", "generation.max_new_tokens=5", *more]


def rows_of(overrides):
    return list(generate(load_config("generate", None, overrides)))


def trained(config):
    """The context and the trained text of each row of an SFT run."""
    model = plan_model(config)
    examples, _, _ = prepare_examples(config, model, make_objective(config))
    texts = []
    for (sequence,) in examples.sequences:
        parts = ([t for t, mark in zip(*sequence[1:], strict=True) if mark == wanted] for wanted in (0, 1))
        texts.append(tuple(map(model.template.decode, parts)))
    return texts


def test_standard_output_has_a_line_for_each_response_and_nothing_else(keys, tiny_model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = write_rows(tmp_path / "prompts.jsonl", [*PROMPTS, {"question": " "}, {"question": "a" * 200}])
    assert main(["generate", *keys(file, "name=unused", "eval.metrics=[bleu]")]) == 0
    out, err = capsys.readouterr()

    tokenizer = tiny_tokenizer()
    expected = []
    for row in PROMPTS:
        prompt = tokenizer.apply_chat_template([say("user", row["question"])], add_generation_prompt=True)["input_ids"]
        new = load_plain(tiny_model()).generate(torch.tensor([prompt]), max_new_tokens=5)[0, len(prompt) :].tolist()
        response = tokenizer.decode([token for token in new if token != EOS])
        expected.append(row | {"response": response, "stop_reason": "stop" if EOS in new else "length"})
    assert [json.loads(line) for line in out.splitlines()] == expected
    for words in ("the prompt is empty", "line 7", "name has no effect", "eval.metrics has no effect", "Responses: 5"):
        assert words in err
    assert list(tmp_path.iterdir()) == [file]


def test_it_samples_and_scores_as_eval_does(keys, tmp_path):
    (tmp_path / "size.py").write_text("def size(response):\n    return len(response)\n")
    file = write_rows(tmp_path / "prompts.jsonl", PROMPTS)
    options = keys(
        file, "eval.num_tests_per_prompt=3", f"eval.env={{reward: '{tmp_path}/size.py:size', num_workers: 1}}"
    )
    rows = rows_of([*options, "generation.max_num_seqs=1"])
    evaluate(load_config("eval", None, [*options, f"logger.log_dir={tmp_path}/eval"]))
    saved = read_rows(tmp_path / "eval/validation/step_0.jsonl")
    assert rows == [{key: row[key] for key in rows[0]} for row in saved]
    assert [row["id"] for row in rows] == sorted(list(range(5)) * 3) and len({row["response"] for row in rows}) > 10
    assert all(row["reward"] == len(row["response"]) for row in rows)


MEETING_REWARD = """
import pathlib, time

def reward(responses):
    if len(responses) > 2:  # or else it is the trial call
        folder = pathlib.Path(__file__).with_name("calls")
        (folder / str(time.monotonic_ns())).touch()
        while len(list(folder.iterdir())) < 2:
            time.sleep(0.01)
    return [len(responses)] * len(responses)
"""


def test_a_batch_reward_gets_whole_batches_and_the_next_is_sampled_meanwhile(keys, tmp_path):
    """Each call returns only once a second has begun. One that waits in vain times out, and scores 0."""
    (tmp_path / "calls").mkdir()
    (tmp_path / "meet.py").write_text(MEETING_REWARD)
    file = write_rows(tmp_path / "prompts.jsonl", [{"prompt": str(number)} for number in range(20)])
    reward = f"eval.env={{reward: '{tmp_path}/meet.py:reward', reward_scope: batch, num_workers: 2, reward_timeout: 2}}"
    engine = "generation={max_new_tokens: 1, max_num_seqs: 2, max_requests_in_flight: 2}"
    rows = rows_of(keys(file, reward, engine, "eval.num_tests_per_prompt=4"))
    assert [row["reward"] for row in rows] == [64] * 64 + [16] * 16


def test_a_reward_model_takes_turns_with_the_engine(keys, stage, tmp_path):
    reward = f"eval.env.reward=model:{train(stage('rm', 'rm.max_num_steps=1')).log_dir}"
    options = keys(write_rows(tmp_path / "prompts.jsonl", PROMPTS), reward)
    rows = rows_of([*options, "generation={max_num_seqs: 1, max_requests_in_flight: 1}"])  # four rows at a time
    evaluate(load_config("eval", None, [*options, f"logger.log_dir={tmp_path}/eval"]))
    expected = [row["reward"] for row in read_rows(tmp_path / "eval/validation/step_0.jsonl")]
    assert [row["reward"] for row in rows] == pytest.approx(expected, abs=1e-5) and len(set(expected)) == 5


@pytest.mark.slow
def test_no_row_is_lost_or_repeated_when_an_engine_dies(keys, tmp_path):
    (tmp_path / "engine.py").write_text(DYING_ENGINE.format(marker=tmp_path / "has_died"))
    options = keys(write_rows(tmp_path / "prompts.jsonl", [{"prompt": str(number)} for number in range(40)]))
    engines = [
        f"generation.backend={tmp_path}/engine.py:Engine",
        "generation.max_num_seqs=1",
        "cluster.workers_per_node=2",
    ]
    assert rows_of([*options, *engines]) == rows_of(options) and (tmp_path / "has_died").exists()


def test_a_closed_pipe_ends_it_long_before_the_last_prompt(keys, tmp_path):
    (tmp_path / "engine.py").write_text(COUNTING_ENGINE)
    file = write_rows(tmp_path / "prompts.jsonl", [{"prompt": str(number)} for number in range(5000)])
    options = keys(file, f"generation.backend={tmp_path}/engine.py:Engine", "generation.max_num_seqs=2")
    command = [Path(sys.executable).with_name("nemo-rl"), "generate", *options]
    with (tmp_path / "err").open("w") as err, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=err) as process:
        first = [json.loads(process.stdout.readline()) for _ in range(3)]
        process.stdout.close()
    err = (tmp_path / "err").read_text()
    assert process.returncode == 0 and "Error" not in err, err
    assert [row["prompt"] for row in first] == ["0", "1", "2"]
    assert 3 <= err.count("a request") < 2000  # a pipe holds about a thousand of these rows


CHAT = [say("user", "a?"), say("assistant", "b"), say("user", "c?")]
ASKED = "<bos><user>c?<eos><assistant>"
CHATTED = "<bos><user>a?<eos><assistant>b<eos><user>c?<eos><assistant>"
SHAPES = [
    ({"question": "c?", "answer": "old", "group": "mine", "media": 3}, ASKED),
    ({"instruction": "c?", "output": "old", "label": 1}, ASKED),
    ({"prompt": "c?", "response": "old", "row_response": "older", "reward": 5}, ASKED),
    ({"prompt": "c?", "completion": "old", "label": False}, ASKED),
    ({"messages": CHAT}, CHATTED),
    ({"messages": [*CHAT, say("assistant", "old")]}, CHATTED),
    ({"prompt": "c?", "messages": [say("user", "other"), say("assistant", "old")]}, ASKED),
    ({"instruction": "c?", "article": "old"}, ASKED),
    ({"prompt": "c?", "history": [["a?", "b"]]}, CHATTED),
]


@pytest.mark.parametrize("command", ["generate", "eval"])
def test_sft_learns_the_response_behind_the_prompt_that_it_had(command, keys, stage, tmp_path):
    own = [row for row, _ in SHAPES]
    options = keys(write_rows(tmp_path / "prompts.jsonl", own), "generation.min_new_tokens=5")
    if command == "generate":
        file = write_rows(tmp_path / "responses.jsonl", rows_of(options))
    else:
        (tmp_path / "one.py").write_text("def one(response):\n    return 1\n")
        scored = f"eval.env={{reward: '{tmp_path}/one.py:one', num_workers: 1}}"
        evaluate(load_config("eval", None, [*options, scored, f"logger.log_dir={tmp_path}/eval"]))
        file = tmp_path / "eval/validation/step_0.jsonl"
        assert ASKED.replace("<", "\\u003c") in (tmp_path / "eval/report.html").read_text()
    rows = read_rows(file)

    renamed = {"response": "row_row_response", "reward": "row_reward", "label": "row_label"}
    if command == "eval":
        renamed |= {"group": "row_group", "media": "row_media"}
    assert not any("label" in row for row in rows)
    for before, after in zip(own, rows, strict=True):
        assert {name: after[renamed.get(name, name)] for name in before} == before
    assert [index for index, row in enumerate(rows) if "sampled_chat" in row] == [5, 6, 7]
    config = stage("sft", f"data.dataset_name={file}")
    expected = [(prompt, f"{row['response']}<eos>") for (_, prompt), row in zip(SHAPES, rows, strict=True)]
    assert trained(config) == expected

    write_rows(file, [rows[5] | {"response": "edited"}, rows[6] | {"response": ""}, rows[7] | {"label": False}])
    assert trained(config) == [(CHATTED, "edited<eos>")]


def test_the_options_of_the_prompt_need_not_be_repeated_and_may_be(keys, stage, tmp_path):
    file = write_rows(tmp_path / "prompts.jsonl", [{"ask": "c?", "answer": "old"}])
    options = ["data.prompt_key=ask", "data.prompt_template=so {prompt}", "data.system_prompt=hi"]
    (row,) = rows_of(keys(file, *options))
    write_rows(file, [row])
    expected = [("<bos><system>hi<eos><user>so c?<eos><assistant>", f"{row['response']}<eos>")]
    for repeated in ([], options):
        assert trained(stage("sft", f"data.dataset_name={file}", "data.val_dataset_name=null", *repeated)) == expected


def test_columns_that_the_model_did_not_see_are_not_trained_on(keys, stage, tmp_path):
    hidden = {"context": "a", "system": "b", "tools": [{"name": "c"}]}
    file = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "c?"} | hidden])
    (row,) = rows_of(keys(file, "data.ignore_columns=[context,system,tools]"))
    assert trained(stage("sft", f"data.dataset_name={write_rows(file, [row])}")) == [(ASKED, f"{row['response']}<eos>")]


def test_any_cell_becomes_strict_json(keys, tmp_path):
    cells = {
        "prompt": "c?",
        "day": datetime.date(2024, 2, 29),
        "at": datetime.datetime(2024, 2, 29, 12, 30),
        "scores": [float("nan"), float("inf"), 0.5],
        "price": decimal.Decimal("1.10"),
        "blob": b"\xff\x00",
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([cells]), tmp_path / "prompts.parquet")
    (tmp_path / "prompts.csv").write_text("prompt,zip,note\nc?,007,\n")
    parquet, csv = rows_of(keys(f"[{tmp_path}/prompts.parquet,{tmp_path}/prompts.csv]"))
    json.dumps([parquet, csv], allow_nan=False)
    assert [parquet[name] for name in cells] == [
        *("c?", "2024-02-29", "2024-02-29T12:30:00", [None, None, 0.5], "1.10"),
        "data:application/octet-stream;base64,/wA=",
    ]
    assert csv["zip"] == "007" and not csv["note"]


def test_it_answers_the_training_rows_and_not_the_held_out_ones(keys, tmp_path):
    (tmp_path / "set").mkdir()
    write_rows(tmp_path / "set/train.jsonl", PROMPTS[:3])
    write_rows(tmp_path / "set/test.jsonl", PROMPTS[3:])
    assert [row["id"] for row in rows_of(keys(tmp_path / "set"))] == [0, 1, 2]
    assert [row["id"] for row in rows_of(keys(tmp_path / "set", "eval.dataset_key=test"))] == [3, 4]
    assert len(rows_of(keys(tmp_path / "set", "data.val_fraction=0.34"))) == 2


def test_mistakes_are_named(keys, stage, tmp_path, capsys):
    assert main(["generate", "policy.model_name=m"]) == 2
    assert capsys.readouterr() == ("", "error: data.dataset_name: this key is required\n")
    with pytest.raises(UserError, match="load it for generate"):
        generate(stage("sft"))
    with pytest.raises(UserError, match=r"pass it to nemo_rl\.generate"):
        evaluate(load_config("generate", None, keys("rows.jsonl")))


@pytest.mark.vision
def test_images_come_along(keys, stage, tiny_vlm, tmp_path):
    from tests.support.vision import picture

    (tmp_path / "in").mkdir()
    picture(0).save(tmp_path / "in/0.png")
    shown = say("user", [{"type": "text", "text": "a"}, {"type": "image", "image": "0.png"}])
    file = write_rows(
        tmp_path / "in/prompts.jsonl",
        [
            {"prompt": "a<image>", "image": "0.png"},
            {"messages": [say("user", "a<image>"), say("assistant", "old")], "images": ["0.png"]},
            {"messages": [shown, say("assistant", "old")]},
        ],
    )
    stored = {"prompt": "a<image>", "image": {"bytes": (tmp_path / "in/0.png").read_bytes()}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([stored]), tmp_path / "in/more.parquet")
    model = f"policy.model_name={tiny_vlm('idefics3')}"
    rows = rows_of(keys(f"[{file},{tmp_path}/in/more.parquet]", model))
    assert rows[0]["image"] == rows[1]["images"][0] == str(tmp_path / "in/0.png")
    assert rows[1]["sampled_chat"] == [say("user", "a<image>")]

    write_rows(tmp_path / "responses.jsonl", [row | {"response": "new"} for row in rows])
    config = stage("sft", model, f"data.dataset_name={tmp_path}/responses.jsonl")
    examples, _, _ = prepare_examples(config, plan_model(config), make_objective(config))
    first, *others = examples.sequences
    assert others == [first] * 3 and min(first[0].tokens) < 0 and "new" in trained(config)[0][1]


@pytest.mark.slow
@pytest.mark.vllm
def test_vllm_s_own_messages_stay_out_of_the_rows(keys, tmp_path):
    options = keys(write_rows(tmp_path / "prompts.jsonl", PROMPTS))
    engine = ["generation.backend=vllm", f"generation.vllm_cfg={json.dumps(vllm_settings.OPTIONS)}"]
    command = [Path(sys.executable).with_name("nemo-rl"), "generate", *options, *engine]
    with patch.dict(os.environ, vllm_settings.ENVIRONMENT):
        done = subprocess.run(command, capture_output=True, text=True)
    assert [json.loads(line) for line in done.stdout.splitlines()] == rows_of(options), done.stderr


def test_from_sft_to_better_rows_to_a_comparison_and_the_hub(stage, keys, tmp_path, capsys):
    """The first model answers with a digit or with a letter, by chance. Its answers with a digit train the second."""
    (tmp_path / "digit.py").write_text("def digit(response):\n    return response.isdigit()\n")
    reward = f"eval.env={{reward: '{tmp_path}/digit.py:digit', num_workers: 1}}"
    mixed = [{"prompt": f"say {n}?", "response": response} for n in range(20) for response in "7x"]
    sft = ["sft={max_num_steps: 30, global_batch_size: 8, learning_rate: 3e-3}", "data.val_dataset_name=null"]
    first = train(stage("sft", *sft, f"data.dataset_name={write_rows(tmp_path / 'mixed.jsonl', mixed)}"))

    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"say {n}?", "answer": "x"} for n in range(20, 40)])
    capsys.readouterr()
    assert (
        main(["generate", *keys(prompts, f"policy.model_name={first.log_dir}", "eval.num_tests_per_prompt=4", reward)])
        == 0
    )
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    good = [row for row in rows if row["reward"] and row["stop_reason"] == "stop"]
    assert len(rows) == 80 and 10 < len(good) < 70

    follows = [f"policy.model_name={first.log_dir}", f"logger.log_dir={tmp_path}/second"]
    second = train(stage("sft", *sft, *follows, f"data.dataset_name={write_rows(tmp_path / 'good.jsonl', good)}"))

    test = write_rows(tmp_path / "test.jsonl", [{"prompt": f"say {n}?", "response": "7"} for n in range(40, 60)])
    options = [f"eval.dataset_name={test}", "eval.metrics=[accuracy,loss]", "eval.num_tests_per_prompt=4", reward]
    for name, run in {"before": first, "after": second}.items():
        evaluate(stage("eval", *options, f"policy.model_name={run.log_dir}", f"logger.log_dir={tmp_path}/{name}"))
    differences = compare(tmp_path / "before", tmp_path / "after")
    assert differences["val/accuracy"].second > 0.9 and differences["val/accuracy"].interval[0] > 0
    assert differences["val/loss"].interval[1] < 0

    with logged_in_hub(tmp_path) as hub:
        assert main(["export", str(second.log_dir), "--push-to-hub", "me/digits"]) == 0
        pushed = hub.repositories["me/digits"]
    assert str(tmp_path) not in (pushed / "README.md").read_text()
    again = evaluate(stage("eval", *options, f"policy.model_name={pushed}", f"logger.log_dir={tmp_path}/pushed"))
    assert again["val/loss"] == pytest.approx(differences["val/loss"].second, rel=1e-5)
