"""Variants of the families, and adapters, on Megatron's layers, against one plain transformers process."""

import peft
import pytest
import torch

from nemo_rl.batch import Batch
from nemo_rl.config.policy import LoraConfig
from nemo_rl.models.adapted_layers import BaseWeight
from nemo_rl.models.huggingface import skeleton
from nemo_rl.models.lora import Lora
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.recipe import Recipe
from tests.support.family_cases import save_family
from tests.support.models import load_plain
from tests.support.policies import (
    FULL_LOSS,
    Site,
    assert_plain_gradients,
    layout_of,
    make_policy,
    make_samples,
    plain_pass,
    read_saved,
    start_workers,
)

pytestmark = [pytest.mark.megatron, pytest.mark.slow]

YARN = dict(rope_type="yarn", rope_theta=1e4, factor=16.0, original_max_position_embeddings=16, mscale_all_dim=1.0)
VARIANTS = {
    "Moonlight": ("deepseek_v3", dict(q_lora_rank=None, n_group=1, n_shared_experts=2, v_head_dim=16)),
    "three experts of one group, not normalised": (
        "deepseek_v3",
        dict(n_routed_experts=8, num_experts_per_tok=3, norm_topk_prob=False),
    ),
    "latent attention with biases and YaRN": (
        "deepseek_v3",
        dict(attention_bias=True, rope_interleave=False, rope_parameters=YARN, qk_rope_head_dim=16),
    ),
    "one expert a token": ("glm4_moe", dict(num_experts_per_tok=1, use_qk_norm=False)),
    "biases in attention alone": ("llama", dict(attention_bias=True)),
    "biases in the MLP alone": ("llama", dict(mlp_bias=True)),
}
WITHOUT_SEQUENCE_PARALLELISM = {"tp": 2, "sequence_parallel": False}


@pytest.fixture(scope="module")
def workers():
    with start_workers(2, "megatron") as group:
        yield group


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_has_transformers_gradients(workers, tmp_path, variant):
    family, changes = VARIANTS[variant]
    folder = save_family(tmp_path / "model", family, **changes)
    policy = make_policy(Site(workers, layout_of("megatron", tp=2)), folder)
    assert_plain_gradients(policy, tmp_path / "saved", load_plain(folder), make_samples(), FULL_LOSS)


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "qwen3_5_moe"])
def test_bf16_is_as_close_to_fp32_as_in_transformers(workers, family_model, family):
    folder, samples = family_model(family), make_samples()
    batch = Batch.from_samples(samples)
    with torch.no_grad():
        exact = plain_pass(load_plain(folder), samples, FULL_LOSS)[1]
        theirs = plain_pass(load_plain(folder).bfloat16(), samples, FULL_LOSS)[1]
    policy = make_policy(Site(workers, layout_of("megatron", tp=2)), folder, precision="bf16")
    ours = policy.forward(batch, "logprobs")["logprobs"][batch["trained"]]
    assert 0 < (ours - exact).abs().median() < 1.5 * (theirs - exact).abs().median()
    assert 0 < policy.train(batch, FULL_LOSS, 0.0)["grad_norm"] < torch.inf


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("deepseek_v3", {"tp": 2}),
        ("gpt_oss", {"tp": 2}),
        ("gpt_oss", {"ep": 2}),
        ("glm4_moe", {"ep": 2}),
        ("qwen3_moe", {}),
        ("qwen3_5_moe", {"tp": 2}),
        ("qwen3_5", WITHOUT_SEQUENCE_PARALLELISM),
    ],
    ids=str,
)
def test_an_adapter_s_gradients_follow_from_those_of_the_merged_model(workers, family_model, tmp_path, family, options):
    folder, samples = family_model(family), make_samples()
    recipe = Recipe(folder, lora=LoraConfig(rank=3, alpha=6))
    model = skeleton(recipe.config())
    lora = Lora(recipe, model)
    assert bool(lora.expert_targets) == (family != "qwen3_5")
    policy = make_policy(Site(workers, layout_of("megatron", **options)), recipe, Budget(40))
    policy.train(Batch.from_samples(samples), FULL_LOSS, 1e-2)  # after which neither factor is 0
    policy.train(Batch.from_samples(samples), FULL_LOSS, 0.0)
    policy.save(tmp_path)
    factors = {name: each.requires_grad_() for name, each in read_saved(tmp_path / "weights", lora.shapes).items()}
    gradients = read_saved(tmp_path / "optimizer", {f"exp_avg.{name}": shape for name, shape in lora.shapes.items()})

    plain = load_plain(folder)
    changes = {}
    for layer in lora.targets:
        base = BaseWeight.of(model, layer)
        change = 2 * factors[f"{layer}.lora_B.weight"] @ factors[f"{layer}.lora_A.weight"]
        changes[base.name] = change.mT if base.is_transposed else change
        assert change.any()
        plain.get_parameter(base.name).data += changes[base.name].detach()
    plain_pass(plain, samples, FULL_LOSS)[0].backward()
    torch.autograd.backward(list(changes.values()), [plain.get_parameter(name).grad for name in changes])
    expected = {f"exp_avg.{name}": factor.grad for name, factor in factors.items()}
    torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("family", "options"), [("deepseek_v3", {"tp": 2}), ("gpt_oss", {"ep": 2})], ids=str)
def test_a_model_trains_under_a_frozen_adapter_on_its_experts(workers, family_model, tmp_path, family, options):
    base = load_plain(family_model(family))
    stacked = [name for name, weight in base.named_parameters() if weight.dim() == 3]
    linear = [name for name, layer in base.model.named_modules(prefix="model") if type(layer) is torch.nn.Linear]
    torch.manual_seed(0)
    settings = peft.LoraConfig(
        r=2, lora_alpha=1, init_lora_weights=False, target_modules=linear, target_parameters=stacked
    )
    adapter = peft.get_peft_model(base, settings)
    adapter.save_pretrained(tmp_path / "adapter")
    policy = make_policy(Site(workers, layout_of("megatron", **options)), str(tmp_path / "adapter"))
    merged = adapter.merge_and_unload().requires_grad_()
    assert_plain_gradients(policy, tmp_path / "saved", merged, make_samples(), FULL_LOSS)
