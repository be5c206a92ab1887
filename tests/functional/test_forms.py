"""A multimodal checkpoint is held as its language model on text and whole with images, in any chain of stages."""

import json
from pathlib import Path

import peft
import pytest
import torch

from nemo_rl import UserError, evaluate, export, train
from nemo_rl.models.recipe import Recipe
from tests.support.families import assert_same_logits, config_of, load_whole, tensors_of
from tests.support.runs import write_rows
from tests.support.vision import chat, load_plain_vlm, picture, plain_vlm_logprobs

pytestmark = pytest.mark.vision
TEXT = [{"prompt": "a?", "response": "ok"}]
PICTURES = [{"prompt": "<image>a?", "images": ["0.png"], "response": "ok"}]
LORA = "policy.lora.rank=2"
TOWERS = ("visual", "vision", "multi_modal_projector", "connector", "audio")


@pytest.fixture
def configure(stage, tmp_path):
    """A function from an algorithm, a model and rows to the config of a run of one step."""
    picture(0).save(tmp_path / "0.png")
    (tmp_path / "odd.py").write_text("def reward(response):\n    return sum(map(ord, response)) % 7 / 7")

    def build(algorithm, model, rows, *options, name="run"):
        file = write_rows(tmp_path / f"{name}.jsonl", rows)
        own = [f"policy.model_name={model}", f"logger.log_dir={tmp_path}/{name}"]
        if algorithm == "eval":
            return stage(algorithm, *own, f"eval.dataset_name={file}", *options)
        own += [f"data.dataset_name={file}", "data.val_dataset_name=null"]
        own += [f"{algorithm}.max_num_steps=1", f"{algorithm}.learning_rate=1e-2", f"{algorithm}.weight_decay=0.1"]
        if algorithm in ("grpo", "ppo"):
            own += [f"{algorithm}.num_prompts_per_step=1", f"{algorithm}.env.reward={tmp_path}/odd.py:reward"]
        else:
            own += [f"{algorithm}.global_batch_size=1"]
        return stage(algorithm, *own, *options)

    return build


def changed_parts(before, after):
    """Return which of the text, vision and audio parts differ between two folders."""
    old, new = (load_whole(folder).state_dict() for folder in (before, after))
    names = [name for name in old if not torch.equal(old[name], new[name])]
    parts = {"audio" if "audio" in name else "vision" for name in names if any(word in name for word in TOWERS)}
    return parts | {"text" for name in names if not any(word in name for word in TOWERS)}


def assert_first_loss_is_of(folder, messages, result):
    plain = load_plain_vlm(folder)
    processor = plain[1]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    whole = processor.apply_chat_template(
        [*messages, {"role": "assistant", "content": [{"type": "text", "text": "ok"}]}]
    )
    said = processor.tokenizer.encode(whole.removeprefix(prompt), add_special_tokens=False)
    expected = -plain_vlm_logprobs(plain, messages, said).mean()
    assert result.metrics[-1]["train/loss"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [("gemma3", [LORA]), ("gemma4", []), ("qwen3_vl_moe", []), ("mistral3", [LORA]), ("qwen3_5", [])],
)
def test_stages_on_text_and_on_images_start_from_each_other(configure, tiny_vlm, tmp_path, family, options):
    model = before = tiny_vlm(family)
    for number, rows in enumerate([TEXT, PICTURES, TEXT, PICTURES]):
        result = train(configure("sft", model, rows, *options, name=f"stage{number}"))
        has_images = rows is PICTURES
        assert Recipe.load(result.checkpoint / "policy").form == ("images" if has_images else "text")
        assert_first_loss_is_of(before, chat(picture(0), "a?") if has_images else chat("a?"), result)
        after = export(result.log_dir, tmp_path / f"out{number}")
        assert changed_parts(before, after) == ({"text", "vision"} if has_images else {"text"})
        assert "nemo_rl_form" not in config_of(after)
        if options and number >= 2:
            adapter = export(result.log_dir, tmp_path / f"adapter{number}", adapter=True)
            merged = peft.PeftModel.from_pretrained(load_whole(tiny_vlm(family)), adapter).merge_and_unload()
            torch.testing.assert_close(merged.state_dict(), load_whole(after).state_dict())
        model, before = result.log_dir, after


@pytest.mark.parametrize("family", ["gemma3", "mistral3", "qwen3_vl_moe"])
def test_an_export_has_the_published_names_and_layout(configure, family_model, tmp_path, family):
    base = family_model(family)
    result = train(configure("sft", base, [{"prompt": "say 1", "response": "ok"}], "sft.learning_rate=0"))
    torch.testing.assert_close(tensors_of(export(result.log_dir, tmp_path / "out")), tensors_of(base), rtol=0, atol=0)


def test_lora_leaves_the_audio_tower_alone(configure, tiny_vlm, tmp_path):
    result = train(configure("grpo", tiny_vlm("gemma4"), PICTURES, LORA))
    assert result.metrics[-1]["train/logprob_error"] < 1e-4
    adapter = export(result.log_dir, tmp_path / "adapter", adapter=True)
    targets = config_of(adapter, "adapter_config.json")["target_modules"]
    assert any("vision_tower" in name for name in targets)
    assert not any("audio" in name for name in targets)


@pytest.mark.parametrize("rows", [TEXT, PICTURES], ids=["text", "images"])
def test_a_critic_has_the_policy_s_form(configure, tiny_vlm, rows):
    result = train(configure("ppo", tiny_vlm("qwen3_5"), rows))
    forms = {Recipe.load(result.checkpoint / role).form for role in ("policy", "critic")}
    assert forms == {"images" if rows is PICTURES else "text"}
    assert result.metrics[-1]["train/logprob_error"] < 1e-4


