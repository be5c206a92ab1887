"""Tools of real MCP servers."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from nemo_rl import UserError
from tests.support.scripted import call, json_server, observations, task, theatre
from tests.support.vision import picture, template_of

pytestmark = pytest.mark.agents
SERVER = str(Path(__file__).parents[1] / "support/mcp_server.py")


def listing(folder, **server):
    (folder / "tools.yaml").write_text(json.dumps({"mcpServers": {"mine": server}}))
    return [str(folder / "tools.yaml")]


def test_a_server_that_is_a_command_is_shared_and_started_again(tmp_path):
    with theatre(tools=listing(tmp_path, command=sys.executable, args=[SERVER], env={"GREETING": "back"})) as play:
        episodes = play.play_all([task()] * 20, [[call("divide", a=n, b=2), "done"] for n in range(20)])
        assert [observations(episode) for episode in episodes] == [[str(n / 2)] for n in range(20)]
        assert episodes[0].task.tools[0]["function"]["parameters"]["required"] == ["a", "b"]
        lines = call("divide", a=1, b=0), call("divide", a="x"), call("die_once", mark=str(tmp_path / "mark"))
        zero, invalid, back = observations(play.play(*lines, "done"))
    assert zero.startswith("Error") and "b is zero" in zero and invalid.startswith("Error") and back == "back"


@pytest.mark.vision
def test_a_server_s_image_reaches_a_model_that_sees(tmp_path, tiny_vlm):
    picture(0).save(tmp_path / "a.png")
    tools = listing(tmp_path, command=sys.executable, args=[SERVER])
    for template, patches in [(template_of(tiny_vlm("qwen2_5_vl")), 6), ("qwen2_5", 0)]:
        with theatre(template, tools=tools) as play:
            (sample,) = play.play(call("show", path=str(tmp_path / "a.png")), "done").samples(0)
        assert sum(token < 0 for token in sample.tokens) == patches and (patches or "<image>" in play.actor.seen[1])


def test_a_server_elsewhere_is_asked_through_the_proxy(monkeypatch):
    asked = []
    with json_server(lambda url, *_: asked.append(url) or (502, {}, "")) as proxy:
        monkeypatch.setenv("http_proxy", proxy)
        with pytest.raises(UserError), theatre(tools=["http://tools.invalid/mcp"], remote={"max_retries": 0}):
            pass
    assert set(asked) == {"http://tools.invalid/mcp"}


def test_a_server_on_loopback_gets_its_headers_and_its_pause_and_no_proxy(tmp_path, monkeypatch):
    monkeypatch.setenv("MCP_KEY", "s3cret")
    monkeypatch.setenv("http_proxy", "socks9://unusable.invalid")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        server = subprocess.Popen([sys.executable, SERVER, str(listener.fileno())], pass_fds=[listener.fileno()])
    try:
        with theatre(tools=listing(tmp_path, url=url, headers={"Authorization": "Bearer ${oc.env:MCP_KEY}"})) as play:
            start = time.time()
            assert observations(play.play(call("be_busy"), call("divide", a=1, b=4), "done")) == ["soon", "0.25"]
            assert time.time() - start >= 2
        with pytest.raises(UserError, match=r"grpo\.env\.tools"), theatre(tools=[url], remote={"max_retries": 0}):
            pass
    finally:
        server.kill()
        server.wait()
