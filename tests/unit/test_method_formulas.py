"""Estimators, losses, aggregations and KL estimates, against values worked out by hand."""

import math

import pytest
import torch

from nemo_rl.algorithms.advantages.estimator import Estimator
from nemo_rl.algorithms.advantages.resampling import resampled, resampling_weights
from nemo_rl.algorithms.losses.penalties import estimate_kl
from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
from nemo_rl.batch import Batch, Sample
from nemo_rl.config.objective import AdvantageConfig, ResamplingConfig
from nemo_rl.config.rl import GRPOConfig


def step_of(rewards, lengths=None, groups=None, **columns):
    lengths, groups = lengths or [1] * len(rewards), groups or [0] * len(rewards)
    samples = [
        Sample([5] * (n + 1), [False] + [True] * n, group, i, scalars={"reward": r, "score": r, "greedy_reward": 0.25})
        for i, (r, n, group) in enumerate(zip(rewards, lengths, groups, strict=True))
    ]
    batch = Batch.from_samples(samples)
    blank = torch.full([len(batch["tokens"])], math.nan)
    own = {name: blank.masked_scatter(batch["trained"], torch.tensor(v).float()) for name, v in columns.items()}
    return batch.with_columns(**own)


@pytest.mark.parametrize(
    ("options", "batch", "expected"),
    [
        (dict(normalize=False), step_of([1, 0, 0, 0]), [0.75, -0.25, -0.25, -0.25]),
        (dict(leave_one_out=True), step_of([1, 0, 0, 0]), [1, *[-(3**-0.5)] * 3]),
        (dict(leave_one_out=True), step_of([3, 1]), [2, -2]),
        (dict(leave_one_out=True), step_of([0.35] * 7 + [0]), [7**-0.5] * 7 + [-0.35]),
        (dict(name="rloo"), step_of([1, 0, 0, 5], groups=[0, 0, 0, 1]), [1, -0.5, -0.5, 0]),
        (dict(name="opo"), step_of([1, 0], [3, 1]), [0.25] * 3 + [-0.75]),
        (dict(name="gpg"), step_of([1, 0, 0, 0], groups=[0, 0, 1, 1]), [2, -2, 0, 0]),
        (dict(name="remax"), step_of([1], [2], token_rewards=[0.5, 0]), [0.75, 0.25]),
        (dict(name="reinforce++", gamma=0.5, whiten=False), step_of([1, 2], [3, 1]), [0.25, 0.5, 1, 2]),
        (dict(name="reinforce++"), step_of([1, 0], [1, 3]), [1.5, -0.5, -0.5, -0.5]),
        (dict(name="reinforce++_baseline"), step_of([1, 0, 7, 7], groups=[0, 0, 1, 1]), [1.5**0.5, -(1.5**0.5), 0, 0]),
        (dict(name="maxrl"), step_of([4, 0, 0, 0]), [3, -1, -1, -1]),
        (dict(name="pass_at_k", normalize=False), step_of([1, 4, 2, 5, 5], groups=[0, 0, 0, 1, 1]), [0, 2, 0, 0, 0]),
        (dict(name="pass_at_k"), step_of([1, 0, 0, 0]), [2, 0, 0, 0]),
        (dict(whiten=True, whiten_over="episodes"), step_of([1, 0], [1, 3]), [0.5**0.5] + [-(0.5**0.5)] * 3),
        (
            dict(name="gdpo", parts={"a": 1, "b": 0.5}, whiten=False),
            step_of([0, 0]).with_scalars(**{"reward/a": torch.tensor([100.0, 0]), "reward/b": torch.tensor([0, 1.0])}),
            [0.5**1.5, -(0.5**1.5)],
        ),
        (  # The tokens' noises are 1, 1, 1 and 3, 1. The third token has no baseline.
            dict(name="otb"),
            step_of([1, 0], [3, 2], old_logprobs=[-math.log(2)] * 5, squared_probs=[1, 1, 1, 3, 1]),
            [3 / 4, 2 / 3, 1, -1 / 4, -1 / 3],
        ),
        (dict(min=-0.3, max=1), step_of([1, 0, 0, 0]), [1, -0.3, -0.3, -0.3]),
        (dict(whiten=True), step_of([1, 0], [1, 3]), [1.5, -0.5, -0.5, -0.5]),
    ],
)
def test_advantages(options, batch, expected):
    found = Estimator.from_config(AdvantageConfig(**options))(batch).trained_only()["advantages"]
    assert found.tolist() == pytest.approx(expected, abs=1e-5)


