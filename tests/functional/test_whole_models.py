"""A model is loaded and exported as the model that it is, by the measure of transformers and peft."""

import math
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from nemo_rl import UserError, export, train
from tests.support.families import (
    MULTIMODAL,
    TOKENS,
    WITH_MTP,
    assert_same_logits,
    change_config,
    change_tensors,
    config_of,
    load_whole,
    save_adapter,
    save_multimodal,
    tensors_of,
)
from tests.support.hub import using_hub
from tests.support.models import VOCAB, load_plain, save_tiny_model, tiny_tokenizer
from tests.support.runs import say, write_rows

LORA = "policy.lora.rank=4"
STILL = "sft.learning_rate=0"
ADAPTER_FILE = "adapter_model.safetensors"


@pytest.fixture
def sft(stage, tmp_path):
    """A function that trains a model for one step on one row."""
    rows = write_rows(tmp_path / "row.jsonl", [{"prompt": "say 1", "response": "1 ok"}])
    common = [f"data.dataset_name={rows}", "data.val_dataset_name=null", "sft.global_batch_size=1"]
    common += ["sft.max_num_steps=1", "sft.learning_rate=1e-2"]

    def run(model, *options, name="run"):
        return train(stage("sft", *common, f"policy.model_name={model}", f"logger.log_dir={tmp_path}/{name}", *options))

    return run


@torch.no_grad()
def assert_first_loss_is_of(model, result):
    chat = [say("user", "say 1"), say("assistant", "1 ok")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.checkpoint / "policy/huggingface")
    tokens = tokenizer.apply_chat_template(chat, return_tensors="pt").input_ids[0]
    start = tokens.tolist().index(tokenizer.convert_tokens_to_ids("<assistant>"))
    logits = model(input_ids=tokens[None], use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits[0, start:-1], tokens[start + 1 :])
    assert result.metrics[-1]["train/loss"] == pytest.approx(loss.item(), rel=1e-5)


def lora(**options):
    return peft.LoraConfig(**dict(r=2, lora_alpha=6, target_modules=["q_proj", "down_proj"]) | options)


def with_adapter(base, adapter):
    return peft.PeftModel.from_pretrained(load_whole(base), adapter, strict_adapter_check="error")


def without_dtypes(config):
    if not isinstance(config, dict):
        return config
    return {key: without_dtypes(value) for key, value in config.items() if key != "dtype"}


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_multimodal_model_is_exported_whole_through_a_chain_of_stages(sft, tmp_path, family):
    base = save_multimodal(tmp_path / "base", family)
    first = sft(base, "sft.weight_decay=0.5")
    assert_first_loss_is_of(load_whole(base), first)
    second = sft(first.log_dir, LORA, name="second")
    assert_first_loss_is_of(load_whole(export(first.log_dir, tmp_path / "first")), second)

    out = export(second.log_dir, tmp_path / "out")
    before, after = tensors_of(base), tensors_of(out)
    assert after.keys() == before.keys()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)
    assert without_dtypes(config_of(out)) == without_dtypes(config_of(base))
    assert config_of(out, "preprocessor_config.json") == {"patch_size": 2}
    adapter = export(second.log_dir, tmp_path / "adapter", adapter=True)
    assert_same_logits(with_adapter(adapter / "base_model", adapter), load_whole(out))


@pytest.mark.parametrize(
    ("family", "load", "options"),
    [
        ("qwen3_5", load_whole, dict(target_modules="all-linear")),
        ("qwen3_5", load_whole, dict(target_modules=r".*language_model.*_proj", modules_to_save=["merger", "lm_head"])),
        ("qwen3_5", load_plain, {}),
        ("gemma3", load_whole, {}),
        ("llama4", load_whole, dict(target_modules=["q_proj"])),
    ],
)
def test_an_adapter_of_a_multimodal_model_gives_peft_s_loss_and_is_exported(sft, tmp_path, family, load, options):
    base = save_multimodal(tmp_path / "base", family)
    adapted = save_adapter(load(base), tmp_path / "peft", lora(**options))
    result = sft(tmp_path / "peft", LORA, STILL)
    assert_first_loss_is_of(adapted, result)
    merged = load_whole(export(result.log_dir, tmp_path / "out"))
    again = with_adapter(base, export(result.log_dir, tmp_path / "adapter", adapter=True))
    assert_same_logits(again, adapted)
    torch.testing.assert_close(again.merge_and_unload().state_dict(), merged.state_dict())
    if load is load_whole:  # the towers' changes included
        torch.testing.assert_close(merged.state_dict(), adapted.merge_and_unload().state_dict())


