"""Products of fixed-point values: the format analysis, integer kernels and exact sums."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T
from symfx import ops
from symfx.tensor.signal.pool import pool_2d

from tools.support import run

EXACT = sx.Accumulator(None)


def codes(bits, *shape, seed=0):
    top = 2 ** (bits - 1) - 1
    return np.random.default_rng([seed, *shape]).integers(-top, top + 1, shape).astype("float32")


def exact_product(a, b):
    """In Python's integers, then rounded once, to the nearest float32 with ties to even."""

    def rounded(n):
        drop = max(0, abs(n).bit_length() - 24)
        return float(round(Fraction(n, 2**drop)) << drop)

    a, b = (x.astype("int64") for x in (a, b))
    wide = int(abs(a).max()) * int(abs(b).max()) * len(b) >= 2**63
    sums = a.astype(object) @ b.astype(object) if wide else (a @ b).astype(object)
    return np.vectorize(rounded, otypes=["float32"])(sums)


def product(bits, device, transposed=(False, False), accumulator=EXACT):
    """A function of two matrices of codes, which are scaled by 1/8 and back."""
    number, a, b = sx.Fixed(bits, 3, symmetric=True), T.matrix("a"), T.matrix("b")
    left, right = (sx.mark(x / 8, x.name) for x in (a, b))
    y = T.dot(*(x.T if flip else x for x, flip in zip((left, right), transposed, strict=True)))
    precision = sx.Precision(None, sites={"a": number, "b": number}, accumulator=accumulator)
    f = sx.function([a, b], y * 64, precision=precision, device=device)
    return f, lambda *pair: f(
        *(x.T if flip else x for x, flip in zip(pair, transposed, strict=True))
    )


def uses_codes(f):
    return any(isinstance(node.op, ops.CodeDot) for node in f.passes["narrow"].toposort())


@pytest.mark.parametrize("transposed", [(False, False), (True, True), (True, False)])
def test_shapes_that_divide_no_tile(transposed, target):
    f, call = product(10, target, transposed)
    for m, k, n in [(131, 67, 150), (7, 1031, 17), (301, 257, 35), (3, 11, 1301), (2, 2, 2)]:
        a, b = codes(10, m, k), codes(10, k, n)
        assert_array_equal(call(a, b), exact_product(a, b))
        assert uses_codes(f)


@pytest.mark.parametrize(
    ("bits", "terms"),
    [(10, 64), (10, 8224), (10, 8225), (12, 600), (14, 99), (16, 40), (24, 300), (32, 50)],
)
def test_extreme_codes_at_and_past_each_accumulators_bound(bits, terms, target):
    top = float(np.float32(2 ** (bits - 1) - 1))
    a, b = np.full((5, terms), top, "float32"), np.full((terms, 18), top, "float32")
    a[1], b[:, 1], a[2], b[:, 2:9] = -top, -top, codes(bits, terms), codes(bits, terms, 7)
    a[3, 1::2], a[3, -1] = -top, 1  # all but the last cancel
    assert_array_equal(product(bits, target)[1](a, b), exact_product(a, b))


@pytest.mark.parametrize("shape", [(200, 512, 200), (64, 4096, 48), (128, 96, 1200)])
def test_larger_tiles_and_split_sums(shape, target):
    a, b = codes(6, *shape[:2]), codes(6, *shape[1:])
    assert_array_equal(product(6, target, (True, False), None)[1](a, b), a @ b)


@pytest.mark.parametrize("accumulator", [None, EXACT])
def test_nan_shows_in_its_own_row_and_column_only(accumulator, target):
    f, call = product(10, target, accumulator=accumulator)
    a, b = codes(5, 20, 100), codes(5, 100, 30)
    clean = call(a, b)
    c, d = a.copy(), b.copy()
    c[3, 5] = d[7, 11] = np.nan
    assert_array_equal(call(c, d), c @ d)
    assert_array_equal(call(a, b), clean)


def test_a_sum_of_codes_keeps_nan(target):
    x = T.matrix("x")
    q, values = sx.quantize(x, sx.Fixed(8, 0)), codes(8, 50, 20)
    values[7, 3] = np.nan
    f = sx.function([x], [q.sum(0), T.sqr(q).sum(1), T.dot(q.T, q)], device=target)
    for got, want in zip(
        f(values), [values.sum(0), (values**2).sum(1), values.T @ values], strict=True
    ):
        assert_array_equal(got, want)


def test_an_argument_is_a_mask_only_while_it_holds_zeros_and_ones(target):
    x, mask, total = T.matrix("x"), T.matrix("mask"), sx.shared(np.zeros((20, 20), "float32"))
    q = sx.quantize(x, sx.Fixed(8, 0))
    f = sx.function([x, mask], updates=[(total, total + T.dot(q * mask, q))], device=target)
    values, ones = codes(6, 20, 20), (codes(2, 20, 20) > 0).astype("float32")
    f(values, ones)
    assert uses_codes(f)
    f(values, ones * 0.25)
    assert_array_equal(total.get_value(), 1.25 * (values * ones) @ values)


