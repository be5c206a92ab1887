"""Options that change one thing each."""

import asyncio
import time
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch

from nemo_rl import UserError, train
from nemo_rl.algorithms.advantages.resampling import resampling_weights
from nemo_rl.config.objective import ResamplingConfig
from nemo_rl.config.recovery import RecoveryConfig
from nemo_rl.config.rollouts import DynamicSamplingConfig
from nemo_rl.config.training import UpdateConfig
from nemo_rl.data.chat.replies import ReplyReader
from nemo_rl.distributed.timeouts import Timeouts
from nemo_rl.models.policy.policy import Policy
from nemo_rl.rollouts.dynamic_sampling import DynamicSampling
from nemo_rl.runtime.lifecycle.schedule import learning_rate
from nemo_rl.tracking.run_folder import RunFolder
from nemo_rl.tracking.trackers import sender
from tests.support.chats import TOOLS
from tests.support.runs import read_rows, weights_of, write_rows
from tests.support.scripted import byte_template, call, task, theatre


def test_the_warm_ups_start_and_the_cosines_periods():
    options = UpdateConfig(warmup_steps=2, warmup_start_ratio=0.5, lr_schedule="cosine", lr_cycles=1)
    assert [learning_rate(1, options, step, 6) for step in range(1, 7)] == pytest.approx([0.75, 1, 1, 0.5, 0, 0.5])


def test_the_power_of_resampling():
    weights = resampling_weights(torch.tensor([-2.0, 0.5]), ResamplingConfig(method="pow", power=3))
    assert weights.tolist() == pytest.approx([8, 0.125])


@pytest.mark.parametrize(("ratio", "rounds"), [(0.25, 1), (0.6, 3)])
def test_replacing_samples_until_it_has_its_share(ratio, rounds):
    varied, flat = ([SimpleNamespace(reward=reward, metrics={}) for reward in own] for own in ([0, 1], [1, 1]))
    choose = DynamicSampling(DynamicSamplingConfig(mode="replace", min_replace_ratio=ratio), 4, "")
    groups, metrics = choose(lambda: [varied, flat, flat, flat])
    assert (groups, metrics["sampling_rounds"]) == ([varied] * 4, rounds)


def test_nodes_are_waited_for_only_after_a_fault():
    options = RecoveryConfig(node_wait_seconds=77)
    assert Timeouts.of(options).for_nodes < Timeouts.of(options, after_a_fault=True).for_nodes == 77


def test_threads_are_capped():
    running, peaks = [], []

    def work():
        running.append(1)
        time.sleep(0.05)
        peaks.append(len(running))
        running.pop()

    async def six(caller):
        await asyncio.gather(*(caller.call(work) for _ in range(6)))

    with theatre(max_threads=2) as play:
        asyncio.run(six(play.runner.environments.services.caller))
    assert max(peaks) == 2


def test_a_response_template_reads_the_calls():
    calls = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
    fields = {"note": {"open": "<note>", "close": "</note>", "content": "text"}, "tool_calls": calls}
    form = ReplyReader(byte_template(), response_template={"start_anchor": "<|im_start|>assistant\n", "fields": fields})
    message = form.read(f"<note>so</note>{call('look', at='x')}", "<|im_start|>assistant\n", TOOLS, 1)
    assert (message["note"], message["tool_calls"][0]["function"]["arguments"]) == ("so", {"at": "x"})


def test_a_tool_is_made_from_its_options(tmp_path):
    (tmp_path / "t.py").write_text(
        "def make(by: int):\n    def times(n: int):\n        return n * by\n    return times"
    )
    with theatre(tools=[{"function": f"{tmp_path}/t.py:make", "kwargs": {"by": "7"}}]) as play:
        assert play.play(call("times", n=6), "Done.", on=task(answer=1)).earlier[1]["content"] == "42"


