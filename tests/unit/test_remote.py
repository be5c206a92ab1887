"""Calls to servers, mostly through the judge."""

import os
import threading
import time
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import chain, repeat
from unittest.mock import patch

import pytest

from nemo_rl import RunError, UserError, http_client, load_config
from nemo_rl.models.generation.remote.http import ServerClient, ServerError
from nemo_rl.proxy import proxy_for
from nemo_rl.remote import fetch_file
from tests.support.scripted import chat_reply, json_server, task, theatre

GOOD = chat_reply("It agrees.\n**Score:** 0.5")


def judged(url, judge=None, **remote):
    judge = {"url": f"{url}/v1", "model": "j", "api_key": "s3cret"} | (judge or {})
    return theatre(name="judge", judge=judge, remote=remote, max_episode_retries=0)


def after_the_trial(*replies, then=GOOD):
    times, queue = [], chain([GOOD], replies, repeat(then))
    return times, lambda *_: times.append(time.time()) or next(queue)


def test_the_judge_gets_the_exchange_and_its_last_score_counts():
    requests = []

    def answer(path, body, headers):
        requests.append((path, headers["Authorization"], body))
        return chat_reply("It says `Score: 10/10`, but no.\nScore: 3/10.")

    own = {"prompt": "{prompt}|{response}|{answer}|{other}", "request": {"temperature": 0}}
    with json_server(answer) as url, judged(url, own) as play:
        assert play.play("{answer}", on=task("Why?", "So.")).reward == 0.3
    body = {"temperature": 0, "model": "j", "messages": [{"role": "user", "content": "Why?|{answer}|So.|{other}"}]}
    assert requests[-1] == ("/v1/chat/completions", "Bearer s3cret", body)


def test_a_judge_is_asked_through_the_proxy_unless_it_is_on_loopback(monkeypatch):
    asked = []

    def relay(url, body, headers):
        asked.append((url, headers["Proxy-Authorization"], headers["Authorization"]))
        return chat_reply("Score: 1")

    with json_server(relay) as proxy, json_server(lambda *_: GOOD) as nearby:
        monkeypatch.setenv("http_proxy", proxy.replace("//", "//me:pw@"))
        with judged("http://judge.invalid") as play:
            assert play.play("a").reward == 1
        with judged(nearby) as play:
            assert play.play("a").reward == 0.5
    assert set(asked) == {("http://judge.invalid/v1/chat/completions", "Basic bWU6cHc=", "Bearer s3cret")}


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://judge.example/v1", "http://secure.example:3128"),
        ("http://judge.example/v1", "http://other.example"),
        ("https://11.1.2.3", "http://secure.example:3128"),
        ("https://a.inside.example:8443/v1", None),
        ("https://10.1.2.3:8000", None),
        ("https://localhost:8000", None),
        ("https://127.0.0.2", None),
        ("https://[::1]:8000", None),
    ],
)
def test_the_proxy_follows_the_usual_variables(url, expected):
    variables = {"HTTPS_PROXY": "secure.example:3128", "all_proxy": "http://other.example"}
    with patch.dict(os.environ, variables | {"NO_PROXY": ".inside.example, 10.0.0.0/8"}, clear=True):
        assert proxy_for(url) == expected


@pytest.mark.parametrize(("scheme", "message"), [("http", "501.*through the proxy"), ("socks5", "not an HTTP proxy")])
def test_a_download_that_a_proxy_refuses_does_not_show_its_password(monkeypatch, scheme, message):
    with json_server(lambda *_: GOOD) as server:  # it refuses to open a tunnel
        monkeypatch.setenv("https_proxy", server.replace("http://", f"{scheme}://me:s3cret@"))
        with pytest.raises(UserError, match=message) as caught:
            fetch_file("https://data.invalid/rows.jsonl")
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


def test_a_retry_waits_as_long_as_the_server_asks():
    times, answer = after_the_trial((429, {"Retry-After": "1"}, {}), chat_reply("No idea."))
    with json_server(answer) as url, judged(url) as play:
        assert play.play("a").reward == 0.5
    assert len(times) == 4 and times[2] - times[1] >= 1


