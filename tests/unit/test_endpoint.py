"""The OpenAI-compatible endpoint, through the official client."""

import base64
import http.client
import json
import socket
from functools import partial
from urllib.parse import urlsplit

import openai
import pytest
import torch

from nemo_rl import UserError, load_config, train
from nemo_rl.rollouts.endpoint import server
from tests.support.engines import TOKENIZER, engines, publish
from tests.support.models import VOCAB, load_plain, plain_logprobs
from tests.support.scripted import byte_template
from tests.support.serving import served
from tests.support.vision import chat, load_plain_vlm, picture, plain_vlm_logprobs, template_of

CHAT = [{"role": "system", "content": "be"}, {"role": "user", "content": [{"type": "text", "text": "1+1?"}]}]
CHAT_TOKENS = TOKENIZER.encode("<bos><system>be<eos><user>1+1?<eos><assistant>", add_special_tokens=False)


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_plain(tiny_model())


@pytest.fixture(scope="module")
def generation(tiny_model, model):
    with engines("builtin", tiny_model(), background=True) as rig:
        publish(rig.generation, model, version=3)
        yield rig.generation


@pytest.fixture(scope="module")
def url(generation):
    with served(generation) as url:
        yield url


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        yield client


def send(url, body, path="/chat/completions", **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)
    connection.request("POST", f"/v1{path}", body, {"Content-Type": "application/json"} | headers)
    reply = connection.getresponse()
    return reply.status, json.loads(reply.read())["error"]["message"]


def test_a_chat_is_sampled_from_the_policy_as_in_training(client, model):
    assert [each.id for each in client.models.list()] == ["m", "policy"]
    ask = {"model": "policy", "messages": CHAT, "n": 3, "seed": 1, "extra_body": {"return_token_ids": True}}
    reply = client.chat.completions.create(**ask, logprobs=True)
    assert (reply.system_fingerprint, reply.usage.prompt_tokens) == ("step_3", len(CHAT_TOKENS))
    assert reply.usage.completion_tokens == sum(len(choice.token_ids) for choice in reply.choices)
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 3
    for choice in reply.choices:
        assert choice.prompt_token_ids == CHAT_TOKENS
        assert choice.message.content == TOKENIZER.decode(choice.token_ids, skip_special_tokens=True)
        logprobs = torch.tensor([entry.logprob for entry in choice.logprobs.content])
        torch.testing.assert_close(
            logprobs, plain_logprobs(model, CHAT_TOKENS, choice.token_ids, 0.7), rtol=0, atol=1e-4
        )
    *chunks, last = client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    pieces = [chunk.choices[0] for chunk in chunks]
    for choice in reply.choices:
        own = [piece for piece in pieces if piece.index == choice.index]
        assert "".join(piece.delta.content or "" for piece in own) == choice.message.content
        assert [piece.token_ids for piece in own] == [[token] for token in choice.token_ids]
        assert own[0].prompt_token_ids == CHAT_TOKENS
    assert last.usage == reply.usage


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client would rather chat
def test_text_completions_take_text_or_tokens_and_leave_out_the_stop_string(client, model):
    prompt = TOKENIZER.encode("12")
    greedy = model.generate(torch.tensor([prompt]), max_new_tokens=9, do_sample=False)[0, len(prompt) :]
    for given in ("12", prompt, ["12", "12"], [prompt]):
        reply = client.completions.create(model="m", prompt=given, temperature=0, max_tokens=9, logprobs=0)
        assert {choice.text for choice in reply.choices} == {TOKENIZER.decode(greedy, skip_special_tokens=True)}
        assert len(reply.choices[0].logprobs.token_logprobs) == len(greedy)
    ask = {"model": "m", "prompt": "12", "seed": 5, "max_tokens": 20, "extra_body": {"min_tokens": 0, "top_k": 40}}
    whole = client.completions.create(**ask).choices[0].text
    (cut,) = client.completions.create(**ask, stop=whole[4:7]).choices
    assert (cut.text, cut.finish_reason) == (whole[:4], "stop")


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"model": "other"}, 404, "serves m or policy"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "wizard", "content": "1"}]}, 400, "wizard"),
        ({"messages": [{"role": "user", "content": 5}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "1" * 70}]}, 400, "room for 0 tokens"),
        ({"max_tokens": 60}, 400, f"room for {64 - len(CHAT_TOKENS)} tokens"),
        ({"temperature": 1e-40}, 400, "temperature"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"top_p": 1e-50}, 400, "top_p"),
        ({"min_tokens": 9, "max_tokens": 2}, 400, "min_tokens"),
        ({"n": 10**9}, 400, "n: "),
        ({"logit_bias": {"1": 5}}, 400, "logit_bias: this endpoint does not take it"),
        ({"user": "1" * server.MAX_BODY_BYTES}, 413, "size"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_chat_is_refused(url, changes, status, message):
    got, said = send(url, json.dumps({"model": "m", "messages": CHAT} | changes))
    assert got == status
    assert message in said


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff\xfe", b"[" * 100_000, rb'{"model": "m", "prompt": "\ud800"}']
    + [json.dumps({"model": "m", "prompt": prompt}).encode() for prompt in ([], [VOCAB], [-1], [[1], []], [1, "a"])],
    ids=lambda body: repr(body[-20:]),
)
def test_a_malformed_body_is_refused(url, body):
    assert send(url, body, "/completions")[0] == 400


def test_a_web_page_cannot_use_it_and_too_many_requests_are_refused(url, generation):
    body = json.dumps({"model": "m", "messages": CHAT})
    assert send(url, body, **{"Content-Type": "text/plain"})[0] == 415
    assert send(url, body, Host="rebound.invalid:8000")[0] == 403
    assert send(url, body, "/embeddings")[0] == 404
    with served(generation, max_open=0) as full:
        assert send(full, body)[0] == 429


def test_a_key_is_checked(generation):
    with served(generation, "sesame") as url:
        assert openai.OpenAI(base_url=url, api_key="sesame").models.list().data
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=url, api_key="sesam").models.list()
        assert send(url, "{}")[0] == 401


