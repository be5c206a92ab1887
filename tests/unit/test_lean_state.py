"""Master weights in two halves and moments in bf16 lose no small update, compared with torch's AdamW in fp32."""

import pytest
import torch

from nemo_rl.models.policy.interface import OptimizerSpec, Part
from nemo_rl.models.policy.split_master import SplitMaster, join, split
from nemo_rl.models.policy.update_rules import chunks
from nemo_rl.models.policy.update_rules.adamw import AdamW

SPEC = OptimizerSpec(weight_decay=0.01)


def split_part(values):
    weight = torch.empty_like(values, dtype=torch.bfloat16)
    master = SplitMaster(torch.empty_like(values, dtype=torch.int16))
    split(values.clone(), [weight], [master.remainder])
    return Part(weight, None, trained=True, is_first_copy=True, split=master)


def masters(part):
    return join([part.tensor], [part.split.remainder])


def test_a_split_master_keeps_every_bit_but_the_last_of_a_tie():
    low = torch.arange(1 << 16, dtype=torch.int32)
    high = torch.tensor([0.0, -0.0, 1.0, 1.0078125, -1.9921875, 3e-20]).bfloat16().float().view(torch.int32)
    values = (high[:, None] + low).flatten().view(torch.float32)
    part = split_part(values)
    assert torch.equal(part.tensor, values.bfloat16())
    assert torch.equal(part.tensor, masters(part).bfloat16())
    lost = (values.view(torch.int32) - masters(part).view(torch.int32)).view(len(high), -1)
    assert not lost[:, low != 0x8000].any()
    assert set(lost[:, 0x8000].tolist()) == {0, 1}


@pytest.mark.parametrize("is_split", [False, True])
def test_with_fp32_moments_it_is_torch_s_adamw_bit_for_bit_across_chunks(monkeypatch, is_split):
    monkeypatch.setattr(chunks, "_VALUES_PER_CPU_THREAD", 256)
    torch.manual_seed(0)
    expected = [torch.randn(size) for size in (3, 1000, 70, 256, 5)]
    parts = [split_part(each) if is_split else Part(each.clone(), None, True, True) for each in expected]
    ours = AdamW(parts, SPEC, torch.float32)
    theirs = torch.optim.AdamW(expected, 1e-3, weight_decay=0.01, fused=True)
    for step in (1, 2, 3):
        for part, weight in zip(parts[:-1], expected, strict=False):  # the last has no gradient
            part.master.grad = weight.grad = torch.randn_like(weight)
        ours.apply(1e-3, step)
        theirs.step()
    for part, weight in zip(parts, expected, strict=True):
        if is_split:  # a tie between two bf16 values moves by its last bit
            torch.testing.assert_close(masters(part), weight, rtol=2**-23, atol=0)
        else:
            assert torch.equal(part.tensor, weight)


@pytest.mark.parametrize("size", [1.0, 1e-12])
def test_the_rows_of_rare_tokens_change_as_in_fp32(size):
    """Between two gradients a second moment only decays, by less than half a step of bf16 each time."""
    torch.manual_seed(0)
    expected = torch.zeros(512)
    part = split_part(expected)
    ours = AdamW([part], SPEC, torch.bfloat16)
    theirs = torch.optim.AdamW([expected], 1e-6, weight_decay=0.01, fused=True)
    for step in range(1, 1501):
        part.master.grad = expected.grad = torch.where(torch.rand(512) < 0.003, size * torch.randn(512), 0)
        ours.apply(1e-6, step)
        theirs.step()
    assert (masters(part) - expected).norm() < 0.01 * expected.norm()
    second_moments = ours.state["exp_avg_sq"][part.tensor].float()
    torch.testing.assert_close(second_moments, theirs.state[expected]["exp_avg_sq"], rtol=0.05, atol=0)


@pytest.mark.parametrize("noise", [0.0, 3.0])
def test_updates_of_1e_6_on_weights_near_1_add_up_as_in_fp32(noise):
    """The gradients shrink tenfold midway. A second moment that is rounded to the nearest bf16 would not follow."""
    torch.manual_seed(0)
    start = 1 + 0.01 * torch.randn(512)
    signal = torch.randn(512)
    expected = start.clone()
    part = split_part(start)
    ours = AdamW([part], SPEC, torch.bfloat16)
    theirs = torch.optim.AdamW([expected], 1e-6, weight_decay=0.01, fused=True)
    for step in range(1, 3001):
        size = 1.0 if step < 1000 else 0.1
        part.master.grad = expected.grad = size * signal * (1 + noise * torch.randn(512))
        ours.apply(1e-6, step)
        theirs.step()
    change = masters(part) - start
    expected_change = expected - start
    assert (change - expected_change).norm() < 0.02 * expected_change.norm()
    assert float(change.norm() / expected_change.norm()) == pytest.approx(1, abs=0.005)
    ratios = ours.state["exp_avg_sq"][part.tensor] / theirs.state[expected]["exp_avg_sq"]
    assert float(ratios.mean()) == pytest.approx(1, abs=3 * 2**-7)  # three steps of bf16
