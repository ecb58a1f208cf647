"""What the precision pass takes for a weight, a bias, a buffer, a momentum, and one step of a formula.

Expected values are worked by hand, or in NumPy with `fixed_point`.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T
from symfx import optim
from symfx.tensor.nnet import bn

from tools.support import fixed_point

pytestmark = pytest.mark.filterwarnings("error::symfx.PrecisionWarning")

QUARTERS = sx.Fixed(6, 2)
PLACEMENTS = pytest.mark.parametrize("placement", ["values", "operands"])
EYE = np.eye(2, dtype="float32")


def function(*args, **options):
    return sx.function(*args, device="numpy", **options)


def shared(value, name):
    return sx.shared(np.float32(value), name)


def quarters(values):
    return fixed_point(np.float32(values), 6, 2)


def softmax(z):
    return np.exp(z) / np.exp(z).sum(-1, keepdims=True)


FORMULAS = {
    "mean": (lambda h: h.mean(1), lambda h: h.mean(1)),
    "sum over length": (lambda h: h.sum(1) / h.shape[1].astype("float32"), lambda h: h.mean(1)),
    "sum times reciprocal": (lambda h: h.sum(1) * (1 / 49), lambda h: h.mean(1)),
    "two means": (lambda h: h.reshape((-1, 7, 7, 3)).mean(1).mean(1), lambda h: h.mean(1)),
    "root mean square": (lambda h: T.sqrt((h * h).mean(1)), lambda h: np.sqrt((h * h).mean(1))),
    "deviation": (lambda h: h.std(1), lambda h: h.std(1)),
    "unit length": (
        lambda h: h[:, 0] / h[:, 0].norm(2, axis=1)[:, None],
        lambda h: h[:, 0] / np.linalg.norm(h[:, 0], axis=1)[:, None],
    ),
    "softmax by hand": (
        lambda h: T.exp(4 * h[:, 0]) / T.exp(4 * h[:, 0]).sum(1, keepdims=True),
        lambda h: softmax(4 * h[:, 0]),
    ),
    "softmax by a reciprocal": (
        lambda h: T.exp(4 * h[:, 0]) * (1 / T.exp(4 * h[:, 0]).sum(1, keepdims=True)),
        lambda h: softmax(4 * h[:, 0]),
    ),
}


@PLACEMENTS
@pytest.mark.parametrize("formula", FORMULAS)
def test_a_formula_is_rounded_once_at_its_end(formula, placement):
    """Its sums, and its exponentials, lie far beyond the format's largest value."""
    in_symfx, in_numpy = FORMULAS[formula]
    x, data = T.tensor3("x"), quarters(np.random.default_rng(0).uniform(0.5, 3, (4, 49, 3)))
    y = in_symfx(x @ shared(np.eye(3), "V")) @ shared(np.eye(3), "W")
    found = function([x], y, precision=sx.Precision(QUARTERS, placement=placement))(data)
    assert_array_equal(found, quarters(in_numpy(data)))


@PLACEMENTS
def test_a_mean_over_the_unpadded_tokens_is_one_step(placement):
    x, mask = T.tensor3("x"), T.matrix("mask")
    h = (x @ shared(EYE, "V")) * mask[:, :, None]
    y = (h.sum(1) / mask.sum(1, keepdims=True)) @ shared(EYE, "W")
    f = function([x, mask], y, precision=sx.Precision(QUARTERS, placement=placement))
    assert_array_equal(f(np.full((1, 40, 2), 1.5), [[1] * 30 + [0] * 10]), [[1.5, 1.5]])


W0 = np.float32([[0.3, 0.6], [-0.45, 0.95]])
MASK = np.float32([[1, 0], [1, 1]])
SCALE = shared(1.7, "scale")
COMPUTED = {
    "shared mask": (lambda W: W * shared(MASK, "mask"), W0 * MASK),
    "mask first": (lambda W: shared(MASK, "mask") * W, W0 * MASK),
    "boolean mask": (lambda W: T.switch(sx.shared(MASK > 0), W, 0), W0 * MASK),
    "pruned by magnitude": (lambda W: W * (abs(W) > 0.4), W0 * (abs(W0) > 0.4)),
    "learned scalar": (lambda W: W * SCALE, W0 * 1.7),
    "standardised": (
        lambda W: (W - W.mean(0)) / (W.std(0) + 0.5),
        (W0 - W0.mean(0)) / (W0.std(0) + 0.5),
    ),
    "symmetric": (lambda W: W + W.T, W0 + W0.T),
    "squashed": (T.tanh, np.tanh(W0)),
    "factored": (lambda W: W @ shared(W0, "V"), W0 @ W0),
}


