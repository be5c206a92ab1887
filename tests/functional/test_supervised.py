"""Whole SFT, DPO and RM runs of a tiny model in this process."""

import math
import shutil

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaMLP

from nemo_rl import UserError, export, train
from nemo_rl.cli import main
from nemo_rl.models.policy.policy import Policy
from tests.support.models import load_plain, plain_logprobs, save_tiny_model, tiny_tokenizer
from tests.support.runs import (
    assert_same_run,
    demonstrations,
    pairs,
    say,
    stage_overrides,
    untimed,
    weights_of,
    write_rows,
)

ALGORITHMS = ["sft", "dpo", "rm"]


def reply_logprobs(model, prompt, reply):
    tokenizer = tiny_tokenizer()
    texts = f"<bos><user>{prompt}<eos><assistant>", f"{reply}<eos>"
    return plain_logprobs(model, *(tokenizer.encode(text, add_special_tokens=False) for text in texts))


def test_sft_learns_shows_a_row_and_validates_on_every_token_once(stage, tmp_path, tiny_model, capsys):
    other = write_rows(tmp_path / "other.jsonl", demonstrations(300, start=100))  # more than one call's worth
    config = stage("sft", f"data.val_dataset_name=[{tmp_path}/sft_val.jsonl,{other}]", "sft.max_num_steps=9")
    first, *_, last = train(config).metrics
    model = load_plain(tiny_model())
    rows = demonstrations(5, start=20) + demonstrations(300, start=100)
    logprobs = [reply_logprobs(model, row["prompt"], row["response"]) for row in rows]
    assert first["val/loss"] == pytest.approx(-torch.cat(logprobs).mean().item(), rel=1e-5)
    assert first["val/sft_val/loss"] == pytest.approx(-torch.cat(logprobs[:5]).mean().item(), rel=1e-5)
    assert (first["val/count"], first["val/other/count"]) == (305, 300)
    assert last["val/loss"] < first["val/loss"] - 0.3
    printed = capsys.readouterr().out
    assert "<bos><user>say 0?<eos><assistant>⟦0 ok<eos>⟧" in printed
    assert "notice" not in printed


@pytest.mark.parametrize(
    ("algorithm", "size", "step"),
    [
        ("rm", "rm.global_batch_size=32", "11 rows, 5 held out, 11 in each step"),
        ("grpo", "grpo={num_prompts_per_step: 32, global_batch_size: 16}", "7 prompts x 4 responses, 2 updates"),
    ],
)
def test_a_run_on_few_rows_tells_its_real_step_and_how_to_use_the_result(stage, capsys, algorithm, size, step):
    result = train(stage(algorithm, size, f"{algorithm}.max_num_steps=1"))
    printed = capsys.readouterr().out
    assert step in printed
    assert f"nemo-rl export {result.checkpoint} OUT" in printed
    assert (f"nemo-rl chat {result.checkpoint}" in printed) == (algorithm != "rm")


@pytest.mark.parametrize("algorithm", ["dpo", "rm"])
def test_a_preference_is_learned_from_a_first_loss_of_ln_2(stage, algorithm):
    before, first, *_, last = train(stage(algorithm, f"{algorithm}.max_num_steps=6")).metrics
    assert (before["val/loss"], first["train/loss"]) == pytest.approx((math.log(2),) * 2, abs=1e-6)
    assert last["val/accuracy"] == 1
    assert last["val/margin"] == pytest.approx(last["val/chosen_reward"] - last["val/rejected_reward"])


@pytest.mark.parametrize(
    "options",
    [
        dict(beta=0.5, label_smoothing=0.2, preference_loss_weight=0.7, sft_loss_weight=0.1),
        dict(preference_average_log_probs=True, sft_average_log_probs=True, sft_loss_weight=2),
        dict(preference_loss="ipo", beta=0.3, reference_policy_kl_penalty=5),
        dict(preference_loss="ipo", preference_average_log_probs=False),
    ],
)
def test_every_dpo_key_gives_the_loss_written_out(stage, tmp_path, tiny_model, options):
    result = train(stage("dpo", *(f"dpo.{key}={value}" for key, value in options.items())))
    policy, reference = load_plain(export(result.checkpoint, tmp_path / "out")), load_plain(tiny_model())
    is_ipo, beta, losses = "preference_loss" in options, options.get("beta", 0.1), []
    reduce = torch.mean if options.get("preference_average_log_probs", is_ipo) else torch.sum
    for row in pairs(5, start=20):
        chosen, rejected, chosen_before, rejected_before = (
            reply_logprobs(model, row["prompt"], row[side])
            for model in (policy, reference)
            for side in ("chosen", "rejected")
        )
        gap = reduce(chosen - chosen_before) - reduce(rejected - rejected_before)
        p, doubt = torch.sigmoid(beta * gap), options.get("label_smoothing", 0)
        preference = (gap - 1 / (2 * beta)) ** 2 if is_ipo else -(1 - doubt) * p.log() - doubt * (1 - p).log()
        likelihood = chosen.mean() if options.get("sft_average_log_probs") else chosen.sum()
        kl = ((chosen_before - chosen).exp() - (chosen_before - chosen) - 1).mean()
        losses.append(
            options.get("preference_loss_weight", 1) * preference
            - options.get("sft_loss_weight", 0) * likelihood
            + options.get("reference_policy_kl_penalty", 0) * kl
        )
    assert result.metrics[-1]["val/loss"] == pytest.approx(torch.stack(losses).mean().item(), rel=1e-4)


