import importlib
import math

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T
from symfx import nn, optim

from tools.library_table import LIBRARY
from tools.op_table import arguments, finite_differences
from tools.support import fixed_point, run, symbolic

RNG = np.random.default_rng(0)


def check(row, dtype, **options):
    rng, tolerance = np.random.default_rng(1), 2e-5 if dtype == "float32" else 1e-7
    arrays = [a.astype("float64") if a.dtype.kind == "f" else a for a in arguments(row, 0, rng)]
    given = [a.astype(dtype) if a.dtype.kind == "f" else a for a in arrays]
    inputs, expected = list(map(symbolic, given)), row.oracle(*arrays)
    y, weights = row.build(*inputs), rng.uniform(-1, 1, expected.shape)
    assert y.dtype == dtype or y.dtype.startswith("int")
    floats = [i for i, x in enumerate(inputs) if row.gradient and x.dtype == y.dtype == dtype]
    grads = sx.grad(None, [inputs[i] for i in floats], known_grads={y: weights})
    value, *slopes = sx.function(inputs, [y, *grads], **options)(*given)
    assert value.shape == expected.shape
    assert_allclose(value, expected, tolerance, tolerance)
    for i, slope in zip(floats, slopes, strict=True):
        assert_allclose(
            slope, finite_differences(row.oracle, arrays, i, weights), tolerance, tolerance
        )


@pytest.mark.parametrize("name", LIBRARY)
def test_value_and_gradient(name, device):
    """On the CPU its kernels are emulated."""
    check(LIBRARY[name], "float64" if device == "numpy" else "float32", device=device, lazy=True)


@pytest.mark.thorough
@pytest.mark.parametrize("name", LIBRARY)
def test_compiled_for_the_cpu(name):
    check(LIBRARY[name], "float32", device="cpu")


def test_ctc_of_impossible_labels_and_unused_frames(device):
    def build(x):
        costs = T.nnet.ctc.ctc(x, [[1, 1], [1, -1]], [2, 1])
        return [costs, sx.grad(costs.sum(), x)]

    x = np.zeros((2, 2, 2), "float32")
    x[1, 1] = np.nan
    costs, slope = run(build, x, device=device, lazy=True)
    assert_allclose(costs, [np.inf, math.log(2)], 1e-6)
    assert_allclose(slope, [[[0, 0], [0.5, -0.5]], [[0, 0], [0, 0]]], 1e-6)


def test_a_singular_matrix_changes_nothing(device):
    a, x = T.matrix(), sx.shared(np.ones(2, "float32"))
    f = sx.function([a], x, {x: T.slinalg.solve(a, x)}, device=device, lazy=True)
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        f([[1, 2], [2, 4]])
    assert f([[0, 2], [4, 0]]).tolist() == [1, 1] and x.get_value().tolist() == [0.25, 0.5]


def test_the_factored_update_is_dense_sgd(device):
    W, H, at, values = RNG.normal(0, 0.3, (9, 4)), T.dmatrix(), T.lmatrix(), T.dmatrix()
    layer = nn.FactoredOutput(W)
    loss, slope, updates = layer.step(H, at, values, 0.02)
    step = sx.function([H, at, values], [loss, slope], updates, device=device, lazy=True)
    restart = sx.function([], updates=layer.restart(), device=device, lazy=True)
    for k in range(6):
        h, rows, y = RNG.normal(size=(3, 4)), RNG.integers(-2, 9, (3, 5)), RNG.normal(size=(3, 5))
        error = h @ W.T
        np.subtract.at(error, (np.arange(3)[:, None], rows), y)
        for found, expected in zip(
            step(h, rows, y), [(error**2).sum(), 2 * error @ W], strict=True
        ):
            assert_allclose(found, expected, 1e-9, 1e-12)
        W = W - 0.04 * error.T @ h
        if k == 3:
            restart()
    assert_allclose(layer.weights().eval(), W, 1e-9, 1e-12)


