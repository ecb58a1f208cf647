from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T

from tools.support import fixed_point

f32 = np.float32
FIXED = sx.Fixed(8, 4)


def weights(*shapes):
    rng = np.random.default_rng(0)
    return [sx.shared(rng.uniform(-1, 1, shape).astype("float32"), name) for name, shape in shapes]


def sites_of(inputs, outputs, updates=None, givens=None, **options):
    precision = sx.Precision(FIXED, **options)
    sx.function(inputs, outputs, updates, givens, precision, "numpy")
    return set(precision.sites)


def sgd(cost, parameters):
    return [(p, p - 0.25 * g) for p, g in zip(parameters, sx.grad(cost, parameters), strict=True)]


def linear(precision, device):
    """y = x * W, with the cost sum(y * t)."""
    x, t, W = T.matrix("x"), T.matrix("t"), sx.shared(f32([[0.75]]), "W")
    y = T.dot(x, W)
    options = dict(precision=precision, device=device)
    train = sx.function([x, t], y, updates=sgd((y * t).sum(), [W]), **options)
    return SimpleNamespace(W=W, train=train, predict=sx.function([x], y, **options))


def test_a_step_equals_the_same_step_by_hand(device):
    """Tied weights, weight decay, inverted dropout, a rounded input and master weights."""
    (W,), x, mask = weights(("W", (3, 3))), T.matrix("x"), T.matrix("mask")
    y = T.dot(T.nnet.relu(T.dot(x, W)) * mask / 0.5, W.T)
    precision = sx.Precision(FIXED, storage=None, inputs=sx.Fixed(4, 2))
    train = sx.function(
        [x, mask], y, sgd((y * y).sum() + (W * W).sum(), [W]), None, precision, device
    )

    def q(value):
        return fixed_point(value, 8, 4)

    w, data, keep = (
        W.get_value(),
        f32([[0.3, -1.1, 0.8], [0.6, 0.2, -0.4]]),
        f32([[1, 0, 1], [1, 1, 1]]),
    )
    first = fixed_point(data, 4, 2)
    z = q(first @ q(w))
    h = q(np.maximum(z, 0)) * keep * 2
    out = q(h @ q(w).T)
    g_out = q(2 * out)
    g_z = q(q(g_out @ q(w) * keep * 2) * (np.sign(z) + 1) / 2)
    assert_array_equal(train(data, keep), out)
    assert_array_equal(W.get_value(), w - 0.25 * q(first.T @ g_z + g_out.T @ h + 2 * w))


def test_training_and_inference_share_sites_despite_dropout():
    (V, W), x = weights(("V", (3, 3)), ("W", (3, 2))), T.matrix("x")
    h = T.tanh(T.dot(x, V))
    noisy = sites_of([x], T.dot(T.nnet.dropout(h, 0.5, sx.RandomStreams(0)), W))
    assert noisy == sites_of([x], T.dot(h, W * 0.5))
    assert noisy == {"V.weight", "V.preactivation", "V.activation", "W.weight", "W.preactivation"}


def test_a_sum_of_products_has_one_preactivation_and_attention_is_named_upstream():
    (U, V, b), x = weights(("U", (3, 3)), ("V", (3, 3)), ("b", (3,))), T.matrix("x")
    assert sites_of([x], T.dot(x, V) + b + T.dot(x * x, U)) == {
        "U.weight",
        "V.weight",
        "b.bias",
        "U.preactivation",
    }
    assert "U+V.preactivation" in sites_of([x], T.dot(T.dot(x, V), T.dot(x, U).T))


def test_nothing_is_rounded_between_softmax_and_log():
    (W,), x = weights(("W", (1, 2))), T.matrix("x")
    W.set_value([[7, -7]])
    p = T.nnet.softmax(T.dot(x, W))
    f = sx.function(
        [x], [p, T.log(p), T.log(p + 1e-30)], precision=sx.Precision(FIXED), device="numpy"
    )
    rounded, *logs = f([[1]])
    assert_array_equal(rounded, [[1, 0]])
    assert_allclose(logs, [[[0, -14]]] * 2, atol=1e-5)


