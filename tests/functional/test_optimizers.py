"""Each optimizer against its library's own on a plain transformers model, and its checkpoints, in several layouts."""

import sys
import weakref
from dataclasses import replace

import pytest
import torch
import transformers
from bitsandbytes.optim import AdamW8bit

from nemo_rl import DTensorBackend, UserError, load_config, train
from nemo_rl.batch import Batch
from nemo_rl.config.parallel import OffloadConfig
from nemo_rl.config.policy import LoraConfig
from nemo_rl.distributed.slot import Slot
from nemo_rl.distributed.virtual_cluster import InProcessCluster
from nemo_rl.models.policy.interface import OptimizerSpec
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.policy.trainer import Trainer
from nemo_rl.models.policy.worker import PolicyWorker
from nemo_rl.models.recipe import Recipe
from nemo_rl.runtime.plan.memory.memory import phases
from nemo_rl.runtime.plan.planning import ModelConfigs, make_plan
from tests.support.models import load_plain
from tests.support.policies import (
    CPU,
    FULL_LOSS,
    Site,
    exported,
    layout_of,
    make_policy,
    make_samples,
    plain_pass,
    read_saved,
    saved,
    start_workers,
)
from tests.support.runs import stage_overrides

RATE = 1e-2
NAMES = ["adamw", "adamw_8bit", "muon"]
SLOW = [pytest.mark.slow]
MEGATRON = [pytest.mark.slow, pytest.mark.megatron]
LAYOUTS = {
    "alone": (1, "dtensor", {}, []),
    "fsdp": (2, "dtensor", {}, []),
    "tp": (2, "dtensor", {"tp": 2}, SLOW),
    "pp": (2, "dtensor", {"pp": 2}, SLOW),
    "ep": (2, "dtensor", {"ep": 2}, SLOW),
    "megatron dp": (2, "megatron", {}, MEGATRON),
    "megatron tp": (2, "megatron", {"tp": 2}, MEGATRON),
    "megatron ep": (2, "megatron", {"ep": 2}, MEGATRON),
}


def spec_of(name):
    return OptimizerSpec(name=name, eps=1e-3, weight_decay=0.1, max_grad_norm=0.5)


def alone():
    return Site(InProcessCluster(CPU).start("policy", PolicyWorker), layout_of("dtensor"))


def batch(seed):
    return Batch.from_samples(make_samples(seed))


@pytest.fixture(scope="module")
def pool():
    """Starting workers takes longer than a case, so they stay until those of another backend are asked for."""
    running = {}

    def stop():
        for context, _ in running.values():
            context.__exit__(None, None, None)
        running.clear()

    def workers(backend):
        if backend not in running:
            stop()
            context = start_workers(2, backend)
            running[backend] = context, context.__enter__()
        return running[backend][1]

    yield workers
    stop()


@pytest.fixture(
    scope="module", params=[pytest.param(case[:3], id=name, marks=case[3]) for name, case in LAYOUTS.items()]
)
def site(request, pool):
    count, backend, options = request.param
    if count == 1:
        return alone()
    return Site(pool(backend), layout_of(backend, **options))


@pytest.fixture(scope="module")
def folder(tiny_model):
    """A model with linear layers, stacked experts and a router."""
    return tiny_model("qwen3_moe", distinct=True)


def is_hidden(name):
    return "_proj" in name


def plain_updates(model, optimizers):
    """Take three steps. The optimizers' tensors are views of the model's parameters, by name and index."""
    for seed in (1, 2, 3):
        model.zero_grad()
        plain_pass(model, make_samples(seed), FULL_LOSS)[0].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer, views in optimizers:
            for view, (name, index) in views.items():
                view.grad = model.get_parameter(name).grad[index]
            optimizer.step()


