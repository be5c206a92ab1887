"""Every way to spread a model over workers, on both backends, against one plain transformers process."""

import re
from dataclasses import replace

import peft
import pytest
import torch
import transformers

from nemo_rl.algorithms.losses.policy_gradient import PolicyGradientLoss
from nemo_rl.algorithms.rm import BradleyTerryLoss
from nemo_rl.algorithms.sft import DistillationLoss
from nemo_rl.batch import Batch, Sample
from nemo_rl.config.parallel import OffloadConfig
from nemo_rl.config.policy import LoraConfig
from nemo_rl.config.rl import GRPOConfig
from nemo_rl.distributed.virtual_cluster import InProcessCluster
from nemo_rl.models.policy.divergence import Divergence
from nemo_rl.models.policy.interface import OptimizerSpec
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.policy.worker import PolicyWorker
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.weight_sync.reference import ReferenceSync
from tests.support.divergences import plain_divergence
from tests.support.models import VOCAB, load_plain
from tests.support.policies import (
    CPU,
    FULL_LOSS,
    TEMPERATURE,
    Site,
    assert_plain_gradients,
    exported,
    layout_of,
    make_policy,
    make_samples,
    plain_name,
    plain_pass,
    saved,
    start_workers,
)

RING, NO_SP = {"context_parallel_method": "ring"}, {"sequence_parallel": False}
BOTH = {
    1: {"alone": {}},
    2: {
        "dp2": {},
        "tp2": {"tp": 2},
        "tp2 without sp": {"tp": 2, **NO_SP},
        "cp2": {"cp": 2},
        "cp2 ring": {"cp": 2, **RING},
        "pp2": {"pp": 2},
        "pp2 uneven": {"pp": 2, "layers_per_stage": [1, 3]},
    },
    4: {
        "dp2 tp2": {"tp": 2},
        "dp2 cp2": {"cp": 2},
        "dp2 pp2": {"pp": 2},
        "tp2 cp2": {"tp": 2, "cp": 2},
        "tp2 pp2": {"tp": 2, "pp": 2},
        "cp2 pp2": {"cp": 2, "pp": 2},
        "cp4": {"cp": 4},  # more ranks than key heads
        "cp4 ring": {"cp": 4, **RING},
        "pp4": {"pp": 4},
    },
}
OWN = {
    ("dtensor", 1): {"alone with cpu offload": {"cpu_offload": True}},
    ("dtensor", 2): {
        "replicated": {"fsdp_size": 1},
        "kept whole": {"reshard_after_forward": False},
        "cpu offload": {"cpu_offload": True},
    },
    ("dtensor", 4): {
        "hybrid": {"fsdp_size": 2},
        "resharded to 2": {"reshard_after_forward": 2},
        "tp2 pp2 without sp": {"tp": 2, "pp": 2, **NO_SP},
    },
    ("megatron", 1): {},
    ("megatron", 2): {"ep2": {"ep": 2}},
    ("megatron", 4): {
        "dp2 ep2": {"ep": 2},
        "tp2 ep2": {"tp": 2, "ep": 2},
        "cp2 ep2": {"cp": 2, "ep": 2},
        "pp2 ep2": {"pp": 2, "ep": 2},
    },
}
# Each axis and method once. On a CPU, the rest of the matrix is marked slow.
QUICK = {
    "dtensor": {"dp2", "tp2", "cp2", "pp2 uneven", "cpu offload"},
    "megatron": {"dp2", "tp2", "cp2 ring", "pp2 uneven", "ep2"},
}
# The vocabulary is odd, so that shards are uneven and Megatron pads it.
SHAPE = {"distinct": True, "num_hidden_layers": 4, "vocab_size": VOCAB + 1, "pad_token_id": 9}
MODELS = {
    "tied": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "untied": ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}),
    "experts": ("qwen3_moe", {}),
}
ADAMW = OptimizerSpec(eps=1e-3, weight_decay=0.1, max_grad_norm=0.5)


@pytest.fixture(scope="module")
def pool():
    """Starting workers takes longer than a case, so they stay until others are asked for."""
    running = {}

    def stop():
        for context, _ in running.values():
            context.__exit__(None, None, None)
        running.clear()

    def workers(*kind):
        if kind not in running:
            stop()
            context = start_workers(*kind)
            running[kind] = context, context.__enter__()
        return running[kind][1]

    workers.stop = stop
    yield workers
    stop()


