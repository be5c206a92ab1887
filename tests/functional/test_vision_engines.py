"""Images and videos in the engines, against plain transformers."""

from dataclasses import replace

import pytest
import torch

from nemo_rl import UserError
from nemo_rl.config.generation import GenerationConfig
from nemo_rl.cpu_kernels import vllm_settings
from nemo_rl.models.generation.builtin import prefill
from nemo_rl.models.generation.interface import EngineSpec, Sampling
from nemo_rl.models.generation.vllm import settings
from nemo_rl.models.modalities import check_engine
from nemo_rl.models.recipe import Recipe
from tests.support.engines import CPU, GPU, engines, generate, publish
from tests.support.vision import (
    FAMILIES,
    NEWER_FAMILIES,
    chat,
    chats,
    load_plain_vlm,
    our_tokens,
    picture,
    plain_vlm_logprobs,
    template_of,
)

pytestmark = pytest.mark.vision
ENGINES = [
    *(("builtin", family, CPU) for family in (*FAMILIES, *NEWER_FAMILIES)),
    pytest.param("vllm", "qwen2_5_vl", CPU, marks=pytest.mark.vllm),
    *(
        pytest.param("vllm", family, CPU, marks=[pytest.mark.vllm, pytest.mark.slow])
        for family in ("idefics3", "qwen3_vl", "qwen3_5", "mistral3", "gemma3", "gemma4")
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
    if (backend, family) == ("vllm", "gemma4"):
        own = {"rescale_factor": 0.003}  # vLLM does not normalise this family's videos
    plain, template = load_plain_vlm(folder := tiny_vlm(family), **own), template_of(folder)
    prompts = [messages for messages in chats(family) for _ in range(2)]
    # Plain transformers cannot go on behind a patch's token that the random model has written.
    vocab_size = plain[0].config.get_text_config().vocab_size
    special = frozenset(token for token in template.tokenizer.added_tokens_decoder if token < vocab_size)
    sampling = Sampling(4, temperature=0.7, stop_tokens=special)
    torch.manual_seed(0)
    tokens, kwargs = [our_tokens(template, messages) for messages in prompts], vllm_settings.OPTIONS["engine_kwargs"]
    options = {"engine_kwargs": kwargs | {"skip_mm_profiling": True}} if (backend, device) == ("vllm", CPU) else {}
    recipe = Recipe(folder, processor_kwargs=own, form="images")
    if (backend, family) == ("vllm", "gemma4"):  # as published, which vLLM takes for granted
        recipe = replace(recipe, overrides={"pad_token_id": 0})
        plain[0].config.text_config.pad_token_id = 0
    with engines(backend, folder, device=device, max_seq_len=512, recipe=recipe, **options) as rig:
        for version in range(2):
            publish(rig.generation, plain[0], version)
            for messages, completion in zip(prompts, generate(rig.generation, tokens, sampling), strict=True):
                expected = plain_vlm_logprobs(plain, messages, completion.tokens, 0.7).detach()
                torch.testing.assert_close(torch.tensor(completion.logprobs), expected, rtol=0, atol=1e-4)
            for name, weight in plain[0].named_parameters():  # so that features that are kept would show
                weight.data += 0.05 * torch.randn_like(weight) * ("vis" in name)
        assert generate(rig.generation, tokens[:1], replace(sampling, repetition_penalty=2.0))[0].tokens


def test_vllms_cpu_build_is_refused_where_patches_see_each_other(tiny_vlm, monkeypatch):
    monkeypatch.setattr(settings, "installed_version", lambda: "0.35.0+cpu")
    on_text = EngineSpec("vllm", Recipe(tiny_vlm("gemma3")), "fp32", 128, GenerationConfig(backend="vllm"))
    with_images = replace(on_text, recipe=replace(on_text.recipe, form="images"))
    settings.check(on_text, CPU)
    settings.check(with_images, GPU)
    with pytest.raises(UserError, match=r"generation\.backend: .*only causal attention"):
        settings.check(with_images, CPU)


def test_vllm_is_refused_if_it_would_give_patches_another_tokens_embeddings(tiny_vlm):
    recipe = Recipe(tiny_vlm("gemma4"), form="images")
    processor = recipe.processor()
    check_engine("vllm", GenerationConfig(), replace(recipe, overrides={"pad_token_id": 0}).config(), processor)
    with pytest.raises(UserError, match="per-layer embeddings of the pad token"):
        check_engine("vllm", GenerationConfig(), recipe.config(), processor)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "idefics3", "qwen3_5"])
@pytest.mark.slow_except("qwen2_5_vl")
def test_the_prefix_cache_continues_behind_images_and_videos(tiny_vlm, family, monkeypatch):
    monkeypatch.setattr(prefill, "_LEAST_FOR_A_STATE", 1)
    plain, template = load_plain_vlm(folder := tiny_vlm(family)), template_of(folder)
    first, second, video = picture(0), picture(1, 16, 32), [picture(seed, 16, 24) for seed in range(2, 8)]
    parts = [(first, "a?"), (first, "b?"), (first, "b", second), (first, "b", first), (first, "b", second, "c")]
    if family.startswith("qwen"):
        parts += [(first, video, "a"), (first, video, "b"), (first, video[:4], "b")]
    vocab_size = plain[0].config.get_text_config().vocab_size
    special = frozenset(token for token in template.tokenizer.added_tokens_decoder if token < vocab_size)
    sampling = Sampling(3, temperature=0.7, stop_tokens=special)
    with engines("builtin", folder, max_seq_len=512, recipe=Recipe(folder, form="images")) as rig:
        publish(rig.generation, plain[0])
        for messages in (chat(*own) for own in parts):
            prompt, written = our_tokens(template, messages), []
            for _ in range(2):  # the second request continues the first response
                (completion,) = generate(rig.generation, [prompt + written], sampling)
                expected = plain_vlm_logprobs(plain, messages, [*written, *completion.tokens], 0.7)[len(written) :]
                torch.testing.assert_close(torch.tensor(completion.logprobs), expected.detach(), rtol=0, atol=1e-4)
                written = [token for token in completion.tokens if token not in special]