def test_a_reward_model_is_made_of_a_multimodal_model_with_an_adapter(stage, tmp_path):
    base = save_multimodal(tmp_path / "base", "qwen3_5")
    adapted = save_adapter(load_whole(base), tmp_path / "peft", lora())
    result = train(stage("rm", f"policy.model_name={tmp_path}/peft", "rm.learning_rate=0"))
    classifier = load_whole(export(result.log_dir, tmp_path / "out"))
    torch.testing.assert_close(classifier.model.state_dict(), adapted.merge_and_unload().model.state_dict())


def test_files_with_only_the_language_model_are_exported_with_its_config(sft, tmp_path):
    base = save_multimodal(tmp_path / "base", "qwen3_5")
    change_tensors(base, {name: None for name in tensors_of(base) if ".visual." in name})
    out = export(sft(base, STILL).log_dir, tmp_path / "out")
    assert "vision_config" not in config_of(out)
    assert_same_logits(load_whole(out), load_plain(base))


def test_a_run_whose_base_is_gone_exports_its_language_model(sft, tmp_path, monkeypatch, caplog):
    base = save_multimodal(tmp_path / "base", "qwen3_5")
    result = sft(base, STILL)

    def gone(*arguments, **options):
        raise UserError("there is no folder base")

    monkeypatch.setattr("nemo_rl.models.export_model.open_towers", gone)
    monkeypatch.setattr("nemo_rl.models.export_model.first_file_details", gone)
    out = export(result.log_dir, tmp_path / "out")
    assert "vision_config" not in config_of(out) and "only the language model" in caplog.text
    assert_same_logits(load_whole(out), load_whole(base))


ADAPTERS = {
    "saved head": lambda: lora(modules_to_save=["lm_head"]),
    "saved embedding": lambda: lora(modules_to_save=["embed_tokens"]),
    "both saved and tied": lambda: lora(modules_to_save=["embed_tokens", "lm_head"], ensure_weight_tying=True),
    "lora on the head": lambda: lora(target_modules=["q_proj", "lm_head"]),
    "lora on the embedding": lambda: lora(target_modules=["embed_tokens"]),
    "lora on both, tied": lambda: lora(target_modules=["embed_tokens", "lm_head"], ensure_weight_tying=True),
    "trainable tokens": lambda: lora(trainable_token_indices=[2, 9]),
    "patterns": lambda: lora(use_rslora=True, rank_pattern={"q_proj": 3}, alpha_pattern={"down_proj": 1}),
    "dora and norms": lambda: lora(use_dora=True, modules_to_save=["input_layernorm"]),
    "pissa": lambda: lora(init_lora_weights="pissa"),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_any_adapter_of_a_tied_model_gives_peft_s_loss_and_is_exported(sft, tmp_path, tiny_model, kind):
    adapted = save_adapter(load_plain(tiny_model()), tmp_path / "peft", ADAPTERS[kind]())
    result = sft(tmp_path / "peft", LORA, STILL)
    assert_first_loss_is_of(adapted, result)
    merged = load_whole(export(result.log_dir, tmp_path / "out"))
    assert_same_logits(merged, adapted)
    assert merged.config.tie_word_embeddings == (not kind.startswith(("saved", "lora on")))
    adapter = export(result.log_dir, tmp_path / "adapter", adapter=True)
    assert_same_logits(with_adapter(tiny_model(), adapter), adapted)
    assert_first_loss_is_of(adapted, sft(adapter, name="again"))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("rows_of_base", [VOCAB - 4, VOCAB + 4])
def test_an_adapter_may_have_resized_the_embeddings(sft, tmp_path, rows_of_base):
    model = load_plain(save_tiny_model(tmp_path / "base", vocab_size=rows_of_base))
    model.resize_token_embeddings(VOCAB, mean_resizing=False)
    adapted = save_adapter(model, tmp_path / "peft", lora())
    result = sft(tmp_path / "peft", LORA, STILL)
    assert_first_loss_is_of(adapted, result)
    adapter = export(result.log_dir, tmp_path / "adapter", adapter=True)
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(adapter), adapted)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_the_engine_samples_from_a_multimodal_model_with_an_adapter(toy, tmp_path):
    base = save_multimodal(tmp_path / "base", "qwen3_5")
    save_adapter(load_whole(base), tmp_path / "peft", lora(modules_to_save=["lm_head"]))
    result = train(toy(f"policy.model_name={tmp_path}/peft", LORA, "grpo.max_num_steps=1"))
    assert result.metrics[-1]["train/logprob_error"] < 1e-5


