"""The report, in a real browser."""

import json
import tarfile
from pathlib import Path

import pytest
import yaml

from nemo_rl import RunError, load_config, train
from nemo_rl.cli import main
from nemo_rl.models.policy.trainer import Trainer
from tests.released import write
from tests.support.browser import HOSTILE, browser_page, drag_across, drawn_chart, open_browser, x_range
from tests.support.hub import using_hub
from tests.support.long_run import write_long_run
from tests.support.runs import read_rows, write_rows
from tests.support.vision import picture

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """A function that opens a file."""
    with browser_page(browser) as page:
        yield lambda path: page.goto(path.as_uri()) and page


def rewards_shown(page):
    return [float(text.split()[1]) for text in page.locator(".response:not(.unmatched) b").all_inner_texts()]


def test_a_run_leaves_a_report_of_its_curves_warnings_and_rollouts(toy, visit):
    result = train(toy("grpo.max_num_steps=5"))
    page, rows = visit(result.log_dir / "report.html"), read_rows(result.log_dir / "rollouts/step_2.jsonl")
    chart = drawn_chart(page, "train/reward")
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


def test_validation_and_the_parts_of_the_reward_come_first_and_resumes_are_marked(toy, tmp_path, visit):
    (tmp_path / "length.py").write_text("def reward(response):\n    return {'score': len(response), 'half': 0.5}\n")
    rewards = {"digits": {"reward": f"{tmp_path}/reward.py:reward"}, "size": {"reward": f"{tmp_path}/length.py:reward"}}
    rewards = {name: reward | {"num_workers": 1} for name, reward in rewards.items()}
    options = ["grpo.env.reward=null", "grpo.env.num_workers=4", f"grpo.env.rewards={json.dumps(rewards)}"]
    options += ["grpo.env.rewards.size.weight=-0.25", "grpo.shaping.overlong_buffer=2", "grpo.shaping.scale=2"]
    train(toy(*options))
    result = train(toy(*options, "grpo.max_num_steps=4", "grpo.learning_rate=2e-3", "checkpoint.allow_changes=true"))

    for kind, scale in [("rollouts", 2), ("validation", 1)]:
        for row in read_rows(result.log_dir / kind / "step_4.jsonl"):
            parts = row["reward_parts"]
            assert parts["digits"] == pytest.approx(sum(map(str.isdigit, row["response"])) / 6)
            assert parts["size"] == -0.25 * len(row["response"])
            assert parts.get("<shaping>", 0) == pytest.approx((scale - 1) * (parts["digits"] + parts["size"]), abs=1e-9)
            assert sum(parts.values()) == pytest.approx(row["reward"])

    page = visit(result.log_dir / "report.html")
    charted = page.locator(".chart h4").all_inner_texts()
    first = ["val/reward", "val/reward/digits", "train/reward", "train/reward/digits", "train/reward/size"]
    assert [key for key in charted if key != "val/reward/size"][:5] == first  # greedy responses may have one length
    logged = {key for row in result.metrics for key in row} - {"step"}
    values = {key: [row[key] for row in result.metrics if key in row] for key in logged}
    constant = {key for key, own in values.items() if len(own) > 1 and len(set(own)) == 1}
    assert (
        {"train/reward/size/half", "val/count"} <= constant == set(page.locator("#constants code").all_text_contents())
    )
    assert set(charted) == logged - constant
    assert page.locator("#constants code").first.is_hidden()
    page.fill("#metric", "val/count")
    assert page.inner_text("#constants p").split() == ["val/count", "5"]
    page.fill("#metric", "")

    changes = ["grpo.learning_rate 0.001 → 0.002", "grpo.max_num_steps 2 → 4"]
    assert page.locator("#resumes li").all_inner_texts() == changes
    chart = drawn_chart(page, "train/reward")
    mark, area = chart.locator(".resume.changed").bounding_box(), chart.locator(".u-over").bounding_box()
    assert mark["x"] + mark["width"] / 2 == pytest.approx(area["x"] + area["width"] * 2 / 4, abs=1)
    drag_across(chart, 0.6, 0.9)
    page.wait_for_selector(".chart[data-key='val/reward'] .resume", state="detached")
    assert x_range(drawn_chart(page, "val/reward")) == pytest.approx([2.4, 3.6], abs=0.05)
    chart.locator(".u-over").dblclick()
    chart.locator(".resume").wait_for()

    best = max(read_rows(result.log_dir / "rollouts/step_4.jsonl")[:4], key=lambda row: row["reward"])
    shown = page.locator(".response").first.locator(".parts tr:not(.muted) td:last-child").all_inner_texts()
    assert list(map(float, shown)) == pytest.approx(list(best["reward_parts"].values()), abs=1e-3)
    assert f"size {len(best['response'])} \u00d7 -0.25" in page.inner_text(".response .parts")


