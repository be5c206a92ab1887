"""Whole GRPO runs of a tiny model in this process."""

import asyncio
import shutil
from contextlib import redirect_stdout
from statistics import fmean

import pytest
import torch
import transformers
from filelock import FileLock
from safetensors.torch import load_file
from transformers.models.llama.modeling_llama import LlamaMLP

from nemo_rl import UserError, export, load_config, train
from nemo_rl.cli import main
from tests.support.models import EOS, TEMPLATE, load_plain
from tests.support.runs import read_rows, toy_overrides, untimed, weights_of, write_rows


def test_a_run_learns_and_leaves_its_records(toy, tmp_path, capsys):
    config = toy(
        "grpo.max_num_steps=12", "grpo.learning_rate=1e-2", "grpo.val_period=5", "checkpoint.export_final=true"
    )
    result = train(config)
    steps = result.metrics[1:]
    assert fmean(s["train/reward"] for s in steps[-3:]) > fmean(s["train/reward"] for s in steps[:3]) + 0.3
    assert all(step["train/logprob_error"] < 1e-5 and step["time/step"] > 0 for step in steps)
    assert {row["step"]: row["val/count"] for row in result.metrics if "val/count" in row} == {0: 5, 5: 5, 10: 5, 12: 5}
    assert load_config("grpo", result.log_dir / "config.yaml") == config

    rollouts = read_rows(result.log_dir / "rollouts/step_1.jsonl")
    assert [row["group"] for row in rollouts] == [0] * 4 + [1] * 4 + [2] * 4
    assert all(row["reward"] == sum(map(str.isdigit, row["response"])) / 6 for row in rollouts)
    assert sum(row["advantage"] for row in rollouts) == pytest.approx(0, abs=1e-5)

    model, tokenizer = load_plain(result.model), transformers.AutoTokenizer.from_pretrained(result.model)
    for row in read_rows(result.log_dir / "validation/step_12.jsonl"):
        prompt = tokenizer(row["prompt"], add_special_tokens=False, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=6)[0, prompt.input_ids.shape[1] :]
        assert tokenizer.decode(tokens, skip_special_tokens=True) == row["response"]
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("step 12/12", "before", "Example: say", f"Model: {result.model}"))
    assert "notice" not in printed


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_stopped_at_every_step_equals_an_unbroken_one_bit_for_bit(toy, tmp_path, precision):
    options = [f"policy.precision={precision}", "grpo.kl_coeff=0.5", "grpo.global_batch_size=4"]
    options += ["grpo.num_epochs_per_step=2", "grpo.warmup_steps=2", "grpo.val_period=1"]
    unbroken = train(toy(*options, "grpo.max_num_steps=4", f"logger.log_dir={tmp_path}/unbroken"))
    for steps in range(1, 5):  # an epoch has three
        resumed = train(toy(*options, f"grpo.max_num_steps={steps}"))
        with (resumed.log_dir / "metrics.jsonl").open("a") as file:  # as if killed two steps after that save
            file.write(f'{{"step": {steps + 1}}}\n{{"step": {steps + 2}, "tra' * (steps < 4))
    assert untimed(resumed.metrics) == untimed(unbroken.metrics)
    assert resumed.metrics[-1]["train/kl"] > 0
    torch.testing.assert_close(weights_of(resumed.checkpoint), weights_of(unbroken.checkpoint), rtol=0, atol=0)


def test_skipping_groups_without_advantage_changes_nothing_over_several_updates(toy, tmp_path):
    (tmp_path / "reward.py").write_text("def reward(response, answer):\n    return len(set(response)) * (answer % 2)\n")
    options = ["grpo.global_batch_size=4", "grpo.num_epochs_per_step=2", "grpo.adam_eps=1e-3"]
    skipping = train(toy(*options))
    whole = train(toy(*options, "grpo.entropy_coeff=1e-30", f"logger.log_dir={tmp_path}/whole"))
    assert [sum(row["train/skipped_samples"] for row in run.metrics[1:]) > 0 for run in (skipping, whole)] == [1, 0]
    assert all(row["train/logprob_error"] < 1e-5 for row in skipping.metrics[1:])
    torch.testing.assert_close(weights_of(skipping.checkpoint), weights_of(whole.checkpoint), rtol=1e-4, atol=1e-6)