def test_a_hub_model_is_untied_once_its_weights_have_arrived(toy, tmp_path):
    base = save_tiny_model(tmp_path / "base")
    change_tensors(base, {"lm_head.weight": torch.randn(VOCAB, 64) / 20})
    with using_hub({"our/base": Path(base)}, tmp_path):
        result = train(toy("policy.model_name=our/base", "grpo.max_num_steps=1", "grpo.learning_rate=0"))
    assert result.metrics[-1]["train/logprob_error"] < 1e-5
    assert_same_logits(load_whole(export(result.log_dir, tmp_path / "out")), load_plain(base))


@pytest.mark.parametrize(
    ("settings", "suffix", "block"),
    [
        (dict(quant_method="fp8", weight_block_size=[48, 48]), "_scale_inv", (48, 48)),  # the last block is short
        (dict(quant_method="compressed-tensors", format="float-quantized"), "_scale", (1, 96)),
        (dict(quant_method="fbgemm_fp8"), "_scale", (64, 96)),
    ],
)
def test_scales_may_be_of_blocks_rows_or_tensors(sft, tmp_path, settings, suffix, block):
    base, name = save_tiny_model(tmp_path / "base"), "model.layers.0.mlp.down_proj.weight"
    values = torch.randn(64, 96).to(torch.float8_e4m3fn)
    scales = torch.rand(math.ceil(64 / block[0]), 96 // block[1])
    change_config(base, quantization_config=settings)
    change_tensors(base, {name: values})
    with pytest.raises(UserError, match=f"no scales for the quantised {name}"):
        sft(base, name="refused")
    change_tensors(base, {name + suffix: scales, name.replace("weight", "input_scale"): torch.ones(1)})
    exported = tensors_of(export(sft(base, STILL).log_dir, tmp_path / "out"))
    assert torch.equal(exported[name], values.float() * torch.kron(scales, torch.ones(block))[:64])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.layers.7.self_attn.q_proj.lora_A.weight": torch.ones(2, 64)}, "fit no layer.*layers.7"),
        ({"model.layers.0.self_attn.k_proj.lora_A.weight": torch.ones(2, 64)}, "fit no layer.*k_proj"),
        ({"model.layers.0.self_attn.q_proj.lora_B.weight": None}, "no weights for .*q_proj.lora_B"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(sft, tmp_path, tiny_model, changes, message):
    save_adapter(load_plain(tiny_model()), tmp_path / "peft", lora())
    change_tensors(tmp_path / "peft", {f"base_model.model.{key}": changes[key] for key in changes}, ADAPTER_FILE)
    with pytest.raises(UserError, match=rf"policy\.model_name: .*{message}"):
        sft(tmp_path / "peft")


@pytest.mark.parametrize("head", ["another", "the same", "alone"])
def test_a_folder_that_says_tied_is_loaded_as_transformers_loads_it(sft, tmp_path, head):
    base = save_tiny_model(tmp_path / "base")
    embedding = tensors_of(base)["model.embed_tokens.weight"]
    change_tensors(base, {"lm_head.weight": embedding.flip(0) if head == "another" else embedding})
    if head == "alone":
        change_tensors(base, {"model.embed_tokens.weight": None})
    result = sft(base, STILL)
    assert_first_loss_is_of(load_plain(base), result)
    out = export(result.log_dir, tmp_path / "out")
    assert_same_logits(load_whole(out), load_plain(base))
    assert config_of(out)["tie_word_embeddings"] == (head != "another")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(128)}, "no place: model.layers.0.self_attn.q_proj.bias"),
        ({"model.layers.2.mlp.up_proj.weight": torch.ones(96, 64)}, "no place: model.layers.2.mlp.up_proj.weight"),
        ({"model.norm.weight": None}, "no weights for model.norm.weight"),
        ({"model.norm.weight": torch.ones(3)}, r"model.norm.weight has the shape \[3\]"),
    ],
)
def test_files_that_are_not_the_config_s_model_are_refused(sft, tmp_path, changes, message):
    base = save_tiny_model(tmp_path / "base")
    change_tensors(base, changes)
    with pytest.raises(UserError, match=rf"policy\.model_name: .*{message}"):
        sft(base)


