"""LoRA on stacked experts, against peft: in training, in the engines, in both exports and as a frozen adapter."""

import copy

import peft
import pytest
import torch

from nemo_rl import export, train
from nemo_rl.batch import Batch
from nemo_rl.config.policy import LoraConfig
from nemo_rl.config.trainable import with_trainable_parts
from nemo_rl.distributed.virtual_cluster import InProcessCluster
from nemo_rl.errors import UserError
from nemo_rl.models import peft_adapter
from nemo_rl.models.adapted_layers import add_frozen_adapter
from nemo_rl.models.experts.stacked import stacked_experts, use_grouped_experts
from nemo_rl.models.families import family_of
from nemo_rl.models.frozen_adapter import factor_shapes, is_factor, merged
from nemo_rl.models.huggingface import skeleton
from nemo_rl.models.lora import Lora
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.policy.worker import PolicyWorker
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.sizes import ModelSizes
from nemo_rl.models.weight_sync import WeightSync
from nemo_rl.models.weights import frozen_ranks, initial_weights
from tests.support.engines import PROMPTS, SAMPLING, assert_plain, engines, generate
from tests.support.models import load_plain
from tests.support.policies import (
    CPU,
    FULL_LOSS,
    Site,
    exported,
    layout_of,
    make_policy,
    make_samples,
    plain_name,
    plain_pass,
    read_saved,
    start_workers,
    with_saved_weights,
)

slow = pytest.mark.slow
FAMILIES = ["gpt_oss", "qwen3_moe", "deepseek_v3", "nemotron_h"]
LORA = LoraConfig(rank=3, alpha=6)
TOKENS = torch.tensor([[0, 2, 9, 10, 11, 1, 3, 12]])
LAYOUTS = {"tp2": {"tp": 2}, "ep2": {"ep": 2}, "fsdp": {}}


def alone():
    return Site(InProcessCluster(CPU).start("policy", PolicyWorker), layout_of("dtensor"))


def lora_of(recipe):
    return Lora(recipe, skeleton(recipe.config()))


def random_adapter(folder, **options):
    """A peft model with LoRA on the experts, in which neither factor is 0."""
    model = load_plain(folder)
    parameters = [name for name, weight in model.named_parameters() if "experts" in name and weight.dim() == 3]
    options = {"r": 2, "target_modules": ["o_proj"], "target_parameters": parameters} | options
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(lora_alpha=1, init_lora_weights=False, **options)).eval()


def peft_twin(folder, lora, factors):
    """Return a peft model with these factors, and a function that gives its gradients under our names and shapes."""
    modules = [layer for layer in lora.targets if layer not in lora.expert_targets]
    parameters = [layer.removesuffix("_adapter") for layer in lora.expert_targets]
    options = peft.LoraConfig(r=LORA.rank, lora_alpha=LORA.alpha, target_modules=modules, target_parameters=parameters)
    model = peft.get_peft_model(load_plain(folder), options)
    views = {}
    for path, layer in model.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
            name = plain_name(path).replace(".base_layer", "")
            view_a = view_b = torch.detach
            if isinstance(layer, peft.tuners.lora.ParamWrapper):
                name += f".{layer.parameter_name}_adapter"
                view_a = lambda a: a.detach().unflatten(0, (-1, LORA.rank))  # noqa: E731
                view_b = lambda b: b.detach().unflatten(1, (LORA.rank, -1)).permute(2, 0, 1)  # noqa: E731
            views |= {f"{name}.lora_A.weight": (a, view_a), f"{name}.lora_B.weight": (b, view_b)}
    for name, (weight, view) in views.items():
        view(weight).copy_(factors[name])
    return model, lambda: {name: view(weight.grad) for name, (weight, view) in views.items()}


