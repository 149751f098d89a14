"""The report in a real browser, on a desktop, on a phone and in print."""

import ast
import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape

import numpy as np
import pandas as pd
import pytest
lazy from playwright.sync_api import sync_playwright

import fsengine
from fsengine.inspection.description import describe_features
from fsengine.report import wording
from fsengine.report.page import render_report
from fsengine_tasks.artifacts import escape_markdown
from helpers import make_noise_frame, make_planted_frame

MARKUP_LABELS = {
    "c0": "<script>document.title='ran'</script>",
    "c1": r"$\x$ a|b",
    "c2": "</script><i>",
}
LONG_LABEL = "dwelling_type_as_recorded_by_the_county_assessor_in_the_latest_survey"
LEVELS = [f"One_Story_1946_and_Newer_All_Styles_variant_{k}" for k in range(4)]
DESKTOP_WIDTH, PHONE_WIDTH = 1280, 390
BROWSER_ARGUMENTS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
BROWSER_ARGUMENTS += ["--disable-background-networking", "--disable-component-update"]
pytestmark = pytest.mark.xdist_group("report")


@pytest.fixture(scope="module")
def browser():
    """Playwright holds an event loop, so it must not outlive this module's tests."""
    if not (executable := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=BROWSER_ARGUMENTS)


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


@pytest.fixture
def open_report(tab, tmp_path):
    """Load a report. The test fails on any JavaScript error or network request."""
    errors = []
    listeners = {
        "pageerror": lambda error: errors.append(error),
        "request": lambda request: request.url.startswith("file:") or errors.append(request.url),
    }

    def load_page(selection, width=DESKTOP_WIDTH, fragment="", theme="light"):
        description = None
        if selection.features:
            table, terms = selection.table(), selection.interactions
            description = describe_features(table, selection.target, terms)
        file = tmp_path / "report.html"
        file.write_text(render_report(selection, description), encoding="utf-8")
        tab.set_viewport_size({"width": width, "height": 700})
        tab.emulate_media(color_scheme=theme)
        tab.goto(file.as_uri() + fragment)
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield load_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not errors


@pytest.fixture(scope="module")
def housing_selection():
    """Long names, timestamps, a target in millions, and more columns than fit the first screen."""
    frame, rng = make_noise_frame(500, 30)
    kind, hours = rng.integers(0, 4, 500), rng.uniform(0, 40, 500)
    frame["price"] = 9e6 + 1e6 * (kind + hours / 12 + frame.c0 + rng.normal(0, 0.4, 500))
    frame[LONG_LABEL] = np.array(LEVELS)[kind]
    frame["seen"] = pd.Timestamp("2026-03-01") + pd.to_timedelta(hours, "h")
    names = {"c0": "Garage_Type", "c1": "discount %", "c2": "zone a+b&c=50%25"}
    return fsengine.select(frame.rename(columns=names), "price")


def get_visible_labels(page):
    return page.locator(".column .name:visible").all_inner_texts()


def test_header_has_the_scores_and_each_subset_can_be_copied(open_report, housing_selection):
    page = open_report(housing_selection)
    header = page.inner_text("header")
    assert all(
        sentence in header
        for sentence in [
            wording.format_title(housing_selection),
            *wording.get_headline(housing_selection),
        ]
    )
    for key in ("selected", "all_columns"):
        assert f"{housing_selection.metric[key]:.3f}" in header
    assert ast.literal_eval(page.inner_text("#the-list")) == housing_selection.features
    page.locator(".point").first.click()
    assert ast.literal_eval(page.inner_text("#the-list")) == housing_selection.at(1)
    page.select_option("#the-size", label="2 columns")
    page.click("#the-copy")
    page.press("#the-search", "ControlOrMeta+v")
    assert ast.literal_eval(page.input_value("#the-search")) == housing_selection.at(2)


def test_search_ignores_case_and_separators(open_report, housing_selection):
    page = open_report(housing_selection)
    for query, name in [("garage type", "Garage_Type"), ("DISCOUNT %", "discount %")]:
        page.fill("#the-search", query)
        assert get_visible_labels(page)[0] == name
        assert LONG_LABEL not in get_visible_labels(page)
    page.fill("#the-search", "no such thing")
    assert page.inner_text("#the-count") == "0 of 32 columns match."


def test_fragment_scrolls_to_its_column(open_report, housing_selection):
    page = open_report(housing_selection, fragment="#discount %")
    fragments = {"#Garage_Type": "Garage_Type", "#zone%20a+b&c=50%2525": "zone a+b&c=50%25"}
    for fragment, name in {"": "discount %", **fragments}.items():
        if fragment:
            page.evaluate("fragment => { scrollTo(0, 0); location.hash = fragment; }", fragment)
        row = page.locator(".linked").filter(has=page.get_by_text(name, exact=True))
        assert 0 < row.bounding_box()["y"] < 700


