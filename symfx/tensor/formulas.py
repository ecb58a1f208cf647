"""Functions that are short formulas of elementwise ops and reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from symfx import ops
from symfx.graph import TensorLike, Variable, as_variable
from symfx.ops import as_float, rounds_once
from symfx.util.dtypes import FLOATS

__all__ = [
    "allclose", "deg2rad", "iround", "isclose", "isfinite", "logaddexp", "logsumexp",
    "max_and_argmax", "norm", "ptp", "rad2deg", "rsqrt",
]  # fmt: skip


@rounds_once
def deg2rad(a: TensorLike) -> Variable:
    """Convert angles from degrees to radians."""
    return as_variable(a) * (math.pi / 180)


@rounds_once
def rad2deg(a: TensorLike) -> Variable:
    """Convert angles from radians to degrees."""
    return as_variable(a) * (180 / math.pi)


def iround(a: TensorLike, mode: str = "half_to_even") -> Variable:
    """Round to the nearest int64. Ties go to even, unless `mode` is "half_away_from_zero"."""
    return ops.round(a, mode).astype("int64")


@rounds_once
def isclose(
    a: TensorLike, b: TensorLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Variable:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`, for each element.

    An infinity is close only to itself. NaN is close to nothing, or with `equal_nan` to NaN.
    """
    a, b = ops.operands_of(a, b)
    if a.dtype not in FLOATS and b.dtype not in FLOATS:
        a, b = a.astype("float64"), b.astype("float64")
    common = (a - b).dtype
    near = abs(a - b) <= atol + rtol * abs(b.astype(common))
    return (near & ~ops.isinf(b)) | ops.eq(a, b) | (ops.isnan(a) & ops.isnan(b) & equal_nan)


def allclose(a: TensorLike, b: TensorLike, *tolerances: Any, **options: Any) -> Variable:
    """Whether `isclose`, which takes the same arguments, holds for all elements."""
    return isclose(a, b, *tolerances, **options).all()


def _shift(largest: Variable) -> Variable:
    """What to subtract from exponents so that none overflows. It cancels, so it has no gradient."""
    return ops.zero_grad(ops.switch(ops.isinf(largest), 0, largest))


@rounds_once
def logsumexp(
    x: TensorLike, axis: int | Sequence[int] | None = None, keepdims: bool = False
) -> Variable:
    """Compute `log(sum(exp(x)))` over some axes, or by default all, without overflow."""
    x = as_float(x)
    axes = tuple(sorted(ops.normal_axes(axis, x.ndim)))
    if not axes:
        return x
    shift = _shift(ops.restore_axes(ops.MaxOrZero("max", axes, x.dtype)(x), axes))
    total = ops.exp(x - shift).sum(axis, keepdims=keepdims)
    return ops.log(total) + ops.reshape(shift, total.shape)


@rounds_once
def logaddexp(a: TensorLike, b: TensorLike) -> Variable:
    """Compute `log(exp(a) + exp(b))` for each element, without overflow."""
    shift = _shift(as_float(ops.maximum(a, b)))
    return ops.log(ops.exp(a - shift) + ops.exp(b - shift)) + shift


def max_and_argmax(
    a: TensorLike, axis: int | Sequence[int] | None = None, keepdims: bool = False
) -> list[Variable]:
    """The maxima over some axes, and the position of the first of each: `[max, argmax]`."""
    return [ops.max(a, axis, keepdims), ops.argmax(a, axis, keepdims)]


def ptp(a: TensorLike, axis: int | Sequence[int] | None = None) -> Variable:
    """The range from peak to peak, `max - min`, over some axes or by default all."""
    return ops.max(a, axis) - ops.min(a, axis)


@rounds_once
def norm(
    x: TensorLike, L: float = 2, axis: int | Sequence[int] | None = None, keepdims: bool = False
) -> Variable:
    """The vector norm `sum(abs(x) ** L) ** (1 / L)`, over some axes or by default all.

    An order `L` of infinity gives the largest magnitude, and minus infinity the smallest.
    """
    if L == 0:
        raise ValueError("norm: the order must not be 0")
    x = as_variable(x)
    if x.dtype not in FLOATS:  # Only the orders that take no root keep integers.
        is_whole = math.isinf(L) or (L == 1 and isinstance(L, int))
        x = x.astype(ops.total_dtype(x.dtype) if is_whole else "float64")
    magnitudes = abs(x)
    if math.isinf(L):
        extreme = ops.max if L > 0 else ops.min
        return extreme(magnitudes, axis, keepdims)
    total = (magnitudes**L).sum(axis, keepdims=keepdims)
    if L == 1:
        return total
    if L == 2:
        return ops.sqrt(total)
    return total ** (1 / L)


def isfinite(a: TensorLike) -> Variable:
    """Whether each element is neither NaN nor infinite."""
    return ~(ops.isnan(a) | ops.isinf(a))


@rounds_once
def rsqrt(a: TensorLike) -> Variable:
    """The reciprocal of the square root."""
    return ops.inv(ops.sqrt(a))
