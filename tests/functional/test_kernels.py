"""Attention, the reduction over the vocabulary, the draw of a token and the graphed step, against plain formulas."""

import importlib.util
import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nemo_rl.models.generation.builtin import engine
from nemo_rl.models.generation.builtin.graph import can_be_graphed
from nemo_rl.models.generation.builtin.sampler import sample
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.models.huggingface import LogitTransform
from nemo_rl.models.mixing.fused_scan import FusedScan
from nemo_rl.models.mixing.hook import attend_by_head
from nemo_rl.models.mixing.interface import AttentionRule, Recurrence, Visibility
from nemo_rl.models.mixing.prefix_tree import PrefixTree
from nemo_rl.models.mixing.scan import ChunkedScan
from nemo_rl.models.mixing.tree import TreeMixer
from nemo_rl.models.mixing.varlen import has_flash_kernel
from nemo_rl.models.policy import vocabulary
from nemo_rl.models.policy.vocabulary import Vocabulary, VocabularyReduction
from nemo_rl.models.recompute import recompute_activations
from tests.support import cuda_on_cpu
from tests.support.engines import CPU, GPU, PROMPTS, SAMPLING, assert_plain, engines, generate, publish
from tests.support.family_cases import CONFIGS
from tests.support.models import load_plain

gpu, slow = pytest.mark.gpu, pytest.mark.slow
TREES = {  # a negative id is a patch of an image
    "one token": [[5]],
    "unrelated": [[5] * 300, [6] * 7],
    "shared": [[5] * 200 + [6] * 150, [5] * 200 + [7], [5] * 90, [5] * 130 + [8] * 260, [9]],
    "images": [[5] * 60 + [-1] * 120 + [5, 6], [5] * 60 + [-1] * 120 + [7, -2, -2, 7], [5] * 60 + [-2, -2, 7]],
}
ATTENTIONS = {  # what is visible, the cap, and whether there are sinks
    "causal": (Visibility(), None, False),
    "window of 1": (Visibility(window=1), None, False),
    "window of 100": (Visibility(window=100), None, False),
    "chunks": (Visibility(chunk=65), None, False),
    "capped": (Visibility(window=100), 0.5, False),
    "sinks": (Visibility(window=100), None, True),
    "whole images": (Visibility(whole_images=True), None, False),
    "whole images in a window": (Visibility(window=100, whole_images=True), None, False),
}


@pytest.mark.parametrize(
    ("device", "dtype", "kernel", "error"),
    [
        pytest.param(CPU, torch.float32, nullcontext, 1e-5, id="tiles"),
        pytest.param(CPU, torch.float32, cuda_on_cpu.flash_attention, 1e-5, id="a stand-in for flash"),
        pytest.param(GPU, torch.float16, nullcontext, 5e-3, id="gpu", marks=gpu),
    ],
)
@pytest.mark.parametrize("size", [20, 128], ids=["odd head size", "usual head size"])
@pytest.mark.parametrize("kind", ATTENTIONS)
@pytest.mark.parametrize("sequences", TREES.values(), ids=TREES)
def test_attention_over_a_tree_is_one_masked_square(sequences, kind, size, device, dtype, kernel, error):
    torch.manual_seed(0)
    tree = PrefixTree.of([torch.tensor(tokens) for tokens in sequences])
    count, positions, place = len(tree.tokens), tree.positions, torch.arange(len(tree.tokens))
    query, key, value, slope = (torch.randn(1, heads, count, size).half().double() for heads in (6, 2, 2, 6))
    exact = [tensor.requires_grad_() for tensor in (query, key, value, torch.randn(6).half().double())]
    (window, chunk, whole_images), cap, has_sinks = ATTENTIONS[kind]
    seen = torch.zeros(count, count, dtype=torch.bool)
    for path in tree.paths:
        seen[path[:, None], path] = True
    same_image = (tree.tokens[:, None] == tree.tokens) & (tree.tokens < 0) & whole_images
    seen &= ((place <= place[:, None]) | same_image) & (positions[:, None] - positions < (window or count))
    seen &= positions[:, None] // (chunk or count) == positions // (chunk or count)
    scores = 0.1 * query @ key.repeat_interleave(3, 1).mT
    scores = (cap * torch.tanh(scores / cap) if cap else scores).masked_fill(~seen, -torch.inf)
    if has_sinks:
        scores = torch.cat([scores, exact[3].view(1, 6, 1, 1).expand(1, 6, count, 1)], dim=-1)
    expected = scores.softmax(-1)[..., :count] @ value.repeat_interleave(3, 1)
    expected.backward(slope)

    own = [tensor.detach().to(device, dtype).requires_grad_() for tensor in exact]
    rule = AttentionRule(0.1, Visibility(window, chunk, whole_images), cap, own[3] if has_sinks else None)
    with kernel() as calls:
        with recompute_activations(offload=False):
            actual = attend_by_head(TreeMixer(tree, device), 0, *own[:3], rule).transpose(0, 1)[None]
        actual.backward(slope.to(actual))
    assert calls is None or len(calls) == (0 if cap or same_image.any() else 1)
    assert has_flash_kernel(*(states[0].transpose(0, 1) for states in own[:3])) == (
        device == GPU and size == 128 and torch.cuda.get_device_capability() >= (8, 0)
    )
    for ours, theirs in [(actual, expected), *((a.grad, b.grad) for a, b in zip(own, exact, strict=True))]:
        if theirs is not None:
            torch.testing.assert_close(ours.cpu().double(), theirs, rtol=error, atol=error)


