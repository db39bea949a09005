"""HTML reports rendered in Chromium."""

import shutil
from dataclasses import replace

import pytest

import feint
from tests.reports.factories import (
    MARKUP,
    classify_by_brightness,
    create_agent_run,
    create_classifier_run,
    create_uniform_images,
)

OFFLINE_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="run `pip install playwright`")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on PATH: `apt-get install chromium`")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE_ARGUMENTS)


def create_classifier_result(directory):
    run = create_classifier_run([0.01, 0.3, 0.05], names=[MARKUP, "light"])
    return replace(run, model=MARKUP, records=[replace(r, name=MARKUP * 3) for r in run.records])


def create_agent_result(directory):
    return replace(create_agent_run(feint.ObservationThreat(eps=1, scale=1), out=directory), policy=MARKUP)


def create_sweep(directory):
    data = feint.Data(*create_uniform_images([0.01, 0.3, 0.15]), class_names=[MARKUP, "light"])
    return feint.sweep(classify_by_brightness, data, threat=feint.Threat(), eps=[0.1, 0.2], budget=40)


def create_comparison(directory):
    return feint.compare(
        {
            MARKUP: create_classifier_run([0.01, 0.02], None),
            "b": create_classifier_run([0.01, 0.02], None, seed=1),
        }
    )


@pytest.mark.parametrize(
    "create_result", [create_classifier_result, create_agent_result, create_sweep, create_comparison]
)
def test_page_loads_offline_without_errors_at_phone_width(create_result, browser, tmp_path):
    file = create_result(tmp_path / "run").report(tmp_path / "page.html")
    page, events, requests = browser.new_page(viewport={"width": 360, "height": 740}), [], []
    for event in ("console", "pageerror", "dialog", "requestfailed"):
        page.on(event, lambda payload: events.append(payload))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(file.as_uri())

    assert MARKUP in page.inner_text("main") and not page.locator("script, img[src=x]").count()
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("svg path").count() > 0
    assert (
        min(
            page.evaluate(
                "[...document.querySelectorAll('svg text')].map(e => e.getBoundingClientRect().height)"
            )
        )
        >= 11
    )
    assert not events and [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
    page.close()


def test_notebook_cell_does_not_change_surrounding_styles(browser):
    page = browser.new_page()
    style_script = "[...document.querySelectorAll('body, #own, #own *')].map(e => "
    style_script += (
        "['font', 'margin', 'color', 'background', 'strokeLinejoin'].map(name => getComputedStyle(e)[name]))"
    )
    host_html = (
        "<div id=own><h1>a</h1><h2>b</h2><p>c</p><pre>d</pre><table><tr><td>e</table><svg><path/></svg></div>"
    )
    page.set_content(host_html)
    before = page.evaluate(style_script)
    page.set_content(host_html + create_classifier_run([0.01, 0.3])._repr_html_())
    assert page.evaluate(style_script) == before and "cuts accuracy" in page.inner_text(".feint")
    page.close()
