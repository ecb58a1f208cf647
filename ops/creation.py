"""Tensors that are made from a shape: ranges, zeros and ones."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from symfx.graph import Apply, Constant, TensorLike, Variable, as_variable, operands, producer
from symfx.ir.index import Position, Reader
from symfx.ir.scalar import Scalar
from symfx.util import dtypes
from symfx.util.dtypes import Array

from .casts import operands_of
from .elemwise import ceil
from .shapes import ShapeLike, integer_scalar, static_int
from .views import Broadcast, View, broadcast_to

__all__ = ["Iota", "alloc", "arange", "is_zero", "ones", "ones_like", "zeros", "zeros_like"]


@dataclass(frozen=True)
class Iota(View):
    """Gives the int64 vector 0, 1, ..., n - 1. It is a view, since an element is its index."""

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (0,)

    def make_node(self, n: TensorLike) -> Apply:
        n = integer_scalar(n)
        length = static_int(n)
        return self.node([n], "int64", [None if length is None else max(length, 0)])

    def compute(self, node: Apply, n: Array) -> Array:
        return np.arange(int(n))

    def element(self, node: Apply, at: Position, n: Reader) -> Scalar:
        return at[0].scalar()


def arange(
    start: TensorLike,
    stop: TensorLike | None = None,
    step: TensorLike = 1,
    dtype: DTypeLike | None = None,
) -> Variable:
    """The vector `start, start + step, ...`, which ends before `stop`, as in NumPy.

    With one argument, it counts from 0 to that. The bounds may be symbolic. Integers give int64.
    """
    if stop is None:
        start, stop = 0, start
    if dtypes.is_weak(step) and step == 0:
        raise ValueError("arange: the step must not be 0")
    bounds = operands_of(start, stop, step)
    if any(bound.ndim for bound in bounds):
        raise TypeError(f"arange needs scalars, not {', '.join(str(x.type) for x in bounds)}")
    common = dtypes.promote(bound.dtype for bound in bounds)
    is_float = common in dtypes.FLOATS
    wide = "float64" if is_float else "int64"
    first, last, stride = (
        x.astype(wide) if isinstance(x, Variable) else Constant(np.array(x, wide))
        for x in (start, stop, step)
    )
    if is_float:
        count = ceil((last - first) / stride).astype("int64")
        result = first + Iota()(count) * stride
    elif static_int(first) == 0 and static_int(stride) == 1:
        result = Iota()(last)
    else:
        count = -((first - last) // stride)  # The two negations make the quotient round up.
        result = first + Iota()(count) * stride
    usual_dtype = common if is_float else "int64"
    return result.astype(dtype or usual_dtype)


def alloc(value: TensorLike, *shape: int | Variable) -> Variable:
    """A tensor with the given extents, filled with `value` by broadcasting."""
    return broadcast_to(value, shape)


def zeros(shape: ShapeLike, dtype: DTypeLike | None = None) -> Variable:
    """A tensor of zeros. The shape may be symbolic, and the dtype is floatX by default."""
    return broadcast_to(np.zeros((), dtypes.checked(dtype)), shape)


def is_zero(x: Variable) -> bool:
    """Whether `x` is known to hold only zeros."""
    fill = operands(x)[0] if isinstance(producer(x), Broadcast) else x
    return isinstance(fill, Constant) and not fill.varying and not fill.data.any()


def ones(shape: ShapeLike, dtype: DTypeLike | None = None) -> Variable:
    """A tensor of ones. The shape may be symbolic, and the dtype is floatX by default."""
    return broadcast_to(np.ones((), dtypes.checked(dtype)), shape)


def zeros_like(model: TensorLike, dtype: DTypeLike | None = None) -> Variable:
    """A tensor of zeros with the shape of `model`, and by default with its dtype."""
    x = as_variable(model)
    return zeros(x.shape, dtype or x.dtype)


def ones_like(model: TensorLike, dtype: DTypeLike | None = None) -> Variable:
    """A tensor of ones with the shape of `model`, and by default with its dtype."""
    x = as_variable(model)
    return ones(x.shape, dtype or x.dtype)
