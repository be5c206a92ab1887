"""nemo_rl's kernels against plain PyTorch, forward and backward, at the sizes of a training micro-batch.

To add a kernel, write it and its plain formula as functions of the same tensors, and give both to `compare`.
"""

import copy
import random
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM

from gpu_parts.job import Job
from gpu_parts.stand_ins import cuda_stand_ins
from gpu_parts.timing import seconds_per_call
from gpu_parts.workload import model_config
from nemo_rl.models.fused.layers import use_fused_layers
from nemo_rl.models.huggingface import LogitTransform
from nemo_rl.models.mixing.hook import attend_by_head
from nemo_rl.models.mixing.interface import AttentionRule, Visibility
from nemo_rl.models.mixing.prefix_tree import PrefixTree
from nemo_rl.models.mixing.tree import TreeMixer
from nemo_rl.models.mixing.varlen import has_flash_kernel
from nemo_rl.models.policy import vocabulary
from nemo_rl.models.policy.dtensor.liger import use_liger
from nemo_rl.models.recompute import recompute_activations

Kernel = Callable[..., Sequence[Tensor]]


def compare(job: Job, name: str, ours: Kernel, plain: Kernel, inputs: Sequence[Tensor]) -> None:
    """Report how far the outputs and gradients of `ours` are from those of `plain` in fp32, and the time of each.

    Each may be twice as far off as `plain` itself is in the inputs' precision, and one rounding more.
    """
    exact = _forward_and_backward(plain, [tensor.float() for tensor in inputs])
    our_errors = list(map(_error, _forward_and_backward(ours, inputs), exact))
    plain_errors = list(map(_error, _forward_and_backward(plain, inputs), exact))
    rounding = max(torch.finfo(inputs[0].dtype).eps, 1e-5)
    ok = all(own <= 2 * theirs + rounding for own, theirs in zip(our_errors, plain_errors, strict=True))
    figures = {
        "errors of outputs and gradients": " ".join(f"{error:.1e}" for error in our_errors),
        "plain PyTorch's": " ".join(f"{error:.1e}" for error in plain_errors),
        "ms": 1000 * seconds_per_call(job, lambda: _forward_and_backward(ours, inputs)),
        "plain PyTorch's ms": 1000 * seconds_per_call(job, lambda: _forward_and_backward(plain, inputs)),
    }
    job.report(name, figures, ok)


