"""Each listed family, packed and with shared prompts, against plain transformers."""

import functools
import math
import random
import runpy
from contextlib import ExitStack
from pathlib import Path

import peft
import pytest
import torch

from nemo_rl.batch import Batch, Sample
from nemo_rl.config.policy import LoraConfig
from nemo_rl.models.families import FAMILIES
from nemo_rl.models.policy.probe import probe
from nemo_rl.models.recipe import Recipe
from tests.support.engines import PROMPTS, SAMPLING, assert_plain, engines, generate, publish
from tests.support.family_cases import CONFIGS, family_config
from tests.support.family_layouts import LAYOUTS, accepted_layouts
from tests.support.models import VOCAB, load_plain
from tests.support.policies import (
    FULL_LOSS,
    TEMPERATURE,
    Site,
    assert_plain_gradients,
    exported,
    make_policy,
    make_samples,
    plain_name,
    saved,
    start_workers,
)

DOCS = Path(__file__).parents[2] / "docs"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# One family for each kind of layer. On two workers the others are marked slow.
EACH_KIND = {"qwen3_5_moe", "nemotron_h", "lfm2", "gpt_oss", "gemma2", "gemma4", "llama4", "deepseek_v3"}


def branching_samples():
    """Sequences that span several chunks of a scan, branch at several depths, and end inside each other."""
    rng = random.Random(0)
    prompt, turn, long, short = ([rng.randrange(6, VOCAB) for _ in range(length)] for length in (45, 32, 37, 2))
    means = {"advantages": 0, "old_logprobs": -math.log(VOCAB), "reference_logprobs": -math.log(VOCAB)}
    samples = []
    for response in (turn, turn + long, turn + short, long, short):
        trained = [False] * len(prompt) + [True] * len(response)
        columns = {name: [rng.gauss(mean, 0.3) for _ in trained] for name, mean in means.items()}
        samples.append(Sample(prompt + response, trained, 7, 100 + len(samples), columns))
    return [*samples, *make_samples()]


def test_every_family_has_a_case_and_the_docs_show_them():
    assert {family.model_types[0] for family in FAMILIES if not family.images_by_default} == set(CONFIGS)
    page = runpy.run_path(DOCS / "family_table.py")["families_page"]()
    assert page == (DOCS / "families.md").read_text(encoding="utf-8"), "run: python docs/family_table.py"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", CONFIGS)
def test_one_worker_has_transformers_gradients_and_the_engine_follows_an_update(family_model, tmp_path, family, device):
    folder = family_model(family)
    model, samples = load_plain(folder), branching_samples()
    probe(Recipe(folder))
    assert Recipe(folder).packs()
    with start_workers(1, "dtensor", device) as workers:
        policy = make_policy(Site(workers, LAYOUTS["fsdp"]), folder, gradient_checkpointing=True)
        assert_plain_gradients(policy, tmp_path, model, samples, FULL_LOSS)
        policy.train(Batch.from_samples(samples), FULL_LOSS, 1e-3)
        model.load_state_dict(exported(policy), strict=False)

        prompts = PROMPTS * 3  # more than run at a time, so that some join a prompt that is already there
        with engines("builtin", folder, device=torch.device(device, 0 if device == "cuda" else None)) as rig:
            publish(rig.generation, model)
            completions = generate(rig.generation, prompts)
        assert_plain(model, prompts, completions)
        sampled = Batch.from_samples(
            [
                Sample([*prompt, *each.tokens], [False] * len(prompt) + [True] * len(each.tokens), index, index)
                for index, (prompt, each) in enumerate(zip(prompts, completions, strict=True))
            ]
        )
        assert SAMPLING.temperature == TEMPERATURE
        of_trainer = policy.forward(sampled, "logprobs")["logprobs"][sampled["trained"]]
    of_engine = torch.tensor([logprob for each in completions for logprob in each.logprobs])
    torch.testing.assert_close(of_engine, of_trainer, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h", "lfm2", "gpt_oss", "gemma2", "llama4"])
def test_bf16_is_as_close_to_fp32_as_in_transformers(family_model, family):
    folder = family_model(family)
    samples = branching_samples()[:5]
    batch = Batch.from_samples(samples)

    @torch.no_grad()
    def plain(model):
        logits = [model(torch.tensor([s.tokens])).logits[0, :-1][s.trained[1:]].float() for s in samples]
        return (
            (torch.cat(logits) / TEMPERATURE).log_softmax(-1).gather(1, batch["tokens"][batch["trained"], None])[:, 0]
        )

    exact = plain(load_plain(folder))
    theirs = plain(load_plain(folder).bfloat16())
    with start_workers(1, "dtensor") as workers:
        policy = make_policy(Site(workers, LAYOUTS["fsdp"]), folder, precision="bf16")
        ours = policy.forward(batch, "logprobs")["logprobs"][batch["trained"]]
        assert 0 < policy.train(batch, FULL_LOSS, 0.0)["grad_norm"] < math.inf
    # The median, because either may send a token to another expert.
    assert 0 < (ours - exact).abs().median() < 1.5 * (theirs - exact).abs().median()


def test_a_time_step_limit_that_stands_for_infinity(tmp_path):
    config = family_config("nemotron_h")
    config.time_step_limit = (0.0, 1e308)
    config.save_pretrained(tmp_path)
    probe(Recipe(str(tmp_path)))
    assert Recipe(str(tmp_path)).config().time_step_limit[1] == math.inf


@pytest.fixture(scope="module")
def two_workers():
    """A function from a backend to its two workers. Starting them takes longer than many cases, so they stay."""
    with ExitStack() as stack:

        @functools.lru_cache(maxsize=1)
        def workers(backend):
            stack.close()
            return stack.enter_context(start_workers(2, backend))

        yield workers


def cases_on_two_workers():
    for name in LAYOUTS:
        for family in CONFIGS:
            is_quick = family in EACH_KIND and name in ("tensor", "context", "ring")
            marks = [pytest.mark.slow] * (not is_quick) + [pytest.mark.megatron] * (name == "megatron")
            yield pytest.param(name, family, id=f"{family} {name}", marks=marks)


@pytest.mark.parametrize(("layout", "family"), list(cases_on_two_workers()))
def test_two_workers_have_transformers_gradients(two_workers, family_model, tmp_path, layout, family):
    if layout not in accepted_layouts(family):
        pytest.skip("a launch refuses it, and the docs say so")
    folder = family_model(family)
    policy = make_policy(Site(two_workers(LAYOUTS[layout].backend), LAYOUTS[layout]), folder)
    assert_plain_gradients(policy, tmp_path, load_plain(folder), branching_samples(), FULL_LOSS)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next", "lfm2", "deepseek_v3", "gemma3"])
def test_an_adapter_is_split_with_its_layers(two_workers, family_model, tmp_path, family):
    folder, samples = family_model(family), branching_samples()
    recipe = Recipe(folder, lora=LoraConfig(rank=4, alpha=8), lora_reaches_experts=False)
    policy = make_policy(Site(two_workers("dtensor"), LAYOUTS["tensor"]), recipe)
    policy.train(Batch.from_samples(samples), FULL_LOSS, 1e-2)  # after which neither factor is 0

    model = load_plain(folder)
    targets = [name for name, layer in model.model.named_modules(prefix="model") if type(layer) is torch.nn.Linear]
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, target_parameters=[]))
    factors = saved(policy, tmp_path / "first", model, "weights")
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.data = factors[plain_name(name)]
    assert_plain_gradients(policy, tmp_path / "second", model, samples, FULL_LOSS)
