"""Linear algebra."""

from __future__ import annotations

from typing import Any

from symfx import ops
from symfx.graph import Variable, as_variable
from symfx.tensor.expecting import Expect
from symfx.util import dtypes

__all__ = ["solve"]


def solve(A: Any, b: Any) -> Variable:
    """The `x` of `A @ x = b`, for a vector or a matrix `b`. A singular `A` raises LinAlgError."""
    expect, is_vector = Expect("solve"), as_variable(b).ndim == 1
    A, b = expect("A", A, "n n"), expect("b", b, "n" if is_vector else "n k")
    dtype = dtypes.promote([A.dtype, b.dtype])
    A, b = (x.astype(dtype if dtype in dtypes.FLOATS else "float64") for x in (A, b))
    return ops.Solve()(A, b[:, None]).squeeze(1) if is_vector else ops.Solve()(A, b)
