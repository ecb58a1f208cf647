"""The examples in docstrings, in the docs and in examples/ all run."""

import doctest
import re
import runpy
import sys

import pytest

import symfx.cli

from tools.support import ROOT, output_of

PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


def test_docstrings():
    modules = {module for name, module in sys.modules.items() if name.startswith("symfx.")}
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages(page, tmp_path):
    """A page's blocks run as one program. A `text` block after one shows what it prints."""
    blocks = re.findall(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", page.read_text(), re.S)
    if any("transformers" in code for code, _ in blocks):
        pytest.importorskip("transformers")
    (tmp_path / "page.py").write_text("\n".join(code for code, _ in blocks))
    printed = output_of("page.py", cwd=tmp_path)
    for _, expected in blocks:
        assert expected in printed
    if page.name == "tutorial.md":
        assert {"curves.png", "search.png", "failing.html"} <= {x.name for x in tmp_path.iterdir()}


def test_every_link_and_picture_of_the_manual_exists():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
                assert anchor in anchors, (page.name, path, anchor)


def percentages(example, *args):
    return list(
        map(float, re.findall(r"(\d+\.\d+)%", output_of(ROOT / "examples" / example, *args)))
    )


@pytest.mark.slow
@pytest.mark.parametrize("example", ["maxout.py", "binary_connect.py"])
def test_classifiers_learn(example):
    assert percentages(example)[-1] < 20


def test_stochastic_rounding_beats_nearest():
    wide, nearest, stochastic = percentages("stochastic_rounding.py")
    assert stochastic < wide + 3 and nearest > wide + 10


@pytest.mark.thorough
def test_the_transformer_learns_in_each_format():
    assert [right > 90 for right in percentages("transformer.py")] == [True] * 3


@pytest.mark.thorough
@pytest.mark.parametrize("format", ["float32", "fp8"])
@pytest.mark.parametrize(
    "example", ["digit_strips.py", "image_lstm.py", "language_model.py", "dag.py"]
)
def test_the_librarys_examples_learn(example, format):
    assert max(percentages(example, format)) < 25


def test_the_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "reference.py"))["page"]()
    assert (ROOT / "docs" / "api.md").read_text("utf-8") == page, "run python docs/reference.py"
    names = [name for module in (symfx, symfx.nn, symfx.tensor.nnet) for name in module.__all__]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_every_public_name_has_a_description():
    entries = re.findall(
        r"- \*\*`(.*?)`\*\*(?:`.*?`(?= |$))?(.*)",
        (ROOT / "docs" / "api.md").read_text("utf-8"),
        re.M,
    )
    assert len(entries) > 400
    assert [name for name, description in entries if not description] == []
