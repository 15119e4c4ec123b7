"""Headless Chromium, and the steps that a person takes in Prefect's UI."""

import re
import shutil
import warnings
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from support.waiting import missing

FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
# With no GPU, redrawing a run's timeline 60 times a second takes every CPU.
FEW_FRAMES = """
window.requestAnimationFrame = (draw) => setTimeout(() => draw(performance.now()), 500);
window.cancelAnimationFrame = (id) => clearTimeout(id);
"""


def chromium():
    return shutil.which("chromium") or missing("chromium is not installed; see .ci/tools/browser.sh")


@contextmanager
def opened(address):
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium(), args=[*FLAGS.split(), "--disable-sync"])
        page = browser.new_page(base_url=address, viewport={"width": 1280, "height": 900})
        page.set_default_timeout(120_000)
        page.add_init_script(FEW_FRAMES)
        page.route(re.compile("^https://"), lambda route: route.abort())
        yield page
        browser.close()


def press(page, request, *buttons):
    """Gives the API's answer. Only a busy SQLite, which answers 503, gets a second press, and a warning."""
    for _ in range(8):
        with page.expect_response(lambda got: got.request.method == "POST" and re.search(request, got.url)) as answer:
            for button in buttons:
                button.click()
        if answer.value.status != 503:
            break
        warnings.warn(f"Prefect's database was busy, so {request} was sent again", stacklevel=2)
        expect(page.get_by_role("menu")).to_have_count(0)
    assert answer.value.ok, answer.value.text()
    return answer.value.json()
