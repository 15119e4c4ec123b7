"""Prefect's own UI, in headless Chromium, with a served `train`."""

import re
import shutil
import uuid
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from prefect_trainer.storage import records
from support.runs import Run
from support.waiting import missing, until

FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
# With no GPU, redrawing a run's timeline 60 times a second takes every CPU.
FEW_FRAMES = """
window.requestAnimationFrame = (draw) => setTimeout(() => draw(performance.now()), 500);
window.cancelAnimationFrame = (id) => clearTimeout(id);
"""
SCRIPT = """\
import sys, time
from prefect_trainer import node

for step in range(1, 41):
    node.report(step=step, total=40, loss=1 / step)
print("hello from <b>the node</b>")
while "wait" in sys.argv and not node.should_stop():
    time.sleep(0.05)
"""
SERVE = """\
import sys
from prefect_trainer import train

train.serve(sys.argv[1], parameters={"job": {"runtime": "plain"}})
"""


@pytest.fixture
def page(prefect_server, tmp_path):
    chromium = shutil.which("chromium") or missing("chromium is not installed; see .ci/tools/browser.sh")
    ui = prefect_server.removesuffix("/api")
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*FLAGS.split(), "--disable-sync"])
        page = browser.new_page(base_url=ui)
        page.set_default_timeout(120_000)
        page.add_init_script(FEW_FRAMES)
        page.route(re.compile("^https://"), lambda route: route.abort())
        page.route(re.compile("/api/.*(create_flow_run|set_state|block_documents/?)$"), until_not_busy)
        yield page
        page.screenshot(path=tmp_path / "last.png")
        browser.close()


def until_not_busy(route):
    """A busy SQLite turns a write down with 503. Prefect's client tries again; its UI does not."""
    until(lambda: (answer := route.fetch(timeout=0)).status != 503 and not route.fulfill(response=answer))


def press(page, button, request):
    """Gives the API's answer."""
    with page.expect_response(lambda got: got.request.method == "POST" and re.search(request, got.url)) as answer:
        button.click()
    assert answer.value.ok, answer.value.text()
    return answer.value.json()


def fill_in_form(page, deployment, name):
    page.goto(f"/v2/deployments/deployment/{deployment}/run")
    page.get_by_label("Name (Optional)", exact=True).fill(name)
    page.get_by_label("Script (Optional)").fill("train.py")
    page.get_by_role("tab", name="ProcessBackend").click()
    page.get_by_role("button", name="Select a block").click()
    page.get_by_role("option", name=name).click()


def submit(page):
    return Run(press(page, page.get_by_role("button", name="Submit"), "create_flow_run")["id"])


@pytest.mark.on("process")
@pytest.mark.timeout(900)
def test_a_person_makes_a_block_runs_a_job_from_the_form_sees_it_and_cancels_another(
    site, page, prefect_server, background, tmp_path
):
    name = f"ui-{uuid.uuid4().hex[:8]}"
    Path("train.py").write_text(SCRIPT)
    background("-c", SERVE, name)

    page.goto("/v2/blocks/catalog/process-backend/create")
    page.get_by_role("textbox", name="Name", exact=True).fill(name)
    page.get_by_label("Output root").fill(str(tmp_path / "chosen"))
    press(page, page.get_by_role("button", name="Save"), "block_documents/?$")

    deployment = until(
        lambda: httpx.get(f"{prefect_server}/deployments/name/train/{name}", timeout=60).json().get("id")
    )
    fill_in_form(page, deployment, name)
    nodes = page.get_by_label("Nodes (Optional)", exact=True)
    nodes.fill("0")
    assert "greater than or equal to 1" in nodes.evaluate("box => box.validationMessage")
    nodes.fill("2")
    finishing = submit(page)

    fill_in_form(page, deployment, name)
    add_argument = page.get_by_role("button", name="Add item").first
    add_argument.click()
    add_argument.locator("xpath=preceding::textarea[1]").fill("wait")
    waiting = submit(page)

    assert until(finishing.ended, 300).is_completed()
    page.goto(f"/v2/runs/flow-run/{finishing.id}")
    expect(page.get_by_text(f"{name} · ").first).to_be_visible()
    expect(page.get_by_text("Beginning flow run").first).to_be_attached()
    expect(page.get_by_text("[node-1 rank 1] hello from <b>the node</b>").first).to_be_attached()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text(f"{name}-summary").click()
    expect(page.get_by_role("heading", name=f"{name} succeeded")).to_be_visible()
    expect(page.get_by_role("img", name="loss")).to_have_js_property("naturalWidth", 460)
    expect(page.get_by_text(str(tmp_path / "chosen")).first).to_be_visible()

    job_id = until(lambda: next((r.id for r in records.all_records() if r.origin.root == waiting.id), None))
    site.wait_for_line(job_id, "hello")
    page.goto(f"/v2/runs/flow-run/{waiting.id}")
    page.get_by_role("button", name="Open menu").click()
    page.get_by_role("menuitem", name="Cancel").click()
    press(page, page.get_by_role("alertdialog").get_by_role("button", name="Cancel Flow Run"), "set_state")
    page.goto("about:blank")
    assert until(waiting.ended).is_cancelled()
    until(lambda: records.load(job_id).cleaned)
    assert records.load(job_id).status == "cancelled"
    assert not site.leftovers(job_id)
