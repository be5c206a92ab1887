"""`nemo-rl data`, and what a run trains and exports of chats with tools and reasoning."""

import re
import shutil

import pytest
import transformers

from nemo_rl import export, load_config, train
from nemo_rl.cli import main
from tests.support.chats import TOOLS, byte_tokenizer, calling, shipped_with_trl
from tests.support.models import TEMPLATE, save_tiny_model
from tests.support.runs import demonstrations, pairs, say, write_rows

CHAT = [
    say("user", "Any pears?"),
    calling({"item": "pear"}, reasoning_content="Look it up."),
    say("tool", "40"),
    say("assistant", "Forty."),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("bytes"), vocab_size=320, max_position_embeddings=2048)
    byte_tokenizer(TEMPLATE).save_pretrained(folder)
    return folder


@pytest.fixture
def show(model, tmp_path, capsys):
    """A function from an algorithm, rows and arguments to the status and all that was printed. No weights are there."""
    shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))

    def run(algorithm, rows, *arguments):
        file = write_rows(tmp_path / "rows.jsonl", rows)
        given = [f"policy.model_name={tmp_path}/model", f"data.dataset_name={file}", f"logger.log_dir={tmp_path}/run"]
        status = main(["data", algorithm, *given, *arguments])
        assert not (tmp_path / "run").exists()
        return status, "".join(capsys.readouterr())

    return run


def test_every_sample_of_a_row_is_shown_with_the_counts_and_the_lengths(show, tmp_path):
    (tmp_path / "qwen3.jinja").write_text(shipped_with_trl("qwen3"))
    chat = [say("user", "q"), say("assistant", "<think>hm</think>x\x1b"), say("user", "q"), say("assistant", "y")]
    rows = [{"messages": chat}, {"prompt": "q", "response": "z" * 500}, {"prompt": "q", "response": "<think>"}]
    status, text = show("sft", rows, f"policy.chat_template={tmp_path}/qwen3.jinja", "policy.max_seq_len=100")
    assert status == 0 and "Sample 1 of 2" in text and "Sample 2 of 2" in text
    assert "⟦<think>\nhm\n</think>\n\nx\\x1b<|im_end|>\n⟧" in text and "\x1b" not in text
    assert "Truncated 1 of 3 rows on the right to 100 tokens (policy.max_seq_len). First: " in text
    assert "Dropped 1 of 3 rows because the marks around a reply's reasoning are not balanced" in text
    lengths = list(map(int, re.findall(r"of \d: (\d+) tokens", text)))
    assert f"Training: 2 rows in 3 samples, with {sum(lengths)} tokens" in text and "longest 100" in text
    assert sum(map(int, re.findall(r"(?m)^ +\d+ to +\d+ +(\d+)", text))) == 3


def test_any_rows_can_be_chosen(show):
    rows = demonstrations(40)
    assert re.findall(r"line (\d+)\)", show("sft", rows, "--rows", "3,38-")[1]) == ["3", "38", "39", "40"]
    assert show("sft", rows, "--rows", "all", "--validation", "data.val_fraction=0.1")[1].count("Row ") == 4
    assert show("sft", rows, "--rows", "41") == (2, "error: --rows: there is no row 41, only 40\n")
    assert show("sft", rows, "--validation")[0] == 2


@pytest.mark.parametrize("algorithm", ["dpo", "rm"])
def test_a_pair_shows_both_sides(show, algorithm):
    status, text = show(algorithm, pairs(1))
    assert status == 0 and "Chosen, sample 1 of 1" in text and "Rejected, sample 1 of 1" in text


@pytest.mark.parametrize("algorithm", ["grpo", "eval"])
def test_a_prompt_is_shown_with_its_environment_s_tools_and_its_answer(show, algorithm):
    row = {"question": "A rock?", "choices": ["oak", "granite"], "answer": 0}
    status, text = show(algorithm, [row], f"{algorithm}.env.tools=[calculator]", "generation.max_new_tokens=8")
    assert status == 0 and '"name": "calculator"' in text and "1 prompt, 1 with an answer" in text
    assert 'B. granite<eos><assistant>⟦the sampled response⟧\n--- Answer: "A"' in text


def test_an_export_renders_a_chat_as_training_did(model, show, tmp_path):
    _, text = show("sft", [{"messages": CHAT, "tools": TOOLS}])
    trained = re.search(r"(?s)tokens\n(.*?)\n\n⟦ ⟧", text)[1].replace("⟦", "").replace("⟧", "")
    overrides = [f"policy.model_name={model}", f"data.dataset_name={tmp_path}/rows.jsonl", "cluster.gpus_per_node=0"]
    train(load_config("sft", overrides=[*overrides, "sft.max_num_steps=1", f"logger.log_dir={tmp_path}/run"]))
    export(tmp_path / "run", tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.apply_chat_template(CHAT, tools=TOOLS, tokenize=False) == trained
    assert all(part in trained for part in ("Count an item", "Look it up.", '"item": "pear"', "<tool_response>\n40"))