def library_optimizers(model, name):
    hidden = {}
    others = {}
    for weight_name, weight in model.named_parameters():
        if not is_hidden(weight_name):
            others[weight.detach()] = weight_name, ...
        elif name == "muon" and weight.dim() == 3:
            hidden |= {weight.detach()[expert]: (weight_name, expert) for expert in range(len(weight))}
        else:
            hidden[weight.detach()] = weight_name, ...
    if name == "muon":
        own = torch.optim.Muon(list(hidden), RATE, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    else:
        own = AdamW8bit(list(hidden), RATE, eps=1e-3, weight_decay=0.1, min_8bit_size=0)
    return [(own, hidden), (torch.optim.AdamW(list(others), RATE, eps=1e-3, weight_decay=0.1), others)]


def errors_of_the_changes(policy, tmp_path, folder, name):
    """Train ours and the library's, and return the relative difference of each weight's change."""
    model = load_plain(folder)
    plain_updates(model, library_optimizers(model, name))
    for seed in (1, 2, 3):
        policy.train(batch(seed), FULL_LOSS, RATE)
    weights = saved(policy, tmp_path, model, "weights")
    errors = {}
    for key, start in load_plain(folder).named_parameters():
        expected = model.get_parameter(key)
        errors[key] = float(((weights[key] - expected).norm() / (expected - start).norm()).detach())
    return errors


def test_muon_is_torch_s_in_every_layout(site, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # so that torch orthogonalises in fp32 too
    policy = make_policy(site, folder, Budget(30), spec_of("muon"))
    errors = errors_of_the_changes(policy, tmp_path, folder, "muon")
    assert max(errors.values()) < 1e-3, errors


def test_8_bit_adamw_is_that_of_bitsandbytes(site, folder, tmp_path):
    """On several workers the blocks hold other values, so the moments are rounded otherwise."""
    policy = make_policy(site, folder, Budget(30), spec_of("adamw_8bit"))
    errors = errors_of_the_changes(policy, tmp_path, folder, "adamw_8bit")
    assert max(errors.values()) < (1e-3 if len(site.workers.workers) == 1 else 0.03), errors


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])  # with norms that are told by their names, and by their class
def test_norms_and_biases_can_be_kept_from_decay_as_transformers_does(site, tiny_model, tmp_path, family):
    if family == "gpt2" and len(site.workers.workers) > 1:
        pytest.skip("the layouts are tried on the other family")
    if site.layout.sizes.expert > 1:
        family = "qwen3_moe"
    folder = tiny_model(family, distinct=True)
    model = load_plain(folder)
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    optimizers = []
    for name, weight in model.named_parameters():
        optimizer = torch.optim.AdamW([view := weight.detach()], RATE, eps=1e-3, weight_decay=0.1 * (name in decayed))
        optimizers.append((optimizer, {view: (name, ...)}))
    plain_updates(model, optimizers)

    policy = make_policy(site, folder, Budget(30), replace(spec_of("adamw"), decay_norms_and_biases=False))
    for seed in (1, 2, 3):
        policy.train(batch(seed), FULL_LOSS, RATE)
    weights = saved(policy, tmp_path, model, "weights")
    for name, expected in model.named_parameters():
        torch.testing.assert_close(weights[name], expected.detach(), atol=2e-5, rtol=0, msg=name)


def test_muon_takes_each_lora_factor_as_a_matrix(site, folder, tmp_path):
    """B starts at 0, so after one step it is the update, which torch's Muon gives from the saved momentum."""
    recipe = Recipe(folder, lora=LoraConfig(rank=2, target_modules=["k_proj"]))
    policy = make_policy(site, recipe, optimizer=spec_of("muon"))
    policy.train(batch(1), FULL_LOSS, RATE)
    policy.save(tmp_path)
    name = "model.layers.0.self_attn.k_proj.lora_B.weight"
    rows = load_plain(folder).model.layers[0].self_attn.k_proj.out_features
    ours = read_saved(tmp_path / "weights", {name: (rows, 2)})[name]
    expected = torch.zeros(rows, 2)
    expected.grad = read_saved(tmp_path / "optimizer", {f"momentum.{name}": (rows, 2)})[f"momentum.{name}"]
    torch.optim.Muon([expected], RATE, adjust_lr_fn="match_rms_adamw").step()
    assert (ours - expected).norm() < 0.05 * expected.norm()  # torch's is in bf16


