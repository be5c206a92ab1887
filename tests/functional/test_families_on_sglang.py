"""The listed families that SGLang can run on a CPU, in their published form, against plain transformers."""

import pytest

from nemo_rl.models.recipe import Recipe
from tests.support.engines import engines
from tests.support.family_cases import ON_SGLANG
from tests.support.family_checks import assert_follows_an_update, plain_policy

pytestmark = [pytest.mark.sglang, pytest.mark.slow]


@pytest.mark.parametrize("family", [family for family, shown in ON_SGLANG.items() if shown])
def test_samples_follow_each_update(family_model, family):
    folder = family_model(family)
    model = plain_policy(Recipe(folder))
    with engines("sglang", folder) as rig:
        for version in (1, 2):
            assert_follows_an_update(rig.generation, model, version)
