"""Pickling and deep copies. Only pickles made here are loaded."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import symfx as sx
import symfx.tensor as T

from tools.support import small_model


@pytest.fixture(
    params=[copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def duplicate(request):
    return request.param


def test_a_deep_graph_keeps_its_inner_variables(duplicate):
    x = T.scalar("x")
    y = middle = x + 1
    for _ in range(2999):
        y = y + 1
    x.tag.note = "kept"
    y, x, middle = duplicate([y * 2, x, middle])
    f = sx.function([x], [y, sx.grad(y, middle)], device="numpy")
    assert f(1) == [6002, 2] and (x.name, x.tag.note) == ("x", "kept")


def test_loops_and_draws(duplicate):
    rng, w = sx.RandomStreams(3), sx.shared(np.float32(2))
    hs, _ = sx.scan(lambda h: T.tanh(h * w) + rng.uniform(()), None, w, n_steps=3)
    slope = sx.grad(hs.sum(), w)
    slope.eval()
    assert duplicate(slope).eval() == slope.eval()


def test_a_function_goes_on_by_itself(duplicate, device):
    number = sx.DynamicFixed(10, interval=2)
    train, predict, data = small_model(sx.Precision(number, inputs=number), device, lazy=True)
    train(*data)
    twin, twin_predict = duplicate((train, predict))
    losses = [[f(*data) for _ in range(4)] for f in (train, twin)]
    assert losses[0] == losses[1] and losses[0][0] != losses[0][3]
    assert_array_equal(predict(data[0]), twin_predict(data[0]))
    assert twin.precision is twin_predict.precision is not train.precision


@pytest.mark.parametrize("nodes", [1500, pytest.param(50_000, marks=pytest.mark.thorough)])
def test_a_long_chain_is_differentiated_printed_pickled_and_run(nodes):
    y = x = T.dvector("x")
    value, slope = np.array([0.01, 1.0]), np.ones(2)
    for _ in range(nodes // 2):
        y, value, slope = T.sin(y) * 1.0001, np.sin(value) * 1.0001, slope * np.cos(value) * 1.0001
    x, y, g = pickle.loads(pickle.dumps((x, y, sx.grad(y.sum(), x))))
    assert sx.dprint(g, file="str").count("= cos(") == nodes // 2
    np.testing.assert_allclose(sx.function([x], [y, g], device="cpu")([0.01, 1]), [value, slope])
