"""Rejection sampling, importance weights and the weighted KL term, against values worked out by hand."""

import math

import pytest
import torch
from pydantic import ValidationError

from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
from nemo_rl.batch import Batch, Sample
from nemo_rl.config.rl import DistillConfig, GRPOConfig
from nemo_rl.models.policy.policy import weigh

# The old policy's probability over the sampler's, for the tokens of three responses.
RATIOS = [[3.0, 1 / 3], [1.2, 1.2, 1.2], [1.0]]
DRIFT = 1.5  # the current policy's over the old one's


def make_batch():
    samples = []
    for index, ratios in enumerate(RATIOS):
        old = [-2.0] * len(ratios)
        columns = {
            "old_logprobs": old,
            "sampler_logprobs": [-2 - math.log(ratio) for ratio in ratios],
            "logprobs": [-2 + math.log(DRIFT)] * len(ratios),
            "reference_logprobs": [-3.0] * len(ratios),
            "teacher_logprobs": [-30.0] * len(ratios),
            "advantages": [1.0] * len(ratios),
        }
        columns = {name: [math.nan, *column] for name, column in columns.items()}
        samples.append(Sample([5] * (len(old) + 1), [False] + [True] * len(old), 0, index, columns))
    return Batch.from_samples(samples)


class KnownLogprobs:
    """A policy whose log-probs are a column of the batch."""

    def forward(self, batch, name):
        return {name: batch[name]}


def gradient(config=GRPOConfig, **options):
    """Return the gradient at each token's log-prob, with one micro-batch for each sample."""
    loss = PolicyGradientLoss.from_config(config(**{"loss": {"name": "policy_gradient"}} | options))
    whole = make_batch()
    batch = loss.prepare(whole, KnownLogprobs())
    weights, needed = weigh(batch, loss)
    logprobs = batch["logprobs"].clone().requires_grad_()
    batch = batch.with_columns(weight=weights, logprobs=logprobs)
    parts = [batch.select([sample]).trained_only() for sample in needed]
    total = sum(loss.terms(part, {"logprobs": part["logprobs"]})["loss"] @ part["weight"] for part in parts)
    return torch.autograd.grad(total, logprobs)[0][whole["trained"]].tolist()


@pytest.mark.parametrize(
    ("rejection", "kept"),
    [
        ({"token_ratio": [0.2, 2]}, [0, 1, 1, 1, 1, 1]),
        ({"every_token_ratio": [0.2, 2]}, [0, 0, 1, 1, 1, 1]),
        ({"sequence_ratio": [0.5, 1.5]}, [1, 1, 0, 0, 0, 1]),
        ({"geometric_ratio": [0.5, 1.5]}, [1] * 6),
        ({"geometric_ratio": [0.9, 1.1]}, [1, 1, 0, 0, 0, 1]),
        ({"geometric_ratio": [0.9, 1.6], "numerator": "current"}, [1, 1, 0, 0, 0, 1]),
        ({"max_error": 2}, [0, 0, 1, 1, 1, 1]),
        # The first response's k2 are both 0.603, and its k3 are 0.901 and 0.432. The second's k2 are 0.0166.
        ({"max_kl": {"token_k2": 0.5}}, [0, 0, 1, 1, 1, 1]),
        ({"max_kl": {"token_k3": 0.5}}, [0, 1, 1, 1, 1, 1]),
        ({"max_kl": {"max_k3": 0.8}}, [0, 0, 1, 1, 1, 1]),
        ({"max_kl": {"mean_k3": 0.8}}, [1] * 6),
        ({"max_kl": {"mean_k2": 0.03}}, [0, 0, 1, 1, 1, 1]),
        ({"max_kl": {"sum_k2": 0.03}}, [0, 0, 0, 0, 0, 1]),
        ({"token_ratio": [0.2, 2], "sequence_ratio": [0.5, 1.5]}, [0, 1, 0, 0, 0, 1]),
    ],
    ids=str,
)
def test_what_is_rejected(rejection, kept):
    assert gradient(rejection=rejection) == pytest.approx([-each / 6 for each in kept])
    assert gradient(rejection=rejection | {"drops": "batch"}) == pytest.approx([-each / sum(kept) for each in kept])