def layouts():
    for device in ("cpu", "cuda"):
        for (backend, count), own in OWN.items():
            if count == 1 and device == "cpu":  # other suites cover that, and the cases here compare with it
                continue
            marks = [pytest.mark.gpu] * (device == "cuda") + [pytest.mark.megatron] * (backend == "megatron")
            for name, options in (BOTH[count] | own).items():
                case = (count, backend, device), layout_of(backend, **options)
                slow = [pytest.mark.slow] * (device == "cpu" and name not in QUICK[backend])
                yield pytest.param(case, id=f"{backend} {name} on {device}", marks=marks + slow)


@pytest.fixture(scope="module", params=list(layouts()))
def case(request, pool):
    yield request.param
    (count, backend, _), _ = request.param
    if (count, backend) == (4, "dtensor"):  # each mesh leaves gloo's threads behind, and hundreds take all the CPU
        pool.stop()


@pytest.fixture
def site(request, case, pool):
    failures = request.session.testsfailed
    yield Site(pool(*case[0]), case[1])
    if request.session.testsfailed > failures:  # a rank may be stuck in a collective
        pool.stop()


@pytest.fixture
def model_of(case, tiny_model):
    """The model of a kind, or the one with experts where the layout needs them."""
    layout = case[1]

    def build(kind):
        family, changes = MODELS[kind]
        if layout.sizes.expert > 1:
            family, changes = "qwen3_moe", {"tie_word_embeddings": kind == "tied", "norm_topk_prob": kind == "untied"}
        elif kind == "experts" and layout.backend == "megatron" and layout.sequence_parallel is False:
            family = "qwen3"
        return tiny_model(family, **SHAPE | changes)

    return build


def alone():
    return Site(InProcessCluster(CPU).start("policy", PolicyWorker), layout_of("dtensor"))