def assert_peft_gradients(site, folder, out):
    recipe, samples = Recipe(folder), make_samples()
    recipe = Recipe(folder, lora=LORA.without(list(family_of(recipe.config()).refused_by_peft)))
    lora, batch = lora_of(recipe), Batch.from_samples(samples)
    policy = make_policy(site, recipe, Budget(24))
    before = policy.forward(batch, "logprobs")
    policy.train(batch, FULL_LOSS, 1e-2)  # after which neither factor is 0
    policy.train(batch, FULL_LOSS, 0.0)
    policy.save(out)
    model, gradients = peft_twin(folder, lora, read_saved(out / "weights", lora.shapes))
    plain_pass(model, samples, FULL_LOSS)[0].backward()
    moments = read_saved(out / "optimizer", {f"exp_avg.{name}": shape for name, shape in lora.shapes.items()})
    ours = {name.removeprefix("exp_avg."): moment for name, moment in moments.items()}
    torch.testing.assert_close(ours, gradients(), rtol=1e-4, atol=1e-6)
    assert lora.expert_targets and all(ours[f"{layer}.lora_A.weight"].any() for layer in lora.expert_targets)
    torch.testing.assert_close(policy.forward(batch, "logprobs", adapted=False), before, rtol=0, atol=1e-6)
    torch.testing.assert_close(exported(policy), model.merge_and_unload().state_dict(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_are_pefts(family_model, tmp_path, family):
    assert_peft_gradients(alone(), family_model(family), tmp_path)


@pytest.fixture(scope="module")
def two_workers():
    with start_workers(2, "dtensor") as workers:
        yield workers


@slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_are_pefts_on_two_workers(two_workers, family_model, tmp_path, layout, family):
    assert_peft_gradients(Site(two_workers, layout_of("dtensor", **LAYOUTS[layout])), family_model(family), tmp_path)


@slow
@pytest.mark.parametrize(("layout", "precision"), [*((layout, "fp32") for layout in LAYOUTS), ("ep2", "bf16")])
def test_every_layout_starts_alike_on_a_frozen_adapter(two_workers, family_model, tmp_path, layout, precision):
    random_adapter(family_model("gpt_oss")).save_pretrained(tmp_path)
    recipe, batch = Recipe(str(tmp_path), lora=LORA), Batch.from_samples(make_samples())
    sites = alone(), Site(two_workers, layout_of("dtensor", **LAYOUTS[layout]))
    one, two = (make_policy(site, recipe, precision=precision).train(batch, FULL_LOSS, 0.0) for site in sites)
    tolerance = 1e-4 if precision == "fp32" else 2e-2
    assert (two["loss"], two["grad_norm"]) == pytest.approx((one["loss"], one["grad_norm"]), rel=tolerance)


def test_dropout_applies_in_training_only(family_model):
    batch, results = Batch.from_samples(make_samples()), []
    for dropout in (0.0, 0.5):
        lora = LoraConfig(rank=3, target_modules="experts", dropout=dropout)
        policy = make_policy(alone(), Recipe(family_model("qwen3_moe"), lora=lora))
        results.append(policy.train(batch, FULL_LOSS, 1e-2)["grad_norm"])
        torch.testing.assert_close(*(policy.forward(batch, "logprobs") for _ in range(2)), rtol=0, atol=0)
    assert results[0] != pytest.approx(results[1], rel=1e-2)


DENSE = {"mlp.gate_proj", "mlp.up_proj", "shared_experts.gate_proj", "shared_experts.up_proj"}
UP, DOWN = "experts.gate_up_proj_adapter", "experts.down_proj_adapter"


@pytest.mark.parametrize(
    ("included", "excluded", "expected"),
    [
        ("experts", None, {UP, DOWN}),
        ("experts.down_proj", None, {DOWN}),
        ("gate_up_proj", None, {UP}),
        ("down_proj", None, {DOWN, "mlp.down_proj", "shared_experts.down_proj"}),
        ("gate_proj,up_proj", None, {UP, *DENSE}),
        ("gate_proj,up_proj", "experts", DENSE),
        ("up_proj", None, {"mlp.up_proj", "shared_experts.up_proj"}),
        ("experts", "gate_proj", {DOWN}),
    ],
)
def test_the_names_of_experts(family_model, included, excluded, expected):
    options = LoraConfig(rank=2, target_modules=included, exclude_modules=excluded)
    targets = lora_of(Recipe(family_model("deepseek_v3"), lora=options)).targets
    assert {".".join(layer.split(".")[-2:]) for layer in targets} == expected


def test_half_of_a_fused_projection_is_refused(family_model):
    with pytest.raises(UserError, match=r"policy\.lora\.target_modules: up_proj is half of the experts' gate_up_proj"):
        lora_of(Recipe(family_model("gpt_oss"), lora=LoraConfig(rank=2, target_modules="q_proj,up_proj")))


@pytest.mark.parametrize("options", [{}, {"target_modules": ["shared_experts.down_proj"], "target_parameters": None}])
def test_a_loaded_peft_model_trains_the_layers_that_it_adapts(family_model, options):
    folder = family_model("deepseek_v3")
    model = random_adapter(folder, **options)
    recipe = Recipe(folder, lora=LoraConfig(**with_trainable_parts({}, model, "policy")["lora"]))
    sizes = ModelSizes.of(skeleton(recipe.config()), lora_of(recipe))
    assert sizes.adapter == model.get_nb_trainable_parameters()[0]


def test_a_token_passes_through_the_adapters_of_its_own_experts(family_model):
    recipe = Recipe(family_model("gpt_oss"), lora=LoraConfig(rank=2, target_modules="experts"))
    config = recipe.config()
    sizes = ModelSizes.of(skeleton(config), lora_of(recipe))
    per_expert = config.num_hidden_layers * 2 * (2 * config.hidden_size + 3 * config.intermediate_size)
    assert sizes.expert_adapter == per_expert * config.num_local_experts
    assert sizes.active_adapter == per_expert * config.num_experts_per_tok


@pytest.mark.parametrize("family", FAMILIES)
def test_both_exports_of_an_adapter_on_a_frozen_one(stage, family_model, tmp_path, family):
    folder = family_model(family)
    earlier = random_adapter(folder, target_parameters=["experts.down_proj"])
    earlier.save_pretrained(tmp_path / "earlier")
    options = ["policy.lora={rank: 3, dropout: 0.1}", "sft.max_num_steps=1", "sft.learning_rate=1e-2"]
    result = train(stage("sft", f"policy.model_name={tmp_path}/earlier", *options))
    whole = load_plain(export(result.checkpoint, tmp_path / "merged"))
    adapter = export(result.checkpoint, tmp_path / "adapter", adapter=True)
    loaded = peft.PeftModel.from_pretrained(load_plain(folder), adapter)
    torch.testing.assert_close(loaded(TOKENS).logits, whole(TOKENS).logits, atol=1e-5, rtol=1e-4)
    before = earlier.merge_and_unload()
    for name, weight in whole.named_parameters():
        if "experts" in name and weight.dim() == 3:
            assert not torch.allclose(weight, before.get_parameter(name), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in FAMILIES),
        ("qwen3_moe", {"target_modules": "all-linear", "target_parameters": None}),  # which includes the router
        ("gpt_oss", {"modules_to_save": ["norm"]}),
    ],
)
def test_a_peft_adapter_on_experts_becomes_a_frozen_adapter(family_model, tmp_path, monkeypatch, family, options):
    adapter = random_adapter(family_model(family), **options)
    adapter.save_pretrained(tmp_path)
    if "modules_to_save" not in options:
        monkeypatch.delattr(peft_adapter, "blank_model")  # with which it would load the whole model
    recipe = Recipe(str(tmp_path))
    weights, model = initial_weights(recipe), skeleton(recipe.config())
    ranks = frozen_ranks(recipe)
    assert {name: weight.shape for name, weight in weights.items() if is_factor(name)} == factor_shapes(model, ranks)
    assert all(f"{path}.down_proj_adapter" in ranks for path in stacked_experts(model))
    whole = {name: weight.whole() for name, weight in merged(weights, model).items()}
    torch.testing.assert_close(whole, adapter.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    ("backend", "family"),
    [
        ("builtin", "gpt_oss"),
        pytest.param("vllm", "qwen3_moe", marks=[pytest.mark.vllm, slow]),  # with its own LoRA for attention
        pytest.param("vllm", "gpt_oss", marks=[pytest.mark.vllm, slow]),
    ],
)
def test_an_engine_samples_from_the_adapted_experts(family_model, tmp_path, backend, family):
    folder = family_model(family)
    earlier = random_adapter(folder)
    earlier.save_pretrained(tmp_path / "earlier")
    recipe = Recipe(str(tmp_path / "earlier"), lora=LORA)
    with engines(backend, None, trainers=backend != "builtin", recipe=recipe) as rig:
        site = alone() if backend == "builtin" else Site(rig.trainers("dtensor"), layout_of("dtensor", ep=2))
        policy = make_policy(site, recipe)
        sync = WeightSync(policy, rig.generation, 1 << 16)
        sync.publish(0)
        assert_plain(earlier, PROMPTS, generate(rig.generation, PROMPTS, SAMPLING))
        assert rig.generation.needs_base  # vLLM's is merged, and the built-in engine borrows the trainer's for free
        policy.train(Batch.from_samples(make_samples()), FULL_LOSS, 1e-2)
        sync.publish(1)
        completions = generate(rig.generation, PROMPTS, SAMPLING)
        policy.save(tmp_path / "policy")
    assert_plain(with_saved_weights(load_plain(folder), tmp_path / "policy"), PROMPTS, completions)


