"""Higher derivatives, gradient controls, clones and users' scalar functions."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import symfx as sx
import symfx.tensor as T
from symfx import gradient

from tools.support import run

RNG = np.random.default_rng(0)
A, X, V = RNG.normal(size=(2, 3)), RNG.normal(size=3), RNG.normal(size=3)


def test_jacobians_and_their_products(device):
    def build(x, v):
        y = T.tanh(T.dot(A, x))
        cost = T.sum(x**3) + T.sqr(T.dot(A, x)).sum()
        products = [
            sx.Rop(y, x, v),
            sx.Lop([y, y], x, [v[:2], v[1:]]),
            sx.Rop(sx.grad(cost, x), x, v),
        ]
        return [gradient.jacobian(y, x), gradient.hessian(cost, x), *products]

    J, H = A / np.cosh(A @ X)[:, None] ** 2, np.diag(6 * X) + 2 * A.T @ A
    expected = [J, H, J @ V, (V[:2] + V[1:]) @ J, H @ V]
    for found, value in zip(run(build, X, V, device=device, lazy=True), expected, strict=True):
        assert_allclose(found, value, 1e-12, strict=True)


def test_a_gradient_within_a_step():
    x = T.dvector()
    rows = sx.scan(lambda i, y, x: sx.grad(y[i], x), T.arange(3), None, [x**2, x])[0]
    assert_allclose(rows.eval({x: X}), np.diag(2 * X))


def test_gradient_controls():
    x = T.dvector()
    controls = [
        (gradient.zero_grad, 0 * V),
        (lambda x: gradient.disconnected_grad(x) + 0 * x, 0 * V),
        (lambda x: gradient.grad_clip(x, -0.1, 0.5), V.clip(-0.1, 0.5)),
        (lambda x: gradient.grad_scale(x, -2), -2 * V),
    ]
    for control, expected in controls:
        assert_allclose(sx.grad((control(x) * V).sum(), x).eval({x: X}), expected)
    with pytest.raises(sx.DisconnectedInputError):
        sx.grad(gradient.disconnected_grad(x).sum(), x)
    with pytest.raises(sx.DisconnectedInputError):
        sx.Rop(T.dvector(), x, x)


def test_an_undefined_gradient_fails_only_if_it_is_needed():
    class Times(sx.Op):
        itypes, otypes = [T.dscalar] * 2, [T.dscalar]

        def grad(self, inputs, grads):
            return [grads[0] * inputs[1], gradient.grad_undefined(self, 1, inputs[1])]

    a, b = T.dscalar("a"), T.dscalar("b")
    assert sx.grad(Times()(a, b), a).eval({b: 3}) == 3
    with pytest.raises(gradient.NullTypeGradError, match=r"no gradient for input 1 \(b\)"):
        sx.grad(Times()(a, b), b)


def test_a_cloned_gradient_is_not_taken_again():
    x, y = T.scalar(), T.scalar()
    h = x * y
    slope = sx.grad(h * h, x)  # 2 * h * y
    assert sx.clone(slope, {x: y}).eval({y: 3}) == 54
    assert sx.clone(slope, {h: T.constant(5.0)}).eval({x: 0, y: 3}) == 30


def test_the_clone_of_a_shared_variable_has_its_own_default_update(device):
    total = sx.shared(np.float32(1))
    twin = sx.clone(total, share_inputs=False)
    twin.default_update = twin * 3
    plain, moving = (sx.function([], x + 0, device=device) for x in (total, twin))
    assert [f() for f in (moving, plain, plain, moving)] == [1, 3, 3, 3] and twin.get_value() == 9


def helper(x):
    return math.log1p(math.exp(x))


def piecewise(x, y):
    if x > 0 and y != 0:
        return max(x, y, 0.5) ** 2
    for _ in range(2):
        x = abs(x) + np.tanh(y)
    return helper(x) if -1 < y <= 0.3 else 2


def test_a_scalar_function_fuses_and_differentiates(device):
    x, y = T.dcol(), T.dvector()
    z, a = sx.elementwise(piecewise)(x, y), np.array([[-1.5], [0.2], [2]])
    f, b = sx.function([x, y], z + 1, device=device), np.array([-2, -0.5, 0, 0.1, 3])
    assert_allclose(f(a, b), np.vectorize(piecewise, "d")(a, b) + 1, 1e-14)
    leaky = sx.function(
        [y], sx.elementwise(lambda v: v if v > 0 else v / 4)(y + 1) * 2, device=device
    )
    assert device == "numpy" or leaky.source(b).count("def kernel") == 1
    sx.verify_grad(sx.elementwise(piecewise), [a, b + 0.01])


def test_a_scalar_function_with_its_own_gradient():
    sign = sx.elementwise(lambda x, y: y if x > 0 else -y, lambda x, y, g: [g * y, g])
    x, y = T.dvector(), T.dscalar()
    assert_allclose(T.stack(sx.grad(sign(x, y).sum(), [x, x])).eval({x: X, y: 2}), 2)
    assert sx.grad(sign(x, y).sum(), y).eval({x: X, y: 2}) == 3


def test_a_loop_on_a_value_is_refused():
    def halve(x):
        while x > 1:
            x /= 2
        return x

    with pytest.raises(ValueError, match="may not depend on a value"):
        sx.elementwise(halve)(T.vector())
