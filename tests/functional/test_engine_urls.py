"""Servers that are already running. The contract suite has their sampling options."""

import http.server
import json
import threading
import time
import traceback
from dataclasses import replace

import pytest
import torch
import transformers

from nemo_rl import RunError, UserError, train
from nemo_rl.config.generation import GenerationConfig
from nemo_rl.models.generation import remote
from nemo_rl.models.generation.interface import EngineSpec, Request, Sampling
from nemo_rl.models.generation.sglang.server import free_port
from nemo_rl.models.recipe import Recipe
from tests.support.direct import finish, give
from tests.support.engines import PROMPTS, SAMPLING, assert_plain
from tests.support.models import EOS, load_plain, save_tiny_model
from tests.support.runs import read_rows
from tests.support.servers import KEYS, running

BACKENDS = [
    pytest.param("sglang", marks=[pytest.mark.sglang, pytest.mark.slow]),
    pytest.param("vllm", marks=pytest.mark.vllm),
]
THEIR_END_TOKENS = [EOS, *range(30, 50)]


def spec_of(backend, folder, url, max_seq_len=128, **options):
    options = GenerationConfig(backend=backend, urls=[url], **options)
    return EngineSpec(backend, Recipe(folder), "fp32", max_seq_len, options)


def connect(backend, folder, url, **options):
    return remote.connect(spec_of(backend, folder, url, **options), url)


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The server's model, whose own generation config would change every sample if it leaked in."""
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), distinct=True)
    leaky = dict(do_sample=True, top_k=2, repetition_penalty=1.9, temperature=0.1, eos_token_id=THEIR_END_TOKENS)
    transformers.GenerationConfig(**leaky).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=BACKENDS)
def server(request, folder):
    with running(request.param, folder) as url:
        yield request.param, folder, url


def test_it_samples_from_each_set_of_weights_by_our_settings_alone(server, tiny_model):
    engine = connect(*server)
    for version in (1, 2):
        model = give(engine, load_plain(tiny_model(seed=version)), version)
        samples = finish(engine, PROMPTS * 2, SAMPLING)
        assert_plain(model, PROMPTS * 2, samples)
        assert any(set(sample.tokens[:-1]) & set(THEIR_END_TOKENS) for sample in samples)
        for tokens, *_ in samples:
            assert not SAMPLING.stop_tokens & set(tokens[:-1])
            assert tokens[-1] in SAMPLING.stop_tokens or len(tokens) == SAMPLING.max_new_tokens


def test_the_server_s_end_tokens_change_no_sample(server):
    engine = connect(*server, presence_penalty=1.5, top_k=40)
    give(engine, load_plain(server[1]))
    endless = Sampling(12, presence_penalty=1.5, top_k=40)
    (whole,) = finish(engine, PROMPTS[2:3], endless)
    assert set(whole.tokens[:-1]) & set(THEIR_END_TOKENS)
    unused = frozenset({min(set(range(64)) - set(whole.tokens))})
    (sample,) = finish(engine, PROMPTS[2:3], replace(endless, stop_tokens=unused))
    assert sample.tokens == whole.tokens
    assert sample.logprobs == pytest.approx(whole.logprobs, abs=1e-4)


def test_a_greedy_neighbour_changes_no_sample(server):
    engine = connect(*server)
    give(engine, load_plain(server[1]))
    alone = finish(engine, PROMPTS, Sampling(8))
    engine.add(Request(-1, tuple(PROMPTS[2]), Sampling(40, temperature=0), 0))
    assert [sample.tokens for sample in finish(engine, PROMPTS, Sampling(8))] == [sample.tokens for sample in alone]
    engine.abort({-1})


def test_a_sample_can_fill_the_whole_length(server):
    engine = connect(*server)
    model, prompts = give(engine, load_plain(server[1])), [[7, 8, 9] * 42 + [5]]
    assert_plain(model, prompts, finish(engine, prompts, Sampling(1)), temperature=1.0)


def test_the_next_run_takes_over_from_one_that_was_cut_short(server, tiny_model):
    first = connect(*server)
    first.add(Request(0, tuple(PROMPTS[1]), Sampling(120), 0))
    while not first.step():
        pass
    first.abort({0})
    first.begin_load()
    first.load({"model.norm.weight": torch.zeros(64)})
    assert first.step() == {}
    second = connect(*server)
    model = give(second, load_plain(tiny_model(seed=3)))
    assert_plain(model, PROMPTS, finish(second, PROMPTS, SAMPLING))


