"""Products with chosen blocks of weights `W (I, O, p, q)`."""

from __future__ import annotations

from typing import Any

from symfx import ops
from symfx.graph import Variable
from symfx.tensor.contractions import einsum
from symfx.tensor.expecting import Expect

__all__ = ["sparse_block_dot", "sparse_block_gemv", "sparse_block_outer"]


def sparse_block_gemv(o: Any, W: Any, h: Any, inputIdx: Any, outputIdx: Any) -> Variable:
    """`o[b, j] + sum(h[b, i] @ W[inputIdx[b, i], outputIdx[b, j]] for each i)`."""
    expect = Expect("sparse_block_gemv")
    W, h, o = expect("W", W, "I O p q"), expect("h", h, "B i p"), expect("o", o, "B j q")
    rows, columns = (
        expect("inputIdx", inputIdx, "B i", True),
        expect("outputIdx", outputIdx, "B j", True),
    )
    return o + einsum("bip,bijpq->bjq", h, W[rows[:, :, None], columns[:, None]])


def sparse_block_dot(W: Any, h: Any, inputIdx: Any, b: Any, outputIdx: Any) -> Variable:
    """`sparse_block_gemv` with `o = b[outputIdx]`, for a bias `(O, q)`."""
    expect = Expect("sparse_block_dot")
    W, b = expect("W", W, "I O p q"), expect("b", b, "O q")
    return sparse_block_gemv(b[outputIdx], W, h, inputIdx, outputIdx)


def sparse_block_outer(o: Any, x: Any, y: Any, xIdx: Any, yIdx: Any, alpha: Any = 1.0) -> Variable:
    """`o`, plus `alpha * outer(x[b, i], y[b, j])` at each block `(xIdx[b, i], yIdx[b, j])`."""
    expect = Expect("sparse_block_outer")
    o, x, y = expect("o", o, "I O p q"), expect("x", x, "B i p"), expect("y", y, "B j q")
    rows, columns = expect("xIdx", xIdx, "B i", True), expect("yIdx", yIdx, "B j", True)
    blocks = alpha * einsum("bip,bjq->bijpq", x, y)
    return ops.inc_subtensor(o[rows[:, :, None], columns[:, None]], blocks)