@pytest.mark.parametrize("kind", MODELS)
def test_outputs_gradients_and_updates(site, model_of, tmp_path, kind):
    folder = model_of(kind)
    model, samples = load_plain(folder), make_samples()
    policy, batch = make_policy(site, folder, Budget(24)), Batch.from_samples(samples)
    outputs = policy.forward(batch, "logprobs", "entropy")
    for name, expected in zip(("logprobs", "entropy"), plain_pass(model, samples, FULL_LOSS)[1:], strict=True):
        torch.testing.assert_close(outputs[name][batch["trained"]], expected, rtol=1e-4, atol=1e-6)
    assert_plain_gradients(policy, tmp_path / "all", model, samples, FULL_LOSS)
    assert all(weight.grad.flatten(1).any(1).all() for name, weight in model.named_parameters() if "experts" in name)
    assert_plain_gradients(policy, tmp_path / "idle ranks", model, samples[:1], FULL_LOSS)

    policy = make_policy(site, folder, Budget(30), ADAMW)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3, weight_decay=0.1)
    start = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    for samples in (make_samples(1), make_samples(2, sizes=(3, 5, 2, 2))):
        optimizer.zero_grad()
        plain_pass(model, samples, FULL_LOSS)[0].backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        metrics = policy.train(Batch.from_samples(samples), FULL_LOSS, 1e-2)
        assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    weights = saved(policy, tmp_path / "trained", model, "weights")
    changes = [{name: each[name] - start[name] for name in start} for each in (weights, model.state_dict())]
    torch.testing.assert_close(*changes, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(exported(policy), weights, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("kind", ["tied", "experts"])
def test_a_checkpoint_moves_here_and_back(site, model_of, tmp_path, kind):
    """With all that saves memory turned on here."""
    folder, batches = model_of(kind), [Batch.from_samples(make_samples(seed)) for seed in (1, 2, 3)]
    unbroken = make_policy(alone(), folder, optimizer=ADAMW)
    unbroken.train(batches[0], FULL_LOSS, 1e-2)
    unbroken.save(tmp_path / "first")

    offload = OffloadConfig(parameters=True, optimizer=True, activations=True)
    here = make_policy(site, folder, Budget(24), ADAMW, gradient_checkpointing=kind == "tied", offload=offload)
    here.forward(batches[0], "logprobs")
    here.release()
    here.load(tmp_path / "first")
    here.train(batches[1], FULL_LOSS, 1e-2)
    here.release()
    here.save(tmp_path / "second")

    back = make_policy(alone(), folder, optimizer=ADAMW)
    back.load(tmp_path / "second")
    back.train(batches[2], FULL_LOSS, 1e-2)
    for batch in batches[1:]:
        unbroken.train(batch, FULL_LOSS, 1e-2)
    torch.testing.assert_close(exported(back), exported(unbroken), rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("rank", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_the_exact_kl_from_a_reference_until_it_is_refreshed(site, model_of, tmp_path, rank):
    folder, samples = model_of("tied"), make_samples()
    recipe, batch = Recipe(folder, lora=LoraConfig(rank=rank)), Batch.from_samples(samples)
    policy, parked = make_policy(site, recipe, Budget(24)), OffloadConfig(parameters=True)
    reference = make_policy(site, recipe, optimizer=None, role="reference", offload=parked)
    reference.colocation = policy.colocation
    policy.compare("kl", reference)
    policy.train(batch, FULL_LOSS, 3e-2)

    model, initial = load_plain(folder), load_plain(folder)
    model.load_state_dict(exported(policy), strict=False)
    logits = [[m(torch.tensor([s.tokens])).logits[0, :-1][s.trained[1:]] for s in samples] for m in (model, initial)]
    ours, theirs = (torch.distributions.Categorical(logits=torch.cat(each) / TEMPERATURE) for each in logits)
    expected = torch.distributions.kl_divergence(ours, theirs)
    torch.testing.assert_close(policy.forward(batch, "kl")["kl"][batch["trained"]], expected, rtol=1e-4, atol=2e-6)
    if not rank:
        expected.mean().backward()
        loss = PolicyGradientLoss.from_config(GRPOConfig(kl_coeff=1, kl_estimator="full"))
        policy.train(batch.with_columns(advantages=torch.zeros(len(batch["tokens"]))), loss, 0.0)
        gradients = {name: weight.grad for name, weight in model.named_parameters()}
        torch.testing.assert_close(
            saved(policy, tmp_path, model, "optimizer", "exp_avg."), gradients, rtol=1e-4, atol=2e-6
        )

    ReferenceSync(policy, reference, 1 << 16).copy()
    assert policy.forward(batch, "kl")["kl"].abs().max() < 1e-6 < expected.min()


@pytest.mark.parametrize("form", ["js of the top tokens", pytest.param("renormalised", marks=pytest.mark.slow)])
def test_a_divergence_from_a_teacher_and_its_gradient(site, model_of, tmp_path, form):
    divergence = {
        "js of the top tokens": Divergence("js", js_beta=0.3, top_k=5, other_tokens="bucket"),
        "renormalised": Divergence("mixed_kl", top_k=2, top_k_of="student"),
    }[form]
    folders, samples = [model_of("tied"), model_of("untied")], make_samples()
    policy = make_policy(site, folders[0], Budget(24))
    policy.compare("teacher_kl", make_policy(site, folders[1], optimizer=None, role="teacher"), divergence)
    metrics = policy.train(Batch.from_samples(samples), DistillationLoss(), 0.0)

    models = list(map(load_plain, folders))
    logits = [[m(torch.tensor([s.tokens])).logits[0, :-1][s.trained[1:]] for s in samples] for m in models]
    expected = plain_divergence(divergence, *(torch.cat(each) / TEMPERATURE for each in logits)).mean()
    expected.backward()
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-4)
    gradients = {name: weight.grad for name, weight in models[0].named_parameters()}
    actual = saved(policy, tmp_path, models[0], "optimizer", "exp_avg.")
    torch.testing.assert_close(actual, gradients, rtol=1e-4, atol=2e-6)


def test_a_rank_holds_only_its_share_and_recomputes_if_asked(site, model_of):
    folder, layout, passes = model_of("untied"), site.layout, []
    for recompute in (False, True):
        policy = make_policy(site, folder, gradient_checkpointing=recompute)
        site.workers.call("watch", "input_layernorm")
        policy.train(Batch.from_samples(make_samples()), FULL_LOSS, 0.0)
        passes.append(len(site.workers.call("watched")[0]))
    assert passes == [1, 2]

    held = sum(
        w.numel()
        for weights in site.workers.call("weights")
        for name, w in weights.items()
        if "fc2" in name or "down" in name
    )
    whole = sum(weight.numel() for name, weight in load_plain(folder).named_parameters() if "down" in name)
    peers = len(site.workers) // (layout.sizes.tensor * layout.sizes.pipeline)
    shards = layout.sizes.expert if layout.backend == "megatron" else layout.fsdp_size or peers
    assert held == whole * peers // shards


def test_an_adapter_is_peft_s(site, model_of, tmp_path):
    folder, samples = model_of("untied"), make_samples()
    options = LoraConfig(rank=4, alpha=8, exclude_modules=["k_proj", *["experts"] * (site.layout.sizes.expert > 1)])
    policy = make_policy(
        site, Recipe(folder, lora=options), Budget(24), replace(ADAMW, betas=(0.0, 0.9)), gradient_checkpointing=True
    )
    batch = Batch.from_samples(samples)
    before = policy.forward(batch, "logprobs")
    policy.train(batch, FULL_LOSS, 1e-2)  # after which neither factor is 0

    model = load_plain(folder)
    targets = [name for name, _ in model.named_modules() if re.search(r"\.(q|v|o|gate|up|down)_proj$", name)]
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets))
    factors = saved(policy, tmp_path / "first", model, "weights")
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.data = factors[plain_name(name)]
            assert weight.any()
    policy = make_policy(site, Recipe(folder, lora=options), Budget(24), gradient_checkpointing=True)
    policy.load(tmp_path / "first")
    assert_plain_gradients(policy, tmp_path / "second", model, samples, FULL_LOSS)
    torch.testing.assert_close(policy.forward(batch, "logprobs", adapted=False), before, rtol=0, atol=1e-6)
    merged = dict(model.merge_and_unload().named_parameters())
    torch.testing.assert_close(exported(policy), merged, rtol=1e-4, atol=1e-6, check_device=False)


def test_an_adapter_on_one_layer_with_new_tokens(site, model_of):
    options = LoraConfig(rank=2, target_modules="layers.3.*")
    recipe = Recipe(model_of("tied"), new_tokens=(VOCAB + 1,), lora=options, unlearned_tokens=(8,))
    samples = [replace(s, tokens=[VOCAB + 1 if token == 10 else token for token in s.tokens]) for s in make_samples()]
    results = []
    for policy in (make_policy(each, recipe, Budget(24), ADAMW) for each in (site, alone())):
        norms = [policy.train(Batch.from_samples(samples), FULL_LOSS, 1e-2)["grad_norm"] for _ in range(2)]
        results.append((norms, exported(policy)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6, check_device=False)
    original = load_plain(recipe.name).model.embed_tokens.weight
    assert (results[0][1]["model.embed_tokens.weight"][:-1].cpu() != original).any(1).nonzero().tolist() == [[8]]


def test_a_scalar_head_is_transformers(site, model_of, tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_of("tied"), num_labels=1).eval()
    model.save_pretrained(tmp_path / "model")
    rows = [[2, 3, 9, 8, 1], [2, 3, 10, 1], [2, 7, 7, 7, 8, 8, 1], [2, 7, 7, 5, 1]]
    scores = torch.cat([model(torch.tensor([row])).logits[0] for row in rows])
    loss = -torch.nn.functional.logsigmoid(scores[::2] - scores[1::2]).mean()
    loss.backward()

    policy = make_policy(site, Recipe(str(tmp_path / "model"), head="scalar"))
    sides = [
        Sample(row, [False] * (len(row) - 1) + [True], i // 2, i, {}, {"side": i % 2}) for i, row in enumerate(rows)
    ]
    batch = Batch.from_samples(sides)
    actual = policy.forward(batch, "scores")["scores"][batch["trained"]]
    torch.testing.assert_close(actual, scores, rtol=1e-4, atol=1e-6)
    assert policy.train(batch, BradleyTerryLoss(), 0.0)["loss"] == pytest.approx(loss.item(), rel=1e-4)
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(saved(policy, tmp_path, model, "optimizer", "exp_avg."), gradients, rtol=1e-4, atol=1e-6)


def test_bf16_computes_about_the_same_gradient_and_keeps_fp32_weights(site, model_of, tmp_path):
    folder = model_of("tied")
    samples = [replace(s, columns=s.columns | {"advantages": [0.0] * len(s.tokens)}) for s in make_samples()]
    model, policy = load_plain(folder), make_policy(site, folder, Budget(24), precision="bf16")
    plain_pass(model, samples, FULL_LOSS)[0].backward()
    policy.train(Batch.from_samples(samples), FULL_LOSS, 0.0)
    gradients = saved(policy, tmp_path, model, "optimizer", "exp_avg.")
    actual, expected = (
        torch.cat([g.flatten() for g in each]) for each in (gradients.values(), (p.grad for p in model.parameters()))
    )
    assert 0 < (actual - expected).norm() < 0.1 * expected.norm()
    for name, weight in saved(policy, tmp_path, model, "weights").items():
        bits = model.get_parameter(name).detach().view(torch.int32)
        lost = bits - weight.view(torch.int32)
        is_tie = bits & 0xFFFF == 0x8000  # halfway between two bf16 values, where a split master may lose the last bit
        assert ((lost == 0) | (is_tie & (lost == 1))).all(), name