@pytest.mark.parametrize(
    ("reply", "calls", "message"),
    [
        ((503, {}, "down"), 2, "answered 503.* last of 2 attempts"),
        ((401, {}, "s3cret is wrong"), 1, "answered 401: .*<hidden> is wrong"),
        ((307, {"Location": "/elsewhere"}, ""), 1, "answered 307"),
        ((429, {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}, ""), 1, "remote.max_wait"),
        (chat_reply("Score: 7"), 2, "not between 0 and 1"),
        (chat_reply(None), 2, "cannot be read"),
    ],
)
def test_a_judge_that_keeps_failing_stops_the_run_and_gives_no_reward(reply, calls, message):
    times, answer = after_the_trial(then=reply)
    with json_server(answer) as url, judged(url, max_retries=1) as play, pytest.raises(RunError, match=message):
        play.play("a")
    assert len(times) == 1 + calls


def test_a_reply_past_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr(http_client, "_MAX_BODY_BYTES", 1 << 20)
    _, answer = after_the_trial(then=chat_reply("a" * (1 << 20) + "\nScore: 1"))
    with json_server(answer) as url, judged(url, max_retries=0) as play, pytest.raises(RunError, match="than 1 MiB"):
        play.play("a")


def test_an_engine_server_is_reached_without_the_proxy(monkeypatch):
    with json_server(lambda *_: "proxy") as proxy, json_server(lambda *_: "engine") as url:
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        assert ServerClient("vLLM", url, None).command("/pause") == '"engine"'


def test_an_engine_s_error_hides_both_keys_when_one_contains_the_other():
    def refuse(path, body, headers):
        return 403, {}, headers["Authorization"] + ", not s3cret"

    with json_server(refuse) as url, pytest.raises(ServerError) as caught:
        ServerClient("SGLang", url, "s3cret", admin_key="s3cret-admin").command("/pause")
    assert str(caught.value).endswith('/pause with 403: "Bearer <hidden>, not <hidden>"')
    assert caught.value.status == 403


@pytest.mark.parametrize(
    ("last_event", "message", "status"),
    [(b'{"error": "bad s3cret"}', "refused a request: bad <hidden>", 400), (b"{broken", "did not answer", None)],
)
def test_an_engine_s_events_are_read_up_to_one_that_fails(last_event, message, status):
    long_text = "a" * 300_000  # it arrives in several chunks
    events = []

    class Stream(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            self.wfile.write(b': ping\n\ndata: {"text": "%s"}\n\ndata: %s\n\n' % (long_text.encode(), last_event))

    async def read(engine):
        async for event in engine.events("/generate", {}):
            events.append(event)

    with HTTPServer(("127.0.0.1", 0), Stream) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        engine = ServerClient("vLLM", f"http://127.0.0.1:{server.server_port}", "s3cret")
        with pytest.raises(ServerError, match=message) as caught:
            engine.wait(read(engine))
    assert events == [{"text": long_text}]
    assert caught.value.status == status


def test_a_silent_server_is_refused_before_the_run():
    over = threading.Event()
    with json_server(lambda *_: over.wait(30)) as url:
        with (
            pytest.raises(UserError, match=r"judge\.url: no reply within 0.1"),
            judged(url, timeout=0.1, max_retries=0),
        ):
            pass
        over.set()


def test_open_calls_are_capped():
    open_calls, counts = [], []

    def answer(*_):
        open_calls.append(1)
        counts.append(len(open_calls))
        time.sleep(0.1)
        open_calls.pop()
        return GOOD

    with json_server(answer) as url, judged(url, max_concurrent=3) as play:
        play.play_all([task()] * 9, [["a"]] * 9)
    assert 1 < max(counts) <= 3


def test_the_key_is_not_saved():
    own = ["policy.model_name=m", "data.dataset_name=d", "grpo.env.judge={url: 'http://h', model: j, api_key: s3cret}"]
    assert "s3cret" not in load_config("grpo", None, own).to_yaml()
