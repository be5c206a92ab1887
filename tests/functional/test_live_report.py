"""`nemo-rl report --watch`: its server, and its page in a real browser."""

import http.client
import json
import re
import signal
import threading
from contextlib import contextmanager

import psutil
import pytest

from nemo_rl import train
from nemo_rl.cli import main
from nemo_rl.tracking.report.live import LiveReport
from nemo_rl.tracking.run_folder import RunFolder
from tests.support.browser import HOSTILE, browser_page, drag_across, drawn_chart, open_browser, settle, x_range
from tests.support.long_run import write_long_run
from tests.support.runs import start_command


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@contextmanager
def watching(*folders):
    with LiveReport(folders) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def ask(port, path, method="GET", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(method, path, headers=headers)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def wait_for_text(page, selector, text):
    page.locator(selector, has_text=text).first.wait_for()
    settle(page)


def steps_drawn(page, key):
    return drawn_chart(page, key).evaluate("card => card.plot.data[0]")


def test_the_command_serves_only_the_report_and_only_on_loopback(tmp_path):
    folder = write_long_run(tmp_path / "run", 2)
    before = sorted(folder.rglob("*"))
    with start_command("report", folder, tmp_path / "later", "--watch") as process:
        try:
            assert "No run has begun" in process.stdout.readline()
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)/", process.stdout.readline())[1])
            listening = [tuple(connection.laddr) for connection in psutil.Process(process.pid).net_connections()]
            assert listening == [("127.0.0.1", port)]
            assert "<title>Run report" in ask(port, "/")[1]
            news = json.loads(ask(port, "/runs")[1])
            assert [run["steps"] for run in news["runs"]] == [[1, 2], []]
            assert ask(port, f"/runs?known={news['version']}") == (204, "")
            assert len(json.loads(ask(port, "/runs/0/rollouts/2")[1])["groups"]) == 8

            files = [
                "/config.yaml",
                "/metrics.jsonl",
                "/../run/run.json",
                "/runs/0/checkpoints/1",
                "/runs/2/rollouts/1",
            ]
            assert {ask(port, path)[0] for path in files} == {404}
            assert ask(port, "/runs", "POST")[0] == 501
            assert {ask(port, "/runs", Host=host)[0] for host in ("localhost:9", "[::1]:9", "127.0.0.1")} == {200}
            foreign = ["example.test", f"example.test:{port}", "127.0.0.1.example.test", "localhost@example.test", ""]
            assert {ask(port, path, Host=host)[0] for host in foreign for path in ("/", "/runs")} == {403}
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == ("Interrupted.\n", 130)
    assert sorted(folder.rglob("*")) == before and not (tmp_path / "later").exists()


def test_a_mistake_is_named(tmp_path, capsys):
    folder = write_long_run(tmp_path / "run", 1)
    with LiveReport([folder]) as other:
        mistakes = {
            f"--watch --port {other.server_address[1]}": "--port: cannot listen",
            "--watch --port 70000": "--port: cannot listen",
            "--port 8050": "--port needs --watch",
            "--watch -o a.html": "--out",
            "--watch --steps 1": "--steps",
            f"{folder}/run.json --watch": "is a file",
        }
        for arguments, message in mistakes.items():
            assert main(["report", str(folder), *arguments.split()]) == 2
            assert message in capsys.readouterr().err


@pytest.mark.browser
def test_the_page_follows_a_run_from_before_its_start_through_a_resume_a_rewind_and_a_fresh_start(stage, browser):
    config = stage("sft", "checkpoint.save_freq=1", "checkpoint.keep_last=9")
    with watching(config.log_dir) as server, browser_page(browser, server.url) as page:
        page.goto(server.url)
        wait_for_text(page, ".run", "has not begun")

        def look(step, _):
            if step == 2:  # whose line is written after its callbacks
                wait_for_text(page, ".run", "step 1 of 2")

        train(config, callbacks=[look])
        common = ["checkpoint.save_freq=1", "checkpoint.keep_last=9"]
        train(stage("sft", *common, "sft.max_num_steps=4"))
        wait_for_text(page, ".run", "4 steps")
        assert steps_drawn(page, "train/loss") == [1, 2, 3, 4]
        assert page.inner_text("#resumes b") == "Resumed after step 2"

        train(stage("sft", *common, "sft.max_num_steps=2", f"checkpoint.resume={config.save_dir}/step_1"))
        wait_for_text(page, ".run", "2 steps")
        assert steps_drawn(page, "train/loss") == [1, 2]
        assert page.inner_text("#resumes") == "Went back to a checkpoint after step 1, with the same options"

        train(stage("sft", "sft.max_num_steps=3", "checkpoint.resume=never"))
        wait_for_text(page, ".run", "3 steps")
        assert page.locator("#resumes").is_hidden() and page.locator(".resume").count() == 0
        assert page.inner_text("#status").startswith("Live")