@PLACEMENTS
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("kind", COMPUTED)
def test_a_weight_is_rounded_once_however_it_is_computed(kind, trains, placement):
    make, expected = COMPUTED[kind]
    x, W = T.matrix("x"), shared(W0, "W")
    y = x @ make(W)
    precision = sx.Precision(None, weights=QUARTERS, placement=placement)
    params = [W, SCALE] if kind == "learned scalar" else [W]
    updates = optim.sgd(y.sum(), params, 0.0) if trains else {}
    assert_array_equal(function([x], y, updates, precision=precision)(EYE), quarters(expected))
    assert precision.products["W.forward"].b == QUARTERS


def batch_norm_by_hand(z, gain, shift, mean, variance):
    new = {mean: 0.5 * (mean + z.mean(0)), variance: 0.5 * (variance + z.var(0))}
    training = (z - z.mean(0)) / T.sqrt(z.var(0) + 1e-5) * gain + shift
    return training, (z - mean) / T.sqrt(variance + 1e-5) * gain + shift, new


def batch_norm_of_the_library(z, gain, shift, mean, variance):
    training, _, _, *new = bn.batch_normalization_train(
        z, gain, shift, "per-activation", 1e-5, 0.5, mean, variance
    )
    inference = bn.batch_normalization_test(z, gain, shift, mean, variance, epsilon=1e-5)
    return training, inference, dict(zip([mean, variance], new, strict=True))


@pytest.mark.parametrize("order", [["train", "infer"], ["infer", "train"], ["infer"]], ids=" ".join)
@pytest.mark.parametrize("norm", [batch_norm_by_hand, batch_norm_of_the_library])
def test_statistics_are_never_rounded_whatever_the_order_of_compiling(norm, order):
    x, V, W = T.matrix("x"), shared(EYE, "V"), shared(EYE, "W")
    starts = {"gain": 1.1, "shift": 0.1, "mean": 0.1, "variance": 0.01}
    gain, shift, mean, variance = (shared([start] * 2, name) for name, start in starts.items())
    training, inference, new = norm(x @ V, gain, shift, mean, variance)
    graphs = {
        "train": ([], optim.sgd(T.sum((training @ W) ** 2), [V, W, gain, shift]) | new),
        "infer": (inference @ W, {}),
    }
    precision = sx.Precision(QUARTERS)
    functions = {name: function([x], *graphs[name], precision=precision) for name in order}
    assert_array_equal(functions["infer"]([[0, 0.5]]), quarters([[-1, 4.5]]))
    assert [name for name in precision.sites if name.startswith(("mean", "variance"))] == []


@pytest.mark.parametrize("order", [["train", "infer"], ["infer", "train"]], ids=" ".join)
def test_a_fixed_table_that_is_added_is_no_bias(order):
    """Only training can tell it from one, so an earlier function is placed again."""
    x, W, table = T.matrix("x"), shared(EYE, "W"), shared([0.3, 0.3], "table")
    y = x @ W + table
    graphs = {"train": ([], optim.sgd(y.sum(), [W])), "infer": (y, {})}
    precision = sx.Precision(None, weights=QUARTERS)
    functions = {name: function([x], *graphs[name], precision=precision) for name in order}
    assert_array_equal(functions["infer"]([[0, 0]]), np.float32([[0.3, 0.3]]))
    assert "table.bias" not in precision.sites


def test_a_frozen_layer_keeps_its_weight_and_its_bias():
    x, V, b, W = T.matrix("x"), shared(W0, "V"), shared([0.3, 0.3], "b"), shared(EYE, "W")
    y = (x @ V + b) @ W
    precision = sx.Precision(None, weights=QUARTERS)
    found = function([x], y, optim.sgd(y.sum(), [W]), precision=precision)(EYE)
    assert_array_equal(found, quarters(W0) + 0.25)


@PLACEMENTS
def test_a_trained_scalar_and_a_trained_slope_are_stored_in_the_storage_format(placement):
    x, W = T.matrix("x"), shared(EYE, "W")
    temperature, slope = shared(1.1, "temperature"), shared([0.3, 0.3], "slope")
    z = x @ W
    cost = T.sum(T.switch(z > 0, z, slope * z) / temperature)
    precision = sx.Precision(None, QUARTERS, placement=placement)
    function([x], [], optim.sgd(cost, [W, temperature, slope], 0.01), precision=precision)(-EYE)
    assert (temperature.get_value(), slope.get_value().tolist()) == (1, [0.25, 0.25])


def gradient_of_one_layer():
    """The gradient is the argument."""
    x, W = T.matrix("x"), shared([[0]], "W")
    return x, W, sx.grad(T.sum(x @ W), W)


def guarded(g, updates, choose):
    return {old: choose(T.isnan(g.sum()), old, new) for old, new in updates.items()}


RULES = {
    "switch": lambda W, m, g: guarded(g, {m: (new := 0.5 * m + g), W: W - new}, T.switch),
    "ifelse": lambda W, m, g: guarded(g, {m: (new := 0.5 * m + g), W: W - new}, sx.ifelse),
    "interpolated": lambda W, m, g: {m: (new := m + 0.5 * (2 * g - m)), W: W - new},
    "weight decay": lambda W, m, g: {m: (new := 0.5 * m + g), W: W * 0.99 - new},
    "clipped": lambda W, m, g: {m: (new := 0.5 * m + g), W: W - T.clip(new, -1, 1)},
}


