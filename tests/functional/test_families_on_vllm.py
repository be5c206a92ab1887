"""Each listed family, in its published form, on the real vLLM against plain transformers."""

import pytest

from tests.support import family_checks
from tests.support.family_cases import CONFIGS
from tests.support.forked_vllm import forking

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


@pytest.fixture(scope="module")
def in_a_fork():
    with forking() as call:
        yield call


@pytest.mark.parametrize("family", CONFIGS)
def test_samples_follow_each_update(in_a_fork, family_model, family):
    in_a_fork(family_checks.check_on_vllm, family_model(family))