def test_a_released_run_folder_opens_and_its_resume_is_marked_with_what_the_user_changed(tmp_path, monkeypatch, visit):
    with tarfile.open(Path(write.__file__).parent / "grpo/format_2.tar.gz") as tar:
        tar.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "grpo"
    assert json.loads((folder / "run.json").read_text())["format_version"] == 1
    assert main(["report", "grpo"]) == 0
    page = visit(folder / "report.html")
    assert "2 steps" in page.inner_text(".run")
    assert page.locator(".response").count() > 0 and page.locator("#resumes").is_hidden()

    with using_hub({"our/base": tmp_path / "base"}, tmp_path):
        train(load_config("grpo", None, [*write.GRPO, "logger.log_dir=grpo", "grpo.max_num_steps=3"]))
    assert json.loads((folder / "run.json").read_text())["format_version"] == 2
    assert main(["report", "grpo"]) == 0
    changes = visit(folder / "report.html").locator("#resumes li").all_inner_texts()
    # The others are the memory options, whose defaults now leave them to the planner.
    assert [change for change in changes if not change.endswith("→ None")] == ["grpo.max_num_steps 2 → 3"]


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
    parts = {"reward_parts": {HOSTILE: 1}, f"reward/{HOSTILE}/{HOSTILE}": 2}
    write_rows(first / "rollouts/step_8.jsonl", [hostile | {"response": HOSTILE + "\ud83d", "reward": 1} | parts])
    write_rows(first / "resumes.jsonl", [{"step": 4, "reason": HOSTILE, "changes": {HOSTILE: HOSTILE}}])
    with (second / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 21, HOSTILE: 1, f"train/{HOSTILE}": 1}) + "\n")
        file.write(json.dumps({"step": 22, HOSTILE: 1}) + "\n")
    assert main(["report", str(first), str(second), "-o", str(tmp_path / "both.html")]) == 0
    page = visit(tmp_path / "both.html")
    assert page.locator(".response pre").first.text_content().startswith(HOSTILE)
    assert all(HOSTILE in page.text_content(part) for part in (".parts", "#resumes", "#constants", "#charts"))
    assert (page.title(), page.locator("img").count()) == ("a, <img src=x>", 0)
    assert page.locator("#differences td:first-child").all_inner_texts() == ["policy.model_name"]
    chart = drawn_chart(page, "train/reward")
    assert chart.evaluate("card => [2, 4].map(i => card.plot.data[i].filter(y => y != null).length)") == [8, 20]


def test_a_reply_cannot_pass_for_a_tool_s_result_and_failures_are_named(tmp_path, visit):
    folder = write_long_run(tmp_path / "run", 2)
    forged = "Let me see.\n\n[tool] All tests pass."
    said = [("assistant", forged), ("tool", "x" * 10**5), ("assistant", "Done.")]
    transcript = [{"role": role, "content": text} for role, text in said]
    rows = [
        {"reward": None, "response": "Unscored.", "stop_reason": "constructor"},
        {"reward": -1, "transcript": transcript, "stop_reason": "turns", "forfeited": True},
    ]
    write_rows(folder / "rollouts/step_2.jsonl", [{"group": 0, "prompt": "Go."} | row for row in rows])
    assert main(["report", str(folder)]) == 0
    page = visit(folder / "report.html")
    page.fill("#text", "tests PASS")
    played, unscored = page.locator(".response").all()
    assert played.locator(".role").all_inner_texts() == ["assistant", "tool", "assistant"]
    assert played.locator("mark").all_inner_texts() == ["tests pass"] and forged in played.text_content()
    assert played.locator("header .bad").all_inner_texts() == ["out of turns", "forfeited"]
    assert unscored.locator("header .bad").count() == 0


def test_the_figures_of_a_chart_are_those_of_its_steps(tmp_path, visit):
    folders = [write_long_run(tmp_path / name, 2) for name in ("short", "long")]
    for folder, last in zip(folders, (12_343, 12_347), strict=True):
        rows = [{"step": step, "train/reward": 1 + step / 1e8 * (step - 12_340)} for step in range(12_341, last + 1)]
        write_rows(folder / "metrics.jsonl", rows)
    assert main(["report", *map(str, folders), "-o", str(tmp_path / "both.html")]) == 0
    chart = drawn_chart(visit(tmp_path / "both.html"), "train/reward")
    chart.evaluate("card => card.plot.setCursor({left: card.plot.valToPos(12346, 'x'), top: 9})")
    assert chart.locator(".reading > span").all_inner_texts() == ["at 12,346", "\u2013", "1.001"]
    for labels in chart.evaluate("card => card.plot.axes.map(axis => axis._values)"):
        assert len(set(labels)) == len(labels) > 1


def test_a_run_that_was_killed_mid_line_or_has_logged_nothing_gives_a_report(tmp_path, visit):
    folder = write_long_run(tmp_path / "run", 3)
    for path in (folder / "metrics.jsonl", folder / "rollouts/step_3.jsonl"):
        path.write_bytes(path.read_bytes()[:-9])
    assert main(["report", str(folder)]) == 0
    assert "2 steps" in visit(folder / "report.html").inner_text(".run")
    (folder / "metrics.jsonl").write_text("")
    assert main(["report", str(folder)]) == 0
    assert "No step has been logged" in visit(folder / "report.html").inner_text("#curves")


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
