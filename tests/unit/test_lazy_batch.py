"""A batch that holds its columns sample by sample gives what flat tensors give, and copies only what is read."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_rl.algorithms.advantages.estimator import Estimator
from nemo_rl.algorithms.losses.formula import Formula
from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
from nemo_rl.algorithms.sft import NegativeLogLikelihood
from nemo_rl.batch import Batch, Sample
from nemo_rl.columns import LazyColumn, spans_of
from nemo_rl.config.objective import AdvantageConfig
from nemo_rl.config.rl import GRPOConfig
from nemo_rl.errors import UserError
from nemo_rl.models.policy.planner import Budget, plan
from nemo_rl.models.policy.policy import weigh


def make_batch(count=24):
    """Samples with no trained token, with one run of them, and with several."""
    dice = np.random.default_rng(0)
    samples = []
    for index in range(count):
        length = int(dice.integers(3, 12))
        positions = np.arange(length)
        trained = [positions < 0, positions > 1, positions % 2 == 1][index % 3]
        columns = {"sampler_logprobs": -dice.random(length), "num_kept": dice.integers(3, size=length, dtype=np.int32)}
        kept = dice.integers(50, size=columns["num_kept"].sum())
        tokens = dice.integers(50, size=length)
        samples.append(Sample(tokens, trained, index // 4, index, columns, {"reward": dice.random()}, kept))
    return Batch.from_samples(samples)


def flat(batch):
    return replace(batch, columns=dict(batch.columns))


def assert_same(ours, theirs):
    for part in ("lengths", "scalars", "kept_tokens"):
        torch.testing.assert_close(getattr(ours, part), getattr(theirs, part), rtol=0, atol=0)
    torch.testing.assert_close(dict(ours.columns), dict(theirs.columns), rtol=0, atol=0)


@pytest.mark.parametrize("chosen", [[], [5], [-1, 2], [3, 3, *range(23, 0, -1)]])
def test_a_selection_has_its_samples_values(chosen):
    batch = make_batch()
    selected = make_batch().select(chosen)
    places = batch.token_indices(chosen)
    assert selected["tokens"].dtype == torch.int64
    for name, column in batch.columns.items():
        torch.testing.assert_close(selected[name], column[places], rtol=0, atol=0)
    assert torch.equal(selected.kept_tokens, batch.kept_tokens_of(places))


def test_the_trained_tokens_are_those_of_a_flat_batch_and_go_back_to_their_places():
    batch = make_batch()
    trained = batch.trained_only()
    assert_same(trained, flat(make_batch()).trained_only())
    assert torch.equal(batch.from_trained(trained["tokens"]), batch["tokens"] * batch["trained"])
    some = batch.from_trained(batch.select([5, 1]).trained_only()["tokens"], [5, 1])
    is_chosen = batch.spread(torch.isin(torch.arange(len(batch)), torch.tensor([1, 5])))
    assert torch.equal(some, batch["tokens"] * batch["trained"] * is_chosen)


def test_sums_and_spreads_are_the_same_with_and_without_a_gradient():
    batch = make_batch()
    batch = batch.with_scalars(episode=batch.scalars["episode"] % 5)
    values = batch["sampler_logprobs"]
    rewards = batch.scalars["reward"]
    assert torch.equal(batch.sum_per_sample(values), batch.sum_per_sample(values.clone().requires_grad_()))
    assert torch.equal(batch.sum_per_episode(values), batch.sum_per_episode(values.clone().requires_grad_()))
    assert torch.equal(batch.spread(rewards), batch.spread(rewards.clone().requires_grad_()))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.bool])
def test_a_long_batch_spreads_any_type(dtype):
    lengths = torch.tensor([2**22, 0, 3])
    values = torch.tensor([1, 5, 0], dtype=dtype)
    torch.testing.assert_close(Batch(lengths, {}, {}).spread(values), values.repeat_interleave(lengths), rtol=0, atol=0)


def test_a_pickled_batch_is_the_same_and_can_be_written_to():
    batch = make_batch().select(range(20))
    batch = batch.with_columns(half=batch["sampler_logprobs"].bfloat16())
    buffers = []
    pickled = pickle.dumps(batch, protocol=5, buffer_callback=buffers.append)
    copy = pickle.loads(pickled, buffers=[bytes(buffer) for buffer in buffers])  # read-only, as Ray gives them
    assert_same(copy, batch)
    assert copy["tokens"].numpy().flags.writeable


def test_a_batch_does_not_change_with_its_samples():
    tokens = np.array([5, 6], np.int32)
    batch = Batch.from_samples([Sample(tokens, [False, True])])
    tokens[0] = 7
    assert batch["tokens"].tolist() == [5, 6]


def test_a_column_of_the_wrong_length_is_refused():
    with pytest.raises(UserError, match="3 tokens, and 1 values of `bonus`"):
        Batch.from_samples([Sample([5, 6, 7], [False, True, True], columns={"bonus": [1.0]})])


@pytest.mark.parametrize("derive", [Batch.trained_only, lambda batch: batch.select(range(20))])
@pytest.mark.parametrize("name", ["sampler_logprobs", "bonus"])
@pytest.mark.parametrize("is_read_first", [False, True])
def test_a_change_in_place_never_silently_reaches_an_earlier_batch(derive, name, is_read_first):
    def make():
        batch = make_batch()
        return batch.with_columns(bonus=torch.ones(batch.num_tokens))

    batch = make()
    if is_read_first:
        batch[name]
    earlier = derive(batch)
    batch[name].zero_()
    try:
        assert torch.equal(earlier[name], derive(make())[name])
    except UserError as error:
        assert f"`{name}` was changed in place" in str(error)
    assert not derive(batch)[name].any()


def test_a_mask_that_is_changed_in_place_decides_the_next_weights():
    batch = make_batch()
    weigh(batch, NegativeLogLikelihood())
    batch["trained"][batch["tokens"] < 25] = False
    weights, _ = weigh(batch, NegativeLogLikelihood())
    assert torch.equal(weights != 0, batch["trained"])


def test_an_estimator_may_change_the_total_rewards_before_it_reads_their_column():
    def estimate(batch):
        batch.scalars["reward"].zero_()
        return batch["rewards"]

    batch = replace(Estimator.from_config(AdvantageConfig()), formula=Formula(estimate))(make_batch())
    expected = batch.scalars["reward"] * batch.has_nonzero("trained")
    torch.testing.assert_close(batch.sum_per_sample(batch["advantages"]), expected.float())


@pytest.mark.parametrize("has_routes", [False, True])
def test_a_grpo_step_joins_no_column_of_the_whole_batch(monkeypatch, has_routes):
    monkeypatch.setattr(LazyColumn, "joined", lambda _: pytest.fail("a column was joined"))
    batch = make_batch()
    if has_routes:
        routes = [torch.ones(length, 3, 2, dtype=torch.uint8) for length in batch.lengths.tolist()]
        batch.columns["routes"] = LazyColumn(routes.__getitem__, spans_of(batch.lengths.tolist()), routes[0])
    batch = Estimator.from_config(AdvantageConfig())(batch)
    minibatch = batch.select(range(len(batch) - 1, -1, -1))
    _, samples = weigh(minibatch, PolicyGradientLoss.from_config(GRPOConfig()))
    shares = plan(minibatch, 8, Budget(12), only=samples)
    assert sum(len(minibatch.select(micro.scored)) for share in shares for micro in share if micro.scored) == 16
