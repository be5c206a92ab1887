"""Images and videos in the trainer, against plain transformers."""

import random

import pytest
import torch

from nemo_rl.batch import Batch, Sample
from nemo_rl.models.policy.planner import Budget
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.vision import Vision
from tests.support.engines import engines, generate, publish
from tests.support.policies import PLAIN_LOSS, TEMPERATURE, Site, layout_of, make_policy, saved, start_workers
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
SITES = [(1, "cpu"), (2, "cpu"), pytest.param((1, "cuda"), marks=pytest.mark.gpu)]


@pytest.fixture(scope="module", params=SITES, ids=lambda site: "{} x {}".format(*site))
def site(request):
    count, device = request.param
    with start_workers(count, "dtensor", device) as workers:
        yield Site(workers, layout_of("dtensor"))


def batch_and_plain_result(folder, prompts, size=3, dtype=torch.float32, **settings):
    """Groups of random responses, with the gradient of their loss left in the plain model."""
    plain, template, rng = load_plain_vlm(folder), template_of(folder, **settings), random.Random(0)
    plain[0].to(dtype)
    samples, logprobs, terms = [], [], []
    for group, messages in enumerate(prompts):
        for response in (rng.choices(range(256), k=rng.randint(1, 6)) for _ in range(size)):
            prompt, advantage = our_tokens(template, messages), rng.gauss(0, 1)
            logprobs.append(own := plain_vlm_logprobs(plain, messages, response, TEMPERATURE, **settings))
            terms.append(-advantage * (own - own.detach()).exp())
            columns = {
                "advantages": [advantage] * len(prompt + response),
                "old_logprobs": [0.0] * len(prompt) + own.tolist(),
            }
            trained = [False] * len(prompt) + [True] * len(response)
            samples.append(Sample(prompt + response, trained, group, len(samples), columns))
    torch.cat(terms).mean().backward()
    return Batch.from_samples(samples), torch.cat(logprobs).detach(), plain[0]


def gradients_of(model):
    return {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in model.named_parameters()}


def assert_plain_result(policy, tmp_path, batch, logprobs, model, in_fp64=None):
    """With the model `in_fp64`, a gradient that transformers itself rounds by over 5e-7 may be off by twice as much."""
    actual = policy.forward(batch, "logprobs")["logprobs"][batch["trained"]]
    torch.testing.assert_close(actual, logprobs, rtol=1e-4, atol=1e-6)
    policy.train(batch, PLAIN_LOSS, 0.0)
    ours, theirs = saved(policy, tmp_path, model, "optimizer", "exp_avg."), gradients_of(model)
    for name, exact in gradients_of(in_fp64 or model).items():
        their_rounding = float((theirs[name] - exact).abs().max())
        torch.testing.assert_close(ours[name], exact.float(), rtol=1e-4, atol=max(1e-6, 2 * their_rounding), msg=name)


@pytest.mark.parametrize(("budget", "recomputes"), [(Budget(5000), False), (Budget(2, "samples"), True)], ids=str)
@pytest.mark.parametrize("family", [*FAMILIES, "qwen2_vl", *NEWER_FAMILIES])
def test_log_probs_and_gradients_are_those_of_transformers(site, tiny_vlm, tmp_path, family, budget, recomputes):
    batch, logprobs, model = batch_and_plain_result(tiny_vlm(family), chats(family))
    assert all(weight.grad.any() for name, weight in model.named_parameters() if "patch_embed" in name)
    policy = make_policy(site, Recipe(tiny_vlm(family), form="images"), budget, gradient_checkpointing=recomputes)
    assert_plain_result(policy, tmp_path, batch, logprobs, model)


@pytest.mark.parametrize("chosen", [(0, 4), (4,), (0,)], ids=["one of two", "no image", "one sample"])
@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_vl", "gemma4"])
def test_a_rank_without_an_image(site, tiny_vlm, tmp_path, family, chosen):
    prompts = [chats(family)[index] for index in chosen]
    result = batch_and_plain_result(tiny_vlm(family), prompts, size=1)
    # A mean over so few tokens has gradients above 1, which fp32 cannot give to 1e-6.
    *_, in_fp64 = batch_and_plain_result(tiny_vlm(family), prompts, size=1, dtype=torch.float64)
    policy = make_policy(site, Recipe(tiny_vlm(family), form="images"), Budget(1, "samples"))
    assert_plain_result(policy, tmp_path, *result, in_fp64)


def test_each_crop_of_pan_and_scan_sees_only_itself_ahead(site, tiny_vlm, tmp_path):
    folder, prompts = tiny_vlm("gemma3"), chats("gemma3")[:3]
    settings = dict(do_pan_and_scan=True, pan_and_scan_min_crop_size=4)
    result = batch_and_plain_result(folder, prompts, **settings)
    patches = [token for token in our_tokens(template_of(folder, **settings), prompts[0]) if token < 0]
    assert len(patches) == 3 * 16
    policy = make_policy(site, Recipe(folder, processor_kwargs=settings, form="images"))
    assert_plain_result(policy, tmp_path, *result)


def test_a_group_s_image_is_encoded_once(tiny_vlm, monkeypatch):
    folder, encoded, encode = tiny_vlm("idefics3"), [], Vision._encode
    monkeypatch.setattr(Vision, "_encode", lambda self, media: encoded.append(media) or encode(self, media))
    batch, _, model = batch_and_plain_result(folder, chats("idefics3")[:2], size=4)
    with start_workers(1, "dtensor") as workers:
        make_policy(Site(workers, layout_of("dtensor")), folder).train(batch, PLAIN_LOSS, 0.0)
    with engines("builtin", folder) as rig:
        publish(rig.generation, model)
        generate(rig.generation, [our_tokens(template_of(folder), chats("idefics3")[0])] * 4)
    assert len(encoded) == 2 + 1