@pytest.mark.parametrize("placement", ["values", "operands"])
def test_a_precision_rounds_only_what_enters_and_leaves_the_factors(placement):
    W, h, H = RNG.normal(0, 0.3, (5, 4)), RNG.normal(size=(2, 4)), T.dmatrix()
    layer, precision = nn.FactoredOutput(W), sx.Precision(sx.Fixed(8, 3), placement=placement)
    _, slope, updates = layer.step(H, [[0], [1]], [[1], [1]], 0.02)
    found = sx.function([H], slope, updates, precision=precision, device="numpy")(h)
    h = fixed_point(h, 8, 3)
    error = h @ W.T - np.eye(2, 5)
    assert_array_equal(found, fixed_point(2 * error @ W, 8, 3))
    assert_allclose(layer.weights().eval(), W - 0.04 * error.T @ h, 1e-9)


def test_a_scatter_into_state_visits_only_its_rows(target):
    table, other, at = (
        sx.shared(np.ones((5000, 2), "float32")),
        sx.shared(np.zeros(2, "float32")),
        T.lvector(),
    )
    updates = {table: T.inc_subtensor(table[at], table[at[::-1]] + other), other: table[3]}
    f = sx.function([at], table[3], updates, device=target)
    assert f([3, 3, 4]).tolist() == [1, 1] and f([0, 0, 3]).tolist() == [3, 3]
    with pytest.raises(IndexError):
        f([0, 0, 5000])
    assert table.get_value()[:5, 0].tolist() == [7, 1, 1, 5, 2]
    assert "10000" not in f.source()


def test_fractional_regions(device):
    ends = nn.fractional_regions(sx.RandomStreams(0), np.tile([10, 2, 7], 300), 1.5, 8)
    f = sx.function([], ends, device=device, lazy=True)
    first = f()
    for rows, size, count in zip(
        (first[::3], first[1::3], first[2::3]), (10, 2, 7), (7, 1, 5), strict=True
    ):
        steps = np.diff(rows[:, :count], prepend=0)
        assert (rows[:, count - 1] == size - 1).all() and (rows[:, count:] == -1).all()
        assert set(steps.flat) <= {1, 2} and np.ptp(steps.mean(0)) < 0.15
    assert (first != f()).any()


def test_gaussian_dropout():
    x, active = T.vector(), T.bscalar()
    y = nn.gaussian_dropout(x, sx.RandomStreams(0), 0.5, active)
    f = sx.function([x, active], [y, sx.grad(y.sum(), x)], device="numpy")
    noisy, slope = f(np.full(9000, 2), 1)
    assert abs(noisy.mean() - 2) < 0.04 and abs(noisy.std() - 1) < 0.04
    assert_array_equal(noisy, 2 * slope)
    assert f([3], 0)[0] == 3 and nn.gaussian_dropout(x, None, active=False) is x


def trajectory(rule, grads, device):
    w, g = sx.shared(np.array([1, -1, 0.002])), T.dvector()
    step = sx.function([g], updates=rule([g], [w]), device=device, lazy=True)
    for values in grads:
        step(values)
    return w.get_value()


@pytest.mark.parametrize(
    ("rule", "name", "options"),
    [
        (optim.nesterov, "SGD", dict(lr=0.01, momentum=0.9, nesterov=True)),
        (optim.rmsprop, "RMSprop", dict(lr=0.001, alpha=0.9)),
    ],
)
def test_rules_follow_pytorch(rule, name, options, device):
    torch, grads = pytest.importorskip("torch"), RNG.normal(size=(5, 3))
    w = torch.tensor([1, -1, 0.002], dtype=torch.float64)
    optimiser = getattr(torch.optim, name)([w], **options)
    for g in grads:
        w.grad = torch.tensor(g)
        optimiser.step()
    assert_allclose(trajectory(rule, grads, device), w, 1e-12)


