"""Advantages, loss terms and schedules, against values worked out by hand."""

import math

import pytest
import torch

from nemo_rl.algorithms.advantages.estimator import Estimator
from nemo_rl.algorithms.losses.importance import token_ratio
from nemo_rl.algorithms.losses.penalties import k3
from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
from nemo_rl.algorithms.losses.surrogates import ppo_clip
from nemo_rl.batch import Batch, Sample
from nemo_rl.config.rl import GRPOConfig
from nemo_rl.models.policy.policy import weigh
from nemo_rl.runtime.lifecycle.schedule import learning_rate, minibatches, total_steps


def batch_from_episodes(rewards, groups=None, episodes=None):
    groups, episodes = groups or [0] * len(rewards), episodes or range(len(rewards))
    rows = zip(rewards, groups, episodes, strict=True)
    return Batch.from_samples([Sample([5, 6], [False, True], g, e, scalars={"reward": r}) for r, g, e in rows])


def advantages(*arguments):
    return (
        Estimator.from_config(GRPOConfig().advantage)(batch_from_episodes(*arguments))
        .trained_only()["advantages"]
        .tolist()
    )


def test_rewards_are_standardised_within_their_group():
    assert advantages([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert advantages([0.35] * 7 + [0]) == pytest.approx([8**-0.5] * 7 + [-7 * 8**-0.5], abs=1e-4)


@pytest.mark.parametrize("rewards", [[0.1] * 8, [0.35] * 7, [1e9 / 3] * 3, [5]])
def test_a_group_without_differences_has_advantages_of_exactly_0(rewards):
    assert advantages(rewards) == [0] * len(rewards)


def test_groups_go_by_id_not_by_prompt_or_position():
    assert advantages([0, 0, 1, 1], [0, 0, 1, 1]) == [0] * 4
    shuffled = advantages([1, 10, 0, 3, 0, 12, 4, 0, 5], [7, 2, 7, 9, 7, 2, 9, 7, 9])
    assert shuffled == pytest.approx([1.5, -(0.5**0.5), -0.5, -1, -0.5, 0.5**0.5, 0, -0.5, 1], abs=1e-5)


def test_an_episode_of_several_samples_counts_once():
    deviation = 0.5**0.5
    expected = [0.5 / deviation] * 3 + [-0.5 / deviation]
    assert advantages([1, 1, 1, 0], None, [0, 0, 0, 1]) == pytest.approx(expected, abs=1e-5)


def test_the_token_mean_spans_the_whole_update():
    samples = [
        Sample([5] * len(values), [False] + [True] * (len(values) - 1), columns={"advantages": values})
        for values in ([math.nan, -4], [math.nan, -1, -1, -1])
    ]
    batch, loss = Batch.from_samples(samples), PolicyGradientLoss.from_config(GRPOConfig())
    batch = batch.with_columns(weight=weigh(batch, loss)[0])
    parts = [batch.select([index]).trained_only() for index in range(2)]
    terms = [
        loss.terms(part, {"logprobs": torch.zeros_like(part["weight"])})["loss"] * part["weight"] for part in parts
    ]
    assert sum(term.sum() for term in terms) == 1.75


def test_the_clip_stops_only_the_gradient_that_would_go_further():
    ratio = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.0], requires_grad=True)
    terms = ppo_clip(ratio, torch.tensor([1.0, -1.0, 1.0, -1.0, 2.0]), 0.2, 0.2)
    terms["loss"].sum().backward()
    assert terms["loss"].tolist() == pytest.approx([-1.2, 1.5, -0.5, 0.8, -2])
    assert ratio.grad.tolist() == [0, 1, -1, 0, -2]


def test_k3_and_the_ratio_have_finite_gradients_far_from_the_reference():
    logprobs = torch.tensor([-101.0, -1.0, -2.0], requires_grad=True)
    reference = torch.tensor([-1.0, -101.0, -1.0])
    assert k3(logprobs - reference).tolist() == pytest.approx([10, 10, math.e - 2])
    (k3(logprobs - reference) + token_ratio(logprobs, reference)).sum().backward()
    assert logprobs.grad.isfinite().all()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1] * 6),
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"warmup_ratio": 0.3, "lr_schedule": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"warmup_steps": 3, "lr_schedule": "cosine", "min_lr_ratio": 0.2}, [1 / 3, 2 / 3, 1, 1, 0.8, 0.4]),
    ],
)
def test_learning_rates(options, expected):
    config = GRPOConfig(learning_rate=1, **options)
    assert [learning_rate(config.learning_rate, config, step, 6) for step in range(1, 7)] == pytest.approx(expected)


@pytest.mark.parametrize(("epochs", "steps", "expected"), [(None, None, 7), (2, None, 14), (None, 30, 30), (2, 9, 9)])
def test_a_run_s_length(epochs, steps, expected):
    assert total_steps(GRPOConfig(max_num_epochs=epochs, max_num_steps=steps), 7) == expected


def test_each_epoch_over_a_step_takes_every_sample_once_in_whole_groups():
    updates = minibatches(batch_from_episodes([0] * 12, [i % 6 for i in range(12)]), size=4, epochs=2, seed=0)
    assert updates[:3] != updates[3:]
    for epoch in (updates[:3], updates[3:]):
        assert sorted(sample for update in epoch for sample in update) == list(range(12))
    assert all(len({sample % 6 for sample in update}) == 2 for update in updates)