@pytest.mark.parametrize(("family", "keeps_towers"), [("gemma3", True), ("qwen3_vl", False)])
def test_a_reward_model_is_made_of_the_language_model(configure, tiny_vlm, tmp_path, family, keeps_towers):
    pairs = [{"prompt": "a?", "chosen": "ok", "rejected": "no"}]
    result = train(configure("rm", tiny_vlm(family), pairs, LORA))
    out = export(result.log_dir, tmp_path / "out")
    assert load_whole(out).score.weight.any()
    assert ("vision_config" in config_of(out)) == keeps_towers
    export(result.log_dir, tmp_path / "adapter", adapter=True)
    train(configure("grpo", tiny_vlm(family), TEXT, f"grpo.env.reward=model:{out}", name="rewarded"))


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_the_older_families_are_whole_unless_they_are_told_otherwise(configure, tiny_vlm, tmp_path, family):
    whole = train(configure("sft", tiny_vlm(family), TEXT, name="whole"))
    alone = train(configure("sft", tiny_vlm(family), TEXT, "policy.images=false", name="alone"))
    assert [Recipe.load(each.checkpoint / "policy").form for each in (whole, alone)] == ["images", "text"]
    assert alone.metrics[-1]["train/loss"] == pytest.approx(whole.metrics[-1]["train/loss"], rel=1e-5)
    assert_same_logits(*(load_whole(export(each.log_dir, f"{each.log_dir}_out")) for each in (whole, alone)))


def test_images_are_found_in_messages_in_validation_rows_and_in_an_evaluation(configure, tiny_vlm, tmp_path):
    parts = [{"type": "image", "image": "0.png"}, {"type": "text", "text": "a?"}]
    rows = [{"messages": [{"role": "user", "content": parts}], "response": "ok", "answer": 1}]
    held_out = write_rows(tmp_path / "held_out.jsonl", [{"prompt": "b?", "response": "no"}, *rows])
    result = train(configure("sft", tiny_vlm("gemma3"), TEXT, f"data.val_dataset_name={held_out}"))
    assert Recipe.load(result.checkpoint / "policy").form == "images"
    assert "val/accuracy" in evaluate(configure("eval", tiny_vlm("gemma3"), rows, name="eval"))


def test_an_ignored_column_of_images_does_not_count(configure, tiny_vlm):
    rows = [TEXT[0] | {"images": ["0.png"]}]
    result = train(configure("sft", tiny_vlm("gemma3"), rows, "data.ignore_columns=[images]"))
    assert Recipe.load(result.checkpoint / "policy").form == "text"


def test_a_template_that_only_the_processor_has_is_used_on_text(configure, tiny_vlm, tmp_path):
    base = export(train(configure("sft", tiny_vlm("qwen3_vl"), TEXT, name="first")).log_dir, tmp_path / "base")
    template = base / "chat_template.jinja"
    (base / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    assert_first_loss_is_of(base, chat("a?"), train(configure("sft", base, TEXT)))


CAMERA = """
from PIL import Image

from nemo_rl import Environment, Transition


class Camera(Environment):
    async def step(self, message):
        picture = {"type": "image", "image": Image.new("RGB", (16, 16), "red")}
        return Transition(reward=0, done=False, observations=[{"role": "user", "content": [picture]}])
"""


def test_an_environment_s_image_needs_the_option(configure, tiny_vlm, tmp_path):
    (tmp_path / "camera.py").write_text(CAMERA)
    options = [f"grpo.env.name={tmp_path}/camera.py:Camera", "grpo.env.max_turns=2"]
    options += [f"generation.eos_token_id={list(range(200))}"]  # so that the random model ends its turn
    with pytest.raises(UserError, match=r"an environment gave an image.*policy\.images=true"):
        train(configure("grpo", tiny_vlm("gemma3"), TEXT, *options))
    result = train(configure("grpo", tiny_vlm("gemma3"), TEXT, *options, "policy.images=true"))
    assert result.metrics[-1]["train/logprob_error"] < 1e-4
    assert list((result.log_dir / "media").iterdir())


def test_a_resumed_run_keeps_its_form(configure, tiny_vlm):
    model = tiny_vlm("gemma3")
    train(configure("sft", model, TEXT, "policy.images=true"))
    longer = ["sft.max_num_steps=2", "sft.max_num_epochs=2", "checkpoint.allow_changes=true"]
    with pytest.raises(UserError, match=r"policy\.images: .* was trained with images"):
        train(configure("sft", model, TEXT, *longer, "policy.images=false"))
    resumed = train(configure("sft", model, TEXT, *longer))
    assert Path(resumed.checkpoint).name == "step_2"
    assert Recipe.load(resumed.checkpoint / "policy").form == "images"


@pytest.mark.parametrize(
    ("family", "option", "message"),
    [
        ("gemma3", "policy.images=false", r"line 1: .*Set policy\.images=true"),
        ("gemma3", "policy.hf_config_overrides.attn_implementation=sdpa", "patches all see each other"),
        ("mistral3", "policy.megatron_cfg.enabled=true", "only on text"),
        ("llama4", "policy.images=null", "Llama 4 models train on text alone"),
        ("llama4", "policy.images=true", r"policy\.images: this Llama 4 model takes no images"),
    ],
)
def test_images_that_cannot_be_used_are_refused(configure, tiny_vlm, family_model, family, option, message):
    model = family_model(family) if family == "llama4" else tiny_vlm(family)
    with pytest.raises(UserError, match=message):
        train(configure("sft", model, PICTURES, option))
