"""What grows, and what must not, as a program is called with more shapes or has more layers."""

import gc
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import symfx as sx
import symfx.tensor as T

from tools.support import output_of, symbolic

PLANS = """
import numpy as np, symfx as sx, symfx.tensor as T
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096
x = T.matrix()
f = sx.function([x], T.dot(x, sx.shared(np.ones((512, 512), "float32"))), device="cpu")
for rows in range(600, 643):
    if rows == 603:
        start = resident()
    f(np.ones((rows, 512), "float32"))
print((resident() - start) >> 20)
"""


def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096


def test_plans_share_their_workspaces():
    """Plans run one at a time, so 40 more batch sizes need no more scratch memory."""
    assert int(output_of("-c", PLANS, NUMBA_NUM_THREADS=16)) < 60


def test_equal_layers_share_their_kernels():
    """architecture.md: equal kernels compile once. Inner layers are all alike."""

    def kernels(depth):
        x = h = T.matrix()
        for i in range(depth):
            h = T.tanh(T.dot(h, sx.shared(np.eye(8, dtype="float32"), f"W{i}")))
        f = sx.function([x], h, precision=sx.Precision(sx.DynamicFixed(10)), device="cpu")
        return len(re.findall(r"^def kernel", f.source(np.ones((4, 8))), re.M))

    assert kernels(12) == kernels(4)


def test_a_dropped_function_gives_its_temporaries_back():
    v = T.vector()
    (small := sx.function([v], v.cumsum().max(), device="cpu"))(np.ones(50))
    start, large = resident(), sx.function([v], v.cumsum().max(), device="cpu")
    large(np.ones(50_000_000, "float32"))  # a temporary of 200 MB
    del large
    gc.collect()
    small(np.ones(50))
    assert resident() - start < 100e6


def test_earlier_calls_do_not_change_a_result(device):
    """After a call with other shapes, kernels take the extents as arguments."""
    x, X = T.dmatrix(), np.random.default_rng(0).normal(size=(200, 30))
    f = sx.function([x], x.sum(1), device=device)
    g = sx.function([x], x.sum(1), device=device)
    g(X[:, :20])
    assert_array_equal(g(X), f(X))


SUMS = {
    "rows": lambda x: (x * x).sum(2),
    "columns": lambda x: x.sum(0),
    "apart": lambda x: x.sum((0, 2)),
    "all": lambda x: T.exp(x).mean(),
    "strided": lambda x: x[:, :, ::2].sum(2),
    "softmax": lambda x: T.nnet.softmax(x[0]),
    "product": lambda x: T.dot(x[0], x[1].T),
    "vector product": lambda x: T.dot(x[0], x[1, 0]),
}


@pytest.mark.parametrize(
    "shape", [(3, 5, 30), (2, 3, 40), pytest.param((37, 6, 131), marks=pytest.mark.slow)]
)
def test_earlier_shapes_change_no_sum_on_the_cpu(shape):
    values = np.random.default_rng(0).normal(size=shape)
    x = symbolic(values)
    fresh, used = (sx.function([x], [f(x) for f in SUMS.values()], device="cpu") for _ in range(2))
    used.source(np.zeros(np.add(shape, 1)))
    for name, found, expected in zip(SUMS, used(values), fresh(values), strict=True):
        assert_array_equal(found, expected, name)


def test_earlier_shapes_change_no_short_sum(target):
    """A sum in another order would lose other ones beside 2**53."""
    values = np.random.default_rng(0).choice(np.float64([1, 2**53, -(2**53)]), (9, 32))
    x = T.dmatrix()
    f = sx.function([x], [x.sum(1), x.sum(0)], device=target)
    f(np.ones((50, 70)))
    for found, axis in zip(f(values), (1, 0), strict=True):
        assert_array_equal(found, np.cumsum(values, axis).take(-1, axis))


def test_only_borrowed_values_that_overlap_are_copied():
    memory = np.zeros(100, "float32")
    spans = [(0, 10), (10, 20), (15, 30), (40, 90), (50, 55), (60, 65), (90, 100)]
    state = [sx.shared(memory[a:b], borrow=True) for a, b in spans]
    read = state.pop(3)
    sx.function([], read.sum(), {w: w + 1 for w in state}, device="cpu")()
    assert all((w.get_value() == 1).all() for w in state) and not read.get_value().any()
    assert memory[:10].all() and memory[90:].all()
