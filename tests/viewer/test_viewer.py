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
    assert "steps 0 to 2" in page.text_content("aside")
    assert not page.locator("b").count()


def rows_of(page):
    tab(page, "sites")
    heads = page.locator("th").all_inner_texts()
    rows = [row.locator("td").all_inner_texts() for row in page.locator("tbody tr").all()]
    return [dict(zip(heads, row, strict=True)) for row in rows]


def linear(format, rate=0, **options):
    x, W = T.matrix("x"), sx.shared(np.ones((1, 1), "float32"), "W")
    updates = [(W, W - rate * sx.grad(T.dot(x, W).sum(), W))]
    precision = sx.Precision(format, diagnostics=1)
    return sx.function([x], updates=updates, precision=precision, device="numpy", **options)


def test_a_long_curve_keeps_single_bad_steps(page, tmp_path):
    f = linear(sx.Fixed(8, 4))
    for step in range(1000):
        f(np.where(np.arange(100)[:, None] < 69 * (step in (301, 702)), 50, 0.01))
    page.goto(sx.show(f, tmp_path / "f.html").path.as_uri())
    tab(page, "sites")
    page.locator("tbody tr", has_text="W.preactivation").first.click()
    hints = page.locator(".plot.overflow title").all_text_contents()
    assert [hint for hint in hints if not hint.endswith(" 0%")] == [
        "step 301: 69%",
        "step 702: 69%",
    ]
    assert page.text_content(".plot.overflow .first") == "step 301: 69%"


def test_what_is_not_finite_comes_first(page, tmp_path):
    f = linear(sx.float_format("float16"), rate=1)
    for value in (1, np.nan, np.nan):
        f([[value]])
    page.goto(sx.show(f, tmp_path / "f.html").path.as_uri())
    assert "The first NaN or infinity was at step 1, in W.preactivation" in page.inner_text(
        "#notices"
    )
    row = rows_of(page)[0]
    assert row["not finite"] == "100.00%" and not row.get("SNR") and not row.get("overflow")


def test_the_table_is_that_of_the_report_and_sorts(page, tmp_path):
    f, _ = trainer()
    f.precision.sites[f"{NAME}.weight"].bits = 5
    page.goto(sx.show(f, tmp_path / "f.html").path.as_uri())
    lines = [line.split() for line in f.precision.report().splitlines()]
    for row in rows_of(page):
        assert " ".join(row.values()).split() in lines
    assert "of step 2" in page.inner_text("aside")
    for _ in range(2):
        page.get_by_role("button", name="bits").click()
    assert page.locator("tbody tr").first.locator("td").nth(3).inner_text() == "5"


def test_a_loop_with_until_is_on_the_page_in_the_profile_and_in_the_source(page, tmp_path):
    x = T.vector("x")

    def step(y):
        return T.exp2(y * 0) + y, sx.until(y.sum() >= 49)

    f = sx.function([x], T.tanh(sx.scan(step, outputs_info=x, n_steps=99)[0][-1]), device="cpu")
    f([0])
    profile = f.profile([0])
    (number,) = [n for n, kernel in enumerate(profile.kernels) if "exp2" in kernel.label]
    assert profile.kernels[number].label.startswith("50 times") and profile.host_seconds > 0
    assert "on the host" in repr(profile)
    assert "exp2" in f.source().split(f"def kernel{number}(")[1].split("def kernel")[0]
    page.goto(sx.show(f, tmp_path / "f.html").path.as_uri())
    tab(page, "kernels")
    assert "exp2" in page.locator(".node", has_text=f"kernel {number}, 50 times").text_content()
    assert page.locator(".node", has_text="on the host").count() == 1


@pytest.mark.parametrize("cause", ["the last batch", "check_finite"])
def test_there_is_a_page_when_the_step_cannot_run_again(cause, page, tmp_path):
    i, total = sx.shared(0), sx.shared(np.float32(1))
    factors = T.constant(np.float32([1e30, 1e30] if cause == "check_finite" else [2]))
    updates = {i: i + 1, total: total * factors[i]}
    f = sx.function([], updates=updates, check_finite=True, device="cpu")
    f()
    with pytest.raises((FloatingPointError, IndexError)):
        f()
    page.goto(sx.show(f, tmp_path / "f.html").path.as_uri())
    assert "the latest call cannot be repeated" in page.inner_text("#notices")
    tab(page, "kernels")
    assert page.locator(".node.kernel").count() and i.get_value() == 1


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
