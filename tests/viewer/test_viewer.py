"""The page in headless Chromium, with no network, and the DOT export."""

import re
import shutil

import numpy as np
import pytest

import symfx as sx
import symfx.tensor as T
from symfx import nn, optim
from symfx.gpt.model import Gpt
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


def settled(page):
    page.wait_for_selector("#view[aria-busy=false]")


def visit(page, f, tmp_path, address=""):
    page.goto(f"{sx.show(f, tmp_path / 'f.html').path.as_uri()}#{address}")
    settled(page)


def tab(page, name):
    page.locator("nav").get_by_text(name, exact=True).click()
    settled(page)


def choose(page, label, value):
    page.select_option(f"#{label}", value)
    settled(page)


def details(page):
    page.wait_for_selector("aside h2")
    return page.inner_text("aside")


def test_every_view_with_a_hostile_name(page, tmp_path):
    f, W = trainer("cpu")
    before = W.get_value()
    visit(page, f, tmp_path)
    assert (W.get_value() == before).all() and f.precision.sites[f"{NAME}.weight"].steps == 3
    assert page.title().startswith(NAME)
    page.locator(".layer", has_text=NAME).click()
    settled(page)
    kinds = [type(node.op).__name__ for node in f.graph.toposort()]
    assert page.locator(".node.quantize").count() == kinds.count("Quantize")
    assert page.locator(".node.overflow", has_text="Overflow{").count() == kinds.count("Overflow")
    for name in f.passes.keys() - PASSES.keys():
        choose(page, "Pass", name)
        assert page.locator(".node", has_text=NAME).count() >= 2
    choose(page, "Pass", "input")
    assert not page.locator(".node.quantize").count()

    tab(page, "Kernels")
    page.fill("#search", f"quantize{{{NAME}.weight.grad")
    page.press("#search", "Enter")
    assert "def kernel(" in details(page) and "µs" in page.inner_text("aside h2")
    tab(page, "Sites")
    page.fill("#search", "weight.grad")
    page.locator("tbody tr:visible").click()
    assert "at step 2" in details(page)
    assert page.inner_text("aside h2") == f"{NAME}.weight.grad"
    for name in ("Health", "Passes"):
        tab(page, name)
        assert page.locator("tbody tr").count() > 4 and not page.locator("b").count()


def rows_of(page):
    tab(page, "Sites")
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
        f(np.where(np.arange(100)[:, None] < 69 * (step in (301, 702)), 50, 0.0625))
    visit(page, f, tmp_path)
    assert "fine; overflow at step 301" in page.inner_text(".layer")
    tab(page, "Health")
    row = page.locator("tbody tr", has_text="W.preactivation").first
    bands = [band.get_attribute("title") for band in row.locator(".overflow").all()]
    assert bands == ["steps 300 to 309: overflow", "steps 700 to 709: overflow"]
    row.click()
    assert "first sampled at step 301" in details(page)
    hints = page.locator(".plot.overflow title").all_text_contents()
    assert [hint for hint in hints if not hint.endswith(" 0%")] == [
        "step 301: 69%",
        "step 702: 69%",
    ]
    assert page.text_content(".plot.overflow .first") == "step 301: 69%"
    page.hover(".plot.overflow .first", force=True)
    assert page.text_content(".plot.overflow .readout") == "step 301: 69%"


def test_what_is_not_finite_comes_first(page, tmp_path):
    f = linear(sx.float_format("float16"), rate=1)
    for value in (1, np.nan, np.nan):
        f([[value]])
    visit(page, f, tmp_path)
    assert "The first NaN or infinity was at step 1, in W.preactivation" in page.inner_text(
        "#notices"
    )
    assert page.inner_text(".attention").startswith("Not finite")
    row = rows_of(page)[0]
    assert row["not finite"] == "100.00%" and not row.get("SNR") and not row.get("overflow")