@pytest.mark.parametrize("projection", ["gate_up_proj", "down_proj"])
@torch.no_grad()
def test_a_change_far_below_a_step_of_bf16_keeps_its_size(family_model, projection):
    model = load_plain(family_model("qwen3_moe")).bfloat16()
    path, experts = next(iter(stacked_experts(model).items()))
    add_frozen_adapter(model, {f"{path}.{projection}_adapter": 3})
    exact = copy.deepcopy(model).float()
    torch.manual_seed(0)
    a, b = (torch.randn_like(factor) for factor in experts.get_submodule(f"{projection}_adapter").parameters())
    b *= getattr(experts, projection).std() / 5000
    rows = torch.randn(8192, model.config.hidden_size).bfloat16()
    weights, chosen = torch.randn(len(rows), len(a)).bfloat16().softmax(-1).topk(2)

    def effect(model):
        use_grouped_experts(model)
        module, outputs = model.get_submodule(path), []
        adapter = module.get_submodule(f"{projection}_adapter")
        adapter.frozen_lora_A.weight.copy_(a)
        for sign in (1, -1):
            adapter.frozen_lora_B.weight.copy_(sign * b)
            outputs.append(module(rows.to(model.dtype), chosen, weights.to(model.dtype)).float().flatten())
        return outputs[0] - outputs[1]

    expected = effect(exact)
    assert effect(model) @ expected / (expected @ expected) == pytest.approx(1, abs=0.05)
