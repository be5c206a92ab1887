"""Adapters, new tokens, and one stage's result as the next one's model."""

import math
import shutil

import fsspec
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from nemo_rl import UserError, evaluate, export, train
from nemo_rl.models.policy.worker import PolicyWorker
from tests.support.models import TEMPLATE, VOCAB, load_plain, save_tiny_model
from tests.support.runs import read_rows, say, untimed, weights_of, write_rows

LORA = "policy.lora.rank=4"
TOKENS = torch.tensor([[0, 2, 9, 10, 11, 1, 3, 12]])


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "qwen3_moe", "qwen3_next"])
def test_an_adapter_reaches_the_engine_and_both_exports(toy, tmp_path, tiny_model, family, monkeypatch):
    roles, create = [], PolicyWorker.create
    monkeypatch.setattr(PolicyWorker, "create", lambda self, role, spec: roles.append(role) or create(self, role, spec))
    options = [f"policy.model_name={tiny_model(family)}", "grpo.learning_rate=3e-2", "grpo.kl_coeff=0.1"]
    result = train(toy(LORA, *options, "grpo.max_num_steps=3"))
    assert roles == ["policy"]
    assert result.metrics[1]["train/kl"] < 1e-9 < 1e-3 < result.metrics[3]["train/kl"]
    assert all(row["train/logprob_error"] < 1e-5 for row in result.metrics[1:])
    saved = load_file(result.checkpoint / "policy/weights/rank_0.safetensors")
    assert all("lora_" in name or name == "base_sample" for name in saved)

    merged = load_plain(export(result.checkpoint, tmp_path / "merged"))(TOKENS).logits
    adapter = export(result.checkpoint, tmp_path / "adapter", adapter=True)
    loaded = peft.PeftModel.from_pretrained(load_plain(tiny_model(family)), adapter)
    torch.testing.assert_close(loaded(TOKENS).logits, merged, atol=1e-5, rtol=1e-4)
    assert (merged - load_plain(tiny_model(family))(TOKENS).logits).abs().max() > 0.01
    runs = [
        train(
            toy(
                f"policy.model_name={name}",
                "grpo.max_num_steps=1",
                "grpo.learning_rate=0",
                f"logger.log_dir={name}_next",
            )
        )
        for name in (adapter, result.log_dir)
    ]
    for run in runs:
        torch.testing.assert_close(weights_of(run.checkpoint), load_file(tmp_path / "merged/model.safetensors"))


def test_lora_s_options_take_effect(stage, tmp_path):
    def adapter(name, options):
        config = stage(
            "sft", f"policy.lora={{rank: 4, {options}}}", "sft.max_num_steps=1", f"logger.log_dir={tmp_path}/{name}"
        )
        result = train(config)
        return load_file(result.checkpoint / "policy/weights/rank_0.safetensors"), result.metrics[1]["train/grad_norm"]

    chosen = "target_modules: [q_proj, 'mlp.*'], exclude_modules: [layers.0.*, up_proj]"
    tensors, norm = adapter("a", chosen)
    adapted = {name.partition(".lora_")[0].removeprefix("model.layers.") for name in tensors if "lora_" in name}
    assert adapted == {"1.self_attn.q_proj", "1.mlp.gate_proj", "1.mlp.down_proj"}
    assert adapter("b", f"{chosen}, alpha: 32")[1] == pytest.approx(2 * norm, rel=1e-4)
    assert adapter("c", f"{chosen}, dropout: 0.5")[1] != pytest.approx(norm, rel=1e-3)
    for method, deviation in [("kaiming", (3 * 96) ** -0.5), ("xavier", (2 / 100) ** 0.5), ("normal", 1 / 4)]:
        first = adapter(method, f"init_method: {method}")[0]["model.layers.1.mlp.down_proj.lora_A.weight"]
        assert first.std().item() == pytest.approx(deviation, rel=0.12)