@pytest.mark.parametrize(
    ("drops", "rejected", "kept"),
    [("policy_loss", 0.25 / 6, -0.75 / 6), ("loss", 0, -0.75 / 6), ("batch", 0, -0.75 / 4)],
)
def test_what_a_rejected_token_is_left_out_of(drops, rejected, kept):
    found = gradient(rejection={"max_error": 2, "drops": drops}, kl_coeff=0.25, kl_estimator="k1")
    assert found == pytest.approx([rejected] * 2 + [kept] * 4)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"level": "token", "numerator": "current"}, [2, 0.5, 1.8, 1.8, 1.8, 1.5]),
        ({"level": "token", "normalize": True}, [w * 6 / (6.6 + 1 / 3) for w in [2, 1 / 3, 1.2, 1.2, 1.2, 1]]),
        ({"level": "sequence", "normalize": True}, [w * 3 / 3.728 for w in [1, 1, 1.728, 1.728, 1.728, 1]]),
        ({"level": "sequence", "numerator": "current", "normalize": True}, [w * 3 / 5.5 for w in [2] * 5 + [1.5]]),
    ],
    ids=str,
)
def test_importance_weights(options, weights):
    assert gradient(importance_sampling=options) == pytest.approx([-weight / 6 for weight in weights], rel=1e-5)


def test_a_response_s_weight_is_that_of_all_its_tokens_even_if_some_leave_the_batch():
    found = gradient(importance_sampling={"level": "sequence"}, rejection={"token_ratio": [0.2, 2], "drops": "batch"})
    assert found == pytest.approx([-weight / 5 for weight in [0, 1, 1.728, 1.728, 1.728, 1]], rel=1e-5)


@pytest.mark.parametrize(
    ("weighting", "weights"),
    [("current", [1] * 6), ("old", [DRIFT] * 6), ("sampler", [DRIFT * w for ratios in RATIOS for w in ratios])],
)
def test_a_weighted_k3_has_the_gradient_of_the_divergence(weighting, weights):
    log_ratio = 1 + math.log(DRIFT)
    found = gradient(kl_coeff=1, kl_weighting=weighting)
    assert found == pytest.approx([(weight * log_ratio - 1) / 6 for weight in weights], rel=1e-5)


def test_the_kl_term_can_have_an_aggregation_of_its_own():
    loss = {"name": "policy_gradient", "aggregation": "sequence_mean", "penalty_aggregation": "token_mean"}
    expected = [0.5 / 6 - 1 / (3 * len(ratios)) for ratios in RATIOS for _ in ratios]
    assert gradient(loss=loss, kl_coeff=0.5, kl_estimator="k1") == pytest.approx(expected)


def test_a_clipped_kl_term_has_no_gradient():
    assert gradient(kl_coeff=1, kl_clip=0.1) == pytest.approx([-1 / 6] * 6)


def test_the_log_ratio_to_a_teacher_is_clipped():
    assert gradient(DistillConfig, teacher={"model_name": "m"}) == pytest.approx([27 / 6] * 6)
    assert gradient(DistillConfig, teacher={"model_name": "m", "clip": 10}) == pytest.approx([9 / 6] * 6)


@pytest.mark.parametrize(
    ("loss", "slopes"),
    [
        ({"name": "unclipped"}, [-DRIFT] * 6),
        ({"name": "dro", "dro_beta": 2}, [2 * math.log(DRIFT) - 1] * 6),
        (
            {"name": "masked_ratio", "anchor": "sampler", "min_ratio": 0.6, "max_ratio": 2},
            [0, 0, -1.8, -1.8, -1.8, -1.5],
        ),
        ({"name": "dppo", "ratio_cap": 1.2}, [-1.2] * 6),
        # The first response's ratios are 4.5, which is clipped to e, and 0.5.
        (
            {"name": "gmpo", "anchor": "sampler", "clip_high": 1},
            [0, -((math.e / 2) ** 0.5), -1.8, -1.8, -1.8, -1.5],
        ),
    ],
    ids=str,
)
def test_a_loss_s_gradient(loss, slopes):
    assert gradient(loss=loss | {"aggregation": "token_sum"}) == pytest.approx(slopes, rel=1e-5)


def test_bounds_that_would_reject_a_perfect_sampler_are_refused():
    with pytest.raises(ValidationError, match="geometric_ratio needs a bound below 1"):
        GRPOConfig(rejection={"geometric_ratio": [1.01, 0.99]})
