"""The order of the passes, and what a compilation that fails leaves behind."""

import numpy as np
import pytest

import symfx as sx
import symfx.tensor as T
from symfx.util.renamed import PASSES

FP8 = sx.float_format("float8_e4m3fn")


def test_each_of_the_rounding_passes_adds_its_own_nodes():
    x, W = T.matrix("x"), sx.shared(np.ones((2, 2), "float32"), "W")
    number = sx.Scaled(sx.float_format("float8_e4m3fn", rounding="stochastic"))
    precision = sx.Precision(number, accumulator=sx.float_format("float16"))
    updates = [(W, W - sx.grad((x @ W).sum(), W))]
    f = sx.function([x], updates=updates, precision=precision, device="cpu", lazy=True)
    f(np.eye(2))
    listings = {name: sx.dprint(f, name, "str") for name in f.passes if name not in PASSES}

    def first_with(text):
        return next(name for name, listing in listings.items() if text in listing)

    texts = ["Quantize", ".grad,", "Dot{float16}", "Dither", "FloatScale", "Overflow", "OrderedDot"]
    assert [first_with(text) for text in texts] == [
        "quantize",
        "grad",
        "set_accumulators",
        "seed_rounding",
        "attach_scales",
        "instrument",
        "accumulate",
    ]


def test_a_pass_that_few_graphs_need_is_listed_only_if_it_ran():
    x = T.vector("x")
    doubled, _ = sx.scan(lambda h: (h * 2, sx.until(h.sum() > 9)), None, x, n_steps=9)
    outputs = {"float16": x.astype("float16") + 1, "host_loops": doubled, None: x + 1}
    for name, output in outputs.items():
        passes = sx.function([x], output, device="numpy").passes
        assert {"float16", "host_loops"} & passes.keys() == {name} - {None}


def trainer(precision, forgets_an_input=False):
    x, extra = T.matrix("x"), T.scalar("extra")
    W = sx.shared(np.linspace(-1, 1, 16, dtype="float32").reshape(4, 4), "W")
    cost = (sx.mark(T.tanh(x @ W), "h") ** 2).sum() * extra
    inputs = [x] if forgets_an_input else [x, extra]
    return sx.function(inputs, cost, [(W, W - sx.grad(cost, W))], None, precision, "numpy")


@pytest.mark.parametrize(
    "number",
    [sx.DynamicFixed(6, rounding="stochastic"), sx.Scaled(FP8, history=2)],
    ids=["noise", "history"],
)
def test_a_failed_compilation_leaves_the_precision_as_it_was(number, tmp_path):
    """So the next function gets the names, the state and the results that it would get alone."""
    fresh, used = sx.Precision(number), sx.Precision(number)
    with pytest.raises(sx.MissingInputError):
        trainer(used, forgets_an_input=True)
    assert not used.sites and used.report() == fresh.report()

    found = []
    for precision in (fresh, used):
        train = trainer(precision)
        losses = [train(np.eye(4), 0.3) for _ in range(3)]
        sx.save(tmp_path / "state.npz", train)
        with np.load(tmp_path / "state.npz") as state:
            found.append((losses, list(precision.sites), list(state)))
    assert found[0] == found[1]
    assert "W.weight" in used.sites