@pytest.mark.parametrize("family", ["llama", "qwen2"], ids=["tied", "untied"])
@pytest.mark.parametrize("options", [[], [LORA]], ids=["full", "lora"])
def test_a_base_model_gets_a_template_and_learns_to_stop_on_its_new_token(stage, tmp_path, tiny_model, family, options):
    base = shutil.copytree(tiny_model(family), tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    rows = write_rows(tmp_path / "ok.jsonl", [{"prompt": f"{i}", "response": "ok"} for i in range(4)])
    options = [*options, f"policy.model_name={base}", f"data.dataset_name={rows}", "data.val_dataset_name=null"]
    with pytest.raises(UserError, match=r"policy\.chat_template"):
        train(stage("sft", *options))
    result = train(
        stage("sft", *options, "policy.chat_template=chatml", "sft.max_num_steps=30", "sft.learning_rate=1e-2")
    )

    out = export(result.checkpoint, tmp_path / "out")
    model, tokenizer = load_plain(out), transformers.AutoTokenizer.from_pretrained(out)
    prompt = tokenizer.apply_chat_template([say("user", "2")], add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**prompt, max_new_tokens=20)[0, prompt.input_ids.shape[1] :]
    assert tokenizer.decode(reply) == "ok<|im_end|>"
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "llama")
    names = [result.log_dir]
    if LORA in options:
        original = load_plain(base)
        for layer in ("lm_head", "model.embed_tokens"):
            assert torch.equal(model.get_submodule(layer).weight[:VOCAB], original.get_submodule(layer).weight)
        names.append(export(result.checkpoint, tmp_path / "adapter", adapter=True))
        loaded = peft.AutoPeftModelForCausalLM.from_pretrained(names[-1])
        torch.testing.assert_close(loaded(**prompt).logits, model(**prompt).logits, atol=1e-4, rtol=1e-4)
    for name in names:
        figures = evaluate(
            stage("eval", f"policy.model_name={name}", f"eval.dataset_name={rows}", "eval.metrics=[exact_match]")
        )
        assert (figures["val/exact_match"], figures["val/truncated"]) == (1, 0)


def test_lora_trains_the_template_s_tokens_that_a_base_model_has_never_seen(stage, tmp_path, tiny_model):
    (tmp_path / "t.jinja").write_text(TEMPLATE.replace("{{ eos_token }}", "<system>"))
    result = train(stage("sft", LORA, f"policy.chat_template={tmp_path}/t.jinja", "checkpoint.export_final=true"))
    model = load_plain(result.model)
    moved = (model.lm_head.weight != load_plain(tiny_model()).lm_head.weight).any(1).nonzero()[:, 0].tolist()
    assert 4 in moved and max(moved) < 6
    assert model.generation_config.eos_token_id == [1, 4]


def test_a_reward_model_scores_alike_as_a_checkpoint_and_as_an_adapter(stage, tmp_path):
    rm = train(stage("rm", LORA))
    adapter = export(rm.checkpoint, tmp_path / "adapter", adapter=True)
    shutil.copy(rm.checkpoint / "policy/huggingface/config.json", adapter)  # as some trainers leave it
    first, second = (evaluate(stage("eval", f"eval.env.reward=model:{name}")) for name in (rm.log_dir, adapter))
    assert first["val/reward"] == pytest.approx(second["val/reward"], rel=1e-4)


def test_new_tokens_under_lora_reach_the_engine_and_leave_the_reference_alone(toy):
    result = train(toy(LORA, "policy.chat_template=chatml", "grpo.kl_coeff=0.1", "grpo.learning_rate=3e-2"))
    assert all(row["train/logprob_error"] < 1e-5 for row in result.metrics[1:])
    assert result.metrics[1]["train/kl"] < 1e-9 < result.metrics[2]["train/kl"]