def _forward_and_backward(kernel: Kernel, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the outputs, and then the inputs' gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = kernel(*leaves)
    generator = torch.Generator(inputs[0].device).manual_seed(0)
    slopes = [torch.randn(output.shape, device=output.device, generator=generator) for output in outputs]
    loss = sum((output * slope).sum() for output, slope in zip(outputs, slopes, strict=True))
    return [*(output.detach() for output in outputs), *torch.autograd.grad(loss, leaves)]


def _error(actual: Tensor, exact: Tensor) -> float:
    """Return the root mean square of the difference, in standard deviations of the exact values."""
    return float((actual.float() - exact).square().mean().sqrt() / exact.std())


def attention(job: Job) -> None:
    """Check variable-length FlashAttention over prefix trees against each sequence on its own."""
    if job.rehearse:
        job.not_exercised("FlashAttention's kernels, and the choice of them. A stand-in took the same calls")
    rng = random.Random(0)
    length = 8 if job.rehearse else 256

    def tokens() -> list[int]:
        return [rng.randrange(1000) for _ in range(rng.randint(length // 2, 3 * length // 2))]

    groups = [prompt + tokens() for prompt in [tokens() for _ in range(4)] for _ in range(7)]
    unrelated = [tokens() + tokens() for _ in range(16)]
    with cuda_stand_ins(job):
        _check_attention(job, "shared prompts", groups, window=0)
        _check_attention(job, "packed rows", [*unrelated, [1000]], window=0)
        _check_attention(job, "shared prompts in a sliding window", groups, window=length // 2)


def _check_attention(job: Job, name: str, sequences: list[list[int]], window: int) -> None:
    config, device = model_config(job), torch.device(job.device)
    size = config.hidden_size // config.num_attention_heads
    tree = PrefixTree.of([torch.tensor(sequence) for sequence in sequences])
    mixer = TreeMixer(tree, device)
    branches = [(tree.paths[sequence].to(device), length) for sequence, length in tree.branches]

    def ours(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        with recompute_activations(offload=False):
            return [attend_by_head(mixer, 0, query, key, value, AttentionRule(size**-0.5, Visibility(window)))[None]]

    def plain(*states: Tensor) -> list[Tensor]:
        outputs = []
        for path, length in branches:
            seen = None
            if window:
                seen = torch.ones(len(path), len(path), dtype=torch.bool, device=device).tril().triu(1 - window)
            own = [tensor[:, :, path] for tensor in states]
            output = F.scaled_dot_product_attention(*own, attn_mask=seen, is_causal=not window, enable_gqa=True)
            outputs.append(output[:, :, -length:])
        return [torch.cat(outputs, dim=2).transpose(1, 2)]

    torch.manual_seed(0)
    inputs = [
        torch.randn(1, len(tree.tokens), heads, size, dtype=torch.bfloat16, device=device).transpose(1, 2)
        for heads in (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
    ]
    if not job.rehearse:
        job.report(
            "FlashAttention is chosen", {}, ok=has_flash_kernel(*(states[0].transpose(0, 1) for states in inputs))
        )
    # cuDNN's attention would build a plan for each sequence's length, which takes longer than all the rest.
    torch.backends.cuda.enable_cudnn_sdp(False)
    compare(job, f"{name}, {len(tree.tokens)} tokens", ours, plain, inputs)


def logprobs(job: Job) -> None:
    """Check the compiled reduction over blocks of the vocabulary against one softmax over all of it."""
    if job.rehearse:
        job.not_exercised("Inductor and its Triton kernels. Dynamo traced the same functions, which then ran eagerly")
        torch.compiler.set_stance(force_backend="aot_eager")
        vocabulary.BLOCK_LOGITS["cpu"] = 1
        vocabulary.FUSED_FROM["cpu"] = 1000
    config = model_config(job)
    torch.manual_seed(0)
    weight = torch.randn(config.vocab_size, config.hidden_size, device=job.device) * 2 * config.hidden_size**-0.5
    cases = [(24, 1.0, False), (17, 0.7, True)] if job.rehearse else [(4096, 1.0, False), (3001, 0.7, True)]
    for tokens, temperature, with_entropy in cases:
        hidden = torch.randn(tokens, config.hidden_size, device=job.device)
        targets = torch.randint(config.vocab_size, (tokens,), device=job.device)
        settings = vocabulary.Vocabulary(LogitTransform(), temperature, with_entropy, None, keeps_logits=True)
        name = f"{'log-probs and entropies' if with_entropy else 'log-probs'} of {tokens} tokens"
        ours, plain = partial(_our_logprobs, targets, settings), partial(_plain_logprobs, targets, settings)
        compare(job, name, ours, plain, [hidden.bfloat16(), weight.bfloat16()])
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    job.report("the reduction is compiled", {"graphs": graphs}, ok=graphs > 0)


def _our_logprobs(targets: Tensor, settings: vocabulary.Vocabulary, hidden: Tensor, weight: Tensor) -> list[Tensor]:
    chosen, entropy = vocabulary.VocabularyReduction.apply(hidden, weight, None, targets, settings)
    return [chosen, entropy] if settings.with_entropy else [chosen]


def _plain_logprobs(targets: Tensor, settings: vocabulary.Vocabulary, hidden: Tensor, weight: Tensor) -> list[Tensor]:
    every = (F.linear(hidden, weight).float() / settings.temperature).log_softmax(-1)
    chosen = every.gather(1, targets[:, None])[:, 0]
    return [chosen, -(every.exp() * every).sum(-1)] if settings.with_entropy else [chosen]


def fused(job: Job) -> None:
    """Check the fused norm and feed-forward block against transformers' own, as they are and compiled."""
    if job.rehearse:
        job.not_exercised("torch's fused norm, and Inductor. Dynamo traced the same functions, which then ran eagerly")
        torch.compiler.set_stance(force_backend="aot_eager")
    tokens = 4 if job.rehearse else 8192
    for compiled in (False, True):
        install = partial(use_fused_layers, compiled=compiled, with_attention=False)
        _check_modules(job, install, torch.bfloat16, tokens, ", compiled" if compiled else "")
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    job.report("the fused layers are compiled", {"graphs": graphs}, ok=graphs > 0)


def liger(job: Job) -> None:
    """Check Liger's norm and feed-forward block, as nemo_rl installs them, against transformers' own."""
    dtype, tokens = torch.bfloat16, 8192
    if job.rehearse:
        job.not_exercised("compiling Liger's kernels, and bf16. Triton's interpreter ran them in fp32")
        import tests.support.liger_on_cpu  # noqa: F401

        dtype, tokens = torch.float32, 4
    _check_modules(job, use_liger, dtype, tokens, "")


def _check_modules(job: Job, install: Callable[..., None], dtype: torch.dtype, tokens: int, remark: str) -> None:
    torch.manual_seed(0)
    config = model_config(job, num_hidden_layers=1, vocab_size=8)
    plain_model = AutoModelForCausalLM.from_config(config)
    our_model = copy.deepcopy(plain_model)
    install(our_model)

    hidden = torch.randn(1, tokens, config.hidden_size, dtype=dtype, device=job.device)
    for name in ("input_layernorm", "mlp"):
        modules = [model.get_submodule(f"model.layers.0.{name}") for model in (our_model, plain_model)]
        # With noise, since a norm's weights start as ones.
        weights = [(each + 0.02 * torch.randn_like(each)).detach().to(hidden) for each in modules[1].parameters()]
        ours, plain = (partial(_call_with_weights, module) for module in modules)
        compare(job, name + remark, ours, plain, [hidden, *weights])


def _call_with_weights(module: torch.nn.Module, hidden: Tensor, *weights: Tensor) -> list[Tensor]:
    by_name = dict(zip(dict(module.named_parameters()), weights, strict=True))
    return [torch.func.functional_call(module, by_name, (hidden,))]