def test_the_table_is_that_of_the_report_and_sorts(page, tmp_path):
    f, _ = trainer()
    f.precision.sites[f"{NAME}.weight"].bits = 5
    visit(page, f, tmp_path)
    lines = [line.split() for line in f.precision.report().splitlines()]
    for row in rows_of(page):
        del row["health"]
        assert " ".join(row.values()).split() in lines
    assert "of step 2" in page.inner_text("#view")
    for _ in range(2):
        page.get_by_role("button", name="bits").click()
    assert page.locator("tbody tr").first.locator("td").nth(4).inner_text() == "5"
    tab(page, "Layers")
    assert "DynamicFixed(8) at 5 bits" in page.inner_text(".layer")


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
    visit(page, f, tmp_path)
    tab(page, "Kernels")
    assert re.search(
        rf"^{number}\b.*50 times.*exp2", page.locator(".kernel").nth(number).inner_text()
    )
    assert "on the host" in page.inner_text("#view")
    tab(page, "Nodes")
    assert "exp2" in page.locator(".part", has_text="Forward, in loop 1").last.inner_text()
    choose(page, "Pass", "expand")
    assert page.locator(".node", has_text="exp2").count() == 1


@pytest.mark.parametrize("cause", ["the last batch", "check_finite"])
def test_there_is_a_page_when_the_step_cannot_run_again(cause, page, tmp_path):
    i, total = sx.shared(0), sx.shared(np.float32(1))
    factors = T.constant(np.float32([1e30, 1e30] if cause == "check_finite" else [2]))
    updates = {i: i + 1, total: total * factors[i]}
    f = sx.function([], updates=updates, check_finite=True, device="cpu")
    f()
    with pytest.raises((FloatingPointError, IndexError)):
        f()
    visit(page, f, tmp_path)
    assert "the latest call cannot be repeated" in page.inner_text("#notices")
    tab(page, "Kernels")
    assert page.locator(".kernel").count() and i.get_value() == 1


def test_two_thousand_nodes_can_be_searched_and_followed(page, tmp_path):
    y = x = T.vector("x")
    for i in range(1000):
        y = T.tanh(y) + x
        y.name = f"y{i}."
    visit(page, sx.function([x], y, device="numpy"), tmp_path)
    page.fill("#search", "y777.")
    page.press("#search", "Enter")
    assert details(page).count("tanh") == 2
    assert page.locator(".node").count() == 2002
    assert 100 < page.locator(".chosen").bounding_box()["y"] < 600
    for expected in ("tanh", "add → y778."):
        page.locator("aside li a").last.click()
        settled(page)
        assert page.inner_text("aside h2") == expected
    page.go_back()
    settled(page)
    assert page.inner_text("aside h2") == "tanh"


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    """The address of the page of a 12-block GPT, whose last block has another recipe."""
    model, x = Gpt(11, seed=0, width=16, blocks=12), T.imatrix("x")
    loss = nn.softmax_cross_entropy(model(x).reshape((-1, 11)), x.flatten()).mean()
    precision = sx.Precision(sx.recipe("nvfp4"), layers={"head": None, "h11.*": sx.recipe("fp8")})
    updates = optim.sgd(loss, model.params, learning_rate=0.1)
    f = sx.function([x], loss, updates, precision=precision, device="numpy")
    f(np.arange(16).reshape(2, 8) % 11)
    return sx.show(f, tmp_path_factory.mktemp("gpt") / "gpt.html").path.as_uri()


