"""What every policy backend owes, in every layout: the result of a plain padded transformers computation."""

import math
import random
from dataclasses import replace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from nemo_rl import RunError
from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
from nemo_rl.algorithms.losses.terms import ClippedSurrogate
from nemo_rl.batch import Batch, Sample
from nemo_rl.checkpoint.tensors import load_tensors
from nemo_rl.distributed.residency import Residency
from nemo_rl.distributed.shape import ClusterShape
from nemo_rl.distributed.virtual_cluster import InProcessCluster, open_clusters
from nemo_rl.models.policy.interface import ModelSpec, OptimizerSpec
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.policy.worker import PolicyWorker
from nemo_rl.models.recipe import Recipe
from tests.support.models import EOS, FAMILIES, VOCAB, load_plain

CPU = torch.device("cpu")
TEMPERATURE = 0.7
FULL_LOSS = PolicyGradientLoss(ClippedSurrogate(0.2), kl_coeff=0.3, entropy_coeff=0.1)
PLAIN_LOSS = PolicyGradientLoss(ClippedSurrogate(0.2))
KEEPS_GRADIENT = OptimizerSpec(betas=(0.0, 0.999))  # its first moment is the last gradient
BUDGETS = [Budget(1, "samples"), Budget(3, "samples"), Budget(24), Budget(1000)]
LAYOUTS = {
    "1 worker": ClusterShape(1, 1, CPU),
    "2 workers": ClusterShape(1, 2, CPU),
    "gpu": ClusterShape(1, 1, torch.device("cuda", 0)),
    "2 gpus": ClusterShape(1, 2, torch.device("cuda", 0)),
}


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[pytest.mark.gpu] * ("gpu" in name)) for name in LAYOUTS]
)
def workers(request):
    if request.param == "2 gpus" and torch.cuda.device_count() < 2:
        pytest.skip("it takes two GPUs")
    with open_clusters(LAYOUTS[request.param]) as (cluster,):
        yield cluster.start("policy", PolicyWorker, collective=True)


def make_policy(workers, model, budget=BUDGETS[-1], optimizer=KEEPS_GRADIENT, precision="fp32", **settings):
    recipe = model if isinstance(model, Recipe) else Recipe(model)
    spec = ModelSpec(recipe, precision, TEMPERATURE, optimizer=optimizer, **settings)
    return Policy(workers, "policy", spec, budget, Residency())


def make_samples(seed=0, sizes=(4, 2, 3)):
    """Ragged groups with shared prompts, a repeated response, untrained gaps, and NaN wherever nothing is trained."""
    rng, samples = random.Random(seed), []
    for group, size in enumerate(sizes):
        prompt = [2, 3, *rng.choices(range(VOCAB), k=rng.randint(1, 9))]
        responses = [[*rng.choices(range(8, 11), k=rng.randint(0, 8)), EOS] for _ in range(size)]
        responses[-1] = responses[0]
        for response in responses:
            trained = [False] * len(prompt) + [index not in (2, 3) for index in range(len(response))]
            advantage = rng.gauss(0, 1)
            draws = {
                "advantages": lambda advantage=advantage: advantage,
                "old_logprobs": lambda: rng.gauss(-math.log(VOCAB), 0.3),
                "reference_logprobs": lambda: rng.gauss(-math.log(VOCAB), 0.3),
            }
            columns = {name: [draw() if t else math.nan for t in trained] for name, draw in draws.items()}
            samples.append(Sample(prompt + response, trained, group, len(samples), columns))
    rng.shuffle(samples)
    return samples


def plain_pass(model, samples, loss):
    """The loss, written out on padded tensors. Returns it with the trained tokens' log-probs and entropies."""

    def padded(rows):
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)

    tokens, trained = padded(s.tokens for s in samples), padded(s.trained for s in samples)[:, 1:]
    logits = model(tokens, attention_mask=padded([1] * len(s.tokens) for s in samples)).logits[:, :-1]
    distribution = torch.distributions.Categorical(logits=logits[trained] / TEMPERATURE)
    logprobs, entropy = distribution.log_prob(tokens[:, 1:][trained]), distribution.entropy()
    advantages, old, reference = (
        padded(s.columns[name] for s in samples)[:, 1:][trained]
        for name in ("advantages", "old_logprobs", "reference_logprobs")
    )
    ratio = (logprobs - old).exp()
    objective = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    kl = (reference - logprobs).exp() - (reference - logprobs) - 1
    return (-objective + loss.kl_coeff * kl - loss.entropy_coeff * entropy).mean(), logprobs, entropy


def saved(policy, folder, model, part, prefix=""):
    policy.save(folder)
    tensors = {prefix + name: torch.empty_like(weight) for name, weight in model.named_parameters()}
    load_tensors(tensors, folder / part)
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}