@pytest.mark.parametrize(
    ("family", "name"),
    [("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"), ("gpt2", "transformer.h.0.attn.masked_bias")],
)
def test_old_buffers_are_left_out(sft, tmp_path, family, name):
    base = save_tiny_model(tmp_path / "base", family)
    names = tensors_of(base).keys()
    change_tensors(base, {name: torch.ones(16)})
    assert tensors_of(export(sft(base).log_dir, tmp_path / "out")).keys() == names


@pytest.mark.parametrize("family", WITH_MTP)
def test_multi_token_prediction_layers_are_carried_along(sft, tmp_path, family):
    base = save_tiny_model(tmp_path / "base", family, **WITH_MTP[family])
    extra = {name.replace(".1.", ".2.", 1): tensor for name, tensor in tensors_of(base).items() if "layers.1." in name}
    embedding = "model.layers.2.embed_tokens.weight"
    change_tensors(base, extra | {embedding: torch.randn(VOCAB, 64)})
    change_config(base, num_nextn_predict_layers=1)
    out = export(sft(base, "policy.special_tokens=['<x>']").log_dir, tmp_path / "out")
    tensors = tensors_of(out)
    assert tensors.keys() == tensors_of(base).keys()
    torch.testing.assert_close({name: tensors[name] for name in extra}, extra, rtol=0, atol=0)
    assert len(tensors[embedding]) == config_of(out)["vocab_size"] == VOCAB + 1


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_an_fp8_model_is_trained_and_exported_dequantised(sft, tmp_path, family):
    base = save_tiny_model(tmp_path / "base", family)
    for name, tensor in tensors_of(base).items():
        if name.endswith("_proj.weight"):
            scales = torch.rand(len(tensor) // 16, tensor.shape[1] // 32) / 100 + 0.01
            change_tensors(base, {name: (tensor * 100).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales})
    settings = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[16, 32])
    change_config(base, quantization_config=settings | dict(dequantize=True))
    expected = load_plain(base)
    change_config(base, quantization_config=settings)
    result = sft(base, LORA, STILL)
    assert_first_loss_is_of(expected, result)
    out = export(result.log_dir, tmp_path / "out")
    assert "quantization_config" not in config_of(out)
    assert_same_logits(load_whole(out), expected)


def test_an_mxfp4_model_is_trained_and_exported_dequantised(sft, tmp_path):
    base = save_tiny_model(tmp_path / "base", "gpt_oss", num_local_experts=4, num_experts_per_tok=2)
    plain = shutil.copytree(base, tmp_path / "plain")
    for name, tensor in tensors_of(base).items():
        if name.endswith("_proj"):
            experts, inputs, outputs = tensor.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(119, 122, blocks.shape[:-1], dtype=torch.uint8)
            change_tensors(base, {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales})
            change_tensors(plain, {name: convert_moe_packed_tensors(blocks, scales).float()})
    change_config(base, quantization_config=dict(quant_method="mxfp4"))
    result = sft(base, STILL)
    assert_first_loss_is_of(load_plain(plain), result)
    out = export(result.log_dir, tmp_path / "out")
    assert "quantization_config" not in config_of(out)
    torch.testing.assert_close(tensors_of(out), tensors_of(plain), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["gptq", "awq", "bitsandbytes"])
def test_other_quantisation_is_refused_by_name(sft, tmp_path, method):
    base = save_tiny_model(tmp_path / "base")
    change_config(base, quantization_config=dict(quant_method=method, bits=4))
    with pytest.raises(UserError, match=rf"policy\.model_name: .*quantization_config says {method}"):
        sft(base)


