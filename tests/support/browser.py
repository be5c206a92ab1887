"""The report's page in Chromium."""

import shutil
from contextlib import contextmanager

HOSTILE = "</script><img src=x onerror=\"document.title='hit'\"><script>document.title='hit'</script><!-- $runs \u2028"


@contextmanager
def open_browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@contextmanager
def browser_page(browser, server=None):
    """A page that must raise no error, and ask for nothing but its file, or what is below the URL `server`."""
    page = browser.new_context(offline=not server, viewport={"width": 1400, "height": 900}).new_page()
    page.set_default_timeout(120_000)
    trouble = []

    def note_request(request):
        if not (request.is_navigation_request() or (server and request.url.startswith(server))):
            trouble.append(request.url)

    def note_message(message):
        if not (server and message.text.startswith("Failed to load resource")):  # the page says so itself
            trouble.append(message.text)

    page.on("pageerror", trouble.append)
    page.on("console", note_message)
    page.on("request", note_request)
    try:
        yield page
    finally:
        page.context.close()
    assert trouble == []


def drawn_chart(page, key):
    chart = page.locator(f".chart[data-key='{key}']")
    chart.scroll_into_view_if_needed()
    chart.locator("canvas").wait_for()
    settle(page)
    return chart


def settle(page):
    """Wait for the charts that are due to be drawn."""
    page.evaluate("async () => { for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame); }")


def drag_across(chart, start, end):
    """Drag between two shares of a chart's width."""
    area, mouse = chart.locator(".u-over").bounding_box(), chart.page.mouse
    mouse.move(area["x"] + start * area["width"], area["y"] + 20)
    mouse.down()
    mouse.move(area["x"] + end * area["width"], area["y"] + 20, steps=3)
    mouse.up()
    settle(chart.page)


def x_range(chart):
    return chart.evaluate("card => [card.plot.scales.x.min, card.plot.scales.x.max]")