def assert_plain_gradients(policy, folder, model, samples, loss, rtol=1e-4, atol=1e-6):
    model.zero_grad()
    expected = plain_pass(model, samples, loss)[0]
    expected.backward()
    metrics = policy.train(Batch.from_samples(samples), loss, 0.0)
    assert metrics["loss"] == pytest.approx(expected.item(), rel=rtol, abs=atol)
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(saved(policy, folder, model, "optimizer", "exp_avg."), gradients, rtol=rtol, atol=atol)
    return metrics


@pytest.mark.parametrize("budget", BUDGETS, ids=lambda budget: f"{budget.limit} {budget.unit}")
@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_loss_and_gradients_are_those_of_transformers(workers, tiny_model, tmp_path, family, budget):
    samples, model = make_samples(), load_plain(tiny_model(family))
    policy, batch = make_policy(workers, tiny_model(family), budget), Batch.from_samples(samples)

    outputs = policy.forward(batch, "logprobs", "entropy")
    _, logprobs, entropy = plain_pass(model, samples, FULL_LOSS)
    torch.testing.assert_close(outputs["logprobs"][batch["trained"]], logprobs, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(outputs["entropy"][batch["trained"]], entropy, rtol=1e-4, atol=1e-6)
    metrics = assert_plain_gradients(policy, tmp_path, model, samples, FULL_LOSS)
    assert 0 < metrics["clip_fraction"] < 1


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_next"])
def test_gradient_checkpointing_changes_nothing(workers, tiny_model, tmp_path, family):
    policy = make_policy(workers, tiny_model(family), Budget(24), gradient_checkpointing=True)
    assert_plain_gradients(policy, tmp_path, load_plain(tiny_model(family)), make_samples(), FULL_LOSS)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"sliding_window": 4}),
        ("granite", {"logits_scaling": 4.0}),
        ("phi", {}),  # its head has a bias
        ("gemma2", {"attn_logit_softcapping": 0.05, "sliding_window": 4}),
        ("llama", {"vocab_size": 100_000}),  # its logits take several chunks
    ],
)
def test_other_heads_and_attentions(workers, tiny_model, tmp_path, family, changes):
    folder = tiny_model(family, **changes)
    samples = make_samples(sizes=(8,) * 5 if "vocab_size" in changes else (4, 2))
    loss = PLAIN_LOSS if "vocab_size" in changes else FULL_LOSS
    assert_plain_gradients(make_policy(workers, folder), tmp_path, load_plain(folder), samples, loss)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_rank_with_nothing_to_do(workers, tiny_model, tmp_path, family):
    policy = make_policy(workers, tiny_model(family))
    assert_plain_gradients(policy, tmp_path, load_plain(tiny_model(family)), make_samples()[:1], FULL_LOSS)


def without_advantage(samples, groups):
    return [
        replace(s, columns=s.columns | {"advantages": [0.0] * len(s.tokens)}) if s.group in groups else s
        for s in samples
    ]


def test_groups_without_advantage_are_skipped_unless_another_term_remains(workers, tiny_model, tmp_path):
    samples, model = without_advantage(make_samples(), {0}), load_plain(tiny_model())
    policy = make_policy(workers, tiny_model())
    assert assert_plain_gradients(policy, tmp_path / "a", model, samples, PLAIN_LOSS)["skipped_samples"] == 4
    assert assert_plain_gradients(policy, tmp_path / "b", model, samples, FULL_LOSS)["skipped_samples"] == 0


def test_updates_are_those_of_adamw_even_when_every_group_is_skipped(workers, tiny_model, tmp_path):
    model = load_plain(tiny_model())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1)
    policy = make_policy(workers, tiny_model(), Budget(24), OptimizerSpec((0.8, 0.9), 1e-3, 0.1, max_grad_norm=0.5))
    for samples in (make_samples(1), without_advantage(make_samples(2), {0, 1, 2}), make_samples(3)):
        optimizer.zero_grad()
        plain_pass(model, samples, PLAIN_LOSS)[0].backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        metrics = policy.train(Batch.from_samples(samples), PLAIN_LOSS, 1e-2)
        assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    expected = dict(model.named_parameters())
    torch.testing.assert_close(saved(policy, tmp_path, model, "weights"), expected, rtol=1e-4, atol=1e-6)


def test_packed_samples_do_not_see_each_other(workers, tiny_model):
    policy = make_policy(workers, tiny_model())
    fixed = Sample([2, 3, 9, 9, 9], [False] * 2 + [True] * 3)
    results = [
        policy.forward(Batch.from_samples([Sample(other, fixed.trained), fixed]), "logprobs")["logprobs"][5:]
        for other in ([2, 3, 4, 5, 6], [2, 3, 7, 8, 1])
    ]
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)