def test_another_address_needs_a_key_which_is_never_saved(toy, tmp_path):
    public = ["generation.endpoint.enabled=true", "generation.endpoint.host=0.0.0.0"]
    with pytest.raises(UserError, match=r"generation\.endpoint: .* set api_key"):
        toy(*public)
    config = toy(*public, "generation.endpoint.api_key=sesame")
    assert "sesame" not in config.to_yaml() + repr(config)
    (tmp_path / "saved.yaml").write_text(config.to_yaml())
    with pytest.raises(UserError, match="api_key: this was hidden"):
        load_config("grpo", tmp_path / "saved.yaml")


@pytest.mark.parametrize("typed", ["={api_key:sesame}", ".api_key: sesame", ".api_key=a${sesame", ".api_key=${sesame}"])
def test_a_mistyped_key_is_not_repeated(toy, typed):
    with pytest.raises(UserError) as error:
        toy(f"generation.endpoint{typed}")
    assert "sesame" not in str(error.value)


def test_a_port_that_is_taken_is_named(toy):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="cannot listen at"):
        train(toy("generation.endpoint.enabled=true", f"generation.endpoint.port={taken.getsockname()[1]}"))


@pytest.mark.vision
def test_an_image_comes_as_a_data_url_and_no_file_is_read(tiny_vlm, tmp_path):
    plain = load_plain_vlm(folder := tiny_vlm("qwen2_5_vl"))
    picture(0).save(path := tmp_path / "a.png")
    with (
        engines("builtin", folder, background=True) as rig,
        served(rig.generation, template=template_of(folder), length=128) as url,
    ):
        publish(rig.generation, plain[0])

        def ask(address):
            messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": address}}]}]
            create = openai.OpenAI(base_url=url, api_key="none").chat.completions.create
            return create(
                model="m", messages=messages, seed=0, logprobs=True, extra_body={"return_token_ids": True}
            ).choices[0]

        choice = ask(f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}")
        with pytest.raises(openai.BadRequestError, match="`data:` URL"):
            ask(str(path))
    expected = plain_vlm_logprobs(plain, chat(picture(0)), choice.token_ids, 0.7).tolist()
    assert [token.logprob for token in choice.logprobs.content] == pytest.approx(expected, abs=1e-4)


def test_a_visitor_s_forced_call_is_sampled_after_its_opening(tiny_model):
    template = byte_template("llama3")
    model = load_plain(folder := tiny_model(vocab_size=len(template.tokenizer)))
    tools = [{"type": "function", "function": {"name": "f"}}]
    with (
        engines("builtin", folder, background=True, max_seq_len=400) as rig,
        served(rig.generation, template=template, length=400) as url,
        openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client,
    ):
        publish(rig.generation, model)
        ask = partial(client.chat.completions.create, model="m", messages=CHAT, tools=tools, tool_choice="required")
        (choice,) = ask(max_tokens=50, seed=0, logprobs=True, extra_body={"return_token_ids": True}).choices
        with pytest.raises(openai.BadRequestError, match="max_tokens: the reply may have 6 tokens"):
            ask()
    opening = template.encode(['<tool_call>\n{"name": "f", "arguments": {'])[0]
    assert choice.token_ids[: len(opening)] == opening
    expected = plain_logprobs(model, choice.prompt_token_ids + opening, choice.token_ids[len(opening) :], 0.7)
    logprobs = [entry.logprob for entry in choice.logprobs.content]
    assert logprobs[: len(opening)] == [None] * len(opening)
    assert logprobs[len(opening) :] == pytest.approx(expected.tolist(), abs=1e-4)
