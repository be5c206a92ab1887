"""Parts in the user's files, with their own options."""

from pathlib import Path
from statistics import median

import pytest

from nemo_rl import UserError, train
from nemo_rl.models.policy.policy import Policy
from tests.support.runs import read_rows

EXAMPLES = Path(__file__).parents[2] / "examples/custom"
PARTS = """
from __future__ import annotations
import os
from pathlib import Path
from pydantic import PositiveInt
from nemo_rl import BuiltinEngine, DTensorBackend, Environment, Transition

class Backend(DTensorBackend):
    def __init__(self, spec, slot, model, lora, marks: Path):
        super().__init__(spec, slot, model, lora)
        (marks / f"backend_{slot.rank}").write_text(str(os.getpid()))

class Engine(BuiltinEngine):
    def __init__(self, spec, slot, marks: Path):
        super().__init__(spec, slot)
        (marks / f"engine_{slot.replica}").write_text(str(os.getpid()))

class Echo(Environment):
    def __init__(self, bonus: float):
        self.bonus = bonus
    async def reset(self, task):
        return [{"role": "user", "content": f"echo {task.answer}"}]
    async def step(self, message):
        return Transition(reward=self.bonus * len(message["content"]), done=True, metrics={"seen": 1})

def first_rows(count: PositiveInt):
    return range(count)
def anchored(ratio, advantages, logprobs, reference_logprobs, entropy):
    return {"loss": -advantages * ratio - entropy, "drift": (logprobs - reference_logprobs).abs()}
def per_response(batch):
    return batch.scalars["reward"]
def reduced(ratio):
    return ratio.mean()
def constant(advantages):
    return advantages
def critic(values):
    return values
def broken(batch):
    return 1 / 0
def misspelt(ratios):
    return ratios
"""
REWARD = """
import pydantic
def scaled(response, factor: pydantic.PositiveInt):
    return factor * sum(map(ord, response)) % 7
"""


@pytest.fixture
def run(toy, tmp_path):
    (tmp_path / "parts.py").write_text(PARTS)
    (tmp_path / "scaled.py").write_text(REWARD)

    def run(*overrides):
        own = [override.replace("@scaled", f"{tmp_path}/scaled.py:scaled") for override in overrides]
        return train(toy("data.val_dataset_name=null", *(each.replace("@", f"{tmp_path}/parts.py:") for each in own)))

    return run


def test_the_examples_and_both_backends_on_two_ray_workers_equal_one_process(run, tmp_path):
    options = [
        f"grpo.loss.name={EXAMPLES}/loss.py:quadratic",
        "grpo.loss.kwargs.reach=0.01",
        "grpo.global_batch_size=6",
    ]
    options += [f"grpo.advantage.name={EXAMPLES}/estimator.py:above_quantile", "grpo.max_num_steps=3"]
    options += ["grpo={kl_coeff: 0.5, kl_estimator: full, reference: {refresh: 2}}"]
    alone = run(*options)
    options += [f"policy={{backend: '@Backend', backend_kwargs: {{marks: {tmp_path}}}}}"]
    options += [f"generation={{backend: '@Engine', backend_kwargs: {{marks: {tmp_path}}}}}"]
    on_ray = run(*options, "cluster.workers_per_node=2", f"logger.log_dir={tmp_path}/two")
    for key in ("train/loss", "train/grad_norm", "train/terms/spring", "train/kl"):
        assert [row[key] for row in on_ray.metrics] == pytest.approx(
            [r[key] for r in alone.metrics], rel=2e-3, abs=1e-6
        )
    assert alone.metrics[0]["train/terms/spring"] > 1e-4
    marks = [tmp_path / f"{part}_{rank}" for part in ("backend", "engine") for rank in range(2)]
    assert len({mark.read_text() for mark in marks}) == 4
    group = read_rows(on_ray.log_dir / "rollouts/step_1.jsonl")[:4]
    middle = median(row["reward"] for row in group)
    assert [row["advantage"] for row in group] == pytest.approx([row["reward"] - middle for row in group])


def test_an_environment_a_sampler_a_reward_and_a_loss_that_asks_for_more(run, tmp_path):
    options = ["grpo.env={name: '@Echo', kwargs: {bonus: '0.5'}, reward: '@scaled', reward_kwargs: {factor: '2'}}"]
    options += ["data={sampler: '@first_rows', sampler_kwargs: {count: '3'}}", "grpo.loss.name=@anchored"]
    result = run(*options)
    for row in read_rows(result.log_dir / "rollouts/step_2.jsonl"):
        assert f"echo {row['group']}" in row["prompt"]
        assert row["reward"] == 0.5 * len(row["response"]) + 2 * sum(map(ord, row["response"])) % 7
    assert [row["train/terms/drift"] > 1e-5 for row in result.metrics] == [False, True]
    assert result.metrics[0]["train/env/seen"] == 1
    (tmp_path / "parts.py").write_text(PARTS + "# edited")
    with pytest.raises(UserError, match=r"(?s)the environment's hash.*the loss's hash"):
        run(*options, "grpo.max_num_steps=3")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            f"grpo.loss={{name: {EXAMPLES}/loss.py:quadratic, kwargs: {{reach: 0}}}}",
            "grpo.loss.kwargs.reach: .* than 0",
        ),
        (f"grpo.loss={{name: {EXAMPLES}/loss.py:quadratic, kwargs: {{raech: 1}}}}", "raech: .* did you mean reach"),
        ("grpo.loss.name=@misspelt", "ratios: .* passed automatically: logprobs"),
        ("grpo.loss.name=@reduced", r"a value for each of the \d+ tokens, and has the shape \[\]"),
        ("grpo.loss.name=@constant", "without a gradient"),
        ("grpo.loss.name=@absent", "no such function"),
        ("grpo.advantage.name=@per_response", "batch.spread"),
        ("grpo.advantage.name=@critic", "need the critic"),
        ("grpo.advantage.name=@broken", r"ZeroDivisionError.*line \d+"),
        ("grpo.env.name=@Echo", "grpo.env.kwargs.bonus: .* needs a value"),
        ("grpo.env={reward: '@scaled', reward_kwargs: {factor: -1}}", "reward_kwargs.factor: .* than 0"),
        ("data={sampler: '@first_rows', sampler_kwargs: {count: many}}", "data.sampler_kwargs.count: .*integer"),
        ("policy.backend=@Backend", "policy.backend_kwargs.marks"),
        ("generation={backend: '@Engine', backend_kwargs: {marks: 1, x: 2}}", "generation.backend_kwargs.x: unknown"),
    ],
)
def test_a_mistake_is_named_before_a_model_loads(run, override, message, monkeypatch):
    monkeypatch.delattr(Policy, "__init__")
    with pytest.raises(UserError, match=message):
        run(override)