def test_a_refused_request_is_an_error_and_the_next_is_served(server):
    engine = connect(*server)
    model = give(engine, load_plain(server[1]))
    with pytest.raises(RunError, match=r"at http://127\.0\.0\.1.*200"):
        finish(engine, [[7] * 200], SAMPLING)
    assert_plain(model, PROMPTS, finish(engine, PROMPTS, SAMPLING))


def test_a_server_that_does_not_fit_is_refused(server, tiny_model):
    backend, folder, url = server
    with pytest.raises(UserError, match=r"generation\.urls: .* room for samples of 128 .* policy\.max_seq_len \(129\)"):
        connect(*server, max_seq_len=129)
    if backend == "sglang":  # vLLM does not say what it runs
        with pytest.raises(UserError, match=r"generation\.urls: .* runs a llama model, and the policy is a qwen2"):
            connect(backend, tiny_model("qwen2"), url)
    with pytest.raises(UserError, match=r"generation\.urls"):
        connect({"sglang": "vllm", "vllm": "sglang"}[backend], folder, url)


def test_a_wrong_key_is_named_and_not_shown(server, monkeypatch):
    for name in (name for name in KEYS if name.startswith(server[0].upper())):
        with monkeypatch.context() as patch, pytest.raises(UserError, match=rf"(?s)401.*{name}") as caught:
            patch.setenv(name, "wrong-s3cret")
            connect(*server)
        assert "s3cret" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.slow
def test_grpo_trains_on_it(server, toy, tmp_path):
    backend, _, url = server
    train(toy(f"generation.backend={backend}", f"generation.urls=[{url}]", "grpo.learning_rate=1e-2"))
    errors = [row["train/logprob_error"] for row in read_rows(tmp_path / "run/metrics.jsonl") if row["step"]]
    assert len(errors) == 2 and max(errors) < 1e-4
    assert not any(b"s3cret" in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "flag"),
    [
        pytest.param("sglang", "--enable-custom-logit-processor for generation.top_p", marks=pytest.mark.sglang),
        pytest.param("vllm", "--logprobs-mode processed_logprobs", marks=pytest.mark.vllm),
    ],
)
def test_a_missing_flag_is_named(folder, backend, flag):
    with running(backend, folder, flags=[]) as url, pytest.raises(UserError, match=f"needs {flag}"):
        connect(backend, folder, url, top_p=0.9)


@pytest.mark.parametrize("backend", ["sglang", "vllm"])
def test_an_address_without_a_server_fails_at_once(folder, backend):
    start = time.monotonic()
    with pytest.raises(UserError, match=r"generation\.urls: .* did not answer"):
        connect(backend, folder, f"http://127.0.0.1:{free_port('127.0.0.1')}")
    assert time.monotonic() - start < 20


@pytest.mark.parametrize("status", [200, 307, 500])
def test_another_kind_of_server_gets_no_further_and_cannot_echo_the_key(folder, status):
    asked = []

    class Echo(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(dict(self.headers)).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Echo) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        with pytest.raises(UserError, match=r"generation\.urls") as caught:
            connect("sglang", folder, f"http://127.0.0.1:{other.server_port}")
        other.shutdown()
    assert asked and "/elsewhere" not in asked
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("localhost:8000", {}, "entry 1 must look like"),
        ("http://localhost:port", {}, "entry 1 must look like"),
        ("http://s3cret@localhost", {}, "Keys are read from VLLM_API_KEY"),
        ("http://localhost?s3cret", {}, "Keys are read from VLLM_API_KEY"),
        ("http://localhost/v1/", {}, "without /v1"),
        ("http://localhost", {"vllm_cfg": {"enforce_eager": True}}, r"vllm_cfg\.enforce_eager: .* running already"),
        ("http://localhost", {"temperature": 0.001}, r"generation\.temperature: a vLLM server"),
        ("http://localhost", {"min_new_tokens": 2, "ignore_eos": True}, r"min_new_tokens: .*generation\.ignore_eos"),
    ],
)
def test_what_cannot_work_is_refused_before_any_call(folder, url, options, message):
    with pytest.raises(UserError, match=message) as caught:
        remote.check(spec_of("vllm", folder, url, **options))
    assert "s3cret" not in str(caught.value)
