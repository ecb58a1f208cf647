"""A plan that was made for some sizes serves others. The NumPy device plans each anew."""

import math

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T
from symfx import nn, optim
from symfx.codegen.cpu import loader
from symfx.runtime import program
from symfx.util.traced import Trace, always_equal, recording

from tools.op_table import TABLE, arguments
from tools.support import symbolic


@pytest.fixture
def planned(monkeypatch):
    """A list that grows with each run of the passes for the CPU."""

    def counting(*args, right=program.run_shape_passes):
        if args[4].device == "cpu":
            runs.append(args)
        return right(*args)

    runs = []
    monkeypatch.setattr(program, "run_shape_passes", counting)
    return runs


def normal(*shape):
    return np.float32(np.random.default_rng(shape).normal(size=shape))


def outcome(f, arrays):
    try:
        return f(*arrays)
    except (ValueError, IndexError) as error:
        return type(error)


def assert_alike(f, oracle, arrays, tolerance=1e-5):
    found, expected = outcome(f, arrays), outcome(oracle, arrays)
    if isinstance(expected, type):
        assert found is expected
        return
    for got, want in zip(found, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        largest = np.abs(want[np.isfinite(want)]).max(initial=1)
        assert_allclose(got, want, rtol=0, atol=tolerance * largest)


def test_a_trace_tells_facts_from_coincidences():
    trace = Trace()
    n = trace.size(64)
    with recording(trace):
        assert always_equal((n + 1) * 3, np.int64(3) * n + 3)
        assert not always_equal(n * n, 64 * n)
        assert n > 10
        half = (n + 1) // 2
    assert trace.replay([33], len(trace.steps))(half) == 17
    assert trace.replay([10], len(trace.steps)) is None


LEAKS = [int, float, range, round, math.ceil, math.log2, np.zeros, np.array, np.sqrt]
LEAKS += [lambda n: n / 2, lambda n: divmod(n, 3), lambda n: n.bit_length(), lambda n: 2**n]


@pytest.mark.parametrize("leak", LEAKS)
def test_a_plan_that_reads_the_value_holds_for_no_other(leak):
    trace = Trace()
    with recording(trace):
        assert_array_equal(leak(trace.size(5) * 2), leak(10))
    assert trace.replay([6], len(trace.steps)) is None
    assert trace.replay([5], len(trace.steps)) is not None


FORMULAS = {
    "mean": lambda x: [x.mean(), x.var(0), x / x.shape[0]],
    "slices": lambda x: [x[1:] - x[:-1], x[::2], x[::-3], x[:5], x[-7:], x[x.shape[0] // 2]],
    "fours": lambda x: [x.reshape((-1, 4, 6)).sum(1)],
    "shapes": lambda x: [x.reshape((T.prod(x.shape),)), x.shape * 2, x.shape[0].astype("int8")],
    "ranges": lambda x: [T.arange(x.shape[0] - 6), T.arange(0, x.shape[0], 2.5), x[6]],
    "squares": lambda x: [T.nnet.softmax(x @ x.T) @ x, T.eye(x.shape[0]) @ x],
    "broadcasts": lambda x: [x[:-3] + x[:1], x[3:] + x],
    "joins": lambda x: [T.concatenate([x, x[2:], -x]), T.tile(x, (2, 1)), T.roll(x, 2, 0)],
    "orders": lambda x: [T.sort(x, 0), T.cumsum(x, 0), x.argmax(0)],
    "blocks": lambda x: [sx.quantize(x.T, sx.number_format(n)) for n in ("mxfp4", "nvfp4_2d")],
    "choices": lambda x: [sx.ifelse(x.shape[0] > 8, x.sum(), x.max()), x[x[:, 0] > 0]],
}


@pytest.mark.parametrize("name", FORMULAS)
def test_what_depends_on_a_size(name):
    x = T.matrix("x")
    f, oracle = (sx.function([x], FORMULAS[name](x), device=d) for d in ("cpu", "numpy"))
    for n in (12, 8, 16, 4, 9, 40, 6, 200, 7, 2):
        assert_alike(f, oracle, [normal(n, 6)])


def test_two_sizes_that_were_equal_may_part():
    a, b = T.matrix("a"), T.matrix("b")
    f, oracle = (sx.function([a, b], [a @ b.T, a[:2] + b[:2]], device=d) for d in ("cpu", "numpy"))
    for m, n in [(3, 3), (5, 5), (7, 7), (7, 9), (40, 4), (6, 6), (1, 6)]:
        assert_alike(f, oracle, [normal(m, 4), normal(n, 4)])


@pytest.mark.thorough
@pytest.mark.parametrize("name", TABLE)
def test_every_op_and_its_gradient(name):
    row, rng = TABLE[name], np.random.default_rng(0)
    inputs = [symbolic(a) for a in arguments(row, 1, rng)]
    y = row.build(*inputs)
    floats = [x for x in inputs if row.gradient and "float" in x.dtype and "float" in y.dtype]
    outputs = [y, *sx.grad(None, floats, None, "ignore", {y: y})]
    f, oracle = (sx.function(inputs, outputs, device=d) for d in ("cpu", "numpy"))
    for n in (5, 6, 4, 7, 16, 33):
        assert_alike(f, oracle, arguments(row, n, rng), 2e-3 if y.dtype == "float16" else 1e-4)


def attention(precision):
    x = T.tensor3("x")
    params = [sx.shared(normal(32, 32 + i)[:, :32] / 8, f"W{i}") for i in range(4)]
    batch, length = x.shape[0], x.shape[1]
    q, k, v = ((x @ w).reshape((batch, length, 2, 16)).swapaxes(1, 2) for w in params[:3])
    place = T.arange(length)
    scores = T.switch(place[:, None] >= place, q @ k.swapaxes(2, 3) / 4, np.float32(-1e9))
    y = (T.nnet.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape) @ params[3]
    cost = T.sqr(y[:, 1:] - x[:, :-1]).mean()
    return dict(inputs=[x], outputs=[cost], updates=optim.sgd(cost, params), precision=precision)


def recurrent(precision):
    x, w, v = T.tensor3("x"), sx.shared(normal(32, 32) / 8), sx.shared(normal(8, 32) / 8)
    gates = x.swapaxes(0, 1) @ w
    cost = T.sqr(nn.lstm(gates, v)[0]).mean() + nn.lstm(gates[::-1], v)[0].mean()
    updates = optim.sgd(cost, [w, v])
    return dict(inputs=[x], outputs=[cost], updates=updates, precision=precision)


@pytest.mark.parametrize(
    ("network", "format"), [(attention, "mxfp8"), (attention, None), (recurrent, None)]
)
def test_further_lengths_are_neither_planned_nor_compiled(network, format, planned):
    def train(device):
        number = format and sx.number_format(format)
        precision = number and sx.Precision(number, None, number, placement="operands")
        return sx.function(**network(precision), device=device)

    f, oracle = train("cpu"), train("numpy")
    for n in (20, 64):
        assert_alike(f, oracle, [normal(3, n, 32)], 1e-3)
    before = len(planned), len(loader._addresses)
    for n in (5, 16, 31, 32, 33, 96, 48, 100, 7, 128):
        assert_alike(f, oracle, [normal(3, n, 32)], 1e-3)
    assert (len(planned), len(loader._addresses)) == before


def test_a_resized_plan_gives_the_bits_of_one_made_for_that_size(planned):
    x, w = T.matrix("x"), sx.shared(normal(300, 40), "W")
    cost = T.nnet.softmax(T.tanh(x @ w)).var()
    outputs = [
        cost,
        sx.grad(cost, w),
        x.astype("float64").sum(0) / 3,
        T.exp(x.T.astype("float64")).sum(),
    ]
    f = sx.function([x], outputs, device="cpu")
    for n in (50, 64):
        f(normal(n, 300))
    for n in (9, 100, 700):
        before = len(planned)
        found = f(normal(n, 300))
        assert len(planned) == before
        for got, want in zip(
            found, sx.function([x], outputs, device="cpu")(normal(n, 300)), strict=True
        ):
            assert_array_equal(got, want)


def test_earlier_image_sizes_change_no_bit_of_a_convolution():
    """Small images have much padding, and their products take the terms in another order."""
    x, w = T.tensor4("x"), sx.shared(normal(20, 16, 3, 3), "W")
    slope = sx.grad(T.sqr(T.nnet.conv2d(x, w, border_mode=1)).sum(), w)
    f = sx.function([x], slope, device="cpu")
    for height, width in [(6, 5), (30, 40), (7, 9), (33, 21), (5, 8)]:
        images = normal(12, 16, height, width)
        assert_array_equal(f(images), sx.function([x], slope, device="cpu")(images))


def test_a_resized_plan_explains_a_failure_and_shows_its_own_shapes():
    x, rows, total = T.matrix("x"), T.ivector("rows"), sx.shared(np.float32(0), "total")
    f = sx.function([x, rows], updates=[(total, total + x[rows].sum())], device="cpu")
    for n in (4, 5, 9):
        f(np.ones((n, 2)), [n - 1])
    with pytest.raises(IndexError, match="index 7 is out of bounds .* size 7"):
        f(np.ones((7, 2)), [7])
    f(np.ones((11, 2)), [0])
    assert total.get_value() == 8
    assert "x[11, 2]" in f.source()


def test_a_resized_plan_follows_masks_nans_and_widths():
    x, mask, w = T.matrix("x"), T.matrix("mask"), sx.shared(normal(6, 5), "W")

    def build(device):
        precision = sx.Precision(sx.DynamicFixed(10), inputs=sx.Fixed(8, 5))
        return sx.function([x, mask], [(x * mask) @ w], precision=precision, device=device)

    f, oracle = build("cpu"), build("numpy")
    with pytest.warns(sx.PrecisionWarning, match="never calibrated"):
        for n, fill in [(4, 1), (5, 1), (6, 1), (7, np.nan), (8, 0.3), (9, 0.3), (10, 1)]:
            assert_alike(f, oracle, [normal(n, 6), np.full((n, 6), fill)])
    for each in (f, oracle):
        each.precision.sites["W.weight"].bits = 20
    assert_alike(f, oracle, [normal(11, 6), np.ones((11, 6))])


def test_a_users_kernel_gets_the_new_shapes(planned):
    @numba.njit
    def double(x, y):
        y[:] = 2 * x

    x = T.matrix("x")
    f = sx.function([x], sx.NumbaKernel(lambda x: x, cpu=double)(x + 1), device="cpu")
    for n in (3, 4, 9, 5):
        assert_array_equal(f(np.ones((n, 2))), np.full((n, 2), 4))
    assert len(planned) == 2