def test_a_pair_s_prompt_and_its_reference_are_computed_once(stage, tmp_path, monkeypatch):
    rows = write_rows(tmp_path / "long.jsonl", [{"prompt": c * 96, "chosen": "1", "rejected": "n"} for c in "xyz"])
    passes, forward = [], LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda s, x: passes.append((x.shape[1], x.requires_grad)) or forward(s, x))
    options = [f"data.dataset_name={rows}", "data.val_dataset_name=null", "dpo.global_batch_size=1"]
    for steps in (4, 9):  # three epochs, with a restart
        train(stage("dpo", *options, f"dpo.max_num_steps={steps}", "policy.max_tokens_per_micro_batch=8"))
    long = [one for one in passes if one[0] > 50]
    assert (long.count((102, False)), long.count((102, True)), len(long)) == (2 * 3, 2 * 9, 24)  # two layers


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    "options", [[], ["policy.lora={rank: 2, dropout: 0.3}", "policy.precision=bf16"]], ids=["full", "lora"]
)
def test_a_run_stopped_at_every_step_equals_an_unbroken_one_bit_for_bit(stage, tmp_path, algorithm, options):
    options = [*options, f"{algorithm}.val_period=1", f"{algorithm}.warmup_steps=2"]
    unbroken = train(stage(algorithm, *options, f"{algorithm}.max_num_steps=4", f"logger.log_dir={tmp_path}/whole"))
    for steps in range(1, 5):  # an epoch has three
        resumed = train(stage(algorithm, *options, f"{algorithm}.max_num_steps={steps}"))
    assert untimed(resumed.metrics) == untimed(unbroken.metrics)
    torch.testing.assert_close(weights_of(resumed.checkpoint), weights_of(unbroken.checkpoint), rtol=0, atol=0)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_micro_batches_change_nothing(stage, tmp_path, algorithm):
    limits = [f"{algorithm}.micro_batch_size=1", "policy.max_tokens_per_micro_batch=3", "seed=42"]
    runs = [train(stage(algorithm, limit, f"logger.log_dir={tmp_path}/{i}")) for i, limit in enumerate(limits)]
    for run in runs[:2]:
        assert untimed(run.metrics)[-1] == pytest.approx(untimed(runs[2].metrics)[-1], rel=1e-4, abs=1e-6)


def test_a_derived_batch_size_counts_pairs_and_is_kept(stage, monkeypatch):
    sizes, original = [], Policy.train
    monkeypatch.setattr(Policy, "train", lambda s, batch, *rest: sizes.append(len(batch)) or original(s, batch, *rest))
    derived = ["dpo.micro_batch_size=1", "dpo.gradient_accumulation_steps=3", "dpo.max_num_steps=1"]
    for options in (derived, ["dpo.micro_batch_size=3", "dpo.gradient_accumulation_steps=1"]):
        train(stage("dpo", "dpo.global_batch_size=null", *options))
    assert sizes == [6, 6]


