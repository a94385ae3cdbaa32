import itertools
import shutil

import pytest

from gpuflow.tools.profile.measure import measure
from gpuflow.tools.profile.page import as_html
from gpuflow.tools.profile.verdict import judge
from tests.tools.support import N, X, branches, floats, kernel, spec, workload

BOXES = "all => all.map(each => each.getBoundingClientRect().toJSON())"


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs chromium on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a pipeline's profile. The page may neither complain nor ask for anything."""
    page, trouble, path = browser.new_page(viewport={"width": 1280, "height": 900}), [], tmp_path / "p.html"
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))

    def show(pipeline):
        profile = measure(workload("cpu", pipeline), 0.02)
        path.write_text(as_html(profile, judge(profile)))
        page.goto(path.as_uri())
        return page

    yield show
    page.close()
    assert trouble == []


def test_two_hundred_nodes_stay_readable(show):
    page = show(branches(100))
    boxes = page.eval_on_selector_all(".node rect", BOXES)
    labels = page.eval_on_selector_all(".node .name", BOXES)
    assert len(boxes) == page.locator("tbody tr").count() == 202
    for box, label in zip(boxes, labels, strict=True):
        assert label["height"] >= 12 and label["right"] <= box["right"]
    for a, b in itertools.combinations(boxes, 2):
        assert (
            a["right"] < b["left"]
            or b["right"] < a["left"]
            or a["bottom"] < b["top"]
            or b["bottom"] < a["top"]
        )
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.locator("#memory .bar").count() == 102

    page.fill("input", "second_99")
    page.locator("tbody tr:visible").click()
    (chosen,), (view,) = (page.eval_on_selector_all(it, BOXES) for it in (".node.chosen", "#graph .view"))
    assert view["left"] < chosen["left"] < view["right"] and view["top"] < chosen["top"] < view["bottom"]


def test_zooming_and_sorting(show):
    page = show(branches(2))
    content = page.locator("#timeline .zoomed")
    width = content.bounding_box()["width"]
    page.click("#timeline [data-zoom=in]")
    assert content.bounding_box()["width"] == pytest.approx(2 * width)
    page.click("th:has-text('CPU time')")
    times = page.eval_on_selector_all("td:nth-child(4)", "all => all.map(cell => +cell.dataset.key)")
    assert times == sorted(times, reverse=True)


def test_names_stay_text(show):
    name = "</title></svg><b id=bold>\"&amp;'"
    page = show(spec(X, floats("y"), kernel(name, "twice", "x", "y", N), name=name))
    assert page.locator("#bold").count() == 0
    assert page.title().startswith(name)
    assert name in page.locator("td:first-child").all_text_contents()
