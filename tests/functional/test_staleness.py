"""The correction for the sampler, the alarm on its gap to the trainer, and orders that are drawn ahead."""

import json
import math

import pytest
import torch

from nemo_rl import UserError, train
from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
from nemo_rl.batch import Batch, Sample
from nemo_rl.config.data import DataConfig
from nemo_rl.config.rl import GRPOConfig
from nemo_rl.data.order import SamplerOrder
from nemo_rl.models.generation.builtin.engine import BuiltinEngine

RATIOS = [[3.0, 0.5], [1.25, 0.2], [math.exp(60), 1.0]]  # of the trainer's probabilities to the sampler's


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"level": "none"}, [1, 1, 1, 1, 1, 1]),
        ({}, [2, 0.5, 1.25, 0.2, 2, 1]),
        ({"min": 0.4, "max": 2.5}, [2.5, 0.5, 1.25, 0.4, 2.5, 1]),
        ({"mode": "mask", "min": 0.4}, [0, 0.5, 1.25, 0, 0, 1]),
        ({"level": "sequence"}, [1.5, 1.5, 0.25, 0.25, 2, 2]),
        ({"level": "sequence", "mode": "mask", "min": 0.3}, [1.5, 1.5, 0, 0, 0, 0]),
    ],
)
def test_the_weight_is_a_constant_on_the_policy_term_alone(options, weights):
    def sample(ratios):
        columns = {"advantages": [2.0] * 3, "reference_logprobs": [-1.5] * 3}
        columns["sampler_logprobs"] = [math.nan, *(-1 - math.log(ratio) for ratio in ratios)]
        return Sample([5, 6, 7], [False, True, True], columns=columns)

    batch, logprobs = Batch.from_samples(list(map(sample, RATIOS))).trained_only(), torch.full((6,), -1.0)
    loss = PolicyGradientLoss.from_config(GRPOConfig(max_staleness=1, kl_coeff=0.1, importance_sampling=options))
    loss.terms(batch, {"logprobs": logprobs.requires_grad_()})["loss"].sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([-2 * w + 0.1 * (1 - math.exp(-0.5)) for w in weights], abs=1e-5)


def test_a_correction_needs_the_sampler_s_whole_distribution(toy):
    with pytest.raises(UserError, match=r"generation\.top_p .*importance_sampling\.level=none"):
        toy("grpo.max_staleness=1", "generation.top_p=0.9", "generation.backend=sglang")
    assert toy("grpo.max_staleness=1", "generation.top_p=0.9")


def test_an_engine_with_other_weights_sets_off_the_alarm(toy, capsys, monkeypatch):
    train(toy("generation.top_p=0.5"))
    train(toy("checkpoint.resume=never"))
    assert "WARNING" not in capsys.readouterr().out
    load = BuiltinEngine.load
    monkeypatch.setattr(BuiltinEngine, "load", lambda self, weights: load(self, {k: 2 * w for k, w in weights.items()}))
    train(toy("checkpoint.resume=never"))
    printed = capsys.readouterr().out
    assert "WARNING: THE SAMPLER AND THE TRAINER DISAGREE. At step 1" in printed
    assert "WARNING: The sampler and the trainer disagree in 2 of the steps, up to the end" in printed


def test_a_sampler_that_is_told_late_resumes_as_it_was(tmp_path):
    (tmp_path / "sampler.py").write_text(
        "class Sampler:\n"
        "    told = 0\n"
        "    def __iter__(self):\n"
        "        while True:\n"
        "            self.told = (3 * self.told + 1) % 97\n"
        "            yield self.told\n"
        "    def update(self, rows, rewards):\n"
        "        self.told += rows[0] * int(rewards[0])\n"
    )

    def run(stop_at):
        make = lambda: SamplerOrder(range(97), 1, DataConfig(sampler=f"{tmp_path}/sampler.py:Sampler"), 0)  # noqa: E731
        order = make()
        drawn = [order.next_step(), order.next_step()]
        for step in range(8):
            drawn.append(order.next_step())
            order.feed_back([step + 1])
            if step == stop_at:
                state, order = json.loads(json.dumps(order.state_dict())), make()
                order.load_state_dict(state)
        return drawn

    assert run(0) == run(4) == run(None)
