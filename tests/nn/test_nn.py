"""symfx.nn and symfx.optim, and the sites that the precision pass finds in their networks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, special

import symfx as sx
import symfx.tensor as T
from symfx import nn, optim
from symfx.tensor.signal.pool import pool_2d

from tools.support import run


def small_model(**options):
    layers = [nn.ConvMaxout(2, 2, 3, pad=1, pool=2), nn.Maxout(3, 2, **options), nn.Softmax(4)]
    return nn.Sequential((1, 4, 4), layers, seed=0)


def test_inference_follows_the_layers_definitions(device):
    rng, model = np.random.default_rng(0), small_model(dropout=0.5)
    for p in model.params:
        p.set_value(rng.normal(size=p.get_value().shape))
    W1, b1, W2, b2, W3, b3 = (p.get_value() for p in model.params)
    x = rng.normal(size=(5, 1, 4, 4)).astype("float32")
    z = np.array([[signal.correlate2d(image[0], w[0], "same") for w in W1] for image in x])
    z = z.reshape(5, 4, 2, 2, 2, 2).max((3, 5)) + b1[:, None, None]
    h = z.reshape(5, 2, 2, 4).max(2).reshape(5, 8)
    h = (h @ W2 + b2).reshape(5, 3, 2).max(2)
    assert_allclose(run(model, x, device=device), special.softmax(h @ W3 + b3, 1), atol=1e-5)


def test_dropout_keeps_the_mean():
    y = run(lambda x: nn.dropout(x, 0.25, sx.RandomStreams(0)), np.ones(40_000), device="numpy")
    assert_allclose(np.unique(y), [0, 4 / 3])
    assert abs(y.mean() - 1) < 0.01


def test_momentum_and_a_symbolic_schedule(device):
    w, step = sx.shared(np.float32([1, -2])), sx.shared(0)
    rate = optim.linear_schedule(step, 0.5, 0.25, 2)
    updates = optim.momentum((w**2).sum() / 2, [w], rate, 0.5) | {step: step + 1}
    f = sx.function([], updates=updates, device=device)
    expected, velocity = np.float32([1, -2]), 0
    for rate in (0.5, 0.375, 0.25, 0.25):
        f()
        velocity = 0.5 * velocity - rate * expected
        expected = expected + velocity
        assert_allclose(w.get_value(), expected)


def test_sgd_takes_a_rate_for_each_parameter():
    a, b = sx.shared(np.float32(1)), sx.shared(np.float32(1))
    sx.function([], updates=optim.sgd(3 * a + b, [a, b], [0.5, 0.25]), device="numpy")()
    assert (a.get_value(), b.get_value()) == (-0.5, 0.75)


def test_max_norm_leaves_short_columns_alone(device):
    w = np.float32([[3, 0.3, 0], [4, 0.4, 0]])
    limited = run(lambda w: optim.max_norm(w, 2.5), w, device=device)
    assert_array_equal(limited, np.float32([[1.5, 0.3, 0], [2, 0.4, 0]]))


def test_the_exponential_schedule():
    rates = [optim.exponential_schedule(t, 1.0, 0.01, 2) for t in range(4)]
    assert_allclose(rates, [1, 0.1, 0.01, 0.01])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w: optim.sgd(w.sum(), [w, w], 0.1), "listed twice"),
        (lambda w: optim.sgd([w, w], [w], 0.1), "2 gradients for 1 parameters"),
        (lambda w: optim.max_norm(w, 0), "must be positive"),
        (lambda w: nn.Maxout(0, 2), "units"),
        (lambda w: nn.Sequential((9,), [nn.ConvMaxout(2, 2, 3)]), "channels, height, width"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(sx.shared(np.ones(2)))


def test_every_product_of_a_convolutional_network_gets_rounded_operands():
    model, x, y = small_model(dropout=0.5), T.tensor4("x"), T.ivector("y")
    loss = T.nnet.categorical_crossentropy(model(x, training=True), y).mean()
    precision = sx.Precision(sx.DynamicFixed(10), inputs=sx.DynamicFixed(10))
    sx.function([x, y], updates=optim.momentum(loss, model.params, 0.1), precision=precision)
    for name in ("input", "weight", "preactivation", "activation.grad", "momentum", "storage"):
        assert f"W1.{name}" in precision.sites
    assert "Conv" not in precision.report() and "Dot" not in precision.report()


def test_a_bias_after_average_pooling_is_found():
    x, W, b = T.tensor4("x"), sx.shared(np.ones((2, 1, 2, 2)), "W"), sx.shared(np.ones(2), "b")
    z = pool_2d(T.nnet.conv2d(x, W), 2, mode="average_exc_pad") + b.dimshuffle(0, "x", "x")
    precision = sx.Precision(sx.Fixed(8, 4))
    sx.function([x], updates=optim.sgd((z**2).sum(), [W, b], 0.1), precision=precision)
    assert {"b.bias", "b.bias.grad", "W.preactivation"} <= precision.sites.keys()