@pytest.mark.parametrize("width", [DESKTOP_WIDTH, PHONE_WIDTH])
def test_no_text_overflows_the_viewport(open_report, housing_selection, width):
    page = open_report(replace(housing_selection, interactions=[[LONG_LABEL, "seen"]]), width)
    assert page.locator("#the-interactions .shade").count() >= 16
    overflowing = page.evaluate(
        """() => [...document.querySelectorAll("h1, p, td, th, figcaption, [role=row] > *")]
            .filter((element) => element.checkVisibility())
            .filter((element) => element.scrollWidth > element.clientWidth + 1
                || element.getBoundingClientRect().right > innerWidth)
            .map((element) => element.textContent)"""
    )
    assert overflowing == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert all(
        element.bounding_box()["width"] > 200 for element in page.locator(".columns .why").all()
    )
    labels = page.locator(".effect [role=rowheader]").all_inner_texts()
    assert len(set(labels)) == len(labels)
    assert set(LEVELS) <= set(labels)
    assert re.search(r"\d\d,\d{3},\d{3}", page.inner_text("#the-effects"))


def test_dark_theme_follows_the_system(open_report, housing_selection):
    for theme in ("light", "dark"):
        page = open_report(housing_selection, theme=theme)
        foreground, background = (
            np.mean([int(channel) for channel in re.findall(r"\d+", colour)])
            for colour in page.evaluate(
                "(s => [s.color, s.backgroundColor])(getComputedStyle(document.body))"
            )
        )
        assert (foreground - background if theme == "dark" else background - foreground) > 150


def test_print_layout_has_every_column_and_the_bars(open_report, housing_selection, tmp_path):
    if not shutil.which("pdftotext"):
        pytest.skip("Poppler is not installed")
    page = open_report(housing_selection, theme="dark")
    page.fill("#the-search", "garage")
    page.pdf(path=(file := tmp_path / "report.pdf"))
    printed = "".join(subprocess.check_output(["pdftotext", "-raw", file, "-"], text=True).split())
    for row in housing_selection.verdicts:
        assert "".join(row["column"].split()) in printed
        assert "".join(row["reason"].split()) in printed
    assert "target:price" in printed  # the spec, which is collapsed on screen
    pixels = subprocess.check_output(["pdftoppm", "-r", "50", "-l", "1", file])
    assert bytes.fromhex("3aa59e") * 15 in pixels


def test_ten_thousand_columns_can_be_searched(open_report, housing_selection):
    rows = [{"column": f"g{k}", "verdict": "no evidence", "reason": "noise"} for k in range(10_000)]
    page = open_report(replace(housing_selection, features=[], verdicts=rows), fragment="#g9876")
    assert "None of the 10,000 columns" in page.inner_text("h1")
    assert page.inner_text(".linked .name") == "g9876"
    page.fill("#the-search", "g987")
    assert get_visible_labels(page) == ["g987", *(f"g987{digit}" for digit in range(10))]


def test_periods_substitutes_and_assessment_are_shown(open_report):
    frame = make_planted_frame(500, 3).assign(day=np.arange(500), duplicate=lambda f: 2 * f.c0)
    selection = fsengine.select(frame, "y", columns={"time": "day"}, assess={"folds": 2})
    page = open_report(selection, PHONE_WIDTH)
    assert page.locator("#the-periods .shade").count() == selection.by_period.size > 0
    assert set(page.locator(".stand-ins").all_inner_texts()) in (
        {"no single column", "duplicate"},
        {"no single column", "c0"},
    )
    assert wording.describe_assessment(selection) in page.inner_text("main")


def test_markup_in_labels_is_escaped(open_report, tmp_path):
    frame = (
        make_planted_frame()
        .assign(y=lambda f: np.where(f.y > 1, "<u>$a^$", "b"))
        .rename(columns=MARKUP_LABELS)
    )
    selection = fsengine.select(frame, "y")
    page = open_report(selection)
    assert set(MARKUP_LABELS.values()) <= set(get_visible_labels(page))
    assert page.title() == "Features for y"
    assert ast.literal_eval(page.inner_text("#the-list")) == selection.features
    for html in (page.content(), selection._repr_html_(), selection.summary()._repr_html_()):
        assert "<u>" not in html
        assert "<script>document" not in html
    selection.plot().savefig(tmp_path / "plot.png")  # raises if a label is parsed as mathtext
    for name in MARKUP_LABELS.values():
        assert unescape(escape_markdown(name)) == name
        assert not set(escape_markdown(name)) & set("<>|$\\")
