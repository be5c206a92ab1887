"""Images and videos in the engines, against plain transformers."""

from dataclasses import replace

import pytest
import torch

from nemo_rl.cpu_kernels import vllm_settings
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.models.recipe import Recipe
from tests.support.engines import CPU, GPU, engines, generate, publish
from tests.support.vision import (
    FAMILIES,
    NEWER_FAMILIES,
    chats,
    load_plain_vlm,
    our_tokens,
    plain_vlm_logprobs,
    template_of,
)

pytestmark = pytest.mark.vision
ENGINES = [
    *(("builtin", family, CPU) for family in (*FAMILIES, *NEWER_FAMILIES)),
    pytest.param("vllm", "qwen2_5_vl", CPU, marks=pytest.mark.vllm),
    *(
        pytest.param("vllm", family, CPU, marks=[pytest.mark.vllm, pytest.mark.slow])
        for family in ("idefics3", "qwen3_vl", "gemma3", "mistral3")
    ),
    *(
        pytest.param(backend, family, GPU, marks=pytest.mark.gpu)
        for backend in ("builtin", "vllm")
        for family in FAMILIES
    ),
]


@pytest.mark.parametrize(("backend", "family", "device"), ENGINES, ids=str)
def test_an_engine_samples_from_the_weights_that_it_was_last_given(tiny_vlm, backend, family, device):
    own = {"image_mean": [0.1, 0.2, 0.9]}  # which changes no token
    plain, template = load_plain_vlm(folder := tiny_vlm(family), **own), template_of(folder)
    prompts = [messages for messages in chats(family) for _ in range(2)]
    # Plain transformers cannot go on behind a patch's token that the random model has written.
    sampling = Sampling(4, temperature=0.7, stop_tokens=frozenset(template.tokenizer.added_tokens_decoder))
    torch.manual_seed(0)
    tokens, kwargs = [our_tokens(template, messages) for messages in prompts], vllm_settings.OPTIONS["engine_kwargs"]
    options = {"engine_kwargs": kwargs | {"skip_mm_profiling": True}} if (backend, device) == ("vllm", CPU) else {}
    recipe = Recipe(folder, processor_kwargs=own, form="images")
    with engines(backend, folder, device=device, max_seq_len=512, recipe=recipe, **options) as rig:
        for version in range(2):
            publish(rig.generation, plain[0], version)
            for messages, completion in zip(prompts, generate(rig.generation, tokens, sampling), strict=True):
                expected = plain_vlm_logprobs(plain, messages, completion.tokens, 0.7).detach()
                torch.testing.assert_close(torch.tensor(completion.logprobs), expected, rtol=0, atol=1e-4)
            for name, weight in plain[0].named_parameters():  # so that features that are kept would show
                weight.data += 0.05 * torch.randn_like(weight) * ("vis" in name)
        assert generate(rig.generation, tokens[:1], replace(sampling, repetition_penalty=2.0))[0].tokens
