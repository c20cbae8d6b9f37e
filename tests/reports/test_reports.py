import csv
import json
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from matplotlib.image import imread

from benchrunner.reports.cells import shade
from tests.support import need, rows

HOSTILE = "=1+1 <script>document.title='x'</script><img src=x> ]]> \x01|"


@pytest.fixture
def runs(scripted):
    scripted("--out", "good")
    assert scripted("--baseline", "good", "--max-new-tokens", 12, sees=300).code == 1
    scripted("--out", "<b>odd", "--max-new-tokens", 80, reply=json.dumps(HOSTILE))
    # The tiny tokenizer has no control characters, so this one goes in by hand.
    path = Path("<b>odd/preds_passkey.jsonl")
    path.write_text("".join(json.dumps(row | {"prediction": HOSTILE}) + "\n" for row in rows(path)))
    return ["good", "run", "<b>odd"]


def test_every_format_keeps_text_as_text(cli, runs):
    names = ["all.html", "all.png", "all.md", "all.csv", "all.xml"]
    assert cli("report", *runs, *(f"--out={name}" for name in names)).code == 0
    assert "<script" not in Path("all.html").read_text() and "&lt;script" in Path("all.html").read_text()
    assert imread("all.png").shape[0] > 400
    assert "## \\<b\\>odd: FAIL" in Path("all.md").read_text()
    with Path("all.csv").open(newline="") as file:
        table = list(csv.DictReader(file))
    assert len(table) == 120 and table[-1]["prediction"].startswith("'=1+1 <script>")
    suites = {suite.get("name"): suite for suite in ElementTree.parse("all.xml").getroot()}
    assert [suites[name].get("failures") for name in runs] == ["0", "3", "2"]


def test_a_run_without_a_verdict_is_never_reported_as_passing(scripted, cli):
    scripted()
    Path("run/summary.json").unlink()
    cli("report", "run", "--out", "run.xml")
    assert int(ElementTree.parse("run.xml").find("testsuite").get("errors")) > 0
    assert cli("report", "run", "--out", "run.pdf").refused(".html") and cli("report", "nowhere").refused("not a run")


def test_shades_darken_in_grey_and_keep_their_text_legible():
    def luminance(colour):
        channels = [int(colour[at : at + 2], 16) / 255 for at in (1, 3, 5)]
        return sum(w * ((c + 0.055) / 1.055) ** 2.4 for w, c in zip((0.2126, 0.7152, 0.0722), channels, strict=True))

    shades = [shade(score / 20) for score in range(21)]
    greys = [luminance(colours["paper"]) for colours in shades]
    assert greys == sorted(greys)
    for colours, grey in zip(shades, greys, strict=True):
        low, high = sorted([grey, luminance(colours["ink"])])
        assert (high + 0.05) / (low + 0.05) >= 4.5


@pytest.mark.system
def test_the_report_in_chromium(runs):
    from selenium import webdriver

    need("chromium", "chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in (
        "headless",
        "disable-gpu",
        "disable-background-networking",
        "disable-component-update",
        "disable-sync",
    ):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.get(Path("run/report.html").absolute().as_uri())
        text = browser.find_element("tag name", "body").text
        marks = [
            "What was judged",
            "Against what",
            "FAIL",
            "length \\ depth",
            "Score against length",
            "Against the baseline",
            "Failures",
            "Provenance",
        ]
        assert [text.index(mark) for mark in marks] == sorted(text.index(mark) for mark in marks)
        assert len(browser.find_elements("css selector", ".heatmap td[style]")) == 20
        assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
        assert browser.get_log("browser") == [] and len(browser.print_page()) > 10_000
        browser.set_window_size(500, 800)
        assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
        browser.get(Path("<b>odd/report.html").absolute().as_uri())
        assert browser.title == "benchrunner: fail" and not browser.find_elements("css selector", "script, img")
        assert "<script>" in browser.find_element("css selector", ".failures").text
