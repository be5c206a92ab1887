"""What a loop or a notebook may do out of order: errors in mid-step, calls between the steps, and a closed run."""

import subprocess
import sys
import weakref
from dataclasses import replace
from functools import partial

import pandas as pd
import pytest
import torch

import nemo_rl
from nemo_rl import UserError, start, train
from nemo_rl.models.weight_sync import WeightSync
from tests.functional.test_loops import elsewhere, steps_of, transformers_logprobs
from tests.support.runs import assert_same_run, read_rows, stage_overrides


def supervised_step(run):
    run.log(run.policy.train(run.next_batch(), run.loss))


def grpo_step(run):
    batch = run.add_advantages(run.sample(), run.estimator)
    for minibatch in run.minibatches(batch, run.loss):
        run.log(run.policy.train(minibatch, run.loss))


def take_steps(run, step, count=None):
    for _ in run.steps(count):
        step(run)


def test_a_sync_between_the_steps_is_no_step_and_a_closed_run_says_so(toy, tmp_path):
    with start(toy()) as run:
        take_steps(run, grpo_step, 1)
        run.sync_weights()
        with pytest.raises(UserError, match=r"still open in this process.*run\.close"):
            start(toy())
        policy = weakref.ref(run.policy)
    assert run.result.checkpoint.name == "step_1"
    assert policy() is None
    for call in (run.steps, run.sample, run.save, lambda: run.policy, lambda: run.generate(["say 1"])):
        with pytest.raises(UserError, match="This run is closed"):
            call()
    assert (run.export(tmp_path / "out") / "model.safetensors").exists()


def test_the_logged_learning_rate_is_the_mean_of_those_that_the_updates_used(stage):
    def loop(run):
        for step in run.steps():
            batch = run.add_advantages(run.add_values(run.sample()), run.estimator)
            for rate in (0.25, 0.5) if step == 1 else (None,):
                run.policy.train(batch, run.loss, learning_rate=rate)
                run.critic.train(batch, MeanValue(), learning_rate=rate)

    class MeanValue(nemo_rl.Loss):
        needs = frozenset({"values"})

        def terms(self, batch, outputs):
            return {"loss": outputs["values"]}

    options = ["ppo.lr_schedule=constant", "ppo.value_learning_rate=2e-3", "ppo.critic.lr_schedule=constant"]
    _, explicit, scheduled = train(stage("ppo", *options), loop=loop).metrics
    assert (explicit["train/learning_rate"], explicit["train/value_learning_rate"]) == (0.375, 0.375)
    assert (scheduled["train/learning_rate"], scheduled["train/value_learning_rate"]) == (1e-3, 2e-3)


def saved_steps(tmp_path):
    return [folder.name for folder in (tmp_path / "run/checkpoints").glob("step_*")]


def test_an_error_after_a_sync_in_mid_step_does_not_save_half_a_step(toy, tmp_path):
    def two_updates_a_step(run):
        for _ in run.steps():
            grpo_step(run)
            run.sync_weights()
            run.sample()["misspelt"]
            grpo_step(run)

    with pytest.raises(KeyError):
        train(toy(), loop=two_updates_a_step)
    assert saved_steps(tmp_path) == []


@pytest.mark.parametrize("loop", [None, partial(take_steps, step=grpo_step)], ids=["built-in", "without a sync"])
def test_a_whole_step_is_saved_though_the_sync_at_its_end_fails(toy, tmp_path, monkeypatch, loop):
    publish = WeightSync.publish
    monkeypatch.setattr(WeightSync, "publish", lambda self, version: 1 / 0 if version else publish(self, version))
    with pytest.raises(ZeroDivisionError):
        train(toy(), loop=loop)
    assert saved_steps(tmp_path) == ["step_1"]


@pytest.mark.slow
def test_generate_in_an_asynchronous_run_samples_from_the_newest_weights(toy, tmp_path):
    errors = []

    def loop(run):
        for _ in run.steps():
            grpo_step(run)  # the next step's prompts are now being sampled with the older weights
            episodes = run.generate(["say 1", "say 2"], num_generations=3)
            assert [episode.task.question for episode in episodes] == ["say 1"] * 3 + ["say 2"] * 3
            batch = nemo_rl.batch_from_episodes(episodes)
            gaps = run.policy.forward(batch, "logprobs")["logprobs"] - batch["sampler_logprobs"]
            errors.append(float(gaps[batch["trained"]].abs().max()))

    result = train(toy("grpo.max_staleness=1", "grpo.max_num_steps=3", "grpo.learning_rate=1e-2"), loop=loop)
    assert errors == pytest.approx([0, 0, 0], abs=1e-4)
    assert all(row["train/grad_norm"] > 0 for row in result.metrics[1:])
    trained_on = [row for step in (1, 2, 3) for row in read_rows(result.log_dir / f"rollouts/step_{step}.jsonl")]
    assert len(trained_on) == 7 * 4  # the data's seven prompts, and none of the loop's
    assert max(row["staleness"] for row in trained_on) == 1


def test_a_notebook_goes_on_after_errors_as_if_there_had_been_none(stage, tmp_path):
    divisors = iter([0, 1])
    with start(stage("dpo"), callbacks=[lambda step, metrics: 0 / next(divisors)]) as run:
        run.next_batch()  # only to look at it
        with pytest.raises(ZeroDivisionError):
            take_steps(run, supervised_step)
        with pytest.raises(KeyError):
            take_steps(run, lambda run: run.next_batch()["misspelt"])
        take_steps(run, supervised_step)
    assert_same_run(run.result, train(stage("dpo", elsewhere(tmp_path))))


