"""Each form of a teacher's divergence, against torch's distributions and against TRL's."""

import math

import pytest
import torch

from nemo_rl.models.policy.divergence import Divergence
from tests.support.divergences import plain_divergence

BETAS = {"forward_kl": 0.0, "js": 0.3, "reverse_kl": 1.0}  # as TRL names them


@pytest.fixture
def logits():
    student, teacher = 3 * torch.randn(2, 7, 40, generator=torch.Generator().manual_seed(0))
    return student.requires_grad_(), teacher


def assert_same(actual, expected, student):
    gradients = [torch.autograd.grad(each.sum(), student)[0] for each in (actual, expected)]
    torch.testing.assert_close(actual, expected.float().view_as(actual), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["reverse_kl", "forward_kl", "mixed_kl", "js"])
@pytest.mark.parametrize("top", [{}, {"top_k": 5}, {"top_k": 5, "other_tokens": "bucket", "top_k_of": "student"}])
def test_each_form_equals_its_definition(logits, name, top):
    form = Divergence(name, forward_weight=0.2, js_beta=0.3, temperature=1.5, **top)
    assert_same(form(*logits), plain_divergence(form, *logits), logits[0])


@pytest.mark.parametrize("name", BETAS)
def test_the_whole_vocabulary_as_in_trl_s_gkd(logits, name):
    from trl.experimental.gkd import GKDTrainer

    expected = GKDTrainer.generalized_jsd_loss(*logits, beta=BETAS[name], temperature=2.0, reduction="none").sum(-1)
    assert_same(Divergence(name, js_beta=0.3, temperature=2.0)(*logits), expected, logits[0])


@pytest.mark.parametrize("name", BETAS)
@pytest.mark.parametrize("others", ["renormalize", "bucket"])
def test_the_top_tokens_as_in_trl_s_self_distillation(logits, name, others):
    from trl.experimental.sdft.loss_utils import compute_topk_self_distillation_loss

    options = {"distillation_topk": 3, "distillation_alpha": BETAS[name], "distillation_add_tail": others == "bucket"}
    form = Divergence(name, js_beta=0.3, top_k=3, top_k_of="student", other_tokens=others)
    assert_same(form(*logits), compute_topk_self_distillation_loss(*logits, **options), logits[0])


def test_the_floors_of_the_log_probs_and_of_the_sum():
    student = torch.tensor([[0.001, 0.5, 0.499], [0.6, 0.39, 0.01]]).log()
    teacher = torch.tensor([[0.5, 0.3, 0.2]] * 2).log()
    form = Divergence("forward_kl", top_k=2, other_tokens="drop", min_logprob=math.log(0.01), min_divergence=0)
    assert form(student, teacher).tolist() == pytest.approx([0.5 * math.log(50) + 0.3 * math.log(0.6), 0])


def test_dropped_tokens_stay_in_the_softmax():
    student, teacher = torch.tensor([[[0.2, 0.1, 0.7]], [[0.5, 0.3, 0.2]]]).log()
    expected = 0.5 * torch.tensor(0.5 / 0.2).log() + 0.3 * torch.tensor(0.3 / 0.1).log()
    torch.testing.assert_close(Divergence("forward_kl", top_k=2, other_tokens="drop")(student, teacher)[0], expected)


@pytest.mark.parametrize("others", ["renormalize", "bucket", "drop"])
def test_more_top_tokens_than_there_are_is_the_whole_vocabulary(logits, others):
    actual = Divergence("js", top_k=99, other_tokens=others)(*logits)
    assert_same(actual, plain_divergence(Divergence("js"), *logits), logits[0])
