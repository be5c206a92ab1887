"""What is particular to one engine."""

import json
import os
import subprocess
import sys

import pytest
import torch

from nemo_rl import train
from nemo_rl.cpu_kernels import vllm_settings
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.models.generation.vllm import settings
from tests.support.engines import PROMPTS, assert_plain, engines, generate, publish
from tests.support.models import FAMILIES, load_plain, plain_logprobs


@pytest.mark.parametrize("family", FAMILIES)
def test_the_builtin_engine_runs_every_family(tiny_model, family):
    with engines("builtin", tiny_model(family)) as (generation, _):
        model = publish(generation, load_plain(tiny_model(family)))
        assert_plain(model, PROMPTS * 3, generate(generation, PROMPTS * 3))


def test_the_builtin_engine_bears_attention_scores_that_overflow_half_precision(tiny_model):
    model = load_plain(tiny_model("qwen2"))
    for layer in model.model.layers:
        layer.self_attn.q_proj.bias.data.fill_(300)
        layer.self_attn.k_proj.bias.data.fill_(300)
    with engines("builtin", tiny_model("qwen2"), precision="fp16") as (generation, _):
        publish(generation, model)
        (completion,) = generate(generation, PROMPTS[2:3], Sampling(6))
    expected = plain_logprobs(model, PROMPTS[2], completion.tokens)
    torch.testing.assert_close(torch.tensor(completion.logprobs), expected, rtol=0, atol=0.01)


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("family", "workers", "options"),
    [
        pytest.param(
            "qwen3_moe",
            4,
            {"tensor_parallel_size": 2, "expert_parallel_size": 2, "pipeline_parallel_size": 2},
            marks=pytest.mark.slow,
        ),
        pytest.param("qwen3_moe", 2, {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param("qwen2", 2, {"tensor_parallel_size": 2}, marks=pytest.mark.slow),  # which is not tied
        pytest.param("llama", 1, {"load_format": "auto", "enable_prefix_caching": False}, marks=pytest.mark.slow),
        pytest.param(
            "llama", 1, {"max_num_batched_tokens": 16, "enable_chunked_prefill": True}, marks=pytest.mark.slow
        ),
        *(
            pytest.param(family, 1, {}, marks=pytest.mark.slow)
            for family in ["qwen2", "qwen3", "gpt2", "gemma3_text", "qwen3_moe"]
        ),
    ],
    ids=str,
)
def test_vllm_in_other_layouts_and_families(tiny_model, family, workers, options):
    with engines("vllm", tiny_model(family), workers, **options) as (generation, _):
        for seed in (1, 2):
            model = publish(generation, load_plain(tiny_model(family, seed=seed)), seed)
            assert_plain(model, PROMPTS, generate(generation, PROMPTS))


@pytest.mark.slow
@pytest.mark.vllm
def test_vllm_loads_an_export(toy):
    folder = train(toy("checkpoint.export_final=true")).model
    options = vllm_settings.OPTIONS["engine_kwargs"] | {"enforce_eager": True, "dtype": "float32"}
    script = (
        f"import vllm; llm = vllm.LLM({str(folder)!r}, gpu_memory_utilization=0.05, **{options!r});"
        "greedy = vllm.SamplingParams(temperature=0, max_tokens=5, ignore_eos=True);"
        f"print('tokens', list(llm.generate({{'prompt_token_ids': {PROMPTS[1]}}}, greedy)[0].outputs[0].token_ids))"
    )
    env = os.environ | vllm_settings.ENVIRONMENT | settings.ENVIRONMENT | {"VLLM_HOST_IP": "127.0.0.1"}
    printed = subprocess.run([sys.executable, "-c", script], env=env, check=True, stdout=subprocess.PIPE, text=True)
    tokens = json.loads(next(line[7:] for line in printed.stdout.splitlines() if line.startswith("tokens ")))
    logits = load_plain(folder)(torch.tensor([PROMPTS[1] + tokens])).logits[0, len(PROMPTS[1]) - 1 : -1]
    assert tokens == logits.argmax(-1).tolist()
