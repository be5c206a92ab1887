"""The report, in a real browser."""

import json
import shutil

import pytest
import yaml

from nemo_rl import RunError, train
from nemo_rl.cli import main
from nemo_rl.models.policy.trainer import Trainer
from tests.support.long_run import write_long_run
from tests.support.runs import read_rows, write_rows
from tests.support.vision import picture

pytestmark = pytest.mark.browser

HOSTILE = "</script><img src=x onerror=\"document.title='hit'\"><script>document.title='hit'</script><!-- $runs \u2028"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    """A function that opens a file. The page must raise no error, and ask for nothing else."""
    page, trouble = browser.new_context(offline=True, viewport={"width": 1400, "height": 900}).new_page(), []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))

    def open_file(path):
        page.goto(path.as_uri())
        return page

    yield open_file
    page.context.close()
    assert trouble == []


def rewards_shown(page):
    return [float(text.split()[1]) for text in page.locator(".response:not(.unmatched) b").all_inner_texts()]


def test_a_run_leaves_a_report_of_its_curves_warnings_and_rollouts(toy, visit):
    result = train(toy("grpo.max_num_steps=5"))
    page, rows = visit(result.log_dir / "report.html"), read_rows(result.log_dir / "rollouts/step_2.jsonl")
    chart = page.locator(".chart[data-key='train/reward']")
    chart.locator("canvas").wait_for()
    drawn = chart.evaluate("card => card.plot.data[1]")
    assert drawn == pytest.approx([row["train/reward"] for row in result.metrics[1:]], rel=1e-4)
    assert "Most responses are cut off" in page.inner_text(".finding.stands")
    assert "rollouts" in page.inner_text(".phases")
    page.select_option("#step", "2")
    assert sorted(rewards_shown(page)) == pytest.approx(sorted(row["reward"] for row in rows), abs=1e-3)
    first, second = (page.locator(".response").nth(index).bounding_box() for index in (0, 1))
    assert first["y"] == second["y"]
    page.fill("#least", "0.1")
    assert 0 < len(rewards_shown(page)) == sum(row["reward"] >= 0.1 for row in rows) < len(rows)
    page.fill("#least", "")
    page.fill("#text", rows[0]["prompt"])
    assert page.locator(".group").count() == 1
    page.fill("#metric", "GRAD_NORM")
    assert page.locator(".chart:visible").count() == 1


@pytest.mark.vision
def test_a_group_is_shown_with_its_images(toy, tiny_vlm, tmp_path, visit):
    picture(0, 40, 24).save(tmp_path / "a.png")
    rows = write_rows(tmp_path / "pictures.jsonl", [{"prompt": "a?", "image": "a.png"}] + [{"prompt": "b?"}] * 2)
    result = train(
        toy(f"policy.model_name={tiny_vlm('idefics3')}", f"data.dataset_name={rows}", "grpo.max_num_steps=1")
    )
    page = visit(result.log_dir / "report.html")
    assert page.locator(".group").count() == 3
    assert page.locator(".group img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 40


def test_runs_overlay_with_their_differences_and_all_text_stays_text(tmp_path, visit):
    first, second = write_long_run(tmp_path / "a", 8), write_long_run(tmp_path / "<img src=x>", 20)
    (second / "config.yaml").write_text(yaml.safe_dump({"policy": {"model_name": HOSTILE}, "seed": 1}))
    hostile = dict.fromkeys(["prompt", "answer", "group", "stop_reason"], HOSTILE)
    write_rows(first / "rollouts/step_8.jsonl", [hostile | {"response": HOSTILE + "\ud83d", "reward": 1}])
    with (second / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 21, HOSTILE: 1}) + "\n")
    assert main(["report", str(first), str(second), "-o", str(tmp_path / "both.html")]) == 0
    page = visit(tmp_path / "both.html")
    assert page.locator(".response pre").first.text_content().startswith(HOSTILE)
    assert (page.title(), page.locator("img").count()) == ("a, <img src=x>", 0)
    assert page.locator(".differences td:first-child").all_inner_texts() == ["policy.model_name"]
    chart = page.locator(".chart[data-key='train/reward']")
    chart.locator("canvas").wait_for()
    assert chart.evaluate("card => [2, 4].map(i => card.plot.data[i].filter(y => y != null).length)") == [8, 20]


def test_a_run_that_was_killed_mid_line_or_has_logged_nothing_gives_a_report(tmp_path, visit):
    folder = write_long_run(tmp_path / "run", 3)
    for path in (folder / "metrics.jsonl", folder / "rollouts/step_3.jsonl"):
        path.write_bytes(path.read_bytes()[:-9])
    assert main(["report", str(folder)]) == 0
    assert "2 steps" in visit(folder / "report.html").inner_text(".run")
    (folder / "metrics.jsonl").write_text("")
    assert main(["report", str(folder)]) == 0
    assert "No step has been logged" in visit(folder / "report.html").inner_text("#charts")


def test_a_run_that_fails_leaves_a_report(stage, monkeypatch, visit):
    def fail(*_):
        raise RunError("broken")

    monkeypatch.setattr(Trainer, "save", fail)
    with pytest.raises(RunError):
        train(config := stage("sft"))
    page = visit(config.log_dir / "report.html")
    assert "SFT" in page.inner_text(".run")
    assert page.locator("#rollouts").is_hidden()


def test_a_long_run_gives_a_small_file_with_rollouts_from_start_to_end(tmp_path, visit):
    folder = write_long_run(tmp_path / "run", 10_000, rollouts_every=40)
    assert main(["report", str(folder)]) == 0
    assert (folder / "report.html").stat().st_size < 20e6
    page = visit(folder / "report.html")
    offered = page.locator("#step option").all_inner_texts()
    assert {"40", "10000"} <= set(offered)
    assert "--steps" in page.inner_text("#matches")
    left_out = next(str(step) for step in range(40, 10_000, 40) if str(step) not in offered)
    assert main(["report", str(folder), "--steps", left_out]) == 0
    assert visit(folder / "report.html").inner_text("#matches") == "8 of 8 groups."


def test_a_mistake_is_named(tmp_path, capsys):
    folder = write_long_run(tmp_path / "run", 2)
    assert main(["report", str(folder), "-o", str(folder / "metrics.jsonl")]) == 2
    assert main(["report", str(tmp_path)]) == 2
    (folder / "metrics.jsonl").write_text('{"step": 0}\nnonsense\n')
    assert main(["report", str(folder)]) == 2
    errors = capsys.readouterr().err
    assert all(part in errors for part in ("not the name of an HTML file", "not a run folder", "metrics.jsonl, line 2"))
