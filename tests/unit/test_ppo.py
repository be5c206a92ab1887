"""GAE, the value loss and the KL reward against values worked out by hand."""

import math

import pytest
import torch

from nemo_rl import UserError, load_config
from nemo_rl.algorithms.advantages.estimator import Estimator
from nemo_rl.algorithms.kl_reward import KLReward
from nemo_rl.algorithms.ppo import ValueLoss
from nemo_rl.batch import Batch, Sample
from nemo_rl.config.objective import CriticAdvantageConfig, KLRewardConfig


def episode(mask, reward=0, **columns):
    """With a prompt token in front, and NaN wherever nothing is trained."""
    mask = [False, *map(bool, mask)]
    spread = {name: [next(it) if m else math.nan for m in mask] for name, v in columns.items() for it in [iter(v)]}
    return Sample([5] * len(mask), mask, columns=spread, scalars={"reward": reward})


def estimate(options, *samples):
    batch = Batch.from_samples(samples).with_scalars(episode=torch.arange(len(samples)))
    batch = Estimator.from_config(CriticAdvantageConfig(**options))(batch).trained_only()
    return batch["advantages"].tolist(), batch["returns"].tolist()


def test_gae_by_hand():
    # Deltas: 0.1 + 0.5 * 0.4 - 0.2 = 0.1, then 0.5 * 0.6 - 0.4 = -0.1, then 1 - 0.2 - 0.6 = 0.2. They decay by 0.4.
    long = episode([1, 1, 1], 0.9, values=[0.2, 0.4, 0.6], token_rewards=[0.1, 0, -0.2])
    short = episode([1], 2, values=[0.5], token_rewards=[0])
    advantages, returns = estimate(dict(gamma=0.5, lam=0.8, whiten=False), short, long, short)
    assert advantages == pytest.approx([1.5, 0.092, -0.02, 0.2, 1.5], abs=1e-6)
    assert returns == pytest.approx([2, 0.292, 0.38, 0.8, 2], abs=1e-6)


def test_gae_with_a_lambda_by_length_and_another_for_the_returns():
    # The deltas are 0.2, 0.2 and 0.4. With three tokens, lambda is 1 - 1 / (2/3 x 3).
    options = dict(lam_by_length=2 / 3, return_lam=1, whiten=False)
    advantages, returns = estimate(options, episode([1, 1, 1], 1, values=[0.2, 0.4, 0.6]))
    assert (advantages, returns) == (pytest.approx([0.4, 0.4, 0.4]), pytest.approx([1, 1, 1]))


def test_tool_output_does_not_cut_off_the_return_and_whitening_leaves_it_alone():
    advantages, returns = estimate({}, episode([1, 1, 0, 0, 1, 1, 0], 1, values=[0, 1, 2, 3]))
    assert returns == [1] * 4
    assert advantages == pytest.approx([x / (5 / 3) ** 0.5 for x in (1.5, 0.5, -0.5, -1.5)])
    assert estimate({}, episode([1], 1, values=[0])) == ([0], [1])


@pytest.mark.parametrize(
    ("clip", "losses", "slopes"),
    [(0.2, [0.32, 0.405, 2], [0, -0.9, -2]), (None, [0.125, 0.405, 2], [-0.5, -0.9, -2])],
)
def test_the_value_loss_by_hand(clip, losses, slopes):
    batch = Batch.from_samples([episode([1] * 3, values=[0] * 3, returns=[1] * 3)]).trained_only()
    values = torch.tensor([0.5, 0.1, -1.0], requires_grad=True)
    loss = ValueLoss(clip).terms(batch, {"values": values})["loss"]
    loss.sum().backward()
    assert (loss.tolist(), values.grad.tolist()) == (pytest.approx(losses), pytest.approx(slopes))


@pytest.mark.parametrize(("target", "growth"), [(None, 1), (0.1, 1.04), (10, 0.96), (0.25 / 1.1, 1.02)])
def test_the_kl_reward_by_hand(target, growth):
    rows = [([-1, -2], [-1.5, -2.3]), ([-1], [-1.1])]  # mean log-ratios of 0.4 and 0.1
    batch = Batch.from_samples([episode([1] * len(a), old_logprobs=a, reference_logprobs=b) for a, b in rows])
    reward = KLReward(KLRewardConfig(coeff=2, target=target, horizon=10))
    batch, outputs = batch.with_scalars(episode=torch.arange(2)), {"logprobs": batch["old_logprobs"]}
    charged, metrics = reward.penalize(batch, outputs)
    assert charged.scalars["reward"].tolist() == pytest.approx([-1.6, -0.2], abs=1e-6)
    assert charged["token_rewards"].tolist() == pytest.approx([0, -1, -0.6, 0, -0.2], abs=1e-6)
    assert metrics == pytest.approx({"reward_kl": 0.25, "reward_kl_coeff": 2})
    assert reward.penalize(batch, outputs)[1]["reward_kl_coeff"] == pytest.approx(2 * growth)


def test_the_critic_s_rate_has_two_spellings_that_must_agree():
    with pytest.raises(UserError, match="are one option"):
        load_config("ppo", None, ["ppo.critic.learning_rate=1", "ppo.value_learning_rate=2"])