@pytest.mark.slow_except("[0]")
@pytest.mark.parametrize("staleness", [0, 1])
def test_a_step_that_failed_is_taken_again_with_the_same_prompts(toy, staleness):
    prompts = []

    def step(run):
        grpo_step(run)
        prompts.append([episode.task.question for episode in run.episodes])

    with start(toy(f"grpo.max_staleness={staleness}")) as run:
        with pytest.raises(KeyError):
            take_steps(run, lambda run: run.sample()["misspelt"])
        failed = [episode.task.question for episode in run.episodes]
        take_steps(run, step)
    assert prompts[0] == failed != prompts[1]


def test_a_callback_ends_a_loop_of_several_phases(stage, capsys):
    def phases(run):
        take_steps(run, supervised_step, 2)
        take_steps(run, supervised_step)
        run.log({"afterwards": 1})

    result = train(stage("sft", "sft.max_num_steps=4"), loop=phases, callbacks=[lambda step, metrics: step == 1])
    assert steps_of(result) == [0, 1]
    assert "afterwards is not recorded" in "".join(capsys.readouterr())


def test_an_update_after_the_last_step_does_not_bar_the_same_command(stage):
    def one_more(run, count):
        take_steps(run, supervised_step, count)
        supervised_step(run)

    first = train(stage("sft"), loop=partial(one_more, count=None))
    assert first.checkpoint.name == "step_3"
    assert train(stage("sft"), loop=partial(one_more, count=None)).checkpoint == first.checkpoint
    with pytest.raises(UserError, match="the steps: 2 -> 1"):
        train(stage("sft", "sft.max_num_steps=1"), loop=partial(one_more, count=None))
    with pytest.raises(UserError, match=r"the loop: .*one_more.*take_steps"):
        train(stage("sft"), loop=partial(take_steps, step=supervised_step))


@pytest.mark.parametrize(
    ("step", "message"),
    [(lambda run: take_steps(run, supervised_step, 1), "one at a time"), (lambda run: run.close(), "closes its run")],
)
def test_a_step_cannot_start_the_steps_again_or_close_the_run(stage, step, message):
    with pytest.raises(UserError, match=message):
        train(stage("sft"), loop=lambda run: take_steps(run, step))


@pytest.mark.parametrize("lora", [0, 4])
def test_a_supervised_loop_gets_the_reference_of_any_rows(stage, tiny_model, lora):
    with start(stage("dpo", "dpo.max_num_steps=1", "dpo.learning_rate=0.1", f"policy.lora.rank={lora}")) as run:
        supervised_step(run)
        own = run.batch_from_rows([{"prompt": "say 1", "chosen": "one", "rejected": "two"}], pairs=True)
        for batch in (run.next_batch(), run.add_logprobs(own, run.loss)):
            expected = transformers_logprobs(tiny_model(), batch)
            torch.testing.assert_close(batch.sum_per_sample(batch["reference_logprobs"]), expected)
            assert abs(run.policy.evaluate(batch, run.loss)["chosen_reward"]) > 1e-3


def test_prompts_and_pairs_are_read_as_they_were_meant(toy):
    with start(toy()) as run:
        episodes = run.generate(pd.DataFrame({"prompt": ["say 1", "say 2"]}), num_generations=2)
        assert [episode.task.question for episode in episodes] == ["say 1", "say 1", "say 2", "say 2"]

        batch = nemo_rl.batch_from_episodes([replace(episodes[0], masked=True), *episodes[1:]])
        (kept,) = run.minibatches(nemo_rl.batch_of_pairs(batch, [(0, 1), (2, 3)]), nemo_rl.DPOLoss())
        assert torch.equal(kept["tokens"], batch.select([2, 3])["tokens"])

        mistakes = {
            "was given one chat": lambda: run.generate([{"role": "user", "content": "say 1"}]),
            "whole numbers": lambda: run.generate(["say 1"], num_generations=2.5),
            r"from 0 to 3, not \[0, 4\]": lambda: nemo_rl.batch_of_pairs(batch, [(0, 4)]),
            r"not \[0, 1, 2\]": lambda: nemo_rl.batch_of_pairs(batch, [(0, 1, 2)]),
            "advantage.name": lambda: run.add_advantages(batch, nemo_rl.Estimator(lambda batch: batch["rewards"])),
        }
        for message, mistake in mistakes.items():
            with pytest.raises(UserError, match=message):
                mistake()


@pytest.mark.slow
def test_a_run_that_is_never_closed_says_what_is_saved(tmp_path, tiny_model):
    script = (
        "import sys, nemo_rl\n"
        "run = nemo_rl.start(nemo_rl.load_config('sft', None, sys.argv[1:]))\n"
        "for _ in run.steps(3):\n"
        "    run.policy.train(run.next_batch(), run.loss)\n"
    )
    options = ["sft.max_num_steps=4", "checkpoint.save_freq=2", "checkpoint.save_in_background=false"]
    command = [sys.executable, "-c", script, *stage_overrides("sft", tmp_path, tiny_model()), *options]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "nothing is saved after step 2" in ended.stdout + ended.stderr
    assert "Traceback" not in ended.stderr
