"""What holds for every estimator and every loss in the registries, on seeded ragged steps."""

import math
import random
from dataclasses import replace
from typing import get_args

import pytest
import torch

from nemo_rl.algorithms.advantages.estimator import Estimator
from nemo_rl.algorithms.losses.aggregation import AGGREGATIONS
from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
from nemo_rl.batch import Batch, Sample
from nemo_rl.config import objective
from nemo_rl.config.objective import ESTIMATORS, LOSSES
from nemo_rl.config.rl import GRPOConfig
from nemo_rl.models.policy.policy import weigh

SEEDS = range(3)
KL_ESTIMATORS = [name for name in get_args(objective.KLEstimator) if name != "full"]
ESTIMATOR_CASES = [{"name": name} for name in ESTIMATORS if name != "none"]
ESTIMATOR_CASES += [{"leave_one_out": True}, {"normalize": False}]
PARTS = {"a": 1, "b": 0.5}
LOSS_CASES = [(name, aggregation) for name in LOSSES for aggregation in AGGREGATIONS]


def make_samples(seed, rewards=(0, 0.35, 1, -2), spread=0.4):
    dice, samples = random.Random(seed), []
    for group in range(4):
        for _ in range(dice.randint(1, 5)):
            length, advantage = dice.randint(1, 9), dice.choice([0, dice.gauss(0, 2)])
            logprobs = [-dice.expovariate(0.5) for _ in range(length)]
            columns = {"logprobs": logprobs, "advantages": [advantage] * length}
            for name in ("old_logprobs", "reference_logprobs", "sampler_logprobs", "values", "token_rewards"):
                columns[name] = [logprob + dice.gauss(0, spread) for logprob in logprobs]
            columns["squared_probs"] = [math.exp(2 * min(old, 0)) + 0.1 for old in columns["old_logprobs"]]
            columns = {name: [0, *column] for name, column in columns.items()}
            scalars = {"reward": dice.choice(rewards), "greedy_reward": group / 4}
            scalars |= {"reward/a": scalars["reward"], "reward/b": scalars["reward"] > 0}
            samples.append(Sample([5] * (length + 1), [False] + [True] * length, group, len(samples), columns, scalars))
    return samples


def with_gaps(sample, dice):
    """The same trained tokens among more untrained ones, which hold NaN."""
    places = [None] + [p for i in range(1, len(sample.tokens)) for p in [i] + [None] * dice.randint(0, 2)]
    columns = {name: [math.nan if p is None else own[p] for p in places] for name, own in sample.columns.items()}
    return replace(sample, tokens=[5] * len(places), trained=[p is not None for p in places], columns=columns)


def disguised(samples, seed):
    dice = random.Random(seed)
    return dice.sample([with_gaps(sample, dice) for sample in samples], len(samples))


def in_episode_order(batch, column):
    return batch.select(batch.scalars["episode"].argsort()).trained_only()[column]


def test_the_config_names_what_the_registries_hold():
    assert set(get_args(objective.Aggregation)) == {"auto", *AGGREGATIONS}


def estimate(options, samples):
    estimator = Estimator.from_config(objective.AdvantageConfig(**options, gamma=0.9, lam=0.8, parts=PARTS))
    return in_episode_order(estimator(Batch.from_samples(samples)), "advantages")


@pytest.mark.parametrize("options", ESTIMATOR_CASES, ids=str)
def test_an_estimator_does_not_depend_on_order_untrained_positions_or_an_episode_s_cuts(options):
    def halves(sample):
        middle = (len(sample.tokens) + 1) // 2
        for part in [range(1, middle), range(middle, len(sample.tokens))]:
            columns = {name: [0, *(own[i] for i in part)] for name, own in sample.columns.items()}
            yield replace(sample, tokens=[5] * (len(part) + 1), trained=[False] + [True] * len(part), columns=columns)

    for seed in SEEDS:
        expected = estimate(options, samples := make_samples(seed, rewards=(0, 0.35, 1, 2)))
        assert expected.count_nonzero()
        torch.testing.assert_close(estimate(options, disguised(samples, seed)), expected)
        estimator = Estimator.from_config(objective.AdvantageConfig(**options, gamma=0.9, lam=0.8, parts=PARTS))
        cut = estimator(Batch.from_samples([half for sample in samples for half in halves(sample)]))
        torch.testing.assert_close(cut.trained_only()["advantages"], expected)