@PLACEMENTS
@pytest.mark.parametrize("rule", RULES)
def test_a_momentum_is_rounded_before_the_parameter_moves_by_it(rule, placement):
    (x, W, g), m = gradient_of_one_layer(), shared([[0]], "m")
    precision = sx.Precision(None, momentum=QUARTERS, placement=placement)
    function([x], [], RULES[rule](W, m, g), precision=precision)([[0.3]])
    assert (m.get_value().item(), W.get_value().item()) == (0.25, -0.25)


@pytest.mark.parametrize("order", [["accumulate", "step"], ["step", "accumulate"]], ids=" ".join)
def test_an_accumulated_gradient_stays_float_and_the_momentum_does_not(order):
    (x, W, g), m, total = gradient_of_one_layer(), shared([[0]], "m"), shared([[0]], "total")
    new = 0.5 * m + total
    graphs = {
        "accumulate": ([x], [], {total: total + g}),
        "step": ([], [], {m: new, W: W - new, total: T.zeros_like(total)}),
    }
    precision = sx.Precision(None, momentum=QUARTERS)
    functions = {name: function(*graphs[name], precision=precision) for name in order}
    for _ in range(3):
        functions["accumulate"]([[0.1]])
    assert_allclose(total.get_value(), 0.3, 1e-6)
    functions["step"]()
    assert (m.get_value().item(), W.get_value().item()) == (0.25, -0.25)


def test_accumulating_within_one_function_keeps_the_momentum():
    (x, W, g), m, total = gradient_of_one_layer(), shared([[0]], "m"), shared([[0]], "total")
    is_last = T.iscalar("is_last")
    new = 0.5 * m + (total + g)
    updates = {
        total: T.switch(is_last, 0, total + g),
        m: T.switch(is_last, new, m),
        W: T.switch(is_last, W - new, W),
    }
    step = function([x, is_last], [], updates, precision=sx.Precision(None, momentum=QUARTERS))
    for flag in (0, 0, 1):
        step([[0.1]], flag)
    assert (m.get_value().item(), W.get_value().item()) == (0.25, -0.25)


def test_an_average_of_the_weights_is_no_momentum():
    (x, W, g), average = gradient_of_one_layer(), shared([[0]], "average")
    updates = {W: W - g, average: 0.5 * average + 0.5 * (W - g)}
    function([x], [], updates, precision=sx.Precision(None, momentum=QUARTERS))([[0.3]])
    assert_allclose(average.get_value(), -0.15, 1e-6)


def test_an_idle_branch_keeps_its_ranges(device):
    """No gradient has passed through B, so there is nothing to fit its range to."""
    x, first = T.matrix(), T.iscalar()
    A, B = (shared(np.ones((2, 2)), name) for name in "AB")
    cost = sx.ifelse(first, T.dot(x, A).sum(), T.dot(x, B).sum())
    precision = sx.Precision(sx.DynamicFixed(10, 3, interval=1), storage=None)
    updates = optim.sgd(cost, [A, B], 0.125)
    train = sx.function([x, first], cost, updates, precision=precision, device=device)
    for _ in range(30):
        train(EYE, 1)
    train(EYE, 0)
    assert_allclose(B.get_value(), 1 - 0.125, atol=0.01)


def test_pruned_weights_are_rounded(device):
    x, W, mask = T.matrix("x"), shared(W0, "W"), shared(MASK, "mask")
    precision = sx.Precision(None, None, weights=sx.Fixed(4, 2))
    f = sx.function([x], x @ (W * mask) @ shared(EYE, "last"), precision=precision, device=device)
    assert_array_equal(f(EYE), [[0.25, 0], [-0.5, 1]])


def test_a_scaled_comparison_is_rounded_once_it_is_a_float(device):
    """Both operands are booleans times a number: 0.3 rounds to 0.25, and 0.7 to 0.75."""
    x, V, W = T.matrix(), *(sx.shared(np.float32([[1]]), name) for name in "VW")
    y = (((x @ V) > 0) * np.float32(0.3)) @ ((W > 0) * np.float32(0.7))
    f = sx.function(
        [x], y, precision=sx.Precision(sx.Fixed(8, 2), placement="operands"), device=device
    )
    assert f([[1]]) == 0.25 * 0.75
    f = sx.function([x], y, precision=sx.Precision(sx.Fixed(8, 2)), device=device)
    assert f([[1]]) == 0.25


@pytest.mark.parametrize("placement", ["values", "operands"])
def test_a_weight_of_booleans_is_left_as_it_is(placement, device):
    x, V, W = T.matrix(), *(sx.shared(np.float32([[0.3]]), name) for name in "VW")
    precision = sx.Precision(sx.Fixed(8, 2), placement=placement)
    assert sx.function([x], x @ V @ (W > 0), precision=precision, device=device)([[1]]) == 0.25