def test_a_return_runs_through_all_samples_of_its_episode():
    batch = step_of([1, 0, 1], [2, 1, 1]).with_scalars(episode=torch.tensor([0, 1, 0]))
    found = Estimator.from_config(AdvantageConfig(name="reinforce++", gamma=0.5, whiten=False))(batch)
    assert found.trained_only()["advantages"].tolist() == [0.25, 0.5, 0, 1]


RATIOS, ADVANTAGES = [1.5, 0.5, 4.0, 1.1], [1.0, -1.0, -1.0, 2.0]
GATES = [1 / (1 + math.exp(-tau * (r - 1))) for r, tau in zip(RATIOS, [1, 2, 2, 1], strict=True)]


def loss_and_slopes(options, lengths=(4,), **columns):
    """Every log-prob is -1."""
    old = [-1 - math.log(ratio) for ratio in RATIOS]
    batch = step_of([0] * len(lengths), lengths, advantages=ADVANTAGES, old_logprobs=old, **columns).trained_only()
    batch = batch.with_columns(chosen=torch.tensor([False, True, False, True]))
    logprobs = torch.full([4], -1.0, requires_grad=True)
    loss = PolicyGradientLoss.from_config(GRPOConfig(loss=options)).terms(batch, {"logprobs": logprobs})["loss"]
    return loss.tolist(), torch.autograd.grad(loss.sum(), logprobs)[0].tolist()


@pytest.mark.parametrize(
    ("options", "losses", "slopes"),
    [
        (dict(clip_low=0.6, clip_high=0.05), [-1.05, 0.5, 4, -2.1], [0, 0.5, 4, 0]),
        (dict(name="dual_clip"), [-1.2, 0.8, 3, -2.2], [0, 0, 0, -2.2]),
        (dict(name="dual_clip", dual_clip_ratio=5), [-1.2, 0.8, 4, -2.2], [0, 0, 4, -2.2]),
        # Each probability is 0.368, and has moved by 0.123, -0.368, 0.276 and 0.033.
        (dict(name="dppo"), [-1.5, 0, 4, -2.2], [-1.5, 0, 4, -2.2]),
        (dict(name="dppo", clip_low=0.4, clip_high=0.1), [0, 0.5, 4, -2.2], [0, 0.5, 4, -2.2]),
        # The binary KLs of the first two are 0.034 and 0.280.
        (dict(name="dppo", divergence="kl", clip_low=0.3, clip_high=0.03), [0, 0.5, 4, -2.2], [0, 0.5, 4, -2.2]),
        (dict(name="policy_gradient"), [1, -1, -1, 2], [-1, 1, 1, -2]),
        (dict(name="cispo", min_ratio=0.6, max_ratio=2), [1.5, -0.6, -2, 2.2], [-1.5, 0.6, 2, -2.2]),
        (dict(name="clip_cov"), [-1.2, 0, 4, 0], [0, 0, 4, 0]),
        (
            dict(name="kl_cov"),
            [-1.5, 0.5 + 0.1 * math.log(2), 4, -2.2 + 0.1 * math.log(1.1)],
            [-1.5, 0.5 - 0.1, 4, -2.2 + 0.1],
        ),
        (
            dict(name="sapo", tau_neg=2),
            [-a * 4 / tau * g for a, tau, g in zip(ADVANTAGES, [1, 2, 2, 1], GATES, strict=True)],
            [-a * 4 * g * (1 - g) * r for a, r, g in zip(ADVANTAGES, RATIOS, GATES, strict=True)],
        ),
    ],
)
def test_losses(options, losses, slopes):
    assert loss_and_slopes(options) == (pytest.approx(losses, abs=1e-5), pytest.approx(slopes, abs=1e-5))


