import pytest

import qwright
from tests.browser import chromium
from tests.page import reports
from tests.page.models import marked_up_model
from tests.page.reports import HOSTILE, MARKUP, with_each

pytestmark = pytest.mark.backend

REPORTS = {
    "20 layers": reports.full,
    "2,000 layers": lambda: reports.full(2000, bad=1234),
    "long names": lambda: with_each(reports.full(), str, lambda text: text + HOSTILE + "W" * 900),
    "shapes": lambda: with_each(reports.shapes(30), str, lambda text: text + "W" * 900),
}
STICKING_OUT = """
document.querySelectorAll("details").forEach(fold => fold.open = true);
[...document.querySelectorAll("main *")].filter(element => {
    const box = element.getBoundingClientRect();
    return box.width && (box.left < 0 || box.right > document.documentElement.clientWidth);
}).slice(0, 3).map(element => element.outerHTML.slice(0, 200))
"""
COLLIDING_TICKS = """
[...document.querySelectorAll(".plot")].flatMap(plot => {
    const ticks = [...plot.querySelectorAll(".axis + text")].map(t => t.getBoundingClientRect());
    return ticks.slice(1).filter((box, before) => box.left < ticks[before].right);
}).length
"""


@pytest.fixture(scope="module")
def tab():
    with chromium() as page:
        yield page


@pytest.fixture
def show(tab, tmp_path):
    def opened(text, width=1000):
        (path := tmp_path / "r.html").write_text(text, encoding="utf-8")
        tab.open(path.as_uri(), width=width)
        return path.as_uri()

    return opened


@pytest.mark.parametrize("width", [360, 760, 1280])
@pytest.mark.parametrize("name", REPORTS)
def test_a_page_loads_nothing_and_fits_its_window(tab, show, name, width):
    url = show(REPORTS[name]().to_html(), width)
    assert tab.evaluate(STICKING_OUT) == []
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    assert tab.evaluate(COLLIDING_TICKS) == 0
    assert (tab.requests(), tab.errors()) == ([url], [])
    assert tab.evaluate("window.hit ?? document.querySelector('script, img')") is None


def test_a_models_markup_stays_text(tab, show):
    model = marked_up_model()
    report = qwright.compare(model, qwright.quantize(model, verify=False).model, layers=True)
    url = show(report.to_html())
    assert f"0{MARKUP}" in tab.evaluate("document.body.innerText")
    assert tab.evaluate("document.querySelectorAll('script, img').length") == 0
    assert (tab.requests(), tab.errors()) == ([url], [])


def test_the_policy_would_stop_a_script(tab, show):
    show(reports.plain().to_html().replace("<main>", "<main><script>window.hit = 1</script>"))
    assert tab.evaluate("[document.scripts.length, window.hit]") == [1, None]


def test_one_bad_layer_among_thousands_shows_on_a_phone(tab, show):
    show(reports.full(2000, bad=1234).to_html(), 360)
    width, height = tab.evaluate("""
        [...document.querySelectorAll(".plot .own")].map(bar => bar.getBoundingClientRect())
        .map(box => [box.width, box.height]).sort((a, b) => b[1] - a[1])[0]""")
    assert width >= 0.9
    assert height > 150


def test_the_page_follows_the_colour_scheme(tab, show):
    show(reports.plain().to_html())
    brightness = {}
    for scheme in ("dark", "light"):
        feature = {"name": "prefers-color-scheme", "value": scheme}
        tab.call("Emulation.setEmulatedMedia", features=[feature])
        paper = "+getComputedStyle(document.body).backgroundColor.match(/\\d+/)"
        brightness[scheme] = tab.evaluate(paper)
    assert 0 < brightness["dark"] < 60 < 200 < brightness["light"]
