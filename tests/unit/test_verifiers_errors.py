"""Which errors of a verifiers rubric are a service's, and so never a reward of 0."""

from importlib import import_module
from urllib.error import HTTPError

import aiohttp
import httpx
import openai
import pytest
import requests

from tests.support.manual import ROOT


@pytest.fixture
def is_of_a_service(monkeypatch):
    """The worker's modules import each other as they do in verifiers' Python."""
    for harness in ("harness", "verifiers"):
        monkeypatch.syspath_prepend(ROOT / "nemo_rl/environments" / harness / "worker")
    return import_module("nrl_common").is_of_a_service


@pytest.mark.parametrize(
    "error",
    [
        requests.ConnectionError(),
        requests.HTTPError(),
        HTTPError("", 503, "", None, None),
        aiohttp.ServerDisconnectedError(),
        httpx.ReadTimeout(""),
        openai.APIConnectionError(request=httpx.Request("GET", "/")),
        ConnectionResetError(),
        TimeoutError(),
    ],
    ids=lambda error: f"{type(error).__module__}.{type(error).__name__}",
)
def test_the_errors_of_the_usual_clients_are_a_service_s(is_of_a_service, error):
    wrapped = RuntimeError("the judge has failed")
    wrapped.__cause__ = error
    assert is_of_a_service(error) and is_of_a_service(wrapped)


@pytest.mark.parametrize("error", [ValueError(), KeyError(), FileNotFoundError()], ids=repr)
def test_an_error_that_a_reply_can_cause_is_not(is_of_a_service, error):
    assert not is_of_a_service(error)
