"""Finding where the kernels of a user's graph differ from NumPy."""

import numpy as np
import pytest

import symfx as sx
import symfx.tensor as T
from symfx import ops

from tools.support import small_model


def test_a_right_function_passes_and_keeps_its_state(target):
    train, predict, data = small_model(sx.Precision(sx.DynamicFixed(10)), target, lazy=True)
    before = predict(data[0])
    train.check(*data)
    assert (predict(data[0]) == before).all()


def test_the_first_wrong_node_is_named(monkeypatch):
    monkeypatch.setattr(ops.DimShuffle, "element", lambda self, node, at, x: x(at))
    x = T.matrix("x")
    sums = sx.scan(lambda row, total: total + row, sx.ifelse(x[0, 0] > 9, x[5:6, [7]], x), x[0])[0]
    f = sx.function([x], T.exp(sums.T), device="cpu", lazy=True)
    message = (
        r"DimShuffle\{1,0\} gave 4.0 at \(0, 1\), not 5.0 \(2 of 4 differ\)\n.*test_differences"
    )
    with pytest.raises(sx.MismatchError, match=message):
        f.check(np.float32([[1, 2], [3, 4]]))


def test_without_fusion_each_op_has_a_kernel(monkeypatch):
    x, counts = T.vector(), []
    for fusion in (True, False):
        monkeypatch.setattr(sx.config, "fusion", fusion)
        f = sx.function([x], (x + 1) * x - 2, device="cpu")
        assert f([1, 2]).tolist() == [0, 4]
        counts.append(f.source().count("def kernel"))
    assert counts == [1, 3]