def token_by_token(recurrence, path):
    """Return one sequence's outputs and its final state, from the definition."""
    query, key, value, log_decay, strength = recurrence.tensors
    query, key = (each.repeat_interleave(value.shape[1] // key.shape[1], 1) for each in (query, key))
    state, outputs = value.new_zeros(value.shape[1], key.shape[2], value.shape[2]), []
    for token in path:
        state = state * log_decay[token].exp()[:, None, None]
        known = torch.einsum("hk,hkv->hv", key[token], state) if recurrence.delta_rule else 0
        state = state + torch.einsum("hk,hv,h->hkv", key[token], value[token] - known, strength[token])
        outputs.append(torch.einsum("hk,hkv->hv", query[token], state))
    return torch.stack(outputs), state


def assert_scan_is_the_recurrence(scanner_class, sequences, delta_rule, device, dtype, error):
    torch.manual_seed(0)
    tree = PrefixTree.of([torch.tensor(tokens) for tokens in sequences])
    count = len(tree.tokens)
    query, key = torch.nn.functional.normalize(torch.randn(2, count, 1, 32), dim=-1)
    inputs = [query, key, torch.randn(count, 2, 16), -0.05 * torch.rand(count, 2), torch.rand(count, 2)]
    exact = [tensor.half().double().requires_grad_() for tensor in inputs]
    outputs, states = zip(*(token_by_token(Recurrence(*exact, delta_rule), path) for path in tree.paths), strict=True)
    expected = [torch.cat(outputs), torch.stack(states)]
    slope = torch.randn_like(expected[0])
    expected[0].backward(slope)

    own = [tensor.detach().to(device, dtype).requires_grad_() for tensor in exact]
    scanner = scanner_class(tree, device)
    with recompute_activations(offload=False):
        outputs, states = scanner(Recurrence(*own, delta_rule))
    actual = [outputs[torch.cat(tree.paths)], scanner.levels.of_sequences(states)]
    actual[0].backward(slope.to(actual[0]))
    for ours, theirs in zip([*actual, *(t.grad for t in own)], [*expected, *(t.grad for t in exact)], strict=True):
        assert (ours.cpu() - theirs).norm() <= error * theirs.norm()


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=gpu)], ids=str)
@pytest.mark.parametrize("delta_rule", [True, False], ids=["Gated DeltaNet", "Mamba 2"])
@pytest.mark.parametrize("sequences", TREES.values(), ids=TREES)
def test_a_branch_of_a_scan_starts_from_its_parents_state(sequences, delta_rule, device):
    assert_scan_is_the_recurrence(ChunkedScan, sequences, delta_rule, device, torch.float32, 1e-5)


@pytest.mark.parametrize("device", [pytest.param(CPU, id="interpreted", marks=slow), pytest.param(GPU, marks=gpu)])
@pytest.mark.parametrize("delta_rule", [True, False], ids=["Gated DeltaNet", "Mamba 2"])
def test_the_fused_scan_is_the_same_recurrence(delta_rule, device):
    if not importlib.util.find_spec("fla"):
        pytest.skip("fla-core is not installed")
    sequences = [[5] * 70 + [6] * 9, [5] * 70 + [7], [5] * 30, [9] * 3]
    if device == GPU:
        assert_scan_is_the_recurrence(FusedScan, sequences, delta_rule, GPU, torch.float16, 1e-2)
    else:  # Triton's interpreter has to be chosen before Triton is imported
        call = f"k.assert_scan_is_the_recurrence(k.FusedScan, {sequences}, {delta_rule}, k.CPU, k.torch.float16, 1e-2)"
        code = f"import tests.support.fla_on_cpu; from tests.functional import test_kernels as k; {call}"
        subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("sequences", TREES.values(), ids=TREES)
def test_a_convolution_over_a_tree_is_that_of_each_sequence(sequences, width):
    tree = PrefixTree.of([torch.tensor(tokens) for tokens in sequences])
    inputs, weight, bias = torch.randn(len(tree.tokens), 6), torch.randn(6, width), torch.randn(6)
    actual = TreeMixer(tree, CPU).convolve(0, inputs, weight, bias)
    for path in tree.paths:
        expected = torch.nn.functional.conv1d(inputs[path].T, weight[:, None], bias, padding=width - 1, groups=6)
        torch.testing.assert_close(actual[path], expected.T[: len(path)])