def test_shared_data_is_not_a_weight():
    (W, data), x, i = weights(("W", (3, 2)), ("data", (8, 3))), T.matrix("x"), T.ivector("i")
    expected = {
        f"W.{part}"
        for part in ("weight", "weight.grad", "storage", "preactivation", "preactivation.grad")
    }
    assert sites_of([], [], sgd(T.dot(x, W).sum(), [W]), {x: data[:4]}) == expected
    for batch in (data[:4], data[i]):
        assert sites_of([i], i, sgd(T.dot(batch, W).sum(), [W])) == expected
    assert "data.weight" in sites_of([i], [], sgd(T.dot(data[i], W).sum(), [W, data]))


@pytest.mark.parametrize("style", ["classic", "nesterov", "adam"])
def test_the_momentum_is_found_and_other_state_stays_float(style):
    (W, m, v), x = weights(("W", (3, 2)), ("m", (3, 2)), ("v", (3, 2))), T.matrix("x")
    g = sx.grad(T.dot(x, W).sum(), W)
    new_m, new_v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
    step = {
        "classic": new_m,
        "nesterov": 0.9 * new_m + g,
        "adam": new_m / (T.sqrt(abs(new_v)) + 1e-8),
    }[style]
    precision = sx.Precision(FIXED)
    sx.function([x], [], {W: W - 0.1 * step, m: new_m, v: new_v}, None, precision, "numpy")(
        np.ones((1, 3))
    )
    assert_array_equal(m.get_value(), fixed_point(m.get_value(), 8, 4))
    assert (v.get_value() != fixed_point(v.get_value(), 8, 4)).all()
    assert "the state v" in precision.report()


def test_overrides_and_marks():
    (W, b), x = weights(("W", (3, 2)), ("b", (2,))), T.matrix("x")
    z = T.dot(x, W) + b
    narrow = sx.Fixed(4, 2)
    precision = sx.Precision(
        FIXED, gradients=None, sites={"W.*": narrow, "*.storage": FIXED, "*.grad": None, b: None}
    )
    sx.function([x], sx.mark(T.exp(z), "exp"), sgd(z.sum(), [W, b]), None, precision, "numpy")
    formats = {name: site.format for name, site in precision.sites.items()}
    assert formats == {
        "W.input": narrow,
        "W.weight": narrow,
        "W.preactivation": narrow,
        "W.storage": FIXED,
        "exp": FIXED,
    }
    assert sites_of([x], sx.mark(z, "logits")) == {"W.weight", "b.bias", "logits"}


def test_a_precision_or_an_override_that_matches_nothing_is_an_error():
    (W,), x = weights(("W", (3, 2))), T.matrix("x")
    with pytest.raises(ValueError, match="matches nothing"):
        sites_of([x], T.dot(x, x.T))
    precision = sx.Precision(FIXED, sites={"V.*": None})
    with pytest.raises(ValueError, match=r"sites\['V.\*'\] matches no site.*W.weight"):
        sx.function([x], T.dot(x, W), precision=precision, device="numpy")
    assert not precision.sites


def test_the_range_rule_runs_every_interval(device):
    precision = sx.Precision(sx.DynamicFixed(8, initial_range=2, interval=2), storage=None)
    model, ranges = linear(precision, device), []
    site = precision.sites["W.preactivation"]
    for x in (8, 1, 8, 8, 1, 1, 1):  # y is 0.75 x, and the limit a little under 2**range
        model.train([[x]], [[0]])
        model.predict([[1000]])
        ranges.append(site.range)
    assert ranges == [2, 3, 3, 3, 3, 2, 2]
    assert (site.steps, site.first_overflow, site.first_nonfinite, site.peak) == (7, 0, None, 6)
    model.train([[np.nan]], [[0]])
    assert site.first_nonfinite == 7


def test_an_all_zero_site_never_sinks_into_nan(device):
    precision = sx.Precision(sx.DynamicFixed(32, initial_range=-88, interval=1), storage=None)
    model = linear(precision, device)
    for _ in range(5):
        assert model.train([[0]], [[0]]) == 0
    assert precision.sites["W.weight.grad"].range == -90
    assert model.W.get_value() == 0.75
    assert "rounds wholly to zero; wider than float32" in precision.report()