def test_sarprop(device):
    grads, expected = RNG.choice([1e-200, 1e-200, 2, 0, -1], (40, 3)), []
    for w, own in zip([1, -1, 0.002], grads.T, strict=True):
        step, previous = 0.004, 0
        for g in own:
            if (g > 0 and previous > 0) or (g < 0 and previous < 0):
                step = min(step * 1.2, 0.005)
                w -= math.copysign(step, g)
            else:
                step = max(step * 0.5, 1e-3)
            w, previous = math.copysign(max(abs(w) - 1e-3, 0), w) * 0.99, g
        expected.append(w)
    options = dict(initial_step=0.004, min_step=1e-3, max_step=0.005, l1=1e-3, l2=0.01)
    assert_allclose(
        trajectory(lambda *a: optim.sarprop(*a, **options), grads, device), expected, 1e-12
    )
    noisy = trajectory(
        lambda *a: optim.sarprop(*a, sx.RandomStreams(0), 1, max_step=1), np.ones((2, 3)), device
    )
    moves = [1, -1, 0.002] - noisy
    assert ((0 < moves) & (moves < 0.6)).all() and len(set(moves.round(9))) == 3


@numba.njit
def spread_on_cpu(x, sums, signs):
    if x[0, 0] > 99:
        raise ValueError("too large")
    for i in range(len(x)):
        sums[i], signs[i] = x[i].sum(), x[i] > 0


def test_a_hand_written_kernel(device):
    on_gpu = importlib.import_module("tools.cuda_kernel").spread if device == "cuda" else None
    grad = lambda x, g, _: [g[:, None] + 0 * x]  # noqa: E731
    op = sx.NumbaKernel(lambda x: [x.sum(1), x > 0], spread_on_cpu, on_gpu, grad)
    w = sx.shared(np.float32([[1, -2, 3], [4, 5, -6]]))
    sums, signs = op(w.T * 2)
    f = sx.function([], [sums + 1, signs], {w: w + sx.grad((sums**2).sum() / 4, w)}, device=device)
    assert [y.tolist() for y in f()] == [[11, 7, -5], [[True, True], [False, True], [True, False]]]
    assert w.get_value().tolist() == [[11, 4, -3], [14, 11, -12]] and len(f._program.planners) == 1
    assert f()[0].tolist() == [51, 31, -29]
    if device != "cuda":
        with pytest.raises(ValueError, match="too large"):
            f()
        assert w.get_value()[0, 0] == 61


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda m: nn.lstm(T.tile(m, (1, 1, 3)), m),
            r"lstm: V, which is \(n, 4n\): expected the shape \(3, 12\), not \(3, 4\)",
        ),
        (lambda m: nn.gru(m, m, m, m, m, m), r"gru: x_h, which is \(time, B, n\), cannot be"),
        (lambda m: T.slinalg.solve(m, m), r"solve: A.*\(3, 3\), not \(3, 4\)"),
        (lambda m: T.nnet.ctc.ctc(m[None], m, [1] * 3), "ctc: labels.* of integers"),
        (lambda m: T.fft.irfft(m[None]), r"irfft: x.*\(1, 3, 2\)"),
        (lambda m: T.nnet.bn.batch_normalization_train(m, m[:, 0], m[0]), "train: gamma"),
        (lambda m: nn.fractional_regions(None, [4], 3, 4), "above 1 and at most 2"),
    ],
)
def test_wrong_shapes_name_the_function(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(build, np.ones((3, 4)), device="numpy")


def normalising(x, axes, channels, device):
    """A training step that keeps running statistics, and those."""
    one = np.ones(channels, "float32")
    mean, variance = sx.shared(0 * one, name="mean"), sx.shared(one, name="variance")
    out, _, _, *new = T.nnet.bn.batch_normalization_train(
        x, one, 0 * one, axes, running_mean=mean, running_var=variance
    )
    return (
        sx.function([x], out, list(zip([mean, variance], new, strict=True)), device=device),
        mean,
        variance,
    )


def test_batch_of_one_leaves_the_running_variance_finite(device):
    """Dividing by n - 1 on an epoch's last, single example. A refusal would do as well."""
    train, _, variance = normalising(T.matrix("x"), "per-activation", 2, device=device)
    data = np.float32(np.arange(10).reshape(5, 2))
    for start in (0, 2, 4, 0):
        try:
            train(data[start : start + 2])
        except ValueError:
            assert start == 4
    assert np.isfinite(variance.get_value()).all()