@pytest.mark.parametrize(
    ("device", "fused"),
    [
        pytest.param(CPU, False, id="cpu"),
        pytest.param(CPU, True, id="compiled", marks=slow),
        pytest.param(GPU, True, id="gpu", marks=gpu),
    ],
)
@pytest.mark.parametrize(("cap", "with_entropy"), [(None, False), (5.0, True)])
def test_blocks_of_the_vocabulary_add_up_to_its_softmax(monkeypatch, cap, with_entropy, device, fused):
    monkeypatch.setitem(vocabulary.BLOCK_LOGITS, device.type, 1)
    monkeypatch.setattr(vocabulary, "FUSED_FROM", {device.type: 1000} if fused else {})
    torch.manual_seed(0)
    exact = [torch.randn(shape).double().requires_grad_() for shape in [(9, 16), (1300, 16), (1300,)]]
    targets, slopes = torch.tensor([0, 511, 512, 1023, 1024, 1299, 7, 7, 600]), torch.randn(2, 9)
    logits = torch.nn.functional.linear(*exact) * 0.5
    every = ((cap * torch.tanh(logits / cap) if cap else logits) / 0.7).log_softmax(-1)
    expected = torch.stack([every[range(9), targets], -(every.exp() * every).sum(-1)])[: 1 + with_entropy]
    (expected * slopes[: len(expected)]).sum().backward()

    own = [tensor.detach().to(device, torch.float32).requires_grad_() for tensor in exact]
    settings = Vocabulary(LogitTransform(0.5, cap), 0.7, with_entropy, None)
    actual = torch.stack(VocabularyReduction.apply(*own, targets.to(device), settings))[: len(expected)].cpu()
    (actual * slopes[: len(expected)]).sum().backward()
    for ours, theirs in [(actual, expected), *((a.grad, b.grad) for a, b in zip(own, exact, strict=True))]:
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=1e-5, atol=1e-5)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.size = max([self.size, *(each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor))])
        return result


def test_no_tensor_grows_with_vocabulary_times_tokens():
    def largest(tokens, size):
        hidden, weight = (torch.randn(rows, 4, requires_grad=True) for rows in (tokens, size))
        with Largest() as seen:
            settings = Vocabulary(LogitTransform(), 1.0, True, None)
            sum(VocabularyReduction.apply(hidden, weight, None, torch.arange(tokens), settings)).sum().backward()
        return seen.size

    assert largest(1024, 4096) == largest(4096, 32768) == vocabulary.BLOCK_LOGITS["cpu"]


@pytest.mark.parametrize("size", [5, 256, 1000])
def test_a_token_is_drawn_by_inverting_the_distribution_function(size):
    torch.manual_seed(0)
    logits = (3 * torch.randn(size)).masked_fill(torch.arange(size) % 4 == 0, -torch.inf)
    probabilities = logits.double().softmax(0)
    likely = (probabilities > 1e-5).nonzero()[:, 0]
    middles = (probabilities.cumsum(0) - probabilities / 2)[likely].tolist()
    tokens, logprobs, _ = sample(logits.expand(len(likely) + 2, -1), Sampling(1), [*middles, 0.0, 1 - 2**-53])
    assert tokens == [*likely.tolist(), *probabilities.nonzero()[[0, -1], 0].tolist()]
    assert logprobs == pytest.approx(probabilities[tokens].log().tolist(), abs=1e-5)


@contextmanager
def real_graphs():
    graphs = []

    class Counted(torch.cuda.CUDAGraph):
        replays = 0

        def replay(self):
            graphs.extend([] if self.replays else [self])
            self.replays += 1
            super().replay()

    with patch("torch.cuda.CUDAGraph", Counted):
        yield graphs


@pytest.mark.parametrize("device", [pytest.param(CPU, id="a stand-in"), pytest.param(GPU, id="gpu", marks=gpu)])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma3_text", "gpt2", "gemma2", "lfm2", "qwen3_5"])
def test_a_graph_of_the_step_follows_rows_that_come_grow_and_go(tiny_model, family_model, monkeypatch, family, device):
    folder = family_model(family) if family in CONFIGS else tiny_model(family)
    monkeypatch.setattr(engine, "can_be_graphed", lambda model, _: can_be_graphed(model, GPU))
    prompts = [PROMPTS[1]] * 6 + PROMPTS + [PROMPTS[0]] * 3
    sampling = replace(SAMPLING, max_new_tokens=40)
    with (
        cuda_on_cpu.cuda_graphs() if device == CPU else real_graphs() as graphs,
        engines("builtin", folder, device=device, max_num_seqs=7) as rig,
    ):
        model = publish(rig.generation, load_plain(folder))
        assert_plain(model, prompts, generate(rig.generation, prompts, sampling))
    assert sum(graph.replays for graph in graphs) > 2 * len(graphs) > 0


def test_a_model_that_looks_at_its_values_gets_no_graph(tiny_model):
    stretched = tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    assert not any(can_be_graphed(load_plain(folder), GPU) for folder in (tiny_model("qwen3_moe"), stretched))


def test_graphs_can_be_turned_off(tiny_model, monkeypatch):
    monkeypatch.setattr(engine, "can_be_graphed", lambda model, _: True)
    with cuda_on_cpu.cuda_graphs() as graphs, engines("builtin", tiny_model(), cuda_graphs=False) as rig:
        model = publish(rig.generation, load_plain(tiny_model()))
        assert_plain(model, PROMPTS, generate(rig.generation, PROMPTS))
    assert graphs == []
