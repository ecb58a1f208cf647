"""Narrow accumulators against scalar loops in exact arithmetic."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import symfx as sx
import symfx.tensor as T

from tools.support import INTEGER_ROUNDINGS, run, small_model

CODES = sx.Fixed(6, 3)
ACCUMULATORS = [
    sx.Accumulator(10),
    sx.Accumulator(9, "wrap"),
    sx.Accumulator(40),
    sx.Float(5, 3),
    sx.Float(6, 5, rounding="up"),
]


def add(total, term, accumulator):
    total += Fraction(float(term[0])) * Fraction(float(term[1]))
    if isinstance(accumulator, sx.Accumulator):
        half = Fraction(2 ** (accumulator.bits - 1), 64)
        if accumulator.overflow == "wrap":
            return (total + half) % (2 * half) - half
        return max(-half, min(half - Fraction(1, 64), total))
    step = Fraction(2) ** (1 - accumulator.bias - accumulator.frac_bits)
    while abs(total) >= step * 2 ** (accumulator.frac_bits + 1):
        step *= 2
    return INTEGER_ROUNDINGS[accumulator.rounding](total / step) * step


def summed(shape, terms, accumulator):
    """`terms` gives (position, factors), each position's in order."""
    totals = np.zeros(shape, object)
    for position, factors in terms:
        totals[position] = add(totals[position], factors, accumulator)
    return totals.astype("float32")


def product(a, b, accumulator):
    terms = (((i, j), (a[i, k], b[k, j])) for i, k, j in np.ndindex(*a.shape, b.shape[1]))
    return summed((len(a), b.shape[1]), terms, accumulator)


def codes(*shapes):
    rng = np.random.default_rng(0)
    return [np.float32(rng.integers(-32, 32, shape) / 8) for shape in shapes]


def forward_and_backward(apply, data, w, seed, accumulator, device):
    x, g = (T.TensorType("float32", [None] * data.ndim)() for _ in range(2))
    y = apply(x, W := sx.shared(w, "W"))
    precision = sx.Precision(CODES, inputs=CODES, placement="operands", accumulator=accumulator)
    outputs = [y, *sx.grad(None, [x, W], known_grads={y: g})]
    return sx.function([x, g], outputs, precision=precision, device=device)(data, seed)


@pytest.mark.parametrize("accumulator", ACCUMULATORS, ids=str)
@pytest.mark.parametrize(("m", "k", "n"), [(5, 37, 35), (1, 3, 1)])
def test_products(m, k, n, accumulator, device):
    x, w, g = codes((m, k), (k, n), (m, n))
    results = forward_and_backward(T.dot, x, w, g, accumulator, device)
    for result, pair in zip(results, [(x, w), (g, w.T), (x.T, g)], strict=True):
        assert_array_equal(result, product(*pair, accumulator))


@pytest.mark.parametrize(
    ("accumulator", "flip", "groups", "channels"),
    [(sx.Accumulator(9), True, 2, 2), (sx.Float(5, 3), False, 1, 16)],
    ids=str,
)
def test_convolutions(accumulator, flip, groups, channels, device):
    x, w, g = codes((2, channels * groups, 5, 4), (4, channels, 3, 2), (2, 4, 3, 5))

    def convolve(x, W):
        options = dict(border_mode=1, subsample=(2, 1), filter_flip=flip, num_groups=groups)
        return T.nnet.conv2d(x, W, **options)

    links = []  # in an order that ascends in each of the three sums
    for f, c, i, j, b, row, column in np.ndindex(*w.shape, *g.shape[:1], *g.shape[2:]):
        u, v = 2 * row - 1 + (2 - i if flip else i), column - 1 + (1 - j if flip else j)
        if 0 <= u < 5 and 0 <= v < 4:
            pixel = b, f // (4 // groups) * channels + c, u, v
            links.append((pixel, (f, c, i, j), (b, f, row, column)))
    expected = [
        summed(g.shape, ((r, (x[p], w[q])) for p, q, r in links), accumulator),
        summed(x.shape, ((p, (g[r], w[q])) for p, q, r in links), accumulator),
        summed(w.shape, ((q, (x[p], g[r])) for p, q, r in links), accumulator),
    ]
    results = forward_and_backward(convolve, x, w, g, accumulator, device)
    for result, wanted in zip(results, expected, strict=True):
        assert_array_equal(result, wanted)


def dot_with(accumulator, device, prepare=lambda x: x):
    a, b = T.matrix("a"), T.matrix("b")
    precision = sx.Precision(None, accumulator=accumulator)
    return sx.function([a, b], T.dot(prepare(a), prepare(b)), precision=precision, device=device)


def test_a_float_sum_is_rounded_once(device):
    """In float64, the second partial sum would become a tie."""
    a, b = np.float32([[2.0**-80, 1.0625]]), np.float32([[1, -1], [1, 1]])
    assert_array_equal(dot_with(sx.Float(8, 3), device)(a, b), [[1.125, 1]])


def test_nan_shows_in_an_integer_sum(device):
    f = dot_with(sx.Accumulator(8), device, lambda x: sx.quantize(x, CODES))
    assert_array_equal(f([[np.nan, 1], [3, 3]], np.ones((2, 1))), [[np.nan], [127 / 64]])