ON_A_GRID = {
    "views": lambda q, x: q.T[::-1].reshape((4, 16)).reshape((8, 8)),
    "powers of two": lambda q, x: q * 4 + q / 2,
    "mask": lambda q, x: q * (x > 0),
    "max": lambda q, x: T.nnet.maxout(T.concatenate([q, -q.T], 1), 2),
    "pooling": lambda q, x: pool_2d(q, 3, True, 1, 1),
    "relu": lambda q, x: T.switch(x < 1, T.nnet.relu(q), 0.5),
}
OFF_IT = {"raw": lambda q, x: x, "third": lambda q, x: q / 3, "tanh": lambda q, x: T.tanh(q)}


@pytest.mark.parametrize("name", ON_A_GRID | OFF_IT)
def test_what_the_analysis_follows(name):
    x, values = T.matrix("x"), codes(8, 8, 8) / np.float32(7)
    q = sx.quantize(x, sx.Fixed(6, 1))
    y = T.dot((ON_A_GRID | OFF_IT)[name](q, x), q)
    f = sx.function([x], y, device="cpu")
    assert_allclose(f(values), sx.function([x], y, device="numpy")(values), atol=1e-3)
    assert uses_codes(f) == (name in ON_A_GRID)


def test_the_analysis_can_be_turned_off(monkeypatch):
    a, b = codes(10, 9, 700), codes(10, 700, 9)
    monkeypatch.setattr(sx.config, "format_analysis", False)
    f, call = product(10, "cpu", accumulator=None)
    assert_allclose(call(a, b), exact_product(a, b), atol=8)
    assert not uses_codes(f)


def test_a_new_width_changes_the_kernels_only_with_the_container():
    (f, call), a = product(9, "cpu"), codes(20, 9, 9)
    sources = []
    for bits in (9, 11, 20):
        for site in f.precision.sites.values():
            site.bits, site.range = bits, bits - 4
        top = 2 ** (bits - 1) - 1
        assert_array_equal(call(a, a), exact_product(a.clip(-top, top), a.clip(-top, top)))
        sources.append(f.source())
    assert sources[0] == sources[1] != sources[2]


def test_an_operand_in_float_cannot_be_exact(target):
    x, W = T.matrix("x"), sx.shared(np.float32([[1, 1], [1, 1], [-1, 1]]), "W")
    f = sx.function(
        [x],
        T.dot(x, W),
        precision=sx.Precision(None, weights=sx.Fixed(8, 4), accumulator=EXACT),
        device=target,
    )
    with pytest.warns(RuntimeWarning, match="test_integer_matmul.py.*cannot be exact"):
        assert f([[2**24, 1, 2**24]] * 2)[0, 0] == 1


@pytest.mark.parametrize(("channels", "stride"), [(16, 1), (3, 2)])
def test_convolutions_of_codes_are_exact(channels, stride, target):
    x, w, g = T.tensor4("x"), T.tensor4("w"), T.tensor4("g")
    xq, wq, gq = (sx.quantize(v, sx.Fixed(7, 0)) for v in (x, w, g))
    y = T.nnet.conv2d(xq, wq, border_mode=(2, 3), subsample=stride)
    results = [y, *sx.grad(None, [xq, wq], known_grads={y: gq})]
    maps = (9, 16, -(-6 // stride), -(-7 // stride))
    arrays = codes(7, 9, channels, 4, 4), codes(7, 16, channels, 3, 4), codes(7, *maps)
    f, oracle = (sx.function([x, w, g], results, device=d) for d in (target, "numpy"))
    for got, want in zip(f(*arrays), oracle(*arrays), strict=True):
        assert_array_equal(got, want)
    assert uses_codes(f)


def test_exact_products_ignore_the_batch_size(device):
    """A row's result depending on how many other rows come with it."""
    rng = np.random.default_rng(0)
    data, weights = (rng.integers(-2000, 2000, s) / 1024 for s in [(9, 300), (300, 5)])
    x, W, fixed = T.matrix("x"), sx.shared(np.float32(weights), name="W"), sx.Fixed(12, 10)
    exact = sx.Precision(None, None, fixed, weights=fixed, accumulator=sx.Accumulator(None))
    f = sx.function([x], T.dot(x, W), precision=exact, device=device)
    for rows in (1, 9):
        assert_array_equal(f(data[:rows]), np.float32(data @ weights)[:rows])


def test_a_float64_constant_with_small_entries(device):
    """A Gaussian kernel matrix. NumPy gives the value."""
    grid, X = np.arange(40.0), np.ones((2, 40))
    K = np.exp(-((grid[:, None] - grid) ** 2) / 2)
    assert_allclose(run(lambda x: T.dot(x, K), X, device=device), X @ K)


@pytest.mark.parametrize(
    "entries", [[5e-324, 0], [2.0**-600, 2.0**-601], [1e300, 1], [2.0**1000, 0]]
)
def test_a_constant_at_the_ends_of_float64_beside_codes(entries, target):
    x, constant = np.float64([[1, -2], [3, 0]]), np.diag(entries)
    found = run(lambda x: T.dot(sx.quantize(x, sx.Fixed(4, 0)), constant), x, device=target)
    assert_array_equal(found, x @ constant)