def test_a_changed_run_is_not_resumed_unasked_and_nothing_is_lost(toy, tmp_path):
    first = train(toy())
    assert train(toy("grpo.micro_batch_size=2", "grpo.val_period=1")).metrics == first.metrics
    with pytest.raises(UserError, match=r"(?s)grpo.learning_rate: 0.001 -> 0.5.*allow_changes.*resume=never"):
        train(toy("grpo.learning_rate=0.5"))
    with pytest.raises(UserError, match="the training data's hash"):
        train(toy(f"data.dataset_name={tmp_path}/val.jsonl"))
    (tmp_path / "reward.py").write_text("def reward():\n    return 1\n")
    with pytest.raises(UserError, match="the reward's hash"):
        train(toy())

    further = train(toy("checkpoint.allow_changes=true", "grpo.max_num_steps=3"))
    assert further.metrics[:3] == first.metrics
    afresh = train(toy("checkpoint.resume=never", "grpo.max_num_steps=1"))
    assert [row["step"] for row in afresh.metrics] == [0, 1]
    assert [read_rows(path) for path in afresh.log_dir.glob("replaced_*/metrics.jsonl")] == [further.metrics]
    assert len(list(afresh.log_dir.glob("checkpoints/replaced_*/step_*"))) == 2


def test_resuming_from_a_damaged_or_a_named_checkpoint(toy, tmp_path):
    whole = train(toy("grpo.max_num_steps=3", "checkpoint.save_freq=1", "checkpoint.keep_last=null"))
    shutil.rmtree(whole.checkpoint / "policy/optimizer")
    assert untimed(train(toy("grpo.max_num_steps=3")).metrics) == untimed(whole.metrics)
    start = f"checkpoint.resume={whole.checkpoint.with_name('step_2')}"
    branch = train(toy("grpo.max_num_steps=3", start, f"logger.log_dir={tmp_path}/branch"))
    assert untimed(branch.metrics) == untimed(whole.metrics[3:])


def test_saving_by_time(toy):
    result = train(toy("checkpoint.save_minutes=1e-9"))
    assert sorted(path.name for path in result.checkpoint.parent.glob("step_*")) == ["step_1", "step_2"]


def test_a_derived_batch_size_is_printed_and_kept(toy, capsys):
    train(toy("grpo.micro_batch_size=2", "grpo.gradient_accumulation_steps=3", "grpo.max_num_steps=1"))
    printed = capsys.readouterr().out
    assert "grpo.global_batch_size is 6" in printed
    assert "2 updates" in printed
    train(toy("grpo.micro_batch_size=3", "grpo.gradient_accumulation_steps=2"))
    assert "grpo.global_batch_size is 6: as in the checkpoint" in capsys.readouterr().out


def test_another_function_of_the_reward_s_file_is_a_change(toy, tmp_path):
    (tmp_path / "reward.py").write_text("def reward():\n    return 1\ndef other():\n    return 0\n")
    train(toy())
    with pytest.raises(UserError, match="the reward's hash"):
        train(toy(f"grpo.env.reward={tmp_path}/reward.py:other"))


def test_an_earlier_export_is_never_given_as_the_result(toy):
    train(toy("checkpoint.export_final=true"))
    train(toy("grpo.max_num_steps=3"))
    result = train(toy("grpo.max_num_steps=3", "checkpoint.export_final=true"))
    torch.testing.assert_close(load_file(result.model / "model.safetensors"), weights_of(result.checkpoint))


def test_resuming_into_another_run_s_folder_keeps_its_records(toy, tmp_path):
    other = train(toy("grpo.max_num_steps=3"))
    train(toy("grpo.max_num_steps=1", f"logger.log_dir={tmp_path}/mine"))
    train(toy(f"checkpoint.save_dir={tmp_path}/mine/checkpoints"))
    assert [read_rows(path) for path in other.log_dir.glob("replaced_*/metrics.jsonl")] == [other.metrics]


