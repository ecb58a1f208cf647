"""Shapes as tensors. Most of these ops become constants once the arguments' shapes are known."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeGuard

import numpy as np

from symfx.graph import (
    Apply,
    Constant,
    TensorLike,
    TensorType,
    Variable,
    as_variable,
    operands,
    producer,
)
from symfx.ir.extent import DynamicDim, derived, is_dynamic
from symfx.ir.index import Position, Reader
from symfx.ir.scalar import Scalar, select
from symfx.util import dtypes
from symfx.util.dtypes import Array
from symfx.util.traced import TracedDim, identity

from .base import Primitive

__all__ = [
    "Pack", "RunTime", "ShapeLike", "ShapeOf", "TracedExtent", "as_shape", "extent_constant",
    "lengths", "product_of", "run_time", "shape", "size", "static_int",
]  # fmt: skip

ShapeLike: TypeAlias = int | Variable | Array | Sequence[int | Variable]
"""A sequence of extents, an integer vector, or one extent. Any of them may be symbolic."""


class TracedExtent(Constant):
    """The constant for a `TracedDim`. A plan that reads its `data` holds for that value alone."""

    varying = True

    def __init__(self, extent: int) -> None:
        self.extent = extent
        Variable.__init__(self, TensorType("int64"))

    @property
    def data(self) -> Array:  # type: ignore[override]
        return np.array(int(self.extent), "int64")

    @property
    def content(self) -> object:
        return identity(self.extent)


def extent_constant(n: int) -> Constant:
    """An extent as an int64 constant, which kernels read at run time if `n` is dynamic."""
    if isinstance(n, TracedDim):
        return TracedExtent(n)
    return Constant(np.int64(n), varying=is_dynamic(n))


@dataclass(frozen=True)
class ShapeOf(Primitive):
    """Gives a tensor's shape as an int64 vector; or, with an `axis`, its length along that axis."""

    axis: int | None = None

    def make_node(self, x: TensorLike) -> Apply:
        x = as_variable(x)
        return self.node([x], "int64", [x.ndim] if self.axis is None else [])

    def compute(self, node: Apply, x: Array) -> Array:
        return np.array(x.shape if self.axis is None else x.shape[self.axis])

    def sources(self, node: Apply, output: int) -> Sequence[int]:
        return ()

    def simplify(self, node: Apply) -> Variable:
        extents = [extent_constant(n) for n in node.inputs[0].static_shape]
        return as_shape(extents) if self.axis is None else extents[self.axis]

    def __str__(self) -> str:
        return "Shape" if self.axis is None else f"Length{{{self.axis}}}"


@dataclass(frozen=True)
class Pack(Primitive):
    """Joins int64 scalars into a vector, in which the compiler can still tell them apart."""

    def make_node(self, *items: Variable) -> Apply:
        return self.node(items, "int64", [len(items)])

    def compute(self, node: Apply, *items: Array) -> Array:
        return np.array(items)

    def element(self, node: Apply, at: Position, *items: Reader) -> Scalar:
        result = items[0](())
        for k, item in enumerate(items[1:], 1):
            result = select(at[0].scalar().eq(k), item(()), result)
        return result


@dataclass(frozen=True)
class RunTime(Primitive):
    """Makes an extent an argument of the kernels that read it, so that one serves every size."""

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (0,)

    def make_node(self, n: TensorLike) -> Apply:
        return self.node([integer_scalar(n)], "int64", [])

    def compute(self, node: Apply, n: Array) -> Array:
        return n

    def simplify(self, node: Apply) -> Variable:
        n = static_int(node.inputs[0])
        assert n is not None
        return extent_constant(n if is_dynamic(n) else DynamicDim(n))


def integer_scalar(n: TensorLike) -> Variable:
    """Convert an integer, which may be symbolic, to an int64 scalar."""
    if isinstance(n, (DynamicDim, TracedDim)):
        return extent_constant(n)
    if isinstance(n, (int, np.integer)):
        return extent_constant(int(n))
    x = as_variable(n)
    if x.ndim or x.dtype in dtypes.FLOATS:
        raise TypeError(f"expected an integer scalar, not {x} of type {x.type}")
    return x.astype("int64")


def as_shape(shape: ShapeLike, ndim: int | None = None) -> Variable:
    """Convert a shape argument to an int64 vector.

    `ndim` is the length of a symbolic vector, and is needed if its type does not tell.
    """
    extents: Iterable[TensorLike]
    if isinstance(shape, Variable) and shape.ndim == 1:
        if isinstance(producer(shape), (ShapeOf, Pack)):
            return shape
        length = shape.type.shape[0] if ndim is None else ndim
        if length is None:
            raise ValueError(f"the length of the shape {shape} is not known: pass ndim")
        extents = [shape[i] for i in range(length)]
    elif _has_items(shape):
        extents = shape
    else:
        extents = [shape]
    return Pack()(*map(integer_scalar, extents))


def _has_items(shape: object) -> TypeGuard[Iterable[TensorLike]]:
    """Whether a shape argument is a list, a tuple or a tensor with axes, and not one extent."""
    return isinstance(shape, (list, tuple)) or getattr(shape, "ndim", 0) > 0


def static_int(n: Variable) -> int | None:
    """The value of an integer scalar, if it is known yet."""
    op = producer(n)
    if isinstance(n, TracedExtent):
        return n.extent
    if isinstance(n, Constant):
        return derived(int(n.data), DynamicDim(0) if n.varying else 0)
    if isinstance(op, ShapeOf) and op.axis is not None:
        return operands(n)[0].type.shape[op.axis]
    return None


def known_extents(shape: Variable) -> tuple[int | None, ...]:
    """The values in a shape vector, with None for each that is not known yet."""
    op = producer(shape)
    if isinstance(op, ShapeOf):
        return operands(shape)[0].type.shape
    if isinstance(op, Pack):
        return tuple(map(static_int, operands(shape)))
    if isinstance(shape, Constant):
        return tuple(shape.data.tolist())
    return (None,) * shape.static_shape[0]


def shape_items(shape: Variable) -> list[Variable] | None:
    """The scalars of a shape vector, or None for any other tensor."""
    op = producer(shape)
    if isinstance(op, ShapeOf) and op.axis is None:
        return lengths(operands(shape)[0])
    return operands(shape) if isinstance(op, Pack) else None


def shape(x: TensorLike) -> Variable:
    """The shape of `x`, as a symbolic int64 vector."""
    return ShapeOf()(x)


def lengths(x: Variable) -> list[Variable]:
    """The length of each axis of `x`, as a symbolic int64 scalar."""
    return [ShapeOf(axis)(x) for axis in range(x.ndim)]


def product_of(extents: Sequence[Variable]) -> Variable:
    """The product of some symbolic extents, which is 1 if there are none."""
    return functools.reduce(operator.mul, extents) if extents else extent_constant(1)


def size(x: TensorLike) -> Variable:
    """The number of elements of `x`, as a symbolic int64 scalar."""
    return product_of(lengths(as_variable(x)))


run_time = RunTime()
