"""The page in headless Chromium, with no network, and the DOT export."""

import shutil

import numpy as np
import pytest

import symfx as sx
import symfx.tensor as T
from symfx.util.renamed import PASSES

from tools.support import small_model

NAME = "</script><b>"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("the viewer's tests need Chromium on the PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture
def page(browser):
    context, problems = browser.new_context(offline=True), []
    page = context.new_page()
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda r: r.url.startswith("file:") or problems.append(r.url))
    yield page
    context.close()
    assert not problems


def trainer(device="cpu"):
    x, W = T.matrix(NAME), sx.shared(np.ones((3, 2), "float32"), NAME)
    updates = [(W, W - 0.1 * sx.grad(T.sum(T.tanh(T.dot(x, W))), W))]
    precision = sx.Precision(sx.DynamicFixed(8), diagnostics=1)
    f = sx.function([x], updates=updates, precision=precision, device=device, name=NAME)
    for _ in range(3):
        f(np.full((4, 3), 0.2))
    return f, W


def tab(page, name):
    page.locator("nav").get_by_text(name, exact=True).click()


def test_passes_kernels_and_sites_with_a_hostile_name(page, tmp_path):
    f, W = trainer("cpu")
    before = W.get_value()
    page.goto(sx.show(f, tmp_path / "f.html").path.as_uri())
    assert (W.get_value() == before).all() and f.precision.sites[f"{NAME}.weight"].steps == 3
    assert page.title().startswith(NAME)
    kinds = [type(node.op).__name__ for node in f.graph.toposort()]
    assert page.locator(".node.quantize").count() == kinds.count("Quantize")
    assert page.locator(".node.overflow", has_text="Overflow{").count() == kinds.count("Overflow")
    for name in f.passes.keys() - PASSES.keys():
        tab(page, name)
        assert page.locator(".node", has_text=NAME).count() >= 2
    tab(page, "input")
    assert not page.locator(".node.quantize").count()

    tab(page, "kernels")
    page.fill("#search", f"quantize{{{NAME}.weight.grad")
    page.press("#search", "Enter")
    assert "def kernel(" in page.inner_text("aside pre") and "µs" in page.inner_text("aside h2")
    tab(page, "sites")
    page.fill("#search", "weight.grad")
    page.locator("tbody tr:visible").click()
    assert page.inner_text("aside h2") == f"{NAME}.weight.grad"
    assert "steps 0 to 3" in page.text_content("aside")
    assert not page.locator("b").count()


def test_two_thousand_nodes_can_be_searched_and_zoomed(page, tmp_path):
    y = x = T.vector("x")
    for i in range(1000):
        y = T.tanh(y) + x
        y.name = f"y{i}."
    page.goto(sx.show(sx.function([x], y, device="numpy"), tmp_path / "f.html").path.as_uri())
    assert page.locator(".node").count() == 2002
    page.fill("#search", "y777.")
    page.press("#search", "Enter")
    box, canvas = (page.locator(name).bounding_box() for name in (".chosen", "#canvas"))
    assert abs(box["y"] - canvas["y"] - canvas["height"] / 2) < 30
    page.mouse.move(300, 300)
    page.mouse.wheel(0, -300)
    page.wait_for_function("camera.scale > 2")
    page.click("#fit")
    assert page.locator("#scene").bounding_box()["height"] <= canvas["height"]


def test_a_notebook_shows_the_same_page(page):
    page.set_content(small_model(sx.Precision(sx.Fixed(8, 4)), "numpy")[0]._repr_html_())
    page.frame_locator("iframe").locator(".node.quantize").first.wait_for(state="attached")
    assert not page.locator(".node").count()


def test_dot_keeps_names_as_text():
    dot = sx.to_dot(sx.quantize(T.vector('a"\\ ]; &lt;'), sx.Fixed(8, 4)))
    assert r'label="a\"\\ ]; &amp;lt;\nfloat32(?,)"' in dot
    assert 'label="Quantize{Fixed(8, 4)}", shape=box, fillcolor="#ffd98e"' in dot
    assert dot.count("->") == 4
