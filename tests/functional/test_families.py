"""Each listed family, packed and with shared prompts, against plain transformers."""

import math
import random

import pytest

from nemo_rl.batch import Sample
from nemo_rl.models.recipe import Recipe
from tests.support.engines import PROMPTS, assert_plain, engines, generate, publish
from tests.support.family_cases import CONFIGS
from tests.support.models import VOCAB, load_plain
from tests.support.policies import (
    FULL_LOSS,
    Site,
    assert_plain_gradients,
    layout_of,
    make_policy,
    make_samples,
    start_workers,
)

LAYOUTS = {
    "dp": {},
    "tp": {"tp": 2},
    "tpnosp": {"tp": 2, "sequence_parallel": False},
    "cp": {"cp": 2},
    "ring": {"cp": 2, "context_parallel_method": "ring"},
    "pp": {"pp": 2},
}


def branching_samples():
    """Sequences that span several chunks of a scan, branch at several depths, and end inside each other."""
    rng = random.Random(0)
    prompt, turn, long, short = ([rng.randrange(6, VOCAB) for _ in range(length)] for length in (45, 32, 37, 2))
    samples = []
    for response in (turn, turn + long, turn + short, long, short):
        trained = [False] * len(prompt) + [True] * len(response)
        means = {"advantages": 0, "old_logprobs": -math.log(VOCAB), "reference_logprobs": -math.log(VOCAB)}
        columns = {name: [rng.gauss(mean, 0.3) for _ in trained] for name, mean in means.items()}
        samples.append(Sample(prompt + response, trained, 7, 100 + len(samples), columns))
    return [*samples, *make_samples()]


@pytest.fixture(scope="module")
def one():
    with start_workers(1, "dtensor") as workers:
        yield workers


@pytest.fixture(scope="module")
def two():
    with start_workers(2, "dtensor") as workers:
        yield workers


@pytest.mark.parametrize("family", CONFIGS)
def test_one(one, family_model, tmp_path, family):
    folder = family_model(family)
    assert Recipe(folder).packs()
    policy = make_policy(Site(one, layout_of("dtensor")), folder, gradient_checkpointing=True)
    assert_plain_gradients(policy, tmp_path, load_plain(folder), branching_samples(), FULL_LOSS)


@pytest.mark.parametrize("family", CONFIGS)
def test_engine(family_model, family):
    folder = family_model(family)
    with engines("builtin", folder) as rig:
        model = publish(rig.generation, load_plain(folder))
        assert_plain(model, PROMPTS * 3, generate(rig.generation, PROMPTS * 3))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", [f for f in CONFIGS if f not in ("llama", "qwen2", "qwen3", "mistral")])
def test_two(two, family_model, tmp_path, family, layout):
    folder = family_model(family)
    policy = make_policy(Site(two, layout_of("dtensor", **LAYOUTS[layout])), folder)
    assert_plain_gradients(policy, tmp_path, load_plain(folder), branching_samples(), FULL_LOSS)