def test_dropout_does_not_move_the_first_ratio(workers, tiny_model):
    policy, batch = make_policy(workers, tiny_model("gpt2")), Batch.from_samples(make_samples())
    batch = batch.with_columns(old_logprobs=policy.forward(batch, "logprobs")["logprobs"])
    assert policy.train(batch, PLAIN_LOSS, 0.0)["ratio"] == 1


@pytest.mark.parametrize(("precision", "error"), [("bf16", 0.05), ("fp16", 0.01)])
def test_half_precision_computes_about_the_same_gradient(workers, tiny_model, tmp_path, precision, error):
    samples, model = make_samples(), load_plain(tiny_model())
    samples = [replace(s, columns=s.columns | {"advantages": [0.0] * len(s.tokens)}) for s in samples]  # no clip edges
    plain_pass(model, samples, FULL_LOSS)[0].backward()
    policy = make_policy(workers, tiny_model(), Budget(24), precision=precision)
    assert policy.train(Batch.from_samples(samples), FULL_LOSS, 0.0)["skipped_updates"] == 0
    for name, gradient in saved(policy, tmp_path, model, "optimizer", "exp_avg.").items():
        expected = model.get_parameter(name).grad
        assert 0 < (gradient - expected).norm() < error * expected.norm(), name


def test_small_updates_add_up_under_bf16(workers, tiny_model, tmp_path):
    """A norm's weight is 1, where bf16 cannot hold a change of 1e-5."""
    policy = make_policy(workers, tiny_model(), optimizer=OptimizerSpec(), precision="bf16")
    batch = Batch.from_samples(make_samples()[:2]).without("old_logprobs")
    before = policy.forward(batch, "logprobs")["logprobs"]
    for _ in range(100):
        policy.train(batch, PLAIN_LOSS, 1e-5)
    moved = (saved(policy, tmp_path, load_plain(tiny_model()), "weights")["model.norm.weight"] - 1).abs()
    assert moved.median() == pytest.approx(1e-3, rel=0.1)
    assert not torch.equal(policy.forward(batch, "logprobs")["logprobs"], before)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_gradient_that_is_not_finite_is_never_applied(workers, tiny_model, tmp_path, precision):
    model, good = load_plain(tiny_model()), Batch.from_samples(make_samples())
    bad = good.with_columns(advantages=good["advantages"].index_fill(0, good["trained"].nonzero()[0], math.nan))
    policy = make_policy(workers, tiny_model(), optimizer=OptimizerSpec(weight_decay=0.1), precision=precision)
    policy.train(good, PLAIN_LOSS, 1e-2)

    def state(name):
        return [
            saved(policy, tmp_path / name / p, model, p, x) for p, x in [("weights", ""), ("optimizer", "exp_avg.")]
        ]

    before = state("before")
    assert [policy.train(bad, PLAIN_LOSS, 1e-2)["skipped_updates"] for _ in range(2)] == [1, 1]
    torch.testing.assert_close(state("after"), before, rtol=0, atol=0)
    scales = {name: {"loss_scale": torch.zeros(1)} for name in ("before", "after")}
    for name, scale in scales.items():
        load_tensors(scale, tmp_path / name / "optimizer" / "optimizer")
    assert scales["after"] == scales["before"]
    with pytest.raises(RunError, match="not finite in 3 updates"):
        policy.train(bad, PLAIN_LOSS, 1e-2)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_checkpoint_moves_between_layouts(workers, tiny_model, tmp_path, family):
    folder, optimizer = tiny_model(family, vocab_size=VOCAB + 1), OptimizerSpec(eps=1e-3)  # odd, so shards are uneven
    first, second = (Batch.from_samples(make_samples(seed)) for seed in (1, 2))
    alone = make_policy(InProcessCluster(CPU).start("policy", PolicyWorker), folder, optimizer=optimizer)
    alone.train(first, FULL_LOSS, 1e-2)
    alone.save(tmp_path / "first")
    policy = make_policy(workers, folder, optimizer=optimizer)
    policy.load(tmp_path / "first")
    for each in (alone, policy):
        each.train(second, FULL_LOSS, 1e-2)
    results = [saved(each, tmp_path / str(i), load_plain(folder), "weights") for i, each in enumerate((alone, policy))]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)


def test_a_frozen_model_gives_the_policy_s_log_probs_in_any_precision(workers, tiny_model):
    batch = Batch.from_samples(make_samples())
    for precision in ("fp32", "bf16"):
        trained, frozen = (
            make_policy(workers, tiny_model(), optimizer=optimizer, precision=precision).forward(batch, "logprobs")
            for optimizer in (KEEPS_GRADIENT, None)
        )
        torch.testing.assert_close(trained, frozen, rtol=0, atol=0)
