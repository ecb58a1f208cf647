"""Formulas as people write them, where they would overflow. SciPy gives the right values."""

import numpy as np
import pytest
from numpy import inf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import symfx as sx
import symfx.tensor as T
from symfx import nn

from tools.support import run

Z = np.float32([[-120, -18, 0.5], [18, 25, 120]])
WIDE = np.float64(Z)
sigmoid = T.nnet.sigmoid

VIEWS = {
    "flatten": lambda x: x.flatten(),
    "transpose": lambda x: x.T,
    "column": lambda x: x[:, 0],
    "gather": lambda x: x[[1, 0, 1], [2, 0, 2]],
    "several": lambda x: x.reshape((3, 2))[::-1, None].astype("float64"),
}
SIGMOIDS = {
    "op": sigmoid,
    "quotient": lambda z: 1 / (1 + T.exp(-z)),
    "inverse": lambda z: T.inv(T.exp(-z) + 1.0),
    "power": lambda z: (1 + T.exp(z * -1)) ** -1,
    "odds": lambda z: T.exp(z) / (1 + T.exp(z)),
    "odds of a formula": lambda z: T.exp(z + 0) / (T.exp(z + 0) + 1),
}


def check(build, oracle, device):
    """Compare the value, and the gradient of its sum with central differences."""

    def outputs(z):
        return [build(z), sx.grad(build(z).sum(), z)]

    value, gradient = run(outputs, Z, device=device, lazy=True)
    nudges = 1e-5 * np.eye(Z.size).reshape(-1, *Z.shape)
    slopes = [(oracle(WIDE + d) - oracle(WIDE - d)).sum() / 2e-5 for d in nudges]
    assert_allclose(value, oracle(WIDE), rtol=2e-6, atol=1e-37)
    assert_allclose(gradient.ravel(), slopes, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("form", SIGMOIDS.values(), ids=SIGMOIDS)
def test_logarithms_of_a_sigmoid_behind_views(form, view, device):
    def build(z):
        p = form(z)
        return T.stack([T.log(view(p)), T.log(1 - view(p)), T.log(view(1 - p)), T.log1p(-view(p))])

    check(build, lambda z: special.log_expit([view(z), *[-view(z)] * 3]), device)


FORMULAS = {
    **{name: (form, special.expit) for name, form in SIGMOIDS.items()},
    "swish": (lambda z: z / (1 + T.exp(-z)), lambda z: z * special.expit(z)),
    "softplus": (lambda z: T.log(1 + T.exp(z).T), lambda z: np.logaddexp(0, z.T)),
    "sum": (lambda z: T.log(T.exp(z).sum()), special.logsumexp),
    "sum of a view": (lambda z: T.log(T.exp(z)[:, :1].sum(1)), lambda z: z[:, 0]),
    "kept axis": (
        lambda z: T.log(T.sum(T.exp(z), 1, keepdims=True)),
        lambda z: special.logsumexp(z, 1, keepdims=True),
    ),
    "mean": (lambda z: T.log(T.exp(z).mean(0)), lambda z: special.logsumexp(z, 0) - np.log(2)),
    "terms": (
        lambda z: T.log(T.exp(z[:, 0]) + T.exp(z[:, 1]) + T.exp(-z[:, 2])),
        lambda z: special.logsumexp(z * [1, 1, -1], 1),
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_written_by_hand(name, device):
    check(*FORMULAS[name], device)


def test_a_sum_of_no_exponentials(device):
    found = run(lambda z: T.log(T.exp(z).sum(1)), Z[:, :0], device=device, lazy=True)
    assert_array_equal(found, [-inf, -inf])


def test_a_sum_that_is_shifted_already_stays_as_it_is():
    z = T.matrix()
    for y in (T.log(T.exp(z - z.max(1, keepdims=True)).sum(1)), T.logsumexp(z), T.logaddexp(z, 1)):
        f = sx.function([z], y, device="numpy")
        assert sx.dprint(f, after="stabilise", file="str") == sx.dprint(
            f, after="detach", file="str"
        )


def test_a_cast_that_rounds_is_not_bypassed():
    found = run(lambda z: T.log(sigmoid(z).astype("float16")), np.float32([-30]), device="numpy")
    assert found == -inf


def test_a_zero_target_costs_nothing_and_has_a_finite_gradient(device):
    def build(p, t):
        costs = T.nnet.binary_crossentropy(p, t).sum(), T.nnet.categorical_crossentropy(p, t)
        return [*costs, *(sx.grad(cost, p) for cost in costs)]

    binary, categorical, *slopes = run(build, *np.float32([[0, 1, 0.5], [0, 1, 0]]), device=device)
    assert_allclose([binary, categorical], [np.log(2), 0], rtol=1e-6)
    assert_array_equal(slopes, [[1, -1, 2], [0, -1, 0]])


def test_cross_entropy_of_a_flattened_sigmoid(device):
    """A view between a sigmoid and its logarithm, which hides the pair from stabilisation."""
    z, t = T.matrix("z"), T.vector("t")
    cost = T.nnet.binary_crossentropy(T.nnet.sigmoid(z).flatten(), t).sum()
    logits, targets = np.float32([[18], [-1], [25]]), np.float32([1, 1, 0])
    loss, gradient = sx.function([z, t], [cost, sx.grad(cost, z)], device=device)(logits, targets)
    wide = np.float64(logits[:, 0])
    assert_allclose(loss, -special.log_expit(wide * (2 * targets - 1)).sum(), rtol=1e-6)
    assert_allclose(gradient[:, 0], special.expit(wide) - targets, atol=1e-6)


def test_logarithm_of_a_sum_of_exponentials(device):
    """Written out, it overflows unless the compiler shifts it, as Theano 1.0 does."""
    m = T.matrix("m")
    scores = np.float32([[95, 97, 90], [-120, -118, -140]])
    result = sx.function([m], T.log(T.exp(m).sum(axis=1)), device=device)(scores)
    assert_allclose(result, special.logsumexp(np.float64(scores), 1), rtol=1e-6)


def test_masked_class_with_no_target_costs_nothing(device):
    """Zero times the logarithm of zero, where a class is masked with minus infinity."""
    z, t = T.matrix("z"), T.matrix("t")
    logits, targets = np.float32([[1, -inf, 2]]), np.float32([[0.25, 0, 0.75]])
    loss = sx.function([z, t], nn.softmax_cross_entropy(z, t), device=device)(logits, targets)
    assert_allclose(loss, -special.xlogy(targets, special.softmax(logits, 1)).sum(1), rtol=1e-6)
