"""A user's own loop, callbacks, and a run that is driven by hand."""

import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import nemo_rl
from nemo_rl import UserError, start, train
from tests.support.runs import assert_same_run, read_rows, toy_overrides, untimed, weights_of

LOOPS = Path(__file__).parents[2] / "examples" / "loops"
FOUR = "grpo.max_num_steps=4"


def example(name):
    return runpy.run_path(str(LOOPS / f"{name}.py"))[name]


def elsewhere(tmp_path, name="other"):
    return f"logger.log_dir={tmp_path / name}"


def steps_of(result):
    return [row["step"] for row in result.metrics]


def transformers_logprobs(folder, batch):
    """Each sample's summed log-prob of its trained tokens, from transformers alone."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    sums = []
    for tokens, trained in zip(batch.split("tokens"), batch.split("trained"), strict=True):
        logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
        sums.append(logprobs[trained[1:]].sum().detach())
    return torch.stack(sums)


def test_the_example_of_grpo_is_the_built_in_one_bit_for_bit(toy, tmp_path):
    options = ["grpo.kl_coeff=0.05", "grpo.global_batch_size=6", "policy.precision=bf16"]
    assert_same_run(train(toy(*options), loop=example("grpo")), train(toy(*options, elsewhere(tmp_path))))


@pytest.mark.slow_except("online_dpo")
@pytest.mark.parametrize("name", ["grpo", "expert_iteration", "online_dpo"])
def test_an_example_gives_the_same_on_two_workers_as_on_one(toy, tmp_path, name):
    one = train(toy(), loop=example(name))
    two = train(toy("cluster.workers_per_node=2", elsewhere(tmp_path)), loop=example(name))
    for ours, theirs in zip(one.metrics[1:], two.metrics[1:], strict=True):
        assert ours["train/grad_norm"] > 0
        for key in ("train/reward", "train/loss", "train/grad_norm"):
            assert theirs[key] == pytest.approx(ours[key], rel=1e-3, abs=1e-5)


def test_expert_iteration_trains_on_each_prompts_best_response(toy, tiny_model):
    seen = []

    def loop(run):
        original = run.policy.train
        run.policy.train = lambda batch, loss: seen.append(batch) or original(batch, loss)
        example("expert_iteration")(run)

    result = train(toy("grpo.max_num_steps=1"), loop=loop)
    rows = read_rows(result.log_dir / "rollouts/step_1.jsonl")
    best = [max(row["reward"] for row in rows if row["group"] == group) for group in range(3)]
    assert sorted(seen[0].scalars["reward"].tolist()) == sorted(reward for reward in best if reward > 0)
    expected = -transformers_logprobs(tiny_model(), seen[0]).sum() / seen[0]["trained"].sum()
    assert result.metrics[1]["train/loss"] == pytest.approx(float(expected), abs=1e-5)


@pytest.mark.parametrize("lora", [0, 4])
def test_online_dpo_compares_with_the_first_model_also_after_a_resume(toy, tiny_model, tmp_path, lora):
    seen = []

    def online_dpo(run):
        original = run.policy.train
        run.policy.train = lambda batch, loss: seen.append(batch) or original(batch, loss)
        example("online_dpo")(run)

    options = [f"policy.lora.rank={lora}", "grpo.learning_rate=1e-2", "grpo.num_generations_per_prompt=8"]
    first = train(toy(*options, "grpo.max_num_steps=1"), loop=online_dpo)
    trained = nemo_rl.export(first.checkpoint, tmp_path / "after_one")
    second = train(toy(*options), loop=online_dpo)
    pairs = seen[1]
    ratios = transformers_logprobs(trained, pairs) - transformers_logprobs(tiny_model(), pairs)
    is_chosen = pairs.scalars["side"] == 0
    assert (pairs.scalars["reward"][is_chosen] > pairs.scalars["reward"][~is_chosen]).all()
    expected = -F.logsigmoid(0.1 * (ratios[is_chosen] - ratios[~is_chosen])).mean()
    assert abs(expected - np.log(2)) > 1e-3
    assert second.metrics[2]["train/loss"] == pytest.approx(float(expected), abs=1e-5)


def test_a_killed_example_resumes_with_its_own_state(toy, tmp_path, tiny_model):
    killer = tmp_path / "killer.py"
    killer.write_text(
        "import os, signal\n"
        "from nemo_rl.tracking.run_folder import RunFolder\n"
        "log = RunFolder.log\n"
        "RunFolder.log = lambda *args: os.kill(os.getpid(), signal.SIGKILL) if args[1] == 3 else log(*args)\n"
    )
    options = [FOUR, "checkpoint.save_freq=1", "checkpoint.save_in_background=false"]
    (tmp_path / "empty.yaml").write_text("{}")
    arguments = ["--config", tmp_path / "empty.yaml", *toy_overrides(tmp_path, tiny_model()), *options]
    killed = subprocess.run([sys.executable, LOOPS / "expert_iteration.py", *arguments, f"plugins=[{killer}]"])
    assert killed.returncode == -signal.SIGKILL
    assert read_rows(tmp_path / "run/metrics.jsonl")[-1]["step"] == 2
    resumed = train(toy(*options), loop=example("expert_iteration"))
    assert_same_run(resumed, train(toy(*options, elsewhere(tmp_path)), loop=example("expert_iteration")))
    assert resumed.metrics[-1]["train/accepted_so_far"] == sum(row["train/accepted"] for row in resumed.metrics[1:])


def test_a_loop_is_called_again_after_a_workers_fault(stage, tmp_path):
    from nemo_rl.distributed.faults import WorkerFault

    calls = []

    def loop(run):
        calls.append(dict(run.state))
        for step in run.steps():
            run.log(run.policy.train(run.next_batch(), run.loss))
            run.state["last"] = step
            if step == 3 and len(calls) == 1:
                raise WorkerFault("a worker died")

    options = ["sft.max_num_steps=4", "checkpoint.save_freq=2", "checkpoint.save_in_background=false"]
    result = train(stage("sft", *options), loop=loop)
    assert calls == [{}, {"last": 2}]
    assert_same_run(result, train(stage("sft", *options, elsewhere(tmp_path))))


def test_the_state_comes_back_as_it_was(stage):
    kept = {}

    def loop(run):
        kept.update(run.state)
        for _ in run.steps():
            batch = run.next_batch()
            run.policy.train(batch, run.loss)
            run.state.update(batch=batch, nested={(1, "a"): [torch.eye(2).T, {3}], 2: (None, float("inf"))})

    train(stage("sft", "sft.max_num_steps=1"), loop=loop)
    train(stage("sft"), loop=loop)
    assert len(kept["batch"]) == 4
    assert kept["nested"][2] == (None, float("inf"))
    tensor, numbers = kept["nested"][1, "a"]
    assert torch.equal(tensor, torch.eye(2))
    assert numbers == {3}


def test_another_loop_does_not_resume_a_run_unnoticed(toy):
    train(toy("grpo.max_num_steps=1"))
    with pytest.raises(UserError, match=r"the loop: .*own.*online_dpo"):
        train(toy(), loop=example("online_dpo"))


def test_options_that_a_loop_leaves_unused_are_named_once(toy, capsys):
    train(toy("grpo.entropy_coeff=0.1", "grpo.advantage.name=rloo"), loop=example("expert_iteration"))
    said = "".join(capsys.readouterr())
    assert said.count("grpo.entropy_coeff has no effect: the loop does not use run.loss") == 1
    assert "grpo.advantage has no effect" in said
    assert said.count("has no effect") == 2


def test_a_loop_that_forgets_to_sync_still_samples_from_the_policy(toy, tmp_path):
    def forgetful(run):
        for _ in run.steps():
            batch = run.add_advantages(run.sample(), run.estimator)
            for minibatch in run.minibatches(batch, run.loss):
                run.log(run.policy.train(minibatch, run.loss))

    assert_same_run(train(toy(), loop=forgetful), train(toy(elsewhere(tmp_path))))


def test_two_samplings_in_a_step_differ_and_are_both_recorded(toy):
    def twice(run):
        for _ in run.steps():
            for _ in range(2):
                batch = run.add_advantages(run.sample(), run.estimator)
                metrics = run.policy.train(batch, run.loss)
                assert metrics["logprob_error"] < 1e-4

    result = train(toy("grpo.max_num_steps=1", "grpo.learning_rate=0.1", "grpo.num_prompts_per_step=7"), loop=twice)
    rows = read_rows(result.log_dir / "rollouts/step_1.jsonl")
    assert len(rows) == 2 * 7 * 4
    assert all("advantage" in row and row["staleness"] == 0 for row in rows)


@pytest.mark.parametrize("how", ["callback", "break after", "break before"])
def test_a_run_that_is_ended_early_validates_saves_and_can_go_on(stage, tmp_path, how):
    seen = []

    def loop(run):
        for step in run.steps():
            if how == "break before" and step == 3 and not seen:
                break
            run.log(run.policy.train(run.next_batch(), run.loss))
            if how == "break after" and step == 2:
                break

    options = ["sft.max_num_steps=4", "checkpoint.export_final=true"]
    enough = [lambda step, metrics: step == 2 and metrics["train/loss"] > 0] if how == "callback" else []
    early = train(stage("sft", *options), loop=loop, callbacks=enough)
    assert steps_of(early) == [0, 1, 2]
    assert "val/loss" in early.metrics[-1]
    assert early.checkpoint.name == "step_2"
    assert (early.model / "model.safetensors").exists()

    resumed = seen.append("resumed") or train(stage("sft", *options), loop=loop)
    whole = train(stage("sft", *options, elsewhere(tmp_path)))
    torch.testing.assert_close(weights_of(resumed.checkpoint), weights_of(whole.checkpoint), rtol=0, atol=0)


def test_each_callback_gets_each_steps_line(toy):
    first, second = [], []
    callbacks = [lambda step, metrics: first.append({"step": step} | metrics), lambda step, _: second.append(step)]
    result = train(toy(), callbacks=callbacks)
    assert untimed(first) == untimed(result.metrics[1:])
    assert second == [1, 2]


def test_an_error_in_a_callback_keeps_the_step(stage, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(stage("sft", "sft.max_num_steps=4"), callbacks=[lambda step, _: 1 / (step - 2) > 1])
    assert (tmp_path / "sft/checkpoints/step_2").exists()
    assert read_rows(tmp_path / "sft/metrics.jsonl")[-1]["step"] == 2


def test_a_run_driven_by_hand_equals_train(toy, tmp_path, capsys):
    run = start(toy(FOUR))
    for count in (1, None):
        for _ in run.steps(count):
            batch = run.add_advantages(run.sample(), run.estimator)
            for minibatch in run.minibatches(batch, run.loss):
                run.log(run.policy.train(minibatch, run.loss))
    answers = run.generate(["say 1", [{"role": "user", "content": "say 2"}], {"prompt": "say 3"}], temperature=0)
    result = run.close()
    assert run.close() is result
    assert_same_run(result, train(toy(FOUR, elsewhere(tmp_path))))
    validated = read_rows(result.log_dir / "validation/step_4.jsonl")
    assert [answer.response for answer in answers] == [row["response"] for row in validated[1:4]]

    with start(toy(FOUR)) as again:  # it has finished, and has its last weights
        assert list(again.steps()) == []
        (scored,) = again.generate(["say 1"], temperature=0, scored=True)
    assert (scored.response, scored.reward) == (validated[1]["response"], validated[1]["reward"])
    assert untimed(again.result.metrics) == untimed(result.metrics)


def test_updates_outside_the_steps_count_as_a_step_and_are_saved(stage, tmp_path, tiny_model):
    with start(stage("sft")) as run:
        batch = run.batch_from_rows([{"prompt": "say 1?", "response": "one"}])
        assert run.tokenizer.decode(batch["tokens"][batch["trained"]]).startswith("one")
        before = run.policy.train(batch, run.loss)["loss"]
        after = run.policy.evaluate(batch, run.loss)["loss"]
        exported = run.export(tmp_path / "out")
    assert after < before
    assert after == pytest.approx(float(-transformers_logprobs(exported, batch) / batch["trained"].sum()), abs=1e-5)
    assert steps_of(run.result) == [0, 1]


def test_ctrl_c_in_a_notebook_saves_the_step_and_the_run_can_go_on(stage, tmp_path):
    def cell(run, interrupt):
        for step in run.steps():
            if step == interrupt:
                os.kill(os.getpid(), signal.SIGINT)
            run.log(run.policy.train(run.next_batch(), run.loss))

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with start(stage("sft", "sft.max_num_steps=4")) as run:
            with pytest.raises(KeyboardInterrupt, match="Step 2 is saved"):
                cell(run, interrupt=2)
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            assert (tmp_path / "sft/checkpoints/step_2").exists()
            cell(run, interrupt=None)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert_same_run(run.result, train(stage("sft", "sft.max_num_steps=4", elsewhere(tmp_path))))


def test_a_loss_of_your_own_is_a_class_with_one_method(toy, tiny_model):
    class RewardWeighted(nemo_rl.Loss):
        def terms(self, batch, outputs):
            return {"loss": -batch.spread(batch.scalars["reward"]) * outputs["logprobs"]}

    with start(toy()) as run:
        batch = nemo_rl.batch_from_episodes(run.generate(["say 1", "say 2"], num_generations=8, scored=True))
        loss = run.policy.train(batch, RewardWeighted())["loss"]
    expected = -(batch.scalars["reward"] * transformers_logprobs(tiny_model(), batch)).sum() / batch["trained"].sum()
    assert loss == pytest.approx(float(expected), abs=1e-5)
    assert loss > 0


def test_mistakes_in_a_loop_are_named(toy):
    with start(toy()) as run:
        batch = run.sample()
        mistakes = {
            "`run.add_advantages` adds it": lambda: run.policy.train(batch, run.loss),
            "batch_of_pairs": lambda: run.policy.train(batch, nemo_rl.DPOLoss()),
            "the batch is empty": lambda: run.policy.train(batch.select([]), run.loss),
            "must be a nemo_rl.Loss": lambda: run.policy.train(batch, lambda: 0),
            "`x` must be one number": lambda: run.log({"x": torch.ones(2)}),
            "list of prompts": lambda: run.generate("say 1"),
            "row 2: the prompt is empty": lambda: run.generate(["say 1", ""]),
            "1 of the 2 rows cannot be used": lambda: run.generate(["say 1", "say 2 " * 5000]),
        }
        for message, mistake in mistakes.items():
            with pytest.raises((UserError, KeyError), match=message):
                mistake()
    assert run.result is None


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (lambda run: None, "without taking a step"),
        (lambda run: [run.state.update(x=[np.ones(2)]) for _ in run.steps()], r"run.state\['x'\] is a numpy.ndarray"),
    ],
)
def test_a_loop_that_cannot_be_saved_is_refused(stage, loop, message):
    with pytest.raises(UserError, match=message):
        train(stage("sft"), loop=loop)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loop": "loop.py:loop"}, "loop must be a function of one argument"),
        ({"loop": lambda run: (yield)}, "plain function"),
        ({"callbacks": print}, "must be a list"),
        ({"callbacks": [lambda metrics: None]}, r"callbacks\[0\].*\(step, metrics\)"),
        ({"callbacks": [transformers.TrainerCallback()]}, "It is a TrainerCallback"),
        ({"config": {"policy.model_name": "m"}}, "load_config returns, not a dict"),
    ],
)
def test_a_wrong_argument_is_refused_before_anything_loads(toy, tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        train(**{"config": toy()} | arguments)
    assert not (tmp_path / "run").exists()