@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, "bf16") for name in NAMES), *(pytest.param(name, "fp32", marks=SLOW) for name in NAMES[1:])],
)
def test_a_resume_is_bit_for_bit(site, folder, tmp_path, name, precision):
    model = load_plain(folder)
    unbroken = make_policy(site, folder, Budget(30), spec_of(name), precision)
    unbroken.train(batch(1), FULL_LOSS, RATE)
    unbroken.save(tmp_path / "first")
    offload = OffloadConfig(parameters=True, optimizer=True)
    resumed = make_policy(site, folder, Budget(30), spec_of(name), precision, role="critic", offload=offload)
    resumed.release()
    resumed.load(tmp_path / "first")
    ends = []
    for label, policy in (("unbroken", unbroken), ("resumed", resumed)):
        for seed in (2, 3):
            policy.train(batch(seed), FULL_LOSS, RATE)
        ends.append(saved(policy, tmp_path / label, model, "weights"))
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    rounded = {
        key: weight.to(torch.bfloat16 if precision == "bf16" else torch.float32) for key, weight in ends[0].items()
    }
    torch.testing.assert_close(exported(unbroken), rounded, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize(
    ("before", "after", "tolerance"),
    [("muon", "muon", 1e-3), ("adamw_8bit", "adamw_8bit", 0.05), ("adamw", "adamw_8bit", 0.05)],
)
def test_the_state_moves_to_another_layout(site, folder, tmp_path, before, after, tolerance):
    model = load_plain(folder)
    first = make_policy(site, folder, optimizer=spec_of(before))
    first.train(batch(1), FULL_LOSS, RATE)
    start = saved(first, tmp_path / "first", model, "weights")
    second = make_policy(alone(), folder, optimizer=spec_of(after))
    second.load(tmp_path / "first")
    for policy in (first, second):
        policy.train(batch(2), FULL_LOSS, RATE)
    expected = saved(first, tmp_path / "unbroken", model, "weights")
    for key, weight in saved(second, tmp_path / "moved", model, "weights").items():
        assert (weight - expected[key]).norm() < tolerance * (expected[key] - start[key]).norm(), key


@pytest.mark.slow
def test_one_worker_s_moments_are_quantised_into_every_layout(site, folder, tmp_path):
    model = load_plain(folder)
    first = make_policy(alone(), folder, optimizer=spec_of("adamw"))
    first.train(batch(1), FULL_LOSS, RATE)
    first.save(tmp_path / "first")
    second = make_policy(site, folder, optimizer=spec_of("adamw_8bit"))
    second.load(tmp_path / "first")
    expected = saved(first, tmp_path / "exact", model, "optimizer", "exp_avg.")
    for key, moment in saved(second, tmp_path / "quantised", model, "optimizer", "exp_avg.").items():
        assert (moment - expected[key]).norm() <= 0.03 * expected[key].norm(), key


@pytest.mark.parametrize("name", NAMES)
def test_bf16_changes_the_weights_about_as_fp32_does(site, tiny_model, tmp_path, name):
    samples = [replace(s, columns=s.columns | {"advantages": [0.0] * len(s.tokens)}) for s in make_samples()]
    model = load_plain(tiny_model())
    changes = []
    for where, precision in ((alone(), "fp32"), (site, "bf16")):
        if where.layout.sizes.expert > 1:
            pytest.skip("rounding would change the routes of a model with experts")
        policy = make_policy(where, tiny_model(), Budget(30), spec_of(name), precision)
        for _ in range(2):
            policy.train(Batch.from_samples(samples), FULL_LOSS, 1e-5)  # far below what bf16 can hold
        weights = saved(policy, tmp_path / precision, model, "weights")
        changes.append(torch.cat([(weights[key] - start).flatten() for key, start in model.named_parameters()]))
    # Orthogonalising magnifies a gradient's weakest directions, which are mostly rounding in bf16.
    tolerance = 0.25 if name == "muon" else 0.1
    assert (changes[1] - changes[0]).norm() < tolerance * changes[0].norm()


def test_fp32_state_loads_into_bf16_with_every_bit_of_the_weights(tiny_model, tmp_path):
    """Earlier releases saved fp32 moments in every precision."""
    model = load_plain(tiny_model())
    exact = make_policy(alone(), tiny_model(), optimizer=spec_of("adamw"))
    exact.train(batch(1), FULL_LOSS, RATE)
    exact.save(tmp_path / "fp32")
    lean = make_policy(alone(), tiny_model(), optimizer=spec_of("adamw"), precision="bf16")
    lean.load(tmp_path / "fp32")
    weights = [saved(policy, tmp_path / "weights", model, "weights") for policy in (exact, lean)]
    torch.testing.assert_close(*weights, rtol=2**-23, atol=0)  # a tie between two bf16 values may move by its last bit
    for prefix in ("exp_avg.", "exp_avg_sq."):
        moments = [saved(policy, tmp_path / prefix, model, "optimizer", prefix) for policy in (exact, lean)]
        torch.testing.assert_close(
            {key: value.bfloat16() for key, value in moments[0].items()}, moments[1], rtol=0, atol=0
        )


def test_moments_are_quantised_one_weight_at_a_time_as_they_load(tiny_model, tmp_path, monkeypatch):
    """A run turns to 8 bits because it has no room for the moments in more."""
    make_policy(alone(), tiny_model(), optimizer=spec_of("adamw")).save(tmp_path)
    policy = make_policy(alone(), tiny_model(), optimizer=spec_of("adamw_8bit"))
    zeros_like = torch.zeros_like
    made = []
    alive = []

    def counted(*arguments, **options):
        alive.append(sum(reference() is not None for reference in made))
        tensor = zeros_like(*arguments, **options)
        made.append(weakref.ref(tensor))
        return tensor

    monkeypatch.setattr(torch, "zeros_like", counted)
    policy.load(tmp_path)
    assert len(made) == 2 * 14 and max(alive) <= 1


def with_backend(backend, folder, model):
    overrides = dict(each.split("=", 1) for each in stage_overrides("sft", folder, model) if not each.startswith("sft"))
    own = {"policy.backend": backend, "policy.precision": "bf16", "sft.max_num_steps": 1, "cluster.gpus_per_node": 0}
    return load_config("sft", None, overrides | own)


def test_a_user_s_backend_finds_weights_and_gradients_in_fp32(tiny_model, tmp_path):
    dtypes = set()

    class Watching(DTensorBackend):
        def step(self):
            for part in self.parts:
                dtypes.update([part.tensor.dtype, part.tensor.grad.dtype])
            super().step()

    train(with_backend(Watching, tmp_path, tiny_model()))
    assert dtypes == {torch.float32}


def test_a_backend_s_own_optimizers_are_not_ignored(tiny_model, tmp_path):
    class OwnAdamW(DTensorBackend):
        def __init__(self, spec, slot, model, lora):
            super().__init__(spec, slot, model, lora)
            self.optimizers = [torch.optim.AdamW(part.tensor for part in self.parts)]

    with pytest.raises(UserError, match=r"policy\.backend: OwnAdamW must have an `updater`"):
        train(with_backend(OwnAdamW, tmp_path, tiny_model()))


def test_a_resume_with_another_optimizer_says_so(stage, caplog):
    train(stage("sft", "sft.max_num_steps=1"))
    muon = ["sft.max_num_steps=2", "sft.optimizer=muon"]
    with pytest.raises(UserError, match=r"sft\.optimizer: 'adamw' -> 'muon'"):
        train(stage("sft", *muon))
    train(stage("sft", *muon, "checkpoint.allow_changes=true"))
    assert "sft.optimizer has changed, and neither of Muon and AdamW can use the other's state" in caplog.text
    assert "The optimizer's state starts afresh after step 1" in caplog.text


def test_a_missing_package_is_named_before_anything_loads(stage, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    monkeypatch.setattr(Trainer, "__init__", None)
    with pytest.raises(UserError, match=r"ppo\.critic\.optimizer: adamw_8bit needs bitsandbytes"):
        train(stage("ppo", "ppo.critic.optimizer=adamw_8bit"))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("precision", "rank"), [("fp32", 0), ("bf16", 0), ("fp16", 0), ("bf16", 8)])
def test_the_plan_has_the_bytes_of_the_real_tensors(stage, name, precision, rank):
    options = [f"sft.optimizer={name}", f"policy.precision={precision}", f"policy.lora.rank={rank}"]
    plan = make_plan(stage("sft", *options), ModelConfigs())
    planned = phases(plan)[0].parts
    trainer = Trainer(plan.roles[0].spec, Slot(0, 1, CPU), {})
    weights = {*trainer._backend.model.parameters(), *(part.tensor for part in trainer._backend.parts)}
    assert planned["weights"] == sum(weight.nbytes for weight in weights)
    # The plan counts a layer's norms among its matrices.
    assert planned["optimizer"] == pytest.approx(sum(each.nbytes for each in trainer._optimizer._tensors()), rel=0.02)
