"""Products with chosen blocks of the weights. `W (I, O, p, q)` holds `I` by `O` blocks `(p, q)`."""

from __future__ import annotations

from symfx import ops
from symfx.graph import TensorLike, Variable
from symfx.tensor.contractions import einsum
from symfx.tensor.expecting import Expect

__all__ = ["sparse_block_dot", "sparse_block_gemv", "sparse_block_outer"]


def sparse_block_gemv(
    o: TensorLike, W: TensorLike, h: TensorLike, inputIdx: TensorLike, outputIdx: TensorLike
) -> Variable:
    """Add to `o` the products of the vectors in `h` with the blocks that each example chooses.

    Entry `[b, j]` is `o[b, j] + sum(h[b, i] @ W[inputIdx[b, i], outputIdx[b, j]] for each i)`.
    """
    expect = Expect("sparse_block_gemv")
    W = expect("W", W, "I O p q")
    h = expect("h", h, "B i p")
    o = expect("o", o, "B j q")
    rows = expect("inputIdx", inputIdx, "B i", integer=True)
    columns = expect("outputIdx", outputIdx, "B j", integer=True)
    blocks = W[rows[:, :, None], columns[:, None]]
    return o + einsum("bip,bijpq->bjq", h, blocks)


def sparse_block_dot(
    W: TensorLike, h: TensorLike, inputIdx: TensorLike, b: TensorLike, outputIdx: TensorLike
) -> Variable:
    """A block-sparse layer with a bias `b (O, q)`: `sparse_block_gemv` with `o = b[outputIdx]`."""
    expect = Expect("sparse_block_dot")
    W = expect("W", W, "I O p q")
    b = expect("b", b, "O q")
    return sparse_block_gemv(b[outputIdx], W, h, inputIdx, outputIdx)


def sparse_block_outer(
    o: TensorLike,
    x: TensorLike,
    y: TensorLike,
    xIdx: TensorLike,
    yIdx: TensorLike,
    alpha: TensorLike = 1.0,
) -> Variable:
    """Add `alpha * outer(x[b, i], y[b, j])` to each block `(xIdx[b, i], yIdx[b, j])` of `o`."""
    expect = Expect("sparse_block_outer")
    o = expect("o", o, "I O p q")
    x = expect("x", x, "B i p")
    y = expect("y", y, "B j q")
    rows = expect("xIdx", xIdx, "B i", integer=True)
    columns = expect("yIdx", yIdx, "B j", integer=True)
    blocks = alpha * einsum("bip,bjq->bijpq", x, y)
    return ops.inc_subtensor(o[rows[:, :, None], columns[:, None]], blocks)
