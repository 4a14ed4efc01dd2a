import json
import shutil

import pytest

from cluster import api
from cluster.protocol.results import Violation
from cluster.report.folder import write_run
from tests.support.inputs import experiment, result, write
from tests.support.planning import requests

MARKUP = "</script><img src=x onerror=alert(1)><b>bold</b> =1+1 [red]{{7*7}}"
FAULTY = """
runtime: sim
workload: {file: prompts.jsonl, max_tokens: 6, ignore_eos: true}
faults: [{kind: abort, when: loading, request: 1}]
slo: {ttft_ms: 100}
"""


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        # No name resolves, so the browser's own background traffic goes nowhere either.
        browser = driver.chromium.launch(
            executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        yield browser
        browser.close()


@pytest.fixture
def open_report(browser):
    """Fails the test if the page logs an error, opens a dialog or asks for anything but itself."""
    page, trouble = browser.new_page(offline=True), []
    page.set_default_timeout(300_000)  # only a hang should fail, not a busy machine
    page.on("pageerror", trouble.append)
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda request: request.url.endswith("report.html") or trouble.append(request.url))

    def visit(folder):
        page.goto((folder / "report.html").as_uri())
        if page.locator(".chart").count():
            page.wait_for_selector("body.drawn")
        return page

    yield visit
    page.close()
    assert trouble == []


@pytest.fixture
def config(tmp_path):
    write(tmp_path, "prompts.jsonl", "\n".join(json.dumps({"prompt": f"{n} {MARKUP}"}) for n in range(3)))
    return write(tmp_path, "faulty.yaml", FAULTY)


def test_a_runs_page_draws_its_charts_and_keeps_a_prompt_as_text(open_report, config, tmp_path):
    page = open_report(api.run(config, out=tmp_path / "out").folder)
    assert page.locator("body > :first-child").inner_text() == "PASSED: all checks held"
    assert page.locator("section:has(.main-svg .trace) h2").all_inner_texts() == [
        "Latency: TTFT", "Latency: TPOT", "Latency: end to end",
        "Requests and faults", "Pool use", "New blocks by group",
    ]  # fmt: skip
    assert "abort" in page.locator(".legendtext").all_text_contents()
    assert f"0 {MARKUP}" in page.locator("#slowest .text").all_inner_texts()
    assert page.locator("img, b").count() == 0


def test_a_hunts_page_shows_the_violation_its_blocks_history_and_the_repro(open_report, tmp_path):
    write(tmp_path, "repro.yaml", "seed: 12")
    violation = Violation("race", MARKUP, request=0, block=7, history=("load 3 wrote it", "zero 4 wrote it"))
    write_run(tmp_path, experiment(), result(violations=[violation]), wall_s=1, scenarios=41)
    page = open_report(tmp_path)
    assert page.locator("h1").inner_text() == "FAILED: 1 violation (race)"
    assert page.locator(".violation li").all_inner_texts() == list(violation.history)
    assert all(text in page.inner_text("body") for text in (MARKUP, "41 tried", "seed: 12"))


def test_a_sweeps_page_compares_its_points_and_keeps_their_labels_as_text(open_report, config, tmp_path):
    files = [write(tmp_path, name, "a prompt\nanother") for name in ("<b>x.txt", "y.txt")]
    grid = f"sweep={{workload.file: {files}, engine.blocks: [64, 128]}}"
    page = open_report(api.sweep(config, [grid, "repeats=2"], out=tmp_path / "out").folder)
    assert page.locator(".figures tr").count() == 1 + 4
    assert page.locator(".chart").first.locator(".point").count() == 4
    assert page.locator(".legendtext").first.text_content().endswith("/<b>x.txt")


def test_a_missed_plan_is_not_green_and_its_log_axes_have_whole_numbers(open_report, tmp_path):
    config = {
        "runtime": "sim", "checks": False, "workload": requests(30, 1500, rate=200),
        "slo": {"ttft_ms": 100, "attainment": 0.9}, "fewest_gpus": {"layouts": ["colocated"], "max_gpus": 2},
    }  # fmt: skip
    page = open_report(api.sweep(write(tmp_path, "c.yaml", json.dumps(config)), out=tmp_path / "out").folder)
    assert page.locator("h1").inner_text().startswith("SLO MISSED")
    assert page.locator("h1").evaluate("h1 => getComputedStyle(h1).backgroundColor") == "rgb(138, 90, 0)"
    ticks = page.locator("section:has-text('TTFT p90') .ytick").all_text_contents()
    assert ticks[:6] == ["100", "200", "500", "1,000", "2,000", "5,000"]