@pytest.mark.parametrize(("family", "options"), [("llama", []), ("gpt2", ["policy.lora.rank=2"]), ("qwen3_next", [])])
def test_a_reward_model_s_export_scores_a_padded_batch_as_training_did(stage, tiny_model, family, options):
    config = stage("rm", f"policy.model_name={tiny_model(family)}", "checkpoint.export_final=true", *options)
    result = train(config)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(result.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.model)
    chats = [[say("user", row["prompt"]), say("assistant", row["rejected"])] for row in pairs(5, start=20)]
    scores = model(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits
    assert scores.shape == (5, 1)
    assert result.metrics[-1]["val/rejected_reward"] == pytest.approx(scores.mean().item(), rel=1e-4)
    with pytest.raises(UserError, match="cannot write text"):
        train(stage("sft", f"policy.model_name={result.model}"))


def test_centering_adds_the_square_of_a_pair_s_sum(stage, tmp_path):
    one = write_rows(tmp_path / "one.jsonl", pairs(1, start=30))
    row = train(stage("rm", "rm.center_coeff=3", f"data.val_dataset_name={one}")).metrics[-1]
    total = row["val/chosen_reward"] + row["val/rejected_reward"]
    assert row["val/loss"] == pytest.approx(math.log1p(math.exp(-row["val/margin"])) + 3 * total**2, rel=1e-6)


def test_a_model_that_was_replaced_is_not_resumed_from_unasked(stage, tmp_path):
    options = [f"policy.model_name={save_tiny_model(tmp_path / 'base')}"]
    train(stage("dpo", *options))
    save_tiny_model(tmp_path / "base", seed=1)
    with pytest.raises(UserError, match="the initial model: 'weights"):
        train(stage("dpo", *options, "dpo.max_num_steps=3"))


def test_each_idle_key_gets_one_notice(stage, capsys):
    idle = ["dpo.beta=0.3", "dpo.max_num_steps=3", "generation.top_p=0.5", "data.chosen_key=x", "data.pin_memory=true"]
    train(stage("sft", *idle, "data.tokenization.padding_side=left", "policy.lora.alpha=2", "data.max_prompt_length=4"))
    named = [line.split()[1] for line in capsys.readouterr().out.splitlines() if "has no effect" in line]
    assert sorted(named) == [
        *["data.chosen_key", "data.max_prompt_length", "data.pin_memory", "data.tokenization.padding_side"],
        *["dpo", "generation.top_p", "policy.lora"],
    ]


@pytest.mark.parametrize(
    ("algorithm", "override", "message"),
    [
        ("sft", "data.dataset_name={}/odd.jsonl", "['foo', 'bar']; set data.prompt_key and data.response_key"),
        ("dpo", "data.dataset_name={}/odd.jsonl", "['foo', 'bar']; set data.prompt_key, data.chosen_key"),
        ("sft", "data.tokenization.max_length=4", "no row is left. Dropped 11 of 11 rows with nothing to train on"),
        ("sft", "data.tokenization.max_length=999", "above policy.max_seq_len"),
        ("sft", "policy.chat_template=chatlm", "none of chatml"),
        ("sft", "policy.chat_template_kwargs.thinking=true", "policy.chat_template_kwargs.thinking"),
        ("sft", "policy.lora={{rank: 2, target_modules: [q_proj, qproj]}}", "target_modules: 'qproj' matches none"),
        ("sft", "policy.lora={{rank: 2, target_modules: lm_head}}", "target_modules: 'lm_head' matches none"),
        ("sft", "sft.micro_batch_size=3", "must divide"),
        ("sft", "data.dataset_name=https://me:hunter2@localhost/a.jsonl", "would reach logs"),
        ("dpo", "dpo={{preference_loss: ipo, label_smoothing: 0.1}}", "label_smoothing"),
        ("ppo", "ppo.critic.global_batch_size=5", "critic.global_batch_size (5) must divide"),
        ("ppo", "ppo.critic.cluster.gpus_per_node=64", "ppo.critic.cluster.gpus_per_node: asked for 64"),
        ("ppo", "ppo.critic.model_name={}/nowhere", "ppo.critic.model_name: there is no folder"),
        ("ppo", "ppo.env.reward=model:{}/model", "has no scoring head"),
    ],
)
def test_a_mistake_is_named_before_any_weights_load(tmp_path, tiny_model, capsys, algorithm, override, message):
    weightless = shutil.copytree(tiny_model(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    write_rows(tmp_path / "odd.jsonl", [{"foo": "a", "bar": "b"}])
    assert main([algorithm, *stage_overrides(algorithm, tmp_path, weightless), override.format(tmp_path)]) == 2
    printed = capsys.readouterr().err
    assert message in printed
    assert "hunter2" not in printed


def test_a_run_that_counts_packs_fills_its_steps_and_resumes(stage, tmp_path):
    rows = write_rows(tmp_path / "texts.jsonl", [{"text": "x" * (1 + index % 9)} for index in range(36)])
    options = [f"data.dataset_name={rows}", "data.tokenization.max_length=14"]
    options += ["sft={batch_unit: packs, global_batch_size: 6, max_num_steps: null, max_num_epochs: 2}"]
    options += ["sft={warmup_steps: 2, warmup_counts_from_zero: true, decay_norms_and_biases: false, val_period: 2}"]
    whole = train(stage("sft", *options))
    steps = [row for row in whole.metrics if "train/loss" in row]
    tokens = sum(3 + index % 9 for index in range(36))  # with a start and an end token
    assert sum(row["train/tokens"] for row in steps) == 2 * tokens
    assert len(steps) <= 8
    assert all(row["train/tokens"] <= 6 * 14 for row in steps)

    shutil.rmtree(tmp_path / "sft")
    train(stage("sft", *options), callbacks=[lambda step, metrics: step == 2])
    assert_same_run(train(stage("sft", *options)), whole)
