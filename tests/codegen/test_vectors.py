"""The CPU's vector loops and the kernels of a row, in the shapes that change how they are written."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import symfx as sx
import symfx.tensor as T
from symfx.util.dtypes import SIGNED, UNSIGNED

from tools.support import run, symbolic


def whole_numbers(*shape):
    return np.random.default_rng(shape).integers(-8, 9, shape).astype("float32")


def compiled(build, *arrays):
    inputs = list(map(symbolic, arrays))
    f = sx.function(inputs, build(*inputs), device="cpu")
    return f(*arrays), f


@pytest.mark.parametrize("width", [2, 3, 7, 10, 17, 24, 150])
def test_rows_of_any_width_with_their_counts(width):
    x, shift = whole_numbers(301, width), whole_numbers(301, 1)
    number = sx.Fixed(4, 0)
    bits, range = (T.constant(np.int32(n)) for n in (4, 3))

    def build(x, shift):
        y = sx.quantize(x + shift, number)
        return [y, y[:, ::-1] * 2, x.max(1), sx.Overflow(number, "y")(y, bits, range)[0]]

    rounded = np.clip(x + shift, -8, 7)
    expected = [rounded, rounded[:, ::-1] * 2, x.max(1), (abs(rounded) >= 7).sum()]
    for got, want in zip(compiled(build, x, shift)[0], expected, strict=True):
        assert_array_equal(got, want)


@pytest.mark.parametrize("pieces", [2, 3, 5])
def test_the_pieces_of_a_maxout_share_vectors(pieces):
    x, g = whole_numbers(37, 31 * pieces), whole_numbers(37, 31)

    def build(x, g):
        y = T.nnet.maxout(x, pieces)
        return [y, sx.grad(None, x, known_grads={y: g})]

    (y, slope), f = compiled(build, x, g)
    split = x.reshape(37, 31, pieces)
    assert_array_equal(y, split.max(2))
    assert_array_equal(slope.reshape(split.shape), (split == y[..., None]) * g[..., None])
    assert f"inner={pieces}" in f.source()


@pytest.mark.parametrize("dtype", [*SIGNED, *UNSIGNED, "bool", "float64"])
def test_reductions_of_every_dtype_in_vectors(dtype):
    x = abs(whole_numbers(5, 77)).astype(dtype)
    found = run(lambda x: [x.sum(1), x.max(1), x.min(1), x[:, :16].max(1), x[:, ::3].sum()], x)
    expected = [x.sum(1), x.max(1), x.min(1), x[:, :16].max(1), x[:, ::3].sum()]
    for got, want in zip(found, expected, strict=True):
        assert_array_equal(got, want)


def test_a_nan_in_any_lane_is_the_maximum():
    x = np.where(np.eye(41, dtype=bool), np.nan, whole_numbers(41, 41)).astype("float32")
    assert np.isnan(run(lambda x: [x.max(1), x.min(1)], x)).all()


def normalised(m, x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / m.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize(
    ("build", "oracle"),
    [
        (T.nnet.softmax, lambda x: special.softmax(x, -1)),
        (T.nnet.logsoftmax, lambda x: special.log_softmax(x, -1)),
        (lambda x: normalised(T, x), lambda x: normalised(np, x)),
    ],
    ids=["softmax", "logsoftmax", "layer norm"],
)
def test_the_reductions_of_a_row_are_one_kernel(build, oracle):
    x = whole_numbers(3, 7, 70)
    found, f = compiled(build, x)
    assert_allclose(found, oracle(np.float64(x)), rtol=1e-5, atol=1e-6)
    assert f.source().count("def ") == 1


def test_a_reader_of_other_rows_stays_out_of_a_chain(target):
    x = whole_numbers(40, 40)
    found = run(lambda x: [x - x.sum(1), x.T * x.max(1, keepdims=True)], x, device=target)
    assert_array_equal(found, [x - x.sum(1), x.T * x.max(1, keepdims=True)])


def test_a_row_is_updated_from_its_own_norm(target):
    values = whole_numbers(9, 50) + 20
    w = sx.shared(values, "w")
    scaled = w / w.sum(1, keepdims=True)
    f = sx.function([], scaled[::-1], updates=[(w, scaled)], device=target)
    expected = values / values.sum(1, keepdims=True)
    assert_array_equal(f(), expected[::-1])
    assert_array_equal(w.get_value(), expected)


def test_a_gelu_stores_only_what_is_dear():
    """Its gradient needs the product and the tanh, and the next product needs the result."""
    x, w = T.matrix("x"), sx.shared(whole_numbers(20, 50) / 9, "W")
    h = x @ w
    y = 0.5 * h * (1 + T.tanh(0.8 * (h + 0.04 * h * h * h)))
    f = sx.function([x], sx.grad(T.sqr(y @ w.T).sum(), w), device="cpu")
    (first,) = re.findall(r"# Dot.*tanh.*\n# (.*)", f.source(whole_numbers(8, 20)))
    assert first.count("out") == 3
