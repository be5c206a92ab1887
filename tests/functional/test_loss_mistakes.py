"""A loss or a column of the wrong shape is refused, and a loss that fails leaves nothing behind."""

import pytest
import torch

import nemo_rl
from nemo_rl import UserError, start


class Terms(nemo_rl.Loss):
    def __init__(self, function):
        self.function = function

    def terms(self, batch, outputs):
        return self.function(outputs["logprobs"])


class TooManyWeights(nemo_rl.NegativeLogLikelihood):
    def weights(self, batch):
        return torch.ones(1000)


def test_a_wrong_shape_is_refused_in_place_of_being_broadcast(stage):
    with start(stage("sft")) as run:
        batch = run.next_batch()
        train = run.policy.train
        mistakes = {
            r"`loss` of Terms.terms.*shape \[\]": lambda: train(batch, Terms(lambda own: {"loss": -own.sum()})),
            r"shape \[\d+, 1\]": lambda: run.policy.evaluate(batch, Terms(lambda own: {"loss": -own[:, None]})),
            "a dict that has `loss`": lambda: train(batch, Terms(lambda own: -own)),
            "TooManyWeights.weights": lambda: train(batch, TooManyWeights()),
            "not the class": lambda: train(batch, nemo_rl.NegativeLogLikelihood),
            "sets the column `weight`": lambda: train(batch.with_columns(weight=batch["trained"]), run.loss),
            "The column `advantages`": lambda: batch.with_columns(advantages=torch.ones(len(batch))),
            "The scalar `reward`": lambda: batch.with_scalars(reward=torch.ones(99)),
        }
        for message, mistake in mistakes.items():
            with pytest.raises(UserError, match=message):
                mistake()
    assert run.result is None


def test_a_loss_that_fails_halfway_leaves_no_gradient_and_no_update(stage):
    scales = iter([1, 0])
    with start(stage("sft", "sft.micro_batch_size=1")) as run:
        batch = run.next_batch()
        before = run.policy.train(batch, run.loss, learning_rate=0.0)
        with pytest.raises(ZeroDivisionError):
            run.policy.train(batch, Terms(lambda own: {"loss": own * (1 / next(scales))}))
        assert run.policy.updates == 1
        assert run.policy.train(batch, run.loss, learning_rate=0.0) == before