def test_a_ratio_can_be_to_the_samplers_probability():
    losses, slopes = loss_and_slopes(dict(anchor="sampler"), sampler_logprobs=[-1, -1, -1 - math.log(2), -2])
    assert (losses, slopes) == (pytest.approx([-1, 1, 2, -2.4]), pytest.approx([-1, 1, 2, 0]))


def test_gspo_has_one_ratio_for_each_response():
    first, second = 0.75**0.5, 4.4**0.5
    losses, slopes = loss_and_slopes(dict(name="gspo"), lengths=(2, 2))
    assert losses == pytest.approx([-first, first, second, -2.4])
    assert slopes == pytest.approx([-first, first, second, 0])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(name="kl_cov", cov_fraction=0.4), [0, 4]),  # the covariances are 6, 1, 0, 0.5 and 3
        (dict(name="kl_cov"), [0]),
        (dict(name="clip_cov", cov_fraction=1, cov_min=0.75), [4]),  # the second is clipped already
        (dict(name="clip_cov", cov_fraction=1, cov_min=0.25, cov_max=7), [0, 3, 4]),
    ],
)
def test_the_tokens_that_the_covariance_losses_choose(options, expected):
    now, old = [-1, -3, -6, -4.5, -5.5], [-1, -4, -6, -4.5, -5.5]
    batch = step_of([0, 0], [2, 3], advantages=[2, 1, 0, -1, -2], old_logprobs=old, now=now)
    chosen = PolicyGradientLoss.from_config(GRPOConfig(loss=options)).with_chosen(batch, batch["now"], 0).trained_only()
    assert chosen["chosen"].nonzero()[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(), 13 / 6),
        (dict(name="gspo"), 8 / 3),
        (dict(aggregation="sequence_mean"), 8 / 3),
        (dict(aggregation="sequence_sum"), 13 / 3),
        (dict(aggregation="constant"), 13 / 30),
        (dict(aggregation="constant", normalizer=2), 13 / 6),
        (dict(aggregation="prompt_mean"), (7 / 4 + 3) / 2),
    ],
)
def test_aggregations_leave_out_samples_without_tokens(options, expected):
    batch = step_of([0] * 4, [1, 3, 0, 2], [0, 0, 2, 1], advantages=[4, 1, 1, 1, 3, 3]).trained_only()
    weights = PolicyGradientLoss.from_config(GRPOConfig(loss=options), max_new_tokens=10).weights(batch)
    assert float(weights @ batch["advantages"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "value", "slope"), [("k1", -1, 1), ("k2", 0.5, -1), ("k3", math.e - 2, 1 - math.e), ("abs", 1, -1)]
)
def test_kl_estimates_and_their_plus_forms(name, value, slope):
    for form, expected in [(name, slope), (f"{name}+", -0.5 * 2)]:
        log_ratio = torch.tensor(-1.0, requires_grad=True)
        estimate = estimate_kl(form, log_ratio)
        estimate.backward()
        assert (estimate.item(), log_ratio.grad.item()) == pytest.approx((value, expected))


@pytest.mark.parametrize(
    ("method", "weights"), [("pow", [4, 1, 0, 9]), ("max_min", [1, 0, 0, 1]), ("max_random", [0.1, 0.1, 0.1, 0.4])]
)
def test_pf_ppo_draws_by_the_score(method, weights):
    options, batch = ResamplingConfig(method=method), step_of([-2, 1, 0, 3] * 500)
    assert resampling_weights(batch.scalars["score"][:4], options).tolist() == pytest.approx(weights, abs=1e-6)
    drawn = resampled(batch, options, seed=0)
    shares = (drawn.scalars["score"][:, None] == batch.scalars["score"][:4]).sum(0) / 2000
    assert len(drawn.episodes()) == 2000
    assert shares.tolist() == pytest.approx([weight / sum(weights) for weight in weights], abs=0.04)
    backwards = resampled(batch.select(range(1999, -1, -1)), options, seed=0)
    assert torch.equal(backwards.scalars["score"], drawn.scalars["score"])
