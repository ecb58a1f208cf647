"""Time the viewer's pages of three networks in Chromium, beside an empty page: viewer.py [FOLDER].

It needs Playwright and Chromium. The folder gets each page, and its picture in light and in dark.
"""

import shutil
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

import symfx as sx
import symfx.tensor as T
from symfx import nn, optim
from symfx.gpt.model import Gpt

STEPS = 21
rng = np.random.default_rng(0)


def gpt():
    """Twelve blocks in NVFP4, but for the last in FP8 and the head in float."""
    model = Gpt(characters=65, seed=0, blocks=12)
    x, y = T.imatrix("x"), T.imatrix("y")
    loss = nn.softmax_cross_entropy(model(x).reshape((-1, 65)), y.flatten()).mean()
    layers = {"h11.*": sx.recipe("fp8"), "head": None}
    precision = sx.Precision(sx.recipe("nvfp4"), layers=layers, diagnostics=5)
    updates = optim.adam(loss, model.params, learning_rate=1e-3)
    train = sx.function([x, y], loss, updates, precision=precision, name="train")
    for text in rng.integers(65, size=(STEPS, 8, 65)):
        train(text[:, :-1], text[:, 1:])
    return train


def resnet():
    """ResNet-20 in int8."""
    model = nn.Module()
    model.layers = []

    def unit(name, h, inputs, outputs, size, stride=1):
        conv = nn.Conv2d(name, inputs, outputs, size, rng, stride, size // 2, bias=False)
        norm = nn.BatchNorm(f"{name}.norm", outputs)
        model.layers += [conv, norm]
        return norm(conv(h), training=True)

    x, y = T.tensor4("x"), T.ivector("y")
    h, inputs = T.nnet.relu(unit("stem", x, 3, 16, 3)), 16
    for i, width in enumerate([16] * 3 + [32] * 3 + [64] * 3):
        name, stride = f"stage{i // 3}.block{i % 3}", width // inputs
        inner = T.nnet.relu(unit(f"{name}.conv0", h, inputs, width, 3, stride))
        skip = unit(f"{name}.skip", h, inputs, width, 1, stride) if stride > 1 else h
        h, inputs = T.nnet.relu(unit(f"{name}.conv1", inner, width, width, 3) + skip), width
    model.head = nn.Linear("head", 64, 10, rng)
    loss = nn.softmax_cross_entropy(model.head(h.mean((2, 3))), y).mean()
    updates = optim.momentum(loss, model.params, learning_rate=0.05) | model.updates
    precision = sx.Precision(sx.recipe("int8"), diagnostics=5)
    train = sx.function([x, y], loss, updates, precision=precision, name="train")
    for _ in range(STEPS):
        train(rng.normal(size=(16, 3, 32, 32)), rng.integers(10, size=16))
    return train


def lstm():
    """Two layers in a fixed point that is too coarse for their gradients."""
    model = nn.Module()
    model.embedding = nn.Embedding("words", 100, 64, rng)
    model.gates = [nn.Linear(f"lstm{i}.W", 64, 256, rng) for i in range(2)]
    model.head = nn.Linear("head", 64, 100, rng)
    x, y = T.imatrix("x"), T.imatrix("y")
    h = model.embedding(x)
    for i, gates in enumerate(model.gates):
        h = nn.lstm(gates(h), model.parameter(f"lstm{i}.V", rng.normal(0, 0.1, (64, 256))))[0]
    loss = nn.softmax_cross_entropy(model.head(h).reshape((-1, 100)), y.flatten()).mean()
    precision = sx.Precision(sx.Fixed(14, 11), diagnostics=5)
    updates = optim.sgd(loss, model.params, learning_rate=0.5)
    train = sx.function([x, y], loss, updates, precision=precision, name="train")
    for text in rng.integers(100, size=(STEPS, 21, 16)):
        train(text[:-1], text[1:])
    return train


def seconds_to_open(browser, path, scheme="light"):
    """Open a page in a new window and photograph it. The time is until it has been drawn."""
    size = {"width": 1280, "height": 800}
    page = browser.new_page(viewport=size, color_scheme=scheme, offline=True)
    start = time.perf_counter()
    page.goto(path.resolve().as_uri())
    page.wait_for_selector("#view[aria-busy=false]")
    page.screenshot(path=path.with_name(f"{path.stem}-{scheme}.png"))
    seconds = time.perf_counter() - start
    page.close()
    return seconds


def main(folder="symfx-results/viewer"):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    empty = folder / "empty.html"
    empty.write_text('<p id="view" aria-busy="false">empty</p>')
    print("| Network | Nodes | Writing, s | MB | Opening, s | An empty page, s |")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        for network in (gpt, resnet, lstm):
            train = network()
            start = time.perf_counter()
            path = sx.show(train, folder / f"{network.__name__}.html").path
            writing = time.perf_counter() - start
            turns = [
                (seconds_to_open(browser, path, scheme), seconds_to_open(browser, empty))
                for scheme in ["light", "dark"] * 3
            ]
            own, peer = map(statistics.median, zip(*turns, strict=True))
            size = (
                f"{len(train.graph.toposort()):,} | {writing:.1f} | {path.stat().st_size / 1e6:.1f}"
            )
            print(f"| `{network.__name__}` | {size} | {own:.2f} | {peer:.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