FAINTEST_AND_SMALLEST = """() => {
  const light = (colour) => {
    const linear = (x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4);
    const [r, g, b] = colour.match(/[\\d.]+/g).map((x) => linear(x / 255));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const paper = light(getComputedStyle(document.body).backgroundColor);
  const styles = [...document.querySelectorAll("#view :is(td, th, span, p)")].map((x) => getComputedStyle(x));
  const contrasts = styles.map((x) => Math.max(light(x.color) / paper, paper / light(x.color)));
  return [paper, Math.min(...contrasts), Math.min(...styles.map((x) => parseFloat(x.fontSize)))];
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_transformer_opens_on_one_readable_screen(scheme, transformer, page):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(transformer)
    settled(page)
    names = page.locator(".layer .name").all_inner_texts()
    assert names[:14] == ["characters", *(f"h{i}.*" for i in range(12)), "head"]
    assert "fp8_e5m2 × fp8" in page.locator(".layer", has_text="h11.*").inner_text()
    assert "nvfp4 × nvfp4_2d" in page.locator(".layer", has_text="h10.*").inner_text()
    overflow = "({scrollWidth: w, scrollHeight: h, clientWidth, clientHeight}) => [w - clientWidth, h - clientHeight]"
    assert page.locator("#view").evaluate(overflow) == [0, 0]
    paper, contrast, size = page.evaluate(FAINTEST_AND_SMALLEST)
    assert (paper > 0.5) == (scheme == "light") and contrast >= 4.5 and size >= 12

    page.set_viewport_size({"width": 380, "height": 800})
    assert page.locator("#view").evaluate(overflow)[0] == 0
    assert page.locator(".layer", has_text="h11.*").get_by_text("fp8_e5m2 × fp8").is_visible()


def test_the_keyboard_leads_from_a_block_to_a_node_and_its_readers(transformer, page):
    page.goto(transformer)
    settled(page)

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
            settled(page)
        return page.evaluate("document.activeElement.innerText")

    assert "h0.*" in press("ArrowDown", "ArrowDown")
    assert "h0.up" in press("ArrowRight", "ArrowDown", "ArrowDown")
    press("Enter")
    assert page.input_value("#Layer") == "h0.up"
    assert [x.split()[0] for x in page.locator("summary").all_inner_texts()] == [
        "Forward", "Backward", "Update", "Counters",
    ]  # fmt: skip
    press("/")
    page.keyboard.type("h0.up.forward")
    press("ArrowDown", "End", "Enter")
    assert "float32(16, 64)" in details(page) and "Quantize{h0.up.forward.b, nvfp4_2d}" in details(
        page
    )
    press("Escape")
    assert page.locator("aside").is_hidden()
    press("4")
    assert page.inner_text("[aria-current]") == "Health"


def test_a_pass_marks_its_new_nodes_also_if_their_labels_are_old(page, tmp_path):
    x, W = T.vector("x"), sx.shared(np.ones(2, "float32"), "W")
    f = sx.function([x], sx.grad(T.sum(W * x * x), W), device="numpy")
    visit(page, f, tmp_path, "view=passes")
    page.locator("tr", has_text="It differentiates").click()
    settled(page)
    assert page.locator(".node.added", has_text="mul").count() == 2
    assert page.locator(".node:not(.added)", has_text="mul").count() == 0
    choose(page, "Pass", "stabilise")
    assert page.locator(".node", has_text="mul").count() == 2
    assert page.locator(".added").count() == 0


def test_kernels_sort_by_their_time(page, tmp_path):
    visit(page, trainer()[0], tmp_path, "view=kernels")
    page.get_by_role("button", name="time").click()
    shares = [float(x[:-1]) for x in page.locator("td:nth-child(3)").all_inner_texts()]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(100, abs=1)


def test_a_notebook_shows_the_same_page(page):
    page.set_content(small_model(sx.Precision(sx.Fixed(8, 4)), "numpy")[0]._repr_html_())
    frame = page.frame_locator("iframe")
    frame.locator(".layer").first.click()
    frame.locator(".node.quantize").first.wait_for()
    assert not page.locator(".node").count() and page.evaluate("location.hash") == ""


def test_dot_keeps_names_as_text():
    dot = sx.to_dot(sx.quantize(T.vector('a"\\ ]; &lt;'), sx.Fixed(8, 4)))
    assert r'label="a\"\\ ]; &amp;lt;\nfloat32(?,)"' in dot
    assert 'label="Quantize{Fixed(8, 4)}", shape=box, fillcolor="#ffd98e"' in dot
    assert dot.count("->") == 4
