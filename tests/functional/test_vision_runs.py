"""Whole runs of vision-language models."""

import logging
from pathlib import Path

import pytest
import torch

from nemo_rl import UserError, evaluate, export, load_config, train
from tests.support.runs import read_rows, weights_of, write_rows
from tests.support.vision import FAMILIES, chat, load_plain_vlm, picture, plain_logits, plain_vlm_logprobs

pytestmark = pytest.mark.vision
ROWS = [
    {"prompt": "<image>a?", "images": ["0.png"]},
    {"prompt": "b<image>and<image>?", "images": ["1.png", "2.png"]},
    {"prompt": "none"},
    {"prompt": "<image>a?", "images": ["2.png"]},
]
CHATS = [chat(picture(0), "a?"), chat("b", picture(1), "and", picture(2), "?"), chat("none"), chat(picture(2), "a?")]
SAID = {"sft": {"response": "ok"}, "dpo": {"chosen": "ok", "rejected": "no"}}


@pytest.fixture
def run(stage, tiny_vlm, tmp_path):
    """A function from an algorithm and overrides to a config."""
    for seed in range(3):
        picture(seed).save(tmp_path / f"{seed}.png")

    def build(name, *overrides, family="idefics3", rows=ROWS):
        file = write_rows(tmp_path / "pictures.jsonl", [row | SAID.get(name, {"answer": 1}) for row in rows])
        keys = ["eval.dataset_name"] if name == "eval" else ["data.dataset_name", "data.val_dataset_name"]
        own = [f"{name}.env.reward={tmp_path}/odd.py:reward"] * (name in ("grpo", "distill", "ppo"))
        (tmp_path / "odd.py").write_text("def reward(response):\n    return sum(map(ord, response)) % 7 / 7")
        return stage(
            name, f"policy.model_name={tiny_vlm(family)}", *(f"{key}={file}" for key in keys), *own, *overrides
        )

    return build


def changed(before, after):
    weights = dict(after.named_parameters())
    return {name for name, weight in before.named_parameters() if not torch.equal(weight, weights[name])}


@pytest.mark.parametrize("family", FAMILIES)
def test_sft_s_loss_is_that_of_transformers_before_and_after_an_export(run, tiny_vlm, tmp_path, family):
    result = train(run("sft", family=family))
    losses = [row["val/loss"] for row in result.metrics if "val/loss" in row]
    for loss, folder in [(losses[0], tiny_vlm(family)), (losses[-1], export(result.checkpoint, tmp_path / "out"))]:
        plain = load_plain_vlm(folder)
        said = plain[1].tokenizer.encode(" " * (family == "idefics3") + "ok" + plain[1].tokenizer.eos_token + "\n")
        expected = -torch.cat([plain_vlm_logprobs(plain, messages, said) for messages in CHATS]).mean()
        assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_dpo_trains_the_tower_unless_it_is_frozen(run, tiny_vlm, tmp_path, rank, is_frozen):
    result = train(run("dpo", f"policy.lora.rank={rank}", f"policy.freeze_vision_tower={is_frozen}"))
    names = changed(
        load_plain_vlm(tiny_vlm("idefics3"))[0], load_plain_vlm(export(result.checkpoint, tmp_path / "out"))[0]
    )
    assert any("text_model" in name for name in names) and any("vision_model" in name for name in names) != is_frozen


@pytest.mark.parametrize(("family", "rank"), [("idefics3", 0), ("qwen2_5_vl", 4)])
def test_grpo_s_engine_follows_the_trainer_and_a_run_resumes_exactly(run, tmp_path, family, rank):
    own = f"policy.lora.rank={rank}", "grpo.kl_coeff=0.1", "grpo.learning_rate=1e-2", "grpo.max_num_epochs=3"
    whole = train(run("grpo", *own, "grpo.max_num_steps=3", family=family))
    assert all(row["train/logprob_error"] < 1e-4 and row["train/grad_norm"] > 0 for row in whole.metrics[1:])
    named = {name for row in read_rows(whole.log_dir / "rollouts/step_1.jsonl") for name in row.get("media", ())}
    assert named and all((whole.log_dir / "media" / name).is_file() for name in named)
    for steps in (2, 3):
        parts = train(run("grpo", *own, f"grpo.max_num_steps={steps}", f"logger.log_dir={tmp_path}/b", family=family))
    torch.testing.assert_close(weights_of(parts.checkpoint), weights_of(whole.checkpoint), rtol=0, atol=0)