@pytest.mark.parametrize(
    ("options", "passes"), [([], 1), (["policy.gradient_checkpointing=true"], 2), (["grpo.num_epochs_per_step=2"], 3)]
)
def test_no_token_is_run_twice_without_need(toy, tmp_path, monkeypatch, options, passes):
    rows = write_rows(tmp_path / "one.jsonl", [{"prompt": "x" * 96}])  # 100 tokens in the template
    lengths, original = [], LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: lengths.append(x.shape[1]) or original(self, x))
    options = [*options, "grpo.num_prompts_per_step=1", "grpo.max_num_steps=1", "data.val_dataset_name=null"]
    train(toy(f"data.dataset_name={rows}", *options))
    with_prompt = [length for length in lengths if length >= 100]
    assert len(with_prompt) == 2 * (1 + passes)  # two layers: the engine's prefill, and the trainer's passes
    assert max(with_prompt) <= 100 + 4 * 5


def test_weights_that_are_cut_off_are_named(toy, tmp_path, tiny_model):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:5000])
    with pytest.raises(UserError, match=r"policy\.model_name: cannot load"):
        train(toy(f"policy.model_name={folder}"))


def test_a_penalty_leaves_the_ratio_at_1_and_raises_no_false_alarm(toy):
    step = train(toy("generation.repetition_penalty=1.5", "generation.temperature=0.5")).metrics[-1]
    assert step["train/ratio"] == 1
    assert "train/logprob_error" not in step


def test_validation_gives_every_row_once_and_a_figure_per_data_set(toy, tmp_path):
    (tmp_path / "reward.py").write_text("def reward(answer):\n    return answer == 'yes'\n")
    easy = write_rows(tmp_path / "easy.jsonl", [{"prompt": f"e{i}", "answer": "yes"} for i in range(11)])
    row = train(toy(f"data.val_dataset_name=[{tmp_path}/val.jsonl, {easy}]", "generation.max_num_seqs=3")).metrics[0]
    assert (row["val/count"], row["val/accuracy"], row["val/easy/accuracy"], row["val/val/count"]) == (
        16,
        11 / 16,
        1,
        5,
    )


def test_every_end_token_of_the_model_stops_and_the_length_limit_holds(toy, tmp_path, tiny_model):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    transformers.GenerationConfig(eos_token_id=[EOS, *range(6, 16)]).save_pretrained(folder)  # the digits
    result = train(toy(f"policy.model_name={folder}", "generation.max_new_tokens=null", "policy.max_seq_len=15"))
    rows = [row for step in (1, 2) for row in read_rows(result.log_dir / f"rollouts/step_{step}.jsonl")]
    assert {row["stop_reason"] for row in rows} == {"stop", "length"}
    assert all(row["reward"] == 0 for row in rows)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next", "mamba", "gpt2", "qwen2", "llama"])
def test_an_export_of_an_unchanged_model_is_that_model(toy, tmp_path, tiny_model, family, capsys):
    result = train(toy(f"policy.model_name={tiny_model(family)}", "grpo.learning_rate=0", "grpo.max_num_steps=1"))
    assert ("Packing would not be exact" in capsys.readouterr().out) == (family == "mamba")
    assert result.metrics[1]["train/logprob_error"] < 1e-5
    assert main(["export", str(result.log_dir), str(tmp_path / "out")]) == 0
    exported, original = load_plain(tmp_path / "out"), load_plain(tiny_model(family))
    torch.testing.assert_close(exported.state_dict(), original.state_dict(), rtol=0, atol=0)
    tied = exported.get_output_embeddings().weight is exported.get_input_embeddings().weight
    assert tied == original.config.tie_word_embeddings
    with pytest.raises(UserError, match="not an empty folder"):
        export(result.checkpoint, tmp_path / "out")


