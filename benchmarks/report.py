"""The size of the report of a run of 10,000 steps, and the time that it takes to write and to open."""

import shutil
import tempfile
import time
from pathlib import Path

from measuring import cpu_name
from playwright.sync_api import sync_playwright

from nemo_rl.tracking.report import write_report
from tests.support.long_run import write_long_run


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        run, report = write_long_run(Path(folder, "run"), 10_000), Path(folder, "report.html")
        start = time.perf_counter()
        write_report([run], report)
        writing, openings = time.perf_counter() - start, []
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(3):
            page, start = browser.new_page(), time.perf_counter()
            page.goto(report.as_uri())
            page.locator("canvas").first.wait_for()
            page.evaluate("new Promise(requestAnimationFrame)")
            openings.append(time.perf_counter() - start)
            page.close()
        print(f"{report.stat().st_size / 1e6:.1f} MB, written in {writing:.1f} s")
        print(f"Opened in {min(openings):.1f} to {max(openings):.1f} s; Chromium {browser.version}, {cpu_name()}")


if __name__ == "__main__":
    main()