def test_prompts_validation_and_the_order_of_updates(toy, tmp_path, monkeypatch):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"say {i}", "kind": "x" * i} for i in range(6)])
    (tmp_path / "kind.py").write_text("def reward(data_source):\n    return len(data_source)")
    groups, update = [], Policy.train
    monkeypatch.setattr(Policy, "train", lambda *own: groups.append(int(own[1].scalars["group"][0])) or update(*own))
    overrides = [f"data.dataset_name={rows}", f"data.val_dataset_name={rows}", "data.prompt_template=do {prompt} now"]
    overrides += ["data.val_max_samples=2", "grpo.val_generation={num_generations_per_prompt: 3, temperature: 1}"]
    overrides += ["grpo.val_at_start=false", "grpo.max_num_steps=1", "grpo.num_prompts_per_step=6"]
    overrides += ["grpo.global_batch_size=4", "grpo.shuffle_updates=false", "grpo.env.data_source_key=kind"]
    overrides += [f"grpo.env.reward={tmp_path}/kind.py:reward", "policy.chat_template=q{{ messages[-1].content }}"]
    result = train(toy(*overrides, "checkpoint.export_freq=1", f"checkpoint.export_dir={tmp_path}/out"))
    assert [(row["step"], row["val/count"]) for row in result.metrics] == [(1, 2)]
    answers = read_rows(result.log_dir / "validation/step_1.jsonl")
    assert len({(row["group"], row["response"]) for row in answers}) == 6
    assert all(row["prompt"].endswith(f"qdo say {row['reward']:g} now") for row in answers)
    assert groups == sorted(groups) and len(groups) == 6
    assert (tmp_path / "out/step_1/model.safetensors").exists()


def test_options_without_a_meaning_here_get_a_notice(toy, capsys):
    idle = ["checkpoint.map_location=cpu", "data.prefetch_factor=2", "generation.early_stopping=true"]
    train(toy(*idle, "grpo.max_num_steps=1"))
    printed = capsys.readouterr().out
    assert all(f"{key.partition('=')[0]} has no effect" in printed for key in idle)


def test_the_tables_that_trackers_get(tmp_path):
    folder = RunFolder(tmp_path)
    for step in (2, 3):
        folder.write_rows("rollouts", step, [{"response": "a", "reward": 1.0}] * 5)
    tables = [sender._tables(folder, step, {"num_samples": 4, "sample_period": 3}, Future()) for step in (2, 3)]
    assert [[len(table.rows) for table in own.values()] for own in tables] == [[], [4]]


def test_sft_trains_the_last_turn_alone(stage, tmp_path):
    def loss(weight, *overrides):
        chat = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
        rows = write_rows(tmp_path / "chat.jsonl", [{"messages": [chat[0], chat[1] | {"weight": weight}, *chat[2:]]}])
        own = [f"data.dataset_name={rows}", "sft.max_num_steps=1", "sft.global_batch_size=1", "checkpoint.resume=never"]
        return train(stage("sft", *own, *overrides)).metrics[-1]["train/loss"]

    assert loss(1, "sft.train_on=last") == loss(0) != loss(1)


def test_adams_rates_and_frozen_weights(stage, tiny_model):
    """Without memory, an update moves a weight by the learning rate, so two move it by 0 or twice that."""
    own = ["sft.adam_betas=[0, 0]", "sft.adam_eps=1e-20", "sft.weight_decay=0", "policy.frozen=['*.layers.0.*']"]
    after = weights_of(train(stage("sft", *own)).checkpoint)
    before = weights_of(train(stage("sft", "sft.learning_rate=0", "checkpoint.resume=never")).checkpoint)
    moved = {name: (after[name] - before[name]).abs().mul(1000).round(decimals=2).unique().tolist() for name in after}
    assert moved["model.layers.1.mlp.up_proj.weight"] == [0, 2]
    assert moved["model.layers.0.mlp.up_proj.weight"] == [0]
    with pytest.raises(UserError, match=r"policy\.frozen matches every weight"):
        train(stage("sft", "policy.frozen=['*']", "checkpoint.resume=never"))


def test_the_value_clip_and_the_limit_on_the_log_prob_gap(stage):
    own = ["ppo.max_num_steps=1", "ppo.critic.num_epochs_per_step=3", "ppo.value_learning_rate=0.01"]
    clipped = train(stage("ppo", *own, "ppo.value_clip_ratio=1e-6", "ppo.max_logprob_error=1e-30"))
    assert "ppo.max_logprob_error is 1e-30" in (clipped.log_dir / "training.log").read_text()
    free = train(stage("ppo", *own, "ppo.value_clip_ratio=null", "checkpoint.resume=never"))
    assert free.metrics[-1]["train/value_clip_fraction"] == 0 < clipped.metrics[-1]["train/value_clip_fraction"]
