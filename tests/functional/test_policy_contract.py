"""What every policy backend owes: the result of a plain padded transformers computation."""

import math
from dataclasses import replace

import pytest
import torch

from nemo_rl import RunError
from nemo_rl.batch import Batch, Sample
from nemo_rl.models.policy.interface import OptimizerSpec
from nemo_rl.models.policy.megatron.architecture import is_on_megatron
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.recipe import Recipe
from tests.support.models import FAMILIES, load_plain
from tests.support.policies import (
    FULL_LOSS,
    KEEPS_GRADIENT,
    PLAIN_LOSS,
    Site,
    assert_plain_gradients,
    exported,
    layout_of,
    make_policy,
    make_samples,
    plain_pass,
    read_saved,
    saved,
    start_workers,
)

BUDGETS = [Budget(1, "samples"), Budget(3, "samples"), Budget(24), Budget(1000)]
LLAMA_3_ROPE = dict(
    rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=16
)
SITES = [
    pytest.param(
        (count, backend, device),
        id=f"{backend} on {count} x {device}",
        marks=[pytest.mark.gpu] * (device == "cuda")
        + [pytest.mark.megatron] * (backend == "megatron")
        + [pytest.mark.slow] * ((count, backend, device) == (2, "megatron", "cpu")),
    )
    for device in ("cpu", "cuda")
    for backend in ("dtensor", "megatron")
    for count in (1, 2)
]


@pytest.fixture(scope="module", params=SITES)
def site(request):
    with start_workers(*request.param) as workers:
        yield Site(workers, layout_of(request.param[1]))


@pytest.fixture
def tiny_model(tiny_model, site):
    def build(family="llama", **changes):
        folder = tiny_model(family, **changes)
        if site.layout.backend == "megatron" and not is_on_megatron(Recipe(folder).config()):
            pytest.skip("Megatron refuses this family")
        return folder

    return build


@pytest.mark.parametrize("budget", BUDGETS, ids=lambda budget: f"{budget.limit} {budget.unit}")
@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_loss_and_gradients_are_those_of_transformers(site, tiny_model, tmp_path, family, budget):
    samples, model = make_samples(), load_plain(folder := tiny_model(family, distinct=True))
    policy, batch = make_policy(site, folder, budget), Batch.from_samples(samples)

    outputs = policy.forward(batch, "logprobs", "entropy")
    _, logprobs, entropy = plain_pass(model, samples, FULL_LOSS)
    torch.testing.assert_close(outputs["logprobs"][batch["trained"]], logprobs, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(outputs["entropy"][batch["trained"]], entropy, rtol=1e-4, atol=1e-6)
    metrics = assert_plain_gradients(policy, tmp_path, model, samples, FULL_LOSS)
    assert 0 < metrics["clip_fraction"] < 1


def test_frozen_weights_stay_and_the_others_have_the_same_gradients(site, tiny_model, tmp_path):
    model = load_plain(folder := tiny_model("qwen3_moe", distinct=True))
    routers = {name: weight.requires_grad_(False) for name, weight in model.named_parameters() if ".mlp.gate." in name}
    policy = make_policy(site, folder, Budget(24), frozen=("*.mlp.gate.*",))
    assert_plain_gradients(policy, tmp_path, model, make_samples(), FULL_LOSS)
    policy.train(Batch.from_samples(make_samples()), FULL_LOSS, 0.1)
    after = exported(policy)
    assert routers and all(torch.equal(after[name], weight) for name, weight in routers.items())
    assert not torch.equal(after["model.norm.weight"], model.model.norm.weight)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_next"])
def test_gradient_checkpointing_changes_nothing(site, tiny_model, tmp_path, family):
    policy = make_policy(site, tiny_model(family), Budget(24), gradient_checkpointing=True)
    assert_plain_gradients(policy, tmp_path, load_plain(tiny_model(family)), make_samples(), FULL_LOSS)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"sliding_window": 4}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "pad_token_id": 9}),
        ("llama", {"rope_parameters": LLAMA_3_ROPE}),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}}),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [0]}),
        ("granite", {"logits_scaling": 4.0}),
        ("phi", {}),  # its head has a bias
        ("gemma2", {"attn_logit_softcapping": 0.05, "sliding_window": 4}),
        ("llama", {"vocab_size": 100_000}),  # its logits take several chunks
    ],
)
def test_other_heads_and_attentions(site, tiny_model, tmp_path, family, changes):
    folder = tiny_model(family, distinct=True, **changes)
    samples = make_samples(sizes=(8,) * 5 if "vocab_size" in changes else (4, 2))
    loss = PLAIN_LOSS if "vocab_size" in changes else FULL_LOSS
    assert_plain_gradients(make_policy(site, folder), tmp_path, load_plain(folder), samples, loss)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_rank_with_nothing_to_do(site, tiny_model, tmp_path, family):
    policy = make_policy(site, tiny_model(family))
    assert_plain_gradients(policy, tmp_path, load_plain(tiny_model(family)), make_samples()[:1], FULL_LOSS)


def without_advantage(samples, groups):
    return [
        replace(s, columns=s.columns | {"advantages": [0.0] * len(s.tokens)}) if s.group in groups else s
        for s in samples
    ]


