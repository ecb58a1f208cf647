"""Short formulas in other elementwise functions and reductions."""

from __future__ import annotations

import math
from typing import Any

from symfx import ops
from symfx.graph import Variable, as_variable

__all__ = [
    "allclose", "deg2rad", "iround", "isclose", "logaddexp", "logsumexp", "max_and_argmax", "norm",
    "ptp", "rad2deg",
]  # fmt: skip


def deg2rad(a: Any) -> Variable:
    return as_variable(a) * (math.pi / 180)


def rad2deg(a: Any) -> Variable:
    return as_variable(a) * (180 / math.pi)


def iround(a: Any, mode: str = "half_to_even") -> Variable:
    return ops.round(a, mode).astype("int64")


def isclose(
    a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Variable:
    a, b = ops.operands_of(a, b)
    near = ops.maximum(a, b) - ops.minimum(a, b) <= atol + rtol * abs(b)
    return (near & ~ops.isinf(b)) | ops.eq(a, b) | (ops.isnan(a) & ops.isnan(b) & equal_nan)


def allclose(a: Any, b: Any, *tolerances: Any, **options: Any) -> Variable:
    return isclose(a, b, *tolerances, **options).all()


def _finite(x: Variable) -> Variable:
    """A shift that cancels, so it needs no gradient."""
    return ops.zero_grad(ops.switch(ops.isinf(x), 0, x))


def logsumexp(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    x = as_variable(x)
    top = _finite(x.max(axis, keepdims=True))
    total = ops.exp(x - top).sum(axis, keepdims=keepdims)
    return ops.log(total) + ops.reshape(top, total.shape)


def logaddexp(a: Any, b: Any) -> Variable:
    top = _finite(ops.maximum(a, b))
    return ops.log(ops.exp(a - top) + ops.exp(b - top)) + top


def max_and_argmax(a: Any, axis: Any = None, keepdims: bool = False) -> list[Variable]:
    return [ops.max(a, axis, keepdims), ops.argmax(a, axis, keepdims)]


def ptp(a: Any, axis: Any = None) -> Variable:
    return ops.max(a, axis) - ops.min(a, axis)


def norm(x: Any, L: float = 2, axis: Any = None, keepdims: bool = False) -> Variable:
    """The vector norm of order `L`, which may be infinite."""
    if L == 0:
        raise ValueError("norm: the order must not be 0")
    sizes = abs(as_variable(x))
    if math.isinf(L):
        return (ops.max if L > 0 else ops.min)(sizes, axis, keepdims)
    total = (sizes**L).sum(axis, keepdims=keepdims)
    return total if L == 1 else ops.sqrt(total) if L == 2 else total ** (1 / L)