def test_template_arguments_are_carried_by_the_export(stage, tmp_path, capsys):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ mood }}<eos>{% endfor %}"
    (tmp_path / "t.jinja").write_text(template + "{% if add_generation_prompt %}<assistant>{% endif %}")
    options = [f"policy.chat_template={tmp_path}/t.jinja", "policy.chat_template_kwargs={mood: ' so'}"]
    result = train(stage("sft", *options, "checkpoint.export_final=true", "policy.special_tokens=['<x>']"))
    assert "⟦0 ok so<eos>⟧" in capsys.readouterr().out
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.model)
    assert tokenizer.apply_chat_template([say("user", "a")], tokenize=False) == "<user>a so<eos>"
    assert tokenizer.encode("<x>", add_special_tokens=False) == [VOCAB]


@pytest.mark.parametrize("place", ["", "/checkpoints", "/checkpoints/step_2", "remote"])
def test_dpo_after_lora_sft_starts_from_the_sft_model_and_refers_to_it(stage, tmp_path, place):
    sft = train(stage("sft", LORA, "sft.learning_rate=2e-2"))
    name = f"{sft.log_dir}{place}"
    if place == "remote":
        name = f"memory://{tmp_path.name}/sft"
        fsspec.filesystem("memory").put(str(sft.log_dir), name, recursive=True)
    dpo = train(stage("dpo", LORA, f"policy.model_name={name}"))
    merged = export(sft.checkpoint, tmp_path / "merged")
    plain = train(stage("dpo", LORA, f"policy.model_name={merged}", f"logger.log_dir={tmp_path}/plain"))
    assert dpo.metrics[1]["train/loss"] == pytest.approx(math.log(2), abs=1e-7)
    for ours, theirs in zip(untimed(dpo.metrics), untimed(plain.metrics), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5)  # beside the weights or merged, to fp32's rounding
    adapter = peft.AutoPeftModelForCausalLM.from_pretrained(export(dpo.log_dir, tmp_path / "adapter", adapter=True))
    expected = load_plain(export(plain.log_dir, tmp_path / "out"))(TOKENS).logits
    torch.testing.assert_close(adapter(TOKENS).logits, expected, atol=1e-5, rtol=1e-4)


def test_a_base_that_has_changed_or_gone_together_with_the_run_s_copy_is_noticed(stage, tmp_path):
    base = save_tiny_model(tmp_path / "base")
    result = train(stage("sft", LORA, f"policy.model_name={base}"))
    shutil.rmtree(result.checkpoint.parent / "base_models")
    save_tiny_model(tmp_path / "base", seed=1)
    with pytest.raises(UserError, match="trained on other weights"):
        export(result.checkpoint, tmp_path / "out")
    shutil.rmtree(base)
    with pytest.raises(UserError, match=r"holds an adapter for .*base, which does not load"):
        export(result.checkpoint, tmp_path / "out")


def test_stages_do_not_write_over_or_silently_follow_each_other(stage, tmp_path):
    sft = train(stage("sft"))
    follows = f"policy.model_name={sft.log_dir}"
    for options, message in [([follows], "is where this run writes"), ([], "is a checkpoint of sft")]:
        with pytest.raises(UserError, match=message):
            train(stage("dpo", *options, f"logger.log_dir={sft.log_dir}"))
    with pytest.raises(UserError, match="holds a run of sft"):
        evaluate(stage("eval", follows, f"logger.log_dir={sft.log_dir}"))
    with pytest.raises(UserError, match="has no adapter"):
        export(sft.checkpoint, tmp_path / "out", adapter=True)
    assert read_rows(sft.log_dir / "metrics.jsonl") == sft.metrics
    train(stage("dpo", follows))
    train(stage("sft", "sft.max_num_steps=3"))
    with pytest.raises(UserError, match=r"the initial model: 'step 2 of .* -> 'step 3 of"):
        train(stage("dpo", f"{follows}/checkpoints/step_3", "dpo.max_num_steps=3"))