def test_groups_without_advantage_are_skipped_unless_another_term_remains(site, tiny_model, tmp_path):
    samples, model = without_advantage(make_samples(), {0}), load_plain(tiny_model())
    policy = make_policy(site, tiny_model())
    assert assert_plain_gradients(policy, tmp_path / "a", model, samples, PLAIN_LOSS)["skipped_samples"] == 4
    assert assert_plain_gradients(policy, tmp_path / "b", model, samples, FULL_LOSS)["skipped_samples"] == 0


def test_updates_are_those_of_adamw_even_when_every_group_is_skipped(site, tiny_model, tmp_path):
    model = load_plain(tiny_model())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1)
    policy = make_policy(site, tiny_model(), Budget(24), OptimizerSpec((0.8, 0.9), 1e-3, 0.1, max_grad_norm=0.5))
    for samples in (make_samples(1), without_advantage(make_samples(2), {0, 1, 2}), make_samples(3)):
        optimizer.zero_grad()
        plain_pass(model, samples, PLAIN_LOSS)[0].backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        metrics = policy.train(Batch.from_samples(samples), PLAIN_LOSS, 1e-2)
        assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    expected = dict(model.named_parameters())
    torch.testing.assert_close(saved(policy, tmp_path, model, "weights"), expected, rtol=1e-4, atol=1e-6)


def test_packed_samples_do_not_see_each_other(site, tiny_model):
    policy = make_policy(site, tiny_model())
    fixed = Sample([2, 3, 9, 9, 9], [False] * 2 + [True] * 3)
    results = [
        policy.forward(Batch.from_samples([Sample(other, fixed.trained), fixed]), "logprobs")["logprobs"][5:]
        for other in ([2, 3, 4, 5, 6], [2, 3, 7, 8, 1])
    ]
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)


def test_dropout_does_not_move_the_first_ratio(site, tiny_model):
    policy, batch = make_policy(site, tiny_model("gpt2")), Batch.from_samples(make_samples())
    batch = batch.with_columns(old_logprobs=policy.forward(batch, "logprobs")["logprobs"])
    assert policy.train(batch, PLAIN_LOSS, 0.0)["ratio"] == 1


@pytest.mark.parametrize(("precision", "error"), [("bf16", 0.05), ("fp16", 0.01)])
def test_half_precision_computes_about_the_same_gradient(site, tiny_model, tmp_path, precision, error):
    samples, model = make_samples(), load_plain(tiny_model())
    samples = [replace(s, columns=s.columns | {"advantages": [0.0] * len(s.tokens)}) for s in samples]  # no clip edges
    plain_pass(model, samples, FULL_LOSS)[0].backward()
    policy = make_policy(site, tiny_model(), Budget(24), precision=precision)
    assert policy.train(Batch.from_samples(samples), FULL_LOSS, 0.0)["skipped_updates"] == 0
    for name, gradient in saved(policy, tmp_path, model, "optimizer", "exp_avg.").items():
        expected = model.get_parameter(name).grad
        assert 0 < (gradient - expected).norm() < error * expected.norm(), name


def test_small_updates_add_up_under_bf16(site, tiny_model, tmp_path):
    """A norm's weight is 1, where bf16 cannot hold a change of 1e-5."""
    policy = make_policy(site, tiny_model(), optimizer=OptimizerSpec(), precision="bf16")
    batch = Batch.from_samples(make_samples()[:2]).without("old_logprobs")
    before = policy.forward(batch, "logprobs")["logprobs"]
    for _ in range(100):
        policy.train(batch, PLAIN_LOSS, 1e-5)
    moved = (saved(policy, tmp_path, load_plain(tiny_model()), "weights")["model.norm.weight"] - 1).abs()
    assert moved.median() == pytest.approx(1e-3, rel=0.1)
    assert not torch.equal(policy.forward(batch, "logprobs")["logprobs"], before)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_gradient_that_is_not_finite_is_never_applied(site, tiny_model, tmp_path, precision):
    model, good = load_plain(tiny_model()), Batch.from_samples(make_samples())
    bad = good.with_columns(advantages=good["advantages"].index_fill(0, good["trained"].nonzero()[0], math.nan))
    policy = make_policy(site, tiny_model(), optimizer=OptimizerSpec(weight_decay=0.1), precision=precision)
    policy.train(good, PLAIN_LOSS, 1e-2)

    def state(name):
        return [
            saved(policy, tmp_path / name / p, model, p, x) for p, x in [("weights", ""), ("optimizer", "exp_avg.")]
        ]

    before = state("before")
    assert [policy.train(bad, PLAIN_LOSS, 1e-2)["skipped_updates"] for _ in range(2)] == [1, 1]
    torch.testing.assert_close(state("after"), before, rtol=0, atol=0)
    scales = [read_saved(tmp_path / name / "optimizer/optimizer", {"loss_scale": [1]}) for name in ("before", "after")]
    assert scales[0] == scales[1]
    with pytest.raises(RunError, match="not finite in 3 updates"):
        policy.train(bad, PLAIN_LOSS, 1e-2)


def test_a_frozen_model_gives_the_policy_s_log_probs_in_any_precision(site, tiny_model):
    batch = Batch.from_samples(make_samples())
    for precision in ("fp32", "bf16"):
        trained, frozen = (
            make_policy(site, tiny_model(), optimizer=optimizer, precision=precision).forward(batch, "logprobs")
            for optimizer in (KEEPS_GRADIENT, None)
        )
        torch.testing.assert_close(trained, frozen, rtol=0, atol=0)
