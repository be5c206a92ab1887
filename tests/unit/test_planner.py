import random

import pytest
import torch

from nemo_rl.batch import Batch, Sample
from nemo_rl.models.generation.builtin.sampler import sample
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.models.mixing.prefix_tree import PrefixTree
from nemo_rl.models.policy.planner import Budget, plan


def groups_of(shapes):
    """For each (prompt length, response lengths), a group whose responses share nothing."""
    samples = []
    for group, (prompt, responses) in enumerate(shapes):
        for index, length in enumerate(responses):
            tokens = [group] * prompt + [1000 + index] * length
            samples.append(Sample(tokens, [False] * prompt + [True] * length, group))
    return Batch.from_samples(samples)


def cost(batch, micro):
    return (
        len({tuple(s[: i + 1].tolist()) for s in batch.select(micro).split("tokens") for i in range(len(s))})
        if micro
        else 0
    )


def duration(shares):
    return sum(max(micro.tokens for micro in micro_batches) for micro_batches in zip(*shares, strict=True))


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_holds_each_distinct_prefix_once(seed):
    rng = random.Random(seed)
    sequences = [torch.tensor(rng.choices([1, 256, 257], k=rng.randint(1, 5))) for _ in range(12)]
    tree = PrefixTree.of(sequences)
    assert len(tree.tokens) == len({tuple(s[: i + 1].tolist()) for s in sequences for i in range(len(s))})
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert torch.equal(tree.tokens[path], sequence)
        assert tree.positions[path].tolist() == list(range(len(sequence)))


@pytest.mark.parametrize("seed", range(40))
def test_every_sample_runs_once_within_the_budget_and_no_rank_idles(seed):
    rng = random.Random(seed)
    shapes = [(rng.randint(1, 30), rng.choices(range(1, 20), k=rng.randint(1, 6))) for _ in range(rng.randint(1, 9))]
    batch, ranks = groups_of(shapes), rng.randint(1, 5)
    budget = rng.choice([Budget(rng.randint(10, 200)), Budget(rng.randint(1, 8), "samples")])
    shares = [[micro.scored for micro in share] for share in plan(batch, ranks, budget)]
    micros = [micro for share in shares for micro in share]
    assert sorted(index for micro in micros for index in micro) == list(range(len(batch)))
    assert len({len(share) for share in shares}) == 1
    repeating = plan(batch, ranks, budget, keeps_prefixes=False)
    assert sum(any(micro.samples for micro in share) for share in repeating) == min(ranks, len(batch))
    assert duration(plan(batch, ranks, budget)) <= duration(repeating)
    for micro in micros:
        assert len(micro) == 1 or (cost(batch, micro) if budget.unit == "tokens" else len(micro)) <= budget.limit


def test_prompts_are_computed_once_and_ranks_get_equal_tokens():
    batch = groups_of([(50, [length] * 4) for length in (5, 10, 15, 20)])
    shares = plan(batch, 2, Budget(250))
    assert [sum(cost(batch, micro.samples) for micro in share) for share in shares] == [200, 200]


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_a_prompt_runs_once_where_one_response_fills_a_micro_batch(ranks):
    batch = groups_of([(950, [100] * 8)] * 4)
    shares = plan(batch, ranks, Budget(1100, overhead=32))
    assert sum(micro.tokens for share in shares for micro in share) == 4 * (949 + 8 * 101)
    assert len({tuple((micro.span.depth, micro.span.is_prefix) for micro in share) for share in shares}) == 1


def test_a_prompt_runs_on_several_ranks_rather_than_leave_some_idle():
    shares = plan(groups_of([(100, [1000] * 8)]), 4, Budget(1100, overhead=32))
    assert [[micro.tokens for micro in share] for share in shares] == [[99, 1001, 1001]] * 4


def test_a_prefix_that_saves_less_than_a_pass_costs_is_not_kept():
    (share,) = plan(groups_of([(20, [1000] * 8)]), 1, Budget(1100, overhead=512))
    assert [micro.tokens for micro in share] == [1020] * 8


def test_padding_counts_where_rows_cannot_be_packed():
    batch = groups_of([(2, [2] * 8), (2, [18])])
    assert all(len(micro.samples) <= 2 for micro in plan(batch, 1, Budget(40), packed=False)[0])


def test_the_sampler_reports_the_distribution_that_it_samples():
    logits = torch.tensor([[2.0, 0.0]])
    assert sample(logits, Sampling(1, temperature=0.5), [0.5])[:2] == ([0], [pytest.approx(-0.0181, abs=1e-4)])
    assert sample(logits, Sampling(1, temperature=0.5, top_p=0.9), [1 - 1e-16])[:2] == ([0], [0])
    shares = torch.tensor([0.1, 0.0, 0.6, 0.3])
    tokens, *_ = sample(shares.log().expand(1000, 4), Sampling(1), [(i + 0.5) / 1000 for i in range(1000)])
    assert torch.tensor(tokens).bincount().tolist() == [100, 0, 600, 300]
