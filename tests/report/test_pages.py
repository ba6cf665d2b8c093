"""The pages in a real browser. TRT_MIGRATE_SCREENSHOTS names a folder that gets their pictures."""

import os
import shutil
from pathlib import Path

import pytest

import migrate
from legacy_uff_samples.ssd import recipe
from tests.diagnosis.faults import deep, spoil_convolution
from tests.evaluation import sets
from tests.helpers import save
from tests.zoo.models import with_op, zoo_of

MARKUP = "<img src=x onerror=document.title='run'>"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if (
        program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    ) is None:
        pytest.skip("there is no Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, request):
    """Open a page offline. It must ask for no other file, and fit a phone as well as a desktop."""
    context = browser.new_context(offline=True)

    def open_page(path):
        page, asked, complaints = context.new_page(), [], []
        page.on("request", lambda sent: asked.append(sent.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(path.as_uri())
        assert ([url for url in asked if not url.startswith("data:")], complaints) == ([path.as_uri()], [])
        for width in (390, 1100):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("TRT_MIGRATE_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{request.node.name}.png"), full_page=True)
        return page

    yield open_page
    context.close()


def test_an_image_model(show, tmp_path):
    result = migrate.convert(save(tmp_path, deep, f"{MARKUP}.pb"), tmp_path / "out")
    page = show(result.path / "report.html")
    assert page.locator("body > :first-child h1").inner_text() == result.verdict
    assert MARKUP in page.locator("header").inner_text()
    assert page.locator("#errors .bar").count() == len(result.comparisons)
    sizes = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
    assert len(sizes) >= 2
    assert min(sizes) > 0
    compile(page.locator("#snippet").inner_text(), "snippet", "exec")


def test_a_detector(show, tmp_path):
    result = migrate.convert(save(tmp_path, recipe.model), tmp_path / "out", inputs={"image_tensor": "1x96x96x3"})
    panels = show(result.path / "report.html").locator("figure:has(.box)")
    assert panels.count() == 2
    assert panels.first.locator(".box").count() == panels.last.locator(".box").count() > 1


def test_a_summary(show, tmp_path):
    zoo = zoo_of(tmp_path / "zoo", 2)
    for name, op in ((MARKUP, "Qr"), ("first", "Svd"), ("second", "Svd")):
        save(zoo, with_op(op), f"{name}.pb")
    page = show(migrate.batch(zoo, tmp_path / "out", build=False).path / "summary.html")
    assert page.locator("#causes b").all_inner_texts() == ["op Svd", "op Qr"]
    assert page.locator("img").count() == 0
    page.locator("#causes").get_by_text(MARKUP).click()
    assert "Qr" in page.locator("#unconverted").inner_text()


def test_a_diagnosis(show, tmp_path):
    bundle = migrate.convert(save(tmp_path, deep), tmp_path / "out", build=False).path
    spoil_convolution(bundle, 0.5)
    page = show(migrate.diagnose(bundle).path / "diagnosis.html")
    assert "conv3" in page.locator("h1").inner_text()
    assert page.locator("svg circle").count() >= 6


def test_an_evaluation(show, tmp_path):
    sets.class_folders(tmp_path / "set", *sets.striped(24), [f"{number}{MARKUP}" for number in range(8)])
    found = migrate.evaluate(sets.classifier(tmp_path / "bundle", damage=0.1), tmp_path / "set")
    page = show(found.page_path)
    assert page.locator("h1").inner_text() == found.verdict
    assert page.locator("section").first.inner_text().count(MARKUP) == 4  # The file, the label and both answers
    assert page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)") == [12] * 12