def test_stochastic_sums_do_not_stagnate(target):
    a, b, fmt = np.ones((20, 256), "float32"), np.ones((256, 20), "float32"), sx.Float(5, 3)
    assert (dot_with(fmt, target)(a, b) == 16).all()
    own, oracle = (
        dot_with(sx.Float(5, 3, rounding="stochastic"), d)(a, b) for d in (target, "numpy")
    )
    assert_array_equal(own, oracle)
    assert abs(own.mean() - 256) < 6 * own.std() / 20


def test_an_integer_accumulator_refuses_floats_and_broken_masks(device):
    with pytest.raises(ValueError, match="left operand is not fixed point"):
        dot_with(sx.Accumulator(8), device)(np.ones((2, 2)), np.ones((2, 2)))
    x, mask, precision = (
        T.matrix(),
        T.matrix("m"),
        sx.Precision(None, accumulator=sx.Accumulator(8)),
    )
    q = sx.quantize(x, CODES)
    f = sx.function([x, mask], T.dot(q * mask, q), precision=precision, device=device)
    assert_array_equal(f(np.ones((2, 2)), np.eye(2)), np.ones((2, 2)))
    with pytest.raises(ValueError, match="m scales an operand"):
        f(np.ones((2, 2)), np.eye(2) / 3)


@pytest.mark.parametrize("rule", ["peak", "paper"])
def test_calibration_runs_without_the_accumulator(rule):
    def ranges(accumulator):
        fmt = sx.DynamicFixed(8, interval=1)
        precision = sx.Precision(fmt, inputs=fmt, accumulator=accumulator)
        train, predict, data = small_model(precision, "numpy")
        with precision.calibrating(rule):
            train(*data), train(*data), predict(data[0])
        return [site.range for site in precision.sites.values()]

    assert ranges(sx.Accumulator(6)) == ranges(sx.Accumulator(None))


def test_a_narrow_accumulator_in_a_loop_whose_body_reshapes(device):
    W, rows = sx.shared(np.float32([[3, 1], [3, -2]])), T.matrix()
    states = sx.scan(lambda row, h: T.dot(h, W) + row, rows, T.ones([2]))[0]
    precision = sx.Precision(sx.Fixed(8, 0), accumulator=sx.Accumulator(4))
    f = sx.function([rows], states, precision=precision, device=device, lazy=True)
    # 6 * 3 saturates at 7, and then -1 * 3 is added.
    assert f(np.zeros((2, 2))).tolist() == [[6, -1], [4, 7]]


@pytest.mark.parametrize("register", ["float16", "bfloat16", "float32"])
def test_narrow_floats_are_rounded_once_into_a_float_register(register, target):
    """Their sums may pass through float32. The terms reach from below a subnormal to overflow."""
    e5m2, rng = ml_dtypes.float8_e5m2, np.random.default_rng(0)
    a, b = (
        (rng.normal(size=shape) * 2.0 ** rng.integers(-6, 3, shape)).astype(e5m2).astype("float32")
        for shape in [(5, 24), (24, 19)]
    )
    a[0], a[1] = a[0] * 2.0**-8, a[1] * 2.0**10
    b[:, 0], b[:, 1] = b[:, 0] * 2.0**-8, b[:, 1] * 2.0**10
    a, b = (x.astype(e5m2).astype("float32") for x in (a, b))
    format, accumulator = sx.float_format("float8_e5m2"), sx.float_format(register)
    found = run(sx.Product(format, format, accumulator), a, b, device=target)
    expected = np.zeros(found.shape, "float32")
    for k in range(len(b)):
        for i, j in zip(*np.nonzero(np.isfinite(expected)), strict=True):
            total = add(Fraction(float(expected[i, j])), (a[i, k], b[k, j]), accumulator)
            expected[i, j] = total if abs(total) <= accumulator.largest else float(total) * np.inf
    assert_array_equal(found, expected)
    assert np.isinf(expected).any() == (register == "float16")


@pytest.mark.parametrize("bits", [8, 20, 21, 22, 23, 24, 25, 31])
def test_sums_that_touch_each_end_of_a_saturating_register(bits, target):
    """Only a sum that passes an end counts as an overflow, and it does though it comes back."""
    half = 2 ** (bits - 1)
    ends = [[half - 1], [-half], [half, -half], [-half - 1, half], [half, -3 * half, half + 5]]
    step = 2 ** (bits // 2)
    steps = [step, 1] * 3
    terms = np.array([[*row, 0, 0][:3] for row in ends])
    digits = np.trunc(terms / step), np.fmod(terms, step)
    a = np.float32(np.stack(digits, -1).reshape(len(ends), -1))
    wide = sx.Fixed(bits // 2 + 4, 0)
    x, w = T.matrix("x"), sx.shared(np.float32(steps)[:, None], "W")
    precision = sx.Precision(sx.Recipe(sx.Product(wide, wide, sx.Accumulator(bits))))
    found = sx.function([x], x @ w, precision=precision, device=target)(a)
    totals, overflowed = np.zeros(len(a), "int64"), np.zeros(len(a), bool)
    for term in (np.int64(a) * steps).T:
        overflowed |= (totals + term >= half) | (totals + term < -half)
        totals = np.clip(totals + term, -half, half - 1)
    assert_array_equal(found[:, 0], np.float32(totals))
    assert precision.products["W.forward"].overflows == overflowed.mean() == 0.6
