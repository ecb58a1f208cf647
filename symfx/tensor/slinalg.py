"""Linear algebra."""

from __future__ import annotations

from symfx import ops
from symfx.graph import TensorLike, Variable, as_variable
from symfx.tensor.expecting import Expect
from symfx.util import dtypes

__all__ = ["solve"]


def solve(A: TensorLike, b: TensorLike) -> Variable:
    """Solve `A @ x = b` for `x`. `b` is a vector or matrix. A singular `A` raises LinAlgError."""
    expect = Expect("solve")
    is_vector = as_variable(b).ndim == 1
    A = expect("A", A, "n n")
    b = expect("b", b, "n" if is_vector else "n k")
    dtype = dtypes.promote([A.dtype, b.dtype])
    if dtype not in dtypes.FLOATS:
        dtype = "float64"
    A = A.astype(dtype)
    b = b.astype(dtype)
    if is_vector:
        return ops.Solve()(A, b[:, None]).squeeze(1)
    return ops.Solve()(A, b)
