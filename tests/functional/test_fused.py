"""The fused layers against the formulas of transformers, and the work that they save."""

import logging
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama.modeling_llama import rotate_half

from nemo_rl.batch import Batch
from nemo_rl.models.fused import kernels as fused_kernels
from nemo_rl.models.fused.kernels import kernels
from nemo_rl.models.fused.linear import add_product, linear
from nemo_rl.models.fused.operations import gated, rms_norm, rotate
from nemo_rl.models.recompute import recompute_activations
from tests.support.counting import saved_activations
from tests.support.policies import FULL_LOSS, Site, layout_of, make_policy, make_samples, start_workers

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def layer(inputs, gain, weight, angles, offset, activation, own):
    """A norm, a product, partial RoPE and a gated activation: fused with `own` kernels, and otherwise written out."""
    cos, sin = angles.cos()[:, None].to(inputs.dtype), angles.sin()[:, None].to(inputs.dtype)
    if own:
        heads = F.linear(rms_norm(inputs, gain, offset, 1e-5, own), weight).unflatten(1, (4, 12))
        return gated([rotate(heads, cos, sin, own).flatten(1)], activation, own) @ weight[:24]
    wide = inputs.float() if inputs.dtype == torch.bfloat16 else inputs
    normed = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5) * (offset + gain.to(wide))).to(inputs)
    turned, rest = F.linear(normed, weight).unflatten(1, (4, 12)).split([8, 4], dim=-1)
    turned = turned * cos.repeat(1, 1, 2) + rotate_half(turned) * sin.repeat(1, 1, 2)
    gate, up = torch.cat([turned, rest], dim=-1).flatten(1).chunk(2, dim=1)
    return ((F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up) @ weight[:24]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("offset", "activation"), [(0.0, "silu"), (1.0, "gelu_pytorch_tanh")])
def test_outputs_and_gradients_are_as_exact_as_those_of_the_plain_formulas(device, compiled, dtype, offset, activation):
    torch.manual_seed(0)
    for tokens in (37, 50):
        tensors = [torch.randn(shape, device=device).to(dtype) for shape in [(tokens, 16), (16,), (48, 16)]]
        angles, direction = torch.randn(tokens, 4, device=device), torch.randn(tokens, 16, device=device)
        results = []
        for own, precision in [(None, torch.float64), (None, dtype), (kernels(compiled), dtype)]:
            leaves = [tensor.detach().to(precision).requires_grad_() for tensor in tensors]
            with recompute_activations(offload=False):
                output = layer(*leaves, angles, offset, activation, own)
            results.append([output, *torch.autograd.grad(output, leaves, direction.to(precision))])
        for exact, plain, fused in zip(*results, strict=True):
            assert (fused - exact).norm() < 2 * (plain - exact).norm()
    assert not fused_kernels._Compiled.has_failed


def test_a_compiler_that_fails_does_not_stop_a_run(caplog):
    def broken(graph, inputs):
        raise OSError("Python.h was not found")

    compile_ = torch.compile
    gate = torch.randn(3, 4)
    with (
        patch.object(torch, "compile", lambda function, **options: compile_(function, backend=broken, **options)),
        patch.object(fused_kernels._Compiled, "has_failed", False),
        caplog.at_level(logging.WARNING, "nemo_rl"),
    ):
        output = fused_kernels._Compiled(fused_kernels.gated)(gate, gate, "silu")
    torch.testing.assert_close(output, F.silu(gate) * gate)
    assert "Python.h was not found" in caplog.text


@pytest.mark.parametrize("rows", [1, 7, 9, 32, 65])
def test_the_product_of_a_decoding_step(rows):
    inputs, matrix, bias = torch.randn(1, rows, 24), torch.randn(40, 24), torch.randn(40)
    with torch.inference_mode():
        torch.testing.assert_close(linear(inputs, matrix, bias), F.linear(inputs, matrix, bias))
        change = torch.randn(rows, 40)
        torch.testing.assert_close(add_product(change, inputs[0], matrix), change + inputs[0] @ matrix.T)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_layer_takes_four_products_with_its_weights(tiny_model, precision):
    class Products(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.count += operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)
            return operator(*args, **kwargs or {})

    counts = []
    with start_workers(1, "dtensor") as workers:
        for layers in (1, 2):
            folder = tiny_model("qwen2", num_hidden_layers=layers)
            policy = make_policy(Site(workers, layout_of("dtensor")), folder, precision=precision)
            with Products() as products:
                policy.train(Batch.from_samples(make_samples()), FULL_LOSS, 0.0)
            counts.append(products.count)
    assert counts[1] - counts[0] == 3 * 4  # forward, and two in the backward pass


def test_a_joined_product_keeps_no_more_for_the_backward_pass_than_separate_ones(tiny_model):
    peaks = []
    with start_workers(1, "dtensor") as workers:
        for is_joined in (False, True):
            policy = make_policy(Site(workers, layout_of("dtensor")), tiny_model())
            with (
                patch("nemo_rl.models.fused.linear._are_adjacent", return_value=is_joined),
                saved_activations() as sizes,
            ):
                policy.train(Batch.from_samples(make_samples()), FULL_LOSS, 0.0)
            peaks.append(max(sizes))
    assert peaks[1] <= peaks[0]


def test_any_thread_may_compile_more_variants_than_torch_allows_by_default():
    graphs = []

    def note(graph, inputs):
        graphs.append(graph)
        return graph

    def double(rows):
        return 2 * rows

    compile_ = torch.compile
    with patch.object(torch, "compile", lambda function, **options: compile_(function, backend=note, **options)):
        compiled = fused_kernels._Compiled(double)
    with ThreadPoolExecutor(1) as thread:
        list(thread.map(compiled, [torch.ones(3, width) for width in range(2, 12)]))
    assert len(graphs) == 10
