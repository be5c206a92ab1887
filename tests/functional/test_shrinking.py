"""A rehearsal's shrunken models and layouts, from configs of real sizes."""

import pytest
import torch
import transformers

from nemo_rl import load_config
from nemo_rl.models.huggingface import decoder_layers, load_model_config, shapes_of, skeleton
from nemo_rl.models.pretrained import open_pretrained
from nemo_rl.models.recipe import Recipe
from nemo_rl.runtime.plan.planning import ModelConfigs, make_plan
from nemo_rl.runtime.rehearsal.changes import with_options
from nemo_rl.runtime.rehearsal.checklist import Checklist
from nemo_rl.runtime.rehearsal.layouts import plan_layouts
from nemo_rl.runtime.rehearsal.random_model import Ending, write_small_model
from nemo_rl.runtime.rehearsal.shrinking import shrunken
from tests.support.family_cases import CONFIGS
from tests.support.models import load_plain

_EVERY_THIRD = ["conv", "conv", "full_attention"] * 8

# Where transformers' default config is plainer than the published models.
AS_PUBLISHED = {
    "llama": dict(num_key_value_heads=8),
    "llama4": dict(text_config=dict(interleave_moe_layer_step=2)),
    "qwen2": dict(num_attention_heads=28, num_key_value_heads=4, hidden_size=3584, use_sliding_window=True),
    "qwen3_moe": dict(decoder_sparse_step=3, mlp_only_layers=[2]),
    "gemma4": dict(
        text_config=dict(num_kv_shared_layers=12, use_double_wide_mlp=True, attention_k_eq_v=True)
        | dict(num_global_key_value_heads=2, enable_moe_block=True, num_experts=128, top_k_experts=8)
        | dict(moe_intermediate_size=704),
        vision_config={},
        audio_config={},
    ),
    "lfm2": dict(num_hidden_layers=24, layer_types=_EVERY_THIRD),
    "lfm2_moe": dict(num_hidden_layers=24, layer_types=_EVERY_THIRD),
}


def kinds_of_layer(config):
    """Each kind of layer, as the names of its weights and the way in which it attends."""
    text = config.get_text_config()
    layers = decoder_layers(skeleton(config))
    attention = getattr(text, "layer_types", None) or [None] * len(layers)
    return {(tuple(shapes_of(layer)), kind) for layer, kind in zip(layers, attention, strict=True)}


def heads_per_key_head(text):
    settings = text.to_dict()
    return settings["num_attention_heads"] / settings["num_key_value_heads"]


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("on_gpus", [False, True])
def test_a_real_config_keeps_its_kinds_of_layer_and_its_ratios(family, on_gpus):
    real = transformers.AutoConfig.for_model(family, **AS_PUBLISHED.get(family, {}))
    small = shrunken(real, ranks=4, on_gpus=on_gpus)
    real_text = real.get_text_config()
    text = small.get_text_config()
    assert type(small) is type(real)
    assert kinds_of_layer(small) == kinds_of_layer(real)
    assert text.num_hidden_layers <= 6
    assert text.num_attention_heads % 4 == 0
    assert heads_per_key_head(text) == heads_per_key_head(real_text)
    for name in ("vocab_size", "num_experts_per_tok", "n_shared_experts", "tie_word_embeddings"):
        assert getattr(text, name, None) == getattr(real_text, name, None)
    assert (getattr(text, "sliding_window", None) or 0) <= 8
    shapes = shapes_of(skeleton(small, whole=True)).values()
    assert sum(torch.Size(shape).numel() for shape in shapes if text.vocab_size not in shape) < 6e6


def small_model(tmp_path, family, ending=None, **changes):
    transformers.AutoConfig.for_model(family, vocab_size=512, **changes).save_pretrained(tmp_path / "real")
    recipe = Recipe(str(tmp_path / "real"))
    return write_small_model(
        recipe, tmp_path / "small", ranks=1, on_gpus=False, seed=0, ending=ending, checklist=Checklist()
    )


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gpt_oss", {"quant_method": "mxfp4"}), ("qwen3_moe", {"quant_method": "fp8", "weight_block_size": [128, 48]})],
)
def test_a_quantised_model_stays_so_and_has_a_plain_twin(tmp_path, family, settings):
    small = small_model(tmp_path, family, quantization_config=settings)
    assert transformers.AutoConfig.from_pretrained(small.folder).quantization_config == settings
    sizes = [(folder / "model.safetensors").stat().st_size for folder in (small.folder, small.unquantized)]
    assert sizes[0] < 0.8 * sizes[1]
    weights, _ = open_pretrained(str(small.folder), load_model_config(str(small.folder)))
    for name, expected in load_plain(small.unquantized).named_parameters():
        assert torch.equal(weights[name].whole().float(), expected), name


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_random_policy_ends_its_responses_now_and_then(tmp_path, family):
    model = load_plain(small_model(tmp_path, family, Ending(token=3, temperature=0.6)).folder)
    logits = model(torch.arange(100, 164)[None]).logits / 0.6
    assert 0.04 < logits.softmax(-1)[..., 3].mean() < 0.3


@pytest.fixture
def layouts(tmp_path):
    """A function from a job and the room for processes to its shrunken layouts, which it plans, and their gaps."""
    transformers.Qwen3MoeConfig(num_hidden_layers=4, vocab_size=64).save_pretrained(tmp_path)

    def plan(algorithm, room, *overrides):
        config = load_config(algorithm, None, [f"policy.model_name={tmp_path}", "data.dataset_name=none", *overrides])
        planned, gaps = plan_layouts(make_plan(config, ModelConfigs()), room)
        for layout in planned:
            assert layout.processes <= room
            make_plan(with_options(config, layout.options(on_gpus=True)), ModelConfigs())
        return [str(layout) for layout in planned], " ".join(gaps)

    return plan


def test_axes_share_a_run_while_there_is_room(layouts):
    sizes = "tensor_model_parallel_size: 4, pipeline_model_parallel_size: 4, expert_model_parallel_size: 8"
    job = ["cluster={num_nodes: 16, gpus_per_node: 8}", f"policy.megatron_cfg={{enabled: true, {sizes}}}"]
    assert layouts("sft", 8, *job) == (["policy tensor 2, policy pipeline 2, policy expert 2, policy data 2"], "")
    runs, gaps = layouts("sft", 4, *job)
    assert runs == ["policy tensor 2, policy pipeline 2", "policy expert 2, policy data 2"]
    assert "policy tensor x policy pipeline; policy expert x policy data" in gaps
    runs, gaps = layouts("sft", 1, *job)
    assert runs == ["no parallelism"]
    assert "The policy pipeline parallelism: it takes 2 processes" in gaps


def test_every_role_has_its_axes(layouts):
    runs, _ = layouts(
        "ppo",
        6,
        *["cluster.gpus_per_node=8", "policy.dtensor_cfg.fsdp_size=4", "generation.cluster.gpus_per_node=8"],
        *["generation.backend=vllm", "generation.vllm_cfg={tensor_parallel_size: 4, expert_parallel_size: 4}"],
        *["ppo.critic.cluster.gpus_per_node=4", "ppo.critic.dtensor_cfg.context_parallel_size=4"],
    )
    assert runs == [
        "policy data 2, policy hybrid 2",
        "critic context 2, engine tensor 2, engine expert 2",
        "engine data 2",
    ]
