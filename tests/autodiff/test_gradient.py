import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T

from tools.support import run

f32 = np.float32


def slope(cost, *arrays, device="numpy"):
    return run(lambda *xs: sx.grad(cost(*xs).sum(), list(xs)), *map(f32, arrays), device=device)


@pytest.mark.parametrize(
    ("cost", "points", "expected"),
    [
        (T.max, [[3, 3, 1]], [[1, 1, 0]]),
        (T.maximum, [[1], [1]], [[1], [0]]),
        (T.minimum, [[1], [1]], [[1], [0]]),
        (lambda x: T.clip(x, -1, 1), [[-2, -1, 0, 1, 2]], [[0, 1, 1, 1, 0]]),
        (abs, [[-1, 0, 1]], [[-1, 0, 1]]),
        (T.nnet.relu, [[-1, 0, 1]], [[0, 0.5, 1]]),
        (lambda x: T.switch(x > 0, T.sqrt(x), 0), [[-1, 0, 4]], [[0, 0, 0.25]]),
        (T.prod, [[0, 2, 3]], [[6, 0, 0]]),
        (T.prod, [[0, 0, 3]], [[0, 0, 0]]),
        (lambda x: x**2 + x**0, [[0, -3]], [[0, -6]]),
        (lambda x: T.round(x) * x, [[1.25]], [[1]]),
        (lambda x: T.cast(x, "int32") * x, [[2.5]], [[2]]),
        (lambda x: x > 0, [[2.5]], [[0]]),
        (lambda x: sx.quantize(x, sx.Fixed(2, 0)) * 3, [[0.3, 99]], [[3, 3]]),
        (lambda x: sx.straight_through(x * x, x * 5), [[2]], [[5]]),
        (lambda a, b: a * b, [[[2, 3]], [[1, 1], [4, 5]]], [[[5, 6]], [[2, 3], [2, 3]]]),
    ],
)
def test_ties_kinks_and_conventions(cost, points, expected, device):
    for got, want in zip(slope(cost, *points, device=device), expected, strict=True):
        assert got.shape == np.shape(want)
        assert_array_equal(got, want)


def test_a_known_gradient_replaces_the_one_that_would_flow():
    def build(x, y):
        h = x * 2
        return [
            sx.grad(None, x, known_grads={x * x: y}),
            sx.grad(h.sum(), x, known_grads={h: y}),
            sx.grad(None, x, known_grads={h * 3: y, h: y}),
        ]

    assert_array_equal(
        run(build, f32([1, 2]), f32([10, 100]), device="numpy"), [[20, 400], [20, 200], [20, 200]]
    )


def test_intermediates_keep_their_identity():
    """A twin of `wrt` is not merged with it, and a stabilised log does not bypass it."""

    def build(x):
        h, twin, p = x * 2, x * 2, T.nnet.softmax(x)
        return [
            sx.grad((h + 5 * twin).sum(), h),
            sx.grad((h * twin).sum(), x, consider_constant=[h]),
            sx.grad(T.log(p).sum(), p),
        ]

    assert_array_equal(run(build, f32([[3, 3]]), device="numpy"), [[[1, 1]], [[12, 12]], [[2, 2]]])


def test_second_derivative(device):
    def build(x):
        first = sx.grad((x * x * x).sum(), x)
        return [sx.grad(first.sum(), x), sx.grad((first * first).sum(), first)]

    assert_array_equal(run(build, f32([1, 2]), device=device), [[6, 12], [6, 24]])


def test_disconnected_inputs():
    x, y = T.vector("x"), T.vector("y")
    for cost in (x.sum(), y.shape[0] * 1.0):
        with pytest.raises(sx.DisconnectedInputError, match="depend on y"):
            sx.grad(cost, y)
    with pytest.warns(UserWarning, match="depend on y"):
        zeros = sx.grad(x.sum(), y, disconnected_inputs="warn")
    assert_array_equal(sx.function([y], zeros, device="numpy")([1, 2]), [0, 0])
    with pytest.raises(TypeError, match="must be a scalar"):
        sx.grad(x, x)


@pytest.mark.parametrize(
    ("build", "x", "expected"),
    [
        (lambda x: T.log(T.nnet.softmax(x))[0], [200, 0], [0, -200]),
        (lambda x: T.log(sx.mark(T.nnet.softmax(x), "p")[0, [1]]), [200, 0], [-200]),
        (lambda x: T.log(T.nnet.sigmoid(x)), [-200, 200], [-200, 0]),
        (lambda x: T.log(1 - T.nnet.sigmoid(x)), [-200, 200], [0, -200]),
        (lambda x: T.log(1 + x), [1e-10], [1e-10]),
        (lambda x: T.log(T.exp(x) + 1), [200], [200]),
        (lambda x: (x + 12582912.0) - 12582912.0, [1.25], [1]),
        (lambda x: x - x + x * 0, [np.inf], [np.nan]),
    ],
)
def test_rewrites_stabilise_and_never_cancel(build, x, expected, device):
    assert_allclose(run(build, f32(x), device=device), expected, rtol=1e-6, atol=1e-30)


class Cube(sx.Op):
    def __init__(self, factor=3):
        self.factor = factor

    def make_node(self, x):
        x = T.as_tensor_variable(x)
        return sx.Apply(self, [x], [x.type()])

    def perform(self, node, inputs, output_storage):
        output_storage[0][0] = inputs[0] ** 3

    def grad(self, inputs, output_grads):
        return [self.factor * inputs[0] ** 2 * output_grads[0]]


def test_a_users_op_runs_and_differentiates_on_every_device(device):
    x, w = T.vector("x"), sx.shared(f32([1, 2]))
    cost = Cube()(Cube()(x * w) / 8).sum()
    f = sx.function([x], cost, updates=[(w, sx.grad(cost, w))], device=device)
    assert f([2, 1]) == 2
    assert_array_equal(w.get_value(), [9, 4.5])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_verify_grad_tells_right_from_wrong(dtype):
    point = [np.array([[0.5, -1.5]], dtype)]
    sx.verify_grad(Cube(), point)
    with pytest.raises(sx.GradientError, match="input 0 at"):
        sx.verify_grad(Cube(factor=2.5), point)
