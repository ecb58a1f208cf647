"""Long reductions, scatters and loops on CUDA: they fill the card, and give NumPy's values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T

from tools.support import only_on_cuda, symbolic, whole_numbers

only_on_cuda()


def compiled(build, *arrays, **options):
    inputs = list(map(symbolic, arrays))
    return sx.function(inputs, build(*inputs), device="cuda", **options)


def most_blocks(f):
    return max(record.blocks for record in f.kernels())


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((100_003,), None),
        ((320, 320), None),
        ((3, 40_000), 1),
        ((5003, 21), 0),
        ((40_000, 3), 0),
        ((40, 3, 30, 32), (0, 2, 3)),
    ],
)
def test_few_results_of_many_terms(shape, axis, target):
    values = whole_numbers(*shape)
    values.flat[[5, -7]] = 9, -9

    def reductions(x):
        return [x.sum(axis), x.max(axis), x.astype("int8").min(axis), (x > 8).any(axis)]

    f = compiled(reductions, values)
    for got, want in zip(f(values), reductions(values), strict=True):
        assert_array_equal(got, want)
    assert all(record.blocks >= 8 for record in f.kernels() if record.bytes >= values.nbytes)


def test_argmax_finds_the_first_maximum_or_nan_in_any_slice(target):
    values = whole_numbers(70_001)
    f = compiled(lambda x: x.argmax(), values)
    for place, value in [(70_000, 9), (33_333, 9), (50_000, np.nan), (0, np.nan)]:
        values[place] = value
        assert f(values) == place
    assert most_blocks(f) >= 8


def test_a_varying_length_is_spread_too(target):
    f = compiled(lambda x: [x.sum(), x.max()], whole_numbers(1))
    for length in (5, 50_000, 50_001, 9, 90_000):
        values = whole_numbers(length)
        assert f(values) == [values.sum(), values.max()]
    assert most_blocks(f) >= 8


@pytest.mark.parametrize("format", [None, sx.Fixed(8, 0), sx.number_format("bfloat16")])
def test_a_long_product_of_any_length(format, target):
    def product(a, b):
        return a.T @ b if format is None else sx.quantize(a, format).T @ sx.quantize(b, format)

    f = compiled(product, whole_numbers(1, 1), whole_numbers(1, 1))
    for terms in (9001, 8192, 8203):
        a, b = whole_numbers(terms, 16), whole_numbers(terms, 24)
        a[-1, 0] = b[0, 0] = np.nan
        assert_array_equal(f(a, b), a.T @ b)
        assert max(record.blocks for record in f.kernels() if record.instruction) >= 8


def test_a_filters_gradient_over_an_odd_number_of_pixels(target):
    images, filters = whole_numbers(5, 3, 31, 31), whole_numbers(16, 3, 3, 3)
    f = compiled(lambda x, w: sx.grad(T.nnet.conv2d(x, w).sum(), w), images, filters)
    windows = np.lib.stride_tricks.sliding_window_view(images, (29, 29), (2, 3))
    expected = windows.sum((0, 4, 5))[:, ::-1, ::-1]
    assert_array_equal(f(images, filters), np.broadcast_to(expected, filters.shape))
    assert max(record.blocks for record in f.kernels() if record.instruction) >= 4


def test_a_spread_sum_in_a_loop_with_a_guard_and_an_update(target):
    values, total = whole_numbers(3, 40_000), sx.shared(np.float32(0))
    x, i = T.matrix("x"), T.lscalar("i")
    sums, _ = sx.scan(lambda row, s: (row + s).max() + (row * s).sum() % 3, x, np.float32(1))
    f = sx.function([x, i], [], {total: total + sums[-1] + x[i * 1].sum()}, device=target)
    f(values, 2)
    s = 1
    for row in values:
        s = (row + s).max() + (row * s).sum() % 3
    assert total.get_value() == s + values[2].sum()


@pytest.mark.parametrize(
    ("shape", "axis"), [((70_001,), 0), ((256,), 0), ((3, 4097), 1), ((2, 1000, 5), 1)]
)
def test_running_sums(shape, axis, target):
    values = whole_numbers(*shape)

    def sums(x):
        return [x.cumsum(axis), (x > 0).cumsum(axis)]

    f = compiled(sums, values)
    for got, want in zip(f(values), sums(values), strict=True):
        assert_array_equal(got, want)
    assert "RunSums" in f.source()


def test_a_nan_reaches_only_the_later_running_sums(target):
    values = np.random.default_rng(0).random(5000, "float32")
    values[[1234, 3000]] = np.inf, np.nan
    assert_allclose(compiled(T.cumsum, values)(values), np.float64(values).cumsum(), 1e-6)


def test_exact_sums_keep_the_order_of_the_cpu(target):
    values = np.random.default_rng(0).normal(size=20_000)
    precision = sx.Precision(None, sites={"x": sx.Fixed(8, 0)}, accumulator=sx.Accumulator(None))
    f = compiled(lambda x: [x.sum(), x.cumsum(), sx.mark(x, "x")], values, precision=precision)
    total, running, _ = f(values)
    assert_array_equal(running, values.cumsum())
    assert total == running[-1]


@pytest.mark.parametrize("width", [(), (70,), (3, 5)])
@pytest.mark.parametrize("change", [T.inc_subtensor, T.set_subtensor])
def test_a_scatter_gives_each_target_its_values_in_order(width, change, target):
    rng = np.random.default_rng(0)
    table, rows = whole_numbers(50, *width), rng.zipf(1.3, (7, 143)) % 100 - 50
    values = rng.standard_normal((*rows.shape, *width), "float32")
    f = compiled(lambda t, i, v: change(t[i], v), table, rows, values)
    got = f(table, rows, values)
    for row, value in zip(rows.flat, values.reshape(-1, *width), strict=True):
        table[row] = table[row] + value if change is T.inc_subtensor else value
    assert_array_equal(got, table)
    assert most_blocks(f) >= 8


def count_launches(monkeypatch):
    from symfx.codegen.cuda import residence

    launches, launch = [], residence.launch_kernel
    monkeypatch.setattr(residence, "launch_kernel", lambda *a: launches.append(launch(*a)))
    return launches


@pytest.mark.parametrize(("outer", "inner"), [(1, 1001), (3, 300), (150, 4)])
def test_a_long_loop_captures_only_a_chunk(outer, inner, target, monkeypatch):
    launches = count_launches(monkeypatch)
    values = whole_numbers(outer, inner, 6)

    def step(x, h):
        return (h[::-1] * 2 + x) % 11

    def nested(x):
        states, _ = sx.scan(lambda rows, h: sx.foldl(step, rows, h)[0], x, T.zeros(6))
        return states

    h, expected = np.zeros(6), []
    for rows in values:
        for row in rows:
            h = step(row, h)
        expected.append(h)
    assert_array_equal(compiled(nested, values)(values), expected)
    assert 0 < len(launches) < 300