def test_evaluation_gives_the_words_of_transformers(run, tiny_vlm, tmp_path):
    evaluate(run("eval", "generation.max_new_tokens=1", family="qwen2_5_vl"))
    plain, (file,) = load_plain_vlm(tiny_vlm("qwen2_5_vl")), (tmp_path / "eval").glob("*/step_*.jsonl")
    expected = [plain_logits(plain, messages, [0]).argmax(-1) for messages in CHATS]
    assert [row["response"] for row in read_rows(file)] == plain[1].batch_decode(expected, skip_special_tokens=True)


def test_the_processor_s_settings_take_effect_and_go_into_the_export(run, tmp_path):
    split, whole = (
        train(run("sft", f"policy.processor_kwargs.do_image_splitting={on}", f"logger.log_dir={tmp_path}/{on}"))
        for on in (True, False)
    )
    assert whole.metrics[0]["val/loss"] != split.metrics[0]["val/loss"]
    assert load_plain_vlm(export(whole.checkpoint, tmp_path / "out"))[1].image_processor.do_image_splitting is False


@pytest.mark.parametrize(
    ("name", "overrides", "row", "message"),
    [
        ("sft", [], {"prompt": "<image>", "images": ["gone.png"]}, r"line 5: cannot read gone\.png"),
        ("sft", [], {"prompt": "<image>", "images": ["odd.py"]}, r"line 5: odd\.py is broken"),
        ("sft", [], {"prompt": "<image><image>", "images": ["0.png"]}, "line 5: the messages have 2 <image>"),
        ("sft", [], {"prompt": "<video>", "videos": [["0.png", "1.png"]]}, "line 5.*takes no video"),
        ("sft", ["data.media.max_pixels=300"], None, r"24 x 16 pixels are more than data\.media\.max_pixels"),
        ("sft", ["data.tokenization.max_length=20"], None, "would go through an image"),
        ("grpo", ["data.max_prompt_length=30", "data.overlong_prompts=left"], None, "would cut through an image"),
        ("grpo", ["generation.backend=sglang"], None, "generation.backend"),
        ("sft", ["policy.megatron_cfg.enabled=true"], None, "megatron_cfg"),
        ("sft", ["cluster.workers_per_node=2", "policy.dtensor_cfg.tensor_parallel_size=2"], None, "FSDP alone"),
        ("sft", ["policy.processor_kwargs.max_pixel=1"], None, r"processor_kwargs\.max_pixel:"),
        ("sft", ["policy.processor_kwargs.image_seq_len=8"], None, "and the model gives it"),
        ("sft", ["policy.processor_kwargs.max_image_size=16"], None, r"line 1: .*policy\.processor_kwargs"),
        ("sft", ["policy.chat_template=chatml"], None, "takes no images"),
        ("sft", ["data.image_key=scans"], None, "line 1: the messages have 1 <image>"),
        ("sft", [], {"text": "a cat", "image": "0.png"}, "line 5: plain text cannot"),
        ("sft", [], {"prompt": "a?", "video": ["0.png", "1.png"]}, "line 5: .*still image"),
        ("grpo", ["generation.backend=vllm", "policy.processor_kwargs.max_image_size.longest_edge=8"], None, "tiles"),
        ("ppo", [], None, "no sequence classifier"),
    ],
    ids=range(19),
)
def test_what_cannot_be_done_is_said(run, name, overrides, row, message):
    with pytest.raises(UserError, match=message):
        train(run(name, *overrides, rows=ROWS + [row] * bool(row)))


def test_a_teacher_must_see_the_tokens_that_the_policy_does(run, tiny_vlm, tmp_path):
    assert (
        train(run("distill", f"distill.teacher.model_name={tiny_vlm('idefics3')}")).metrics[1]["train/teacher_kl"]
        < 1e-6
    )
    teacher = train(run("sft", "policy.processor_kwargs.do_image_splitting=false")).log_dir
    with pytest.raises(UserError, match="other tokens than the policy's"):
        train(run("distill", f"distill.teacher.model_name={teacher}", f"logger.log_dir={tmp_path}/other"))


def test_a_text_model_refuses_images_and_says_which_options_are_idle(run, stage, tiny_model, caplog):
    with pytest.raises(UserError, match=r"line 1.*reads only text"):
        train(run("sft", f"policy.model_name={tiny_model()}"))
    with caplog.at_level(logging.WARNING, "nemo_rl"):
        train(stage("sft", "policy.freeze_vision_tower=true"))
    assert "policy.freeze_vision_tower has no effect" in caplog.text


@pytest.mark.slow
def test_the_example_learns_to_count(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    metrics = train(load_config("grpo", "examples/configs/grpo_shapes.yaml", [f"logger.log_dir={tmp_path}"])).metrics
    assert metrics[-1]["val/reward"] > metrics[0]["val/reward"] + 0.1
