"""Attention, the reduction over the vocabulary, the draw of a token and the graphed step, against plain formulas."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nemo_rl.models.attention.prefix_tree import PrefixTree
from nemo_rl.models.attention.tree import TreeAttention
from nemo_rl.models.attention.varlen import has_flash_kernel
from nemo_rl.models.generation.builtin import engine
from nemo_rl.models.generation.builtin.graph import can_be_graphed
from nemo_rl.models.generation.builtin.sampler import sample
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.models.huggingface import LogitTransform
from nemo_rl.models.policy import vocabulary
from nemo_rl.models.policy.vocabulary import Vocabulary, VocabularyReduction
from nemo_rl.models.recompute import saving_few_activations
from tests.support import cuda_on_cpu
from tests.support.engines import CPU, GPU, PROMPTS, SAMPLING, assert_plain, engines, generate, publish
from tests.support.models import load_plain

gpu, slow = pytest.mark.gpu, pytest.mark.slow


@pytest.mark.parametrize(
    ("device", "dtype", "kernel", "error"),
    [
        pytest.param(CPU, torch.float32, nullcontext, 1e-5, id="tiles"),
        pytest.param(CPU, torch.float32, cuda_on_cpu.flash_attention, 1e-5, id="a stand-in for flash"),
        pytest.param(GPU, torch.float16, nullcontext, 5e-3, id="gpu", marks=gpu),
    ],
)
@pytest.mark.parametrize("size", [20, 128], ids=["odd head size", "usual head size"])
@pytest.mark.parametrize("window", [0, 1, 100])
@pytest.mark.parametrize(
    "sequences",
    [[[5]], [[5] * 300, [6] * 7], [[5] * 200 + [6] * 150, [5] * 200 + [7], [5] * 90, [5] * 130 + [8] * 260, [9]]],
    ids=["one token", "unrelated", "shared"],
)
def test_attention_over_a_tree_is_one_masked_square(sequences, window, size, device, dtype, kernel, error):
    torch.manual_seed(0)
    tree = PrefixTree.of([torch.tensor(tokens) for tokens in sequences])
    count = len(tree.tokens)
    query, key, value, slope = (torch.randn(1, heads, count, size).half().double() for heads in (6, 2, 2, 6))
    ages, place = tree.positions[:, None] - tree.positions, torch.arange(count)
    seen = (place <= place[:, None]) & (place[:, None] <= tree.ends()) & (ages < (window or count))
    exact = [tensor.requires_grad_() for tensor in (query, key, value)]
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, seen, scale=0.1, enable_gqa=True)
    expected.backward(slope)

    own = [tensor.detach().to(device, dtype).requires_grad_() for tensor in exact]
    with kernel() as calls:
        with saving_few_activations(offload=False):
            actual = TreeAttention(tree, device)(0, *own, 0.1, window).transpose(1, 2)
        actual.backward(slope.to(actual))
    assert calls in (None, [len(tree.branches)])
    assert has_flash_kernel(*own) == (device == GPU and size == 128 and torch.cuda.get_device_capability() >= (8, 0))
    for ours, theirs in [(actual, expected), *((a.grad, b.grad) for a, b in zip(own, exact, strict=True))]:
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=error, atol=error)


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
    tokens, logprobs = sample(logits.expand(len(likely) + 2, -1), Sampling(1), [*middles, 0.0, 1 - 2**-53])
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
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma3_text", "gpt2"])
def test_a_graph_of_the_step_follows_rows_that_come_grow_and_go(tiny_model, monkeypatch, family, device):
    monkeypatch.setattr(engine, "can_be_graphed", lambda model, _: can_be_graphed(model, GPU))
    prompts = [PROMPTS[1]] * 6 + PROMPTS + [PROMPTS[0]] * 3
    sampling = replace(SAMPLING, max_new_tokens=40)
    with (
        cuda_on_cpu.cuda_graphs() if device == CPU else real_graphs() as graphs,
        engines("builtin", tiny_model(family), device=device, max_num_seqs=7) as rig,
    ):
        model = publish(rig.generation, load_plain(tiny_model(family)))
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
