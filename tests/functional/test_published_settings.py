"""Settings that some published sizes of a family have, and its tiny case lacks."""

import copy
import functools
import json

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_rl.models.huggingface import skeleton
from nemo_rl.models.policy.probe import probe
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.sizes import ModelSizes
from tests.functional.test_families import branching_samples
from tests.support import family_checks
from tests.support.engines import PROMPTS, assert_plain, engines, generate, publish
from tests.support.family_cases import CONFIGS, save_family
from tests.support.family_layouts import LAYOUTS
from tests.support.forked_vllm import forking
from tests.support.models import load_plain
from tests.support.policies import FULL_LOSS, Site, assert_plain_gradients, make_policy, start_workers


def changed(model_type, without=(), **settings):
    """Return the contents of a config.json: the family's case, with other settings for its language model."""
    config = copy.deepcopy(CONFIGS[model_type]) | {"model_type": model_type}
    text = config.get("text_config", config)
    for name in without:
        del text[name]
    text.update(settings)
    return config


_LARGE_GEMMA4 = dict(
    hidden_size_per_layer_input=0,
    num_kv_shared_layers=0,
    attention_k_eq_v=True,
    num_global_key_value_heads=1,
    final_logit_softcapping=3.0,
    use_bidirectional_attention="vision",
)
_DEEPSEEK_YARN = dict(type="yarn", factor=16.0, original_max_position_embeddings=16, mscale=1.0, mscale_all_dim=1.0)
VARIANTS = {
    "gemma4 26B": changed(
        "gemma4", enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=32, **_LARGE_GEMMA4
    ),
    "gemma4 12B": changed("gemma4", **_LARGE_GEMMA4)
    | dict(model_type="gemma4_unified", vision_config=dict(mm_embed_dim=16, output_proj_dims=16, patch_size=2)),
    "gemma4 E2B": changed("gemma4", num_key_value_heads=1, use_double_wide_mlp=True),
    "nemotron 3 super": changed(
        "nemotron_h",
        without=["layers_block_type"],
        hybrid_override_pattern="ME*E",
        mtp_hybrid_override_pattern="*E",
        num_nextn_predict_layers=1,
        moe_latent_size=32,
        n_group=1,
        routed_scaling_factor=5.0,
        num_key_value_heads=1,
        time_step_limit=[0.0, float("inf")],
        auto_map={"AutoConfig": "configuration_nemotron_h.NemotronHConfig"},
    ),
    "lfm2 1.2B": changed(
        "lfm2",
        without=["layer_types", "intermediate_size"],
        full_attn_idxs=[1],
        block_ff_dim=100,
        block_auto_adjust_ff_dim=True,
        block_multiple_of=16,
        conv_bias=False,
    ),
    "moonlight": changed(
        "deepseek_v3",
        q_lora_rank=None,
        n_group=1,
        n_shared_experts=2,
        rope_scaling=_DEEPSEEK_YARN,
        auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    ),
    "qwen3.5 2B": changed("qwen3_5", linear_num_value_heads=2, num_key_value_heads=1, tie_word_embeddings=True)
    | dict(tie_word_embeddings=True),
}


@pytest.fixture(scope="module")
def variant_model(tmp_path_factory):
    @functools.cache
    def save(name):
        settings = VARIANTS[name]
        folder = tmp_path_factory.mktemp("variant")
        config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
        save_family(folder, "gemma4" if name.startswith("gemma4") else config.model_type, config)
        # transformers saves today's names for the settings, and the published files have older ones.
        architectures = json.loads((folder / "config.json").read_text())["architectures"]
        (folder / "config.json").write_text(json.dumps(settings | {"architectures": architectures}))
        return str(folder)

    return save


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_one_worker_and_the_engine_match_transformers(variant_model, tmp_path, name):
    folder = variant_model(name)
    model = load_plain(folder)
    probe(Recipe(folder))
    assert Recipe(folder).packs()
    with start_workers(1, "dtensor") as workers:
        policy = make_policy(Site(workers, LAYOUTS["fsdp"]), folder, gradient_checkpointing=True)
        assert_plain_gradients(policy, tmp_path, model, branching_samples(), FULL_LOSS)
    with engines("builtin", folder) as rig:
        publish(rig.generation, model)
        assert_plain(model, PROMPTS, generate(rig.generation, PROMPTS))


@pytest.fixture(scope="module")
def two_workers():
    with start_workers(2, "dtensor") as workers:
        yield workers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *((name, "tensor") for name in VARIANTS),
        *((name, layout) for name in ("gemma4 26B", "qwen3.5 2B") for layout in ("context", "pipeline")),
    ],
)
def test_two_workers_have_transformers_gradients(two_workers, variant_model, tmp_path, name, layout):
    folder = variant_model(name)
    policy = make_policy(Site(two_workers, LAYOUTS[layout]), folder)
    assert_plain_gradients(policy, tmp_path, load_plain(folder), branching_samples(), FULL_LOSS)


@pytest.fixture(scope="module")
def in_a_fork():
    with forking() as call:
        yield call


@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.parametrize("name", VARIANTS)
def test_vllm_follows_each_update(in_a_fork, variant_model, name):
    in_a_fork(family_checks.check_updates, Recipe(variant_model(name)))


def test_the_planner_counts_all_the_experts_of_a_gemma4_token():
    config = transformers.AutoConfig.for_model(**copy.deepcopy(VARIANTS["gemma4 26B"]))
    assert ModelSizes.of(skeleton(config), None).routes == 2


class RefusingLargeTensors(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.empty.memory_format, torch.ops.aten.zeros.default):
            assert str(kwargs["device"]) == "meta" or torch.Size(args[0]).numel() < 1 << 24
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    "settings",
    [
        changed("llama4", num_local_experts=4096),
        changed("gpt_oss", num_local_experts=4096),
        changed("nemotron_h", n_routed_experts=16384),
    ],
    ids=lambda settings: settings["model_type"],
)
def test_planning_allocates_no_experts(settings):
    with RefusingLargeTensors():
        model = skeleton(transformers.AutoConfig.for_model(**copy.deepcopy(settings)))
    assert max(parameter.numel() for parameter in model.parameters()) > 1 << 24
    assert not any(buffer.is_meta for buffer in model.buffers())
