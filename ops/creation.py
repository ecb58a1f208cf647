"""Tensors made from a shape."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.graph import Apply, Constant, Variable, as_variable, operands, producer
from symfx.ir.index import Position, Reader
from symfx.ir.scalar import Scalar
from symfx.util import dtypes
from symfx.util.dtypes import Array

from .elemwise import ceil, operands_of
from .shapes import integer_scalar, static_int
from .views import Broadcast, View, broadcast_to

__all__ = ["Iota", "alloc", "arange", "is_zero", "ones", "ones_like", "zeros", "zeros_like"]


@dataclass(frozen=True)
class Iota(View):
    """0, 1, ..., n - 1. It is a view of its own index."""

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (0,)

    def make_node(self, n: Any) -> Apply:
        n = integer_scalar(n)
        length = static_int(n)
        return self.node([n], "int64", [None if length is None else max(length, 0)])

    def compute(self, node: Apply, n: Array) -> Any:
        return np.arange(int(n))

    def element(self, node: Apply, at: Position, n: Reader) -> Scalar:
        return at[0].scalar()


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Variable:
    """NumPy's `arange`. The bounds may be symbolic; integers give int64."""
    if stop is None:
        start, stop = 0, start
    if dtypes.is_weak(step) and step == 0:
        raise ValueError("arange: the step must not be 0")
    bounds = operands_of(start, stop, step)
    if any(bound.ndim for bound in bounds):
        raise TypeError(f"arange needs scalars, not {', '.join(str(x.type) for x in bounds)}")
    common = dtypes.promote(bound.dtype for bound in bounds)
    wide = "float64" if common in dtypes.FLOATS else "int64"
    first, last, stride = (
        x.astype(wide) if isinstance(x, Variable) else Constant(np.array(x, wide))
        for x in (start, stop, step)
    )
    result: Variable
    if wide == "float64":
        result = first + Iota()(ceil((last - first) / stride).astype("int64")) * stride
    elif (static_int(first), static_int(stride)) == (0, 1):
        result = Iota()(last)
    else:
        result = first + Iota()(-((first - last) // stride)) * stride
    return result.astype(dtype or (common if wide == "float64" else wide))


def alloc(value: Any, *shape: Any) -> Variable:
    """`value`, broadcast to the given extents."""
    return broadcast_to(value, shape)


def zeros(shape: Any, dtype: Any = None) -> Variable:
    return broadcast_to(np.zeros((), dtypes.checked(dtype)), shape)


def is_zero(x: Variable) -> bool:
    """Whether `x` is known to hold only zeros."""
    fill = operands(x)[0] if isinstance(producer(x), Broadcast) else x
    return isinstance(fill, Constant) and not fill.varying and not fill.data.any()


def ones(shape: Any, dtype: Any = None) -> Variable:
    return broadcast_to(np.ones((), dtypes.checked(dtype)), shape)


def zeros_like(model: Any, dtype: Any = None) -> Variable:
    x = as_variable(model)
    return zeros(x.shape, dtype or x.dtype)


def ones_like(model: Any, dtype: Any = None) -> Variable:
    x = as_variable(model)
    return ones(x.shape, dtype or x.dtype)
