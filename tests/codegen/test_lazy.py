"""A lazy function gives the same bits before and after it is compiled."""

import numpy as np
import pytest

import symfx as sx
import symfx.tensor as T
from symfx.codegen.cpu import lazy

from tools.op_table import TABLE, arguments
from tools.support import output_of, small_model, symbolic

ROWS = "pow float64 special sum sum_apart max dot_transposed conv2d inc_repeated cumprod sort scan"


def both_ways(monkeypatch, call):
    results = []
    for patience in (1e9, -1):
        monkeypatch.setattr(lazy, "PATIENCE", patience)
        results.append([array.tobytes() for array in call()])
    assert results[0] == results[1]


@pytest.mark.parametrize("name", [*ROWS.split(), "logsoftmax", "average_pool"])
def test_ops_and_gradients(name, monkeypatch):
    arrays = arguments(TABLE[name], 5, np.random.default_rng(0))
    inputs = list(map(symbolic, arrays))
    y = TABLE[name].build(*inputs)
    outputs = [y, *sx.grad(None, inputs, None, "ignore", {y: y})]
    both_ways(monkeypatch, lambda: sx.function(inputs, outputs, device="cpu", lazy=True)(*arrays))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_long_sums_and_products(dtype, monkeypatch):
    a, x = np.random.default_rng(0).normal(size=(9, 700)).astype(dtype), T.matrix(dtype=dtype)
    outputs = [T.dot(x, x.T), T.exp(x).sum(), (2**x).sum(1)]
    both_ways(monkeypatch, lambda: sx.function([x], outputs, device="cpu", lazy=True)(a))


def test_training_in_fixed_point(monkeypatch):
    def train():
        number = sx.DynamicFixed(10, interval=2)
        f, predict, data = small_model(sx.Precision(number, inputs=number), "cpu", lazy=True)
        return [*(f(*data) for _ in range(5)), predict(data[0])]

    both_ways(monkeypatch, train)


def test_it_compiles_only_once_it_has_run_for_a_while(tmp_path):
    program = """
import sys, symfx as sx, symfx.tensor as T
x, calls = T.vector(), 0
f = sx.function([x], x * 3, device="cpu", lazy=True)
while "symfx.codegen.cpu.compiler" not in sys.modules and calls < 10**5:
    calls += f([2])[0] == 6
print(calls)
"""
    assert 1 < int(output_of("-c", program, SYMFX_CACHE_DIR=tmp_path)) < 10**5