def test_a_template_from_a_file_is_used_and_exported(toy, tmp_path, tiny_model):
    folder = shutil.copytree(tiny_model(), tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    with pytest.raises(UserError, match=r"policy\.chat_template"):
        train(toy(f"policy.model_name={folder}"))
    (tmp_path / "mine.jinja").write_text(TEMPLATE + "so")
    result = train(toy(f"policy.model_name={folder}", f"policy.chat_template={tmp_path}/mine.jinja"))
    assert read_rows(result.log_dir / "rollouts/step_1.jsonl")[0]["prompt"].endswith("<assistant>so")
    out = export(result.checkpoint, tmp_path / "out", "bf16")
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE + "so"
    assert transformers.AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16


def test_it_runs_inside_a_notebook_s_event_loop(toy):
    async def cell():
        return train(toy())

    assert len(asyncio.run(cell()).metrics) == 3


def test_options_without_effect_get_a_notice_and_text_stays_text(toy, tmp_path, capsys):
    val = write_rows(tmp_path / "odd.jsonl", [{"prompt": "\x1b[2J [bold]"}])
    idle = ["grpo.min_lr_ratio=0.5", "generation.vllm_cfg.enforce_eager=true", "grpo.clip_ratio=0.3"]
    train(toy(*idle, f"data.val_dataset_name={val}"))
    printed = capsys.readouterr().out
    assert printed.count("has no effect") == 3
    assert "Example: \\x1b[2J [bold]" in printed
    assert "\x1b" not in printed


def test_a_terminal_without_unicode_gets_escapes(toy, tmp_path):
    val = write_rows(tmp_path / "accents.jsonl", [{"prompt": "café"}])
    with (tmp_path / "out").open("w", encoding="ascii") as terminal, redirect_stdout(terminal):
        train(toy(f"data.val_dataset_name={val}"))
    assert "Example: caf\\xe9" in (tmp_path / "out").read_text()


def test_a_second_run_in_the_same_folder_is_refused(toy):
    toy().log_dir.mkdir()
    with FileLock(toy().log_dir / ".lock"), pytest.raises(UserError, match="another run is using"):
        train(toy())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.dataset_name={}/gone.jsonl", "gone.jsonl"),
        ("data.dataset_name={}/broken.jsonl", "broken.jsonl, line 2"),
        ("data.dataset_name={}/empty.jsonl", "empty"),
        ("data.prompt_key=riddle", "riddle"),
        ("data.max_prompt_length=2", "no row is left. Dropped 7 of 7 rows whose prompt is longer"),
        ("policy.model_name={}/nowhere", "policy.model_name: there is no folder"),
        ("policy.model_name=not a model", "policy.model_name: cannot load 'not a model'"),
        ("policy.max_seq_len=999", "the model's context has 128"),
        ("generation.max_new_tokens=128", "must be below policy.max_seq_len"),
        ("generation.backend=vllm", "generation.backend"),
        ("cluster.gpus_per_node=64", "asked for 64 GPUs, and"),
        ("cluster.workers_per_node=5000", "asked for 5000 workers"),
        ("cluster.num_nodes=2", "asked for 2 nodes, and 1 is available"),
        ("policy.dtensor_cfg.data_parallel_size=2", "the cluster has 1 workers"),
        ("grpo.env.reward={}/bad.py:raises", "ZeroDivisionError"),
        ("grpo.env.reward={}/bad.py:nan", "nan"),
        ("checkpoint.resume={}/nowhere", "checkpoint.resume: there is no checkpoint"),
        ("logger.log_dir={}/bad.py/run", "cannot write to"),
    ],
)
def test_a_mistake_is_named_before_any_weights_load(tmp_path, tiny_model, capsys, override, message):
    weightless = shutil.copytree(tiny_model(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "broken.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    (tmp_path / "empty.jsonl").write_text("")
    (tmp_path / "bad.py").write_text("def raises():\n    return 1 / 0\ndef nan():\n    return float('nan')\n")
    assert main(["grpo", *toy_overrides(tmp_path, weightless), override.format(tmp_path)]) == 2
    assert message in capsys.readouterr().err