def test_ranges_and_widths_are_run_time_values(device):
    precision = sx.Precision(sx.DynamicFixed(8, interval=None))
    model, site = linear(precision, device), precision.sites["W.preactivation"]
    assert model.predict([[3.1]]) == 2.25
    source = model.predict.source()
    site.range, site.bits = 1, 3
    assert model.predict([[3.1]]) == 1.5
    assert model.predict.source() == source
    codes, scale = site.encode([0.3, -9])
    assert (codes.tolist(), codes.dtype, scale) == ([1, -3], "int8", 0.5)
    site.over, site.over_half = 0, 1
    precision.sites["W.weight"].over = 1
    precision.update_ranges(10)
    assert [precision.sites[name].range for name in (site.name, "W.storage", "W.weight.grad")] == [
        1,
        6,
        4,
    ]
    assert site.over_half == 0
    with pytest.raises(ValueError, match="range must be between"):
        site.range = 1000


def test_calibration_covers_the_unrounded_peaks_and_restores_the_rest(device):
    precision = sx.Precision(sx.DynamicFixed(6))
    model = linear(precision, device)
    with precision.calibrating():
        assert model.train([[100.5]], [[0.001]]) == f32(75.375)
    assert model.W.get_value() == 0.75
    ranges = {name: site.range for name, site in precision.sites.items()}
    assert ranges == {
        "W.weight": 0,
        "W.storage": 0,
        "W.preactivation": 7,
        "W.preactivation.grad": -9,
        "W.weight.grad": -3,
    }
    assert [(site.over, site.steps) for site in precision.sites.values()] == [(0, 0)] * 5
    with precision.calibrating():
        model.predict([[2.66]])  # 1.995 would round to the largest code of range 1
    assert precision.sites["W.preactivation"].range == 2


@pytest.mark.parametrize("rule", ["peak", "paper"])
def test_a_failed_calibration_changes_nothing(rule):
    precision = sx.Precision(sx.DynamicFixed(6, interval=1))
    model = linear(precision, "numpy")
    with pytest.raises(KeyboardInterrupt), precision.calibrating(rule):
        model.train([[1]], [[1]])
        raise KeyboardInterrupt
    assert model.W.get_value() == 0.75
    assert {(site.range, site.bits, site.steps) for site in precision.sites.values()} == {(5, 6, 0)}


def test_rows_of_a_shared_data_set_are_inputs():
    data, W = (sx.shared(np.full((2, 2), 0.3, "float32"), name) for name in ("data", "W"))
    rows, precision = T.ivector(), sx.Precision(None, inputs=sx.Fixed(8, 1))
    y = T.dot(data[rows] / 0.5, W)
    train = sx.function([rows], sx.grad(y.sum(), W), precision=precision, device="numpy")
    predict = sx.function([rows], y, precision=precision, device="numpy")
    assert (train([0]) == 0.5).all() and (predict([0]) == np.float32(0.3)).all()


@pytest.mark.parametrize("placement", ["values", "operands"])
def test_joined_parameters_are_rounded(placement):
    x, parts = (
        T.matrix(),
        [sx.shared(np.float32([[v]]), name) for name, v in dict(A=0.3, B=0.6).items()],
    )
    precision = sx.Precision(sx.Fixed(8, 2), activations=None, placement=placement)
    f = sx.function([x], T.dot(x, T.concatenate(parts, 1)), precision=precision, device="numpy")
    assert f([[1]]).tolist() == [[0.25, 0.5]]


def test_a_product_is_rounded_before_it_is_cut_into_gates():
    x, W, U = T.matrix(), *(sx.shared(np.float32([[0.3, 0.3]]), name) for name in "WU")
    a, b = T.dot(x, W), T.dot(x, U)
    gates = [a[:, :1] + b[:, :1], a[:, 1:] * b[:, 1:]]
    precision = sx.Precision(sx.Fixed(8, 2), weights=None)
    f = sx.function([x], gates, precision=precision, device="numpy")
    assert [gate.item() for gate in f([[1]])] == [0.5, 0.0625]