@pytest.mark.parametrize("options", ESTIMATOR_CASES, ids=str)
@pytest.mark.parametrize("rewards", [(1e30, -1e30, 0), (1e-30, 0), (0,), (1 / 3, 1 / 3 + 1e-16)], ids=str)
def test_an_estimator_is_finite_on_extreme_rewards(options, rewards):
    if options.get("name") == "maxrl":  # it refuses negative rewards
        rewards = [abs(reward) for reward in rewards]
    samples = make_samples(0, rewards)
    assert estimate(options, samples).isfinite().all()
    assert estimate(options, samples[:1]).isfinite().all()


@pytest.mark.parametrize("name", [name for name in objective.GROUP_ESTIMATORS if name != "otb"])  # see its tail
def test_equal_rewards_and_groups_of_one_give_exactly_0(name):
    assert not estimate({"name": name}, make_samples(0, rewards=[0.1])).any()
    assert not estimate({"name": name}, [replace(s, group=s.episode) for s in make_samples(0, rewards=(0, 1))]).any()


def loss_of(name, aggregation, seed):
    options = {"name": name, "aggregation": aggregation, "cov_fraction": 0.1, "cov_min": 0.1}
    kl = {"kl_coeff": 0.1 * (seed % 2), "kl_estimator": KL_ESTIMATORS[(seed + len(name)) % len(KL_ESTIMATORS)]}
    level = ["none", "token", "sequence"][seed % 3]
    return PolicyGradientLoss.from_config(
        GRPOConfig(loss=options, importance_sampling={"level": level}, **kl), max_new_tokens=9
    )


def objective_of(loss, samples, pieces=1, skips=True):
    """As a policy computes it: weights over the whole update, and terms piece by piece. With its gradient."""
    batch = Batch.from_samples(samples)
    batch = loss.with_chosen(batch, batch["logprobs"], seed=0) if loss.chooser else batch
    weights, needed = weigh(batch, loss if skips else replace(loss, teacher_coeff=1))
    batch = batch.with_columns(weight=weights, logprobs=(logprobs := batch["logprobs"].clone().requires_grad_()))
    parts = [batch.select(needed[first::pieces]).trained_only() for first in range(min(pieces, len(needed)))]
    total = sum(loss.terms(part, {"logprobs": part["logprobs"]})["loss"] @ part["weight"] for part in parts)
    return total.detach(), in_episode_order(batch.with_columns(slope=torch.autograd.grad(total, logprobs)[0]), "slope")


@pytest.mark.parametrize(("name", "aggregation"), LOSS_CASES)
def test_a_loss_does_not_depend_on_order_split_untrained_positions_or_skipped_samples(name, aggregation):
    for seed in SEEDS:
        loss, samples = loss_of(name, aggregation, seed), make_samples(seed)
        expected = objective_of(loss, samples, skips=False)
        assert expected[1].count_nonzero()
        torch.testing.assert_close(objective_of(loss, disguised(samples, seed), pieces=2 + 3 * seed), expected)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("kl_estimator", KL_ESTIMATORS)
def test_a_loss_and_its_gradient_are_finite_far_from_the_old_policy(name, kl_estimator):
    options = GRPOConfig(loss={"name": name}, kl_coeff=1, kl_estimator=kl_estimator, max_staleness=1)
    total, slopes = objective_of(PolicyGradientLoss.from_config(options), make_samples(0, spread=1e4))
    assert total.isfinite() and slopes.isfinite().all()