@pytest.mark.parametrize("options", [[], [LORA]], ids=["full", "lora"])
def test_tokens_without_a_row_get_one(sft, tmp_path, options):
    base = save_tiny_model(tmp_path / "base")
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["say", "ok"])
    tokenizer.save_pretrained(base)
    model = load_whole(export(sft(base, *options).log_dir, tmp_path / "out"))
    rows = model.get_input_embeddings().weight
    assert len(rows) == VOCAB + 2 and not torch.equal(rows[-1], rows[-2])


def test_an_unused_special_token_gets_no_row_and_is_refused_in_the_data(sft, toy, tmp_path):
    base = save_tiny_model(tmp_path / "base")
    transformers.AutoTokenizer.from_pretrained(base, extra_special_tokens={"image_token": "<i>"}).save_pretrained(base)
    assert config_of(export(sft(base).log_dir, tmp_path / "out"))["vocab_size"] == VOCAB
    rows = write_rows(tmp_path / "image.jsonl", [{"prompt": f"<i>{i}", "response": "ok"} for i in range(3)])
    with pytest.raises(UserError, match=r"policy\.model_name: .*token 64 \(<i>\)"):
        sft(base, f"data.dataset_name={rows}", name="refused")
    with pytest.raises(UserError, match="no row for token 64"):
        train(toy(f"policy.model_name={base}", f"data.dataset_name={rows}", f"logger.log_dir={tmp_path}/grpo"))
    sft(base, f"data.dataset_name={rows}", "policy.special_tokens=['<i>']", name="named")


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5"])
def test_two_lora_stages_are_one_small_adapter_on_the_original_base(sft, tmp_path, tiny_model, family):
    base = save_multimodal(tmp_path / "base", family) if family in MULTIMODAL else tiny_model(family)
    first = sft(base, LORA)
    layer = "h.1.*" if family == "gpt2" else "layers.1.*"
    second = sft(first.log_dir, f"policy.lora={{rank: 3, alpha: 5, target_modules: ['{layer}']}}", name="second")
    adapter = export(second.log_dir, tmp_path / "adapter", adapter=True)
    options = config_of(adapter, "adapter_config.json")
    assert options["base_model_name_or_path"] == str(Path(base).resolve())
    assert {options["r"], *options["rank_pattern"].values()} == {4, 7}
    assert [path.name for path in adapter.rglob("*.safetensors")] == [ADAPTER_FILE]
    assert all(".lora_" in name for name in tensors_of(adapter, ADAPTER_FILE))
    merged = load_whole(export(second.log_dir, tmp_path / "out"))
    assert_same_logits(with_adapter(base, adapter), merged)
    assert not torch.allclose(merged(input_ids=TOKENS).logits, load_whole(base)(input_ids=TOKENS).logits, atol=1e-2)
    assert_first_loss_is_of(merged, sft(adapter, name="third"))


@pytest.mark.parametrize("first_stage", ["policy.special_tokens=['<x>']", "policy.hf_config_overrides={rope_theta: 5}"])
def test_an_adapter_keeps_what_an_earlier_stage_changed_besides(sft, tmp_path, tiny_model, first_stage):
    second = sft(sft(tiny_model(), LORA, first_stage).log_dir, LORA, name="second")
    adapter = export(second.log_dir, tmp_path / "adapter", adapter=True)
    merged = load_whole(export(second.log_dir, tmp_path / "out"))
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(adapter), merged)


def test_the_next_export_removes_a_killed_one_s_folder_and_not_a_live_one_s(sft, tmp_path, tiny_model):
    run, exports = sft(tiny_model()).log_dir, tmp_path / "exports"
    script = (
        "import pathlib, sys\n"
        "from nemo_rl.models.partial_folder import partial_folder\n"
        "with partial_folder(pathlib.Path(sys.argv[1])) as folder:\n"
        "    (folder / 'half').touch()\n"
        "    print(folder, flush=True)\n"
        "    input()\n"
    )
    command = [sys.executable, "-c", script, exports / "other"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:
        partial = Path(writer.stdout.readline().strip())
        (exports / ".other.original").mkdir()
        export(run, exports / "first")
        assert (partial / "half").exists()
        writer.kill()
    export(run, exports / "second")
    assert sorted(path.name for path in exports.iterdir()) == [".other.original", "first", "second"]