@pytest.mark.browser
def test_an_update_leaves_the_readers_zoom_place_and_rollout_alone(tmp_path, browser):
    folder = RunFolder(write_long_run(tmp_path / "run", 20, rollouts_every=10))

    def add_step(step, **metrics):
        row = {"group": 0, "prompt": HOSTILE, "response": f"of step {step}", "reward": 1}
        folder.write_rows("rollouts", step, [row])
        folder.log(step, {"train/reward": 0.5} | metrics)
        wait_for_text(page, ".run", f"{step} steps")

    with watching(folder.path) as server, browser_page(browser, server.url) as page:
        page.goto(server.url)
        wait_for_text(page, ".group", "Step 20")
        drag_across(drawn_chart(page, "train/reward"), 0.25, 0.5)
        zoom = x_range(drawn_chart(page, "train/reward"))
        assert zoom == pytest.approx([5.75, 10.5], abs=0.1)
        page.fill("#smoothing", "0.3")
        add_step(21)
        assert steps_drawn(page, "train/reward")[-1] == 21
        assert (x_range(drawn_chart(page, "train/reward")), page.input_value("#smoothing")) == (zoom, "0.3")
        wait_for_text(page, ".group", "Step 21")  # which nobody was reading yet

        page.click("#more")
        reading = page.locator(".group").nth(12).locator(".response pre").first
        reading.evaluate("text => { text.scrollIntoView({block: 'center'}); text.scrollTop = 30; }")
        text, place = reading.inner_text(), reading.bounding_box()
        height = page.evaluate("document.body.scrollHeight")
        add_step(22, **{"val/accuracy": 1, "train/skipped_updates": 1})  # a tile, a warning and charts, all above
        assert page.evaluate("document.body.scrollHeight") > height
        assert (reading.inner_text(), reading.evaluate("text => text.scrollTop")) == (text, 30)
        assert reading.bounding_box() == pytest.approx(place, abs=1)

        page.click("#newer")
        wait_for_text(page, ".group", "Step 22")
        assert page.text_content(".prompt") == HOSTILE and page.locator("img").count() == 0
        page.select_option("#step", "10")
        add_step(23)
        assert page.input_value("#step") == "10" and "23" in page.locator("#step option").all_inner_texts()
        assert "Step 10" in page.locator(".group").first.inner_text() and page.locator("#newer").is_hidden()
        page.click("#unzoom")
        assert x_range(drawn_chart(page, "train/reward")) == [1, 23]

        with folder.metrics.open("a") as file:
            file.write("nonsense\n")
        wait_for_text(page, "#status", "metrics.jsonl, line 24")
        assert "23 steps" in page.inner_text(".run")


@pytest.mark.browser
def test_the_page_offers_every_step_of_a_run_that_has_too_many_for_one_report(tmp_path, browser, monkeypatch):
    monkeypatch.setattr("nemo_rl.tracking.report.contents._MAX_ROLLOUT_BYTES", 100_000)
    with watching(write_long_run(tmp_path / "run", 30)) as server, browser_page(browser, server.url) as page:
        page.goto(server.url)
        wait_for_text(page, "#matches", "Choose a step")
        assert page.locator("#step option").count() == 31
        page.select_option("#step", "13")
        wait_for_text(page, "#matches", "8 of 8 groups.")
        assert "Step 13" in page.locator(".group").last.inner_text()
