"""The layouts in which quantised and fused weights are published are read lazily, and only where they are asked for."""

import math
import re
import shutil

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from nemo_rl.checkpoint.shards import LazyTensor, size_of
from nemo_rl.models import pretrained
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.weights import initial_weights
from tests.support.families import change_config, change_tensors, tensors_of
from tests.support.family_cases import CONFIGS
from tests.support.models import load_plain

BLOCKS = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[16, 16])
PER_TENSOR = dict(quant_method="fp8", activation_scheme="static", weight_block_size=None)
PER_ROW = dict(quant_method="compressed-tensors", format="float-quantized")


def is_projection(name):
    return re.search(r"layers\.\d+\..*_proj(\.weight)?$", name) and not re.search("vis(ion|ual)", name)


def fp8_in_blocks(name, tensor):
    *experts, rows, columns = tensor.shape
    scales = torch.rand(*experts, math.ceil(rows / 16), math.ceil(columns / 16)) / 100 + 0.01
    factors = scales.repeat_interleave(16, -2).repeat_interleave(16, -1)[..., :rows, :columns]
    values = (tensor / factors).to(torch.float8_e4m3fn)
    return {name: values, f"{name}_scale_inv": scales}, values.float() * factors


def fp8_with_one_scale(scale_name, activation_name):
    def store(name, tensor):
        scale = torch.rand(()) / 100 + 0.01
        values = (tensor / scale).to(torch.float8_e4m3fn)
        layer = name.removesuffix(".weight")
        stored = {name: values, f"{layer}.{scale_name}": scale, f"{layer}.{activation_name}": torch.ones(())}
        return stored, values.float() * scale

    return store


def fp8_experts_one_by_one(name, tensor):
    """As in Llama 4 Maverick, where only the routed experts are quantised."""
    if ".experts." not in name:
        return {name: tensor}, tensor
    scales = torch.rand(len(tensor), 1, tensor.shape[2]) / 100 + 0.01
    values = (tensor / scales).to(torch.float8_e4m3fn)
    block, _, fused = name.rpartition(".")
    layers = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else ["down_proj"]
    stored = {name: None}
    for expert in range(len(tensor)):
        for suffix, whole in [("weight", values), ("weight_scale", scales)]:
            for layer, part in zip(layers, whole[expert].T.chunk(len(layers)), strict=True):
                stored[f"{block}.{expert}.{layer}.{suffix}"] = part.clone(memory_format=torch.contiguous_format)
    return stored, values.float() * scales


def mxfp4(name, tensor):
    if ".experts." not in name:
        return {name: tensor}, tensor
    experts, inputs, outputs = tensor.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 122, blocks.shape[:-1], dtype=torch.uint8)
    stored = {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    return stored, convert_moe_packed_tensors(blocks, scales).float()


LAYOUTS = {
    **dict.fromkeys(["qwen3_moe", "qwen3_5_moe", "qwen3_vl_moe", "deepseek_v3"], (BLOCKS, fp8_in_blocks)),
    "mistral3": (PER_TENSOR, fp8_with_one_scale("weight_scale_inv", "activation_scale")),
    "nemotron_h": (dict(quant_method="modelopt", quant_algo="FP8"), fp8_with_one_scale("weight_scale", "input_scale")),
    "llama4": (PER_ROW, fp8_experts_one_by_one),
    "gpt_oss": (dict(quant_method="mxfp4"), mxfp4),
}


@pytest.fixture
def values_read(monkeypatch):
    """A list of the number of values in each read from a model's files, apart from those of scales."""
    counts = []
    read_tensors = pretrained.read_tensors

    def counting(name, tensor):
        def read(box):
            if "scale" not in name:
                counts.append(math.prod(size_of(box)))
            return tensor.read(box)

        return LazyTensor(tensor.shape, read)

    monkeypatch.setattr(
        pretrained, "read_tensors", lambda paths: {n: counting(n, t) for n, t in read_tensors(paths).items()}
    )
    return counts


def assert_read_in_parts(folder, plain, values_read):
    weights = initial_weights(Recipe(str(folder)))
    assert max(values_read, default=0) <= 1  # one value tells a tensor's dtype
    expected = load_plain(plain).state_dict()
    for name, weight in weights.items():
        torch.testing.assert_close(weight.whole(), expected[name], rtol=0, atol=0)
        if len(weight.shape) > 1:  # as a rank's share of the experts, or of a matrix's rows
            values_read.clear()
            box = (slice(weight.shape[0] // 2, weight.shape[0]), *(slice(0, length) for length in weight.shape[1:]))
            assert torch.equal(weight.read(box), expected[name][box])
            assert sum(values_read) <= math.prod(size_of(box))


@pytest.mark.parametrize("family", CONFIGS)
def test_each_family_is_read_in_parts(family_model, values_read, family):
    assert_read_in_parts(family_model(family), family_model(family), values_read)


@pytest.mark.parametrize("family", LAYOUTS)
def test_quantised_files_are_read_in_parts(family_model, tmp_path, values_read, family):
    settings, store = LAYOUTS[family]
    folder, plain = (shutil.copytree(family_model(family), tmp_path / name) for name in ("quantised", "plain"))
    stored, dequantised = {}, {}
    for name, tensor in tensors_of(folder).items():
        if is_projection(name):
            own, dequantised[name] = store(name, tensor)
            stored |= own
    assert any(tensor is not None and tensor.itemsize == 1 for tensor in stored.values())
    change_tensors(folder, stored)
    change_tensors(plain, dequantised)
    change_config(folder, quantization_config=settings)
    assert_read_in_parts(folder, plain, values_read)
