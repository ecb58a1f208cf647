"""Shapes as tensors. Every op here becomes a constant once the arguments' shapes are known."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.graph import Apply, Constant, Variable, as_variable, operands, producer
from symfx.ir.extent import DynamicDim, derived
from symfx.ir.index import Position, Reader
from symfx.ir.scalar import Scalar, select
from symfx.util import dtypes
from symfx.util.dtypes import Array

from .base import Primitive

__all__ = [
    "Pack", "RunTime", "ShapeOf", "as_shape", "extent_constant", "lengths", "product_of",
    "run_time", "shape", "size",
]  # fmt: skip


def extent_constant(n: int) -> Constant:
    return Constant(np.int64(n), varying=isinstance(n, DynamicDim))


@dataclass(frozen=True)
class ShapeOf(Primitive):
    """A tensor's shape; or, given an axis, its length along that axis."""

    axis: int | None = None

    def make_node(self, x: Any) -> Apply:
        x = as_variable(x)
        return self.node([x], "int64", [x.ndim] if self.axis is None else [])

    def compute(self, node: Apply, x: Array) -> Any:
        return x.shape if self.axis is None else x.shape[self.axis]

    def sources(self, node: Apply, output: int) -> Sequence[int]:
        return ()

    def simplify(self, node: Apply) -> Variable:
        extents = [extent_constant(n) for n in node.inputs[0].static_shape]
        return as_shape(extents) if self.axis is None else extents[self.axis]

    def __str__(self) -> str:
        return "Shape" if self.axis is None else f"Length{{{self.axis}}}"


@dataclass(frozen=True)
class Pack(Primitive):
    """A vector of int64 scalars, each of which the compiler can still tell apart."""

    def make_node(self, *items: Any) -> Apply:
        return self.node(items, "int64", [len(items)])

    def compute(self, node: Apply, *items: Array) -> Any:
        return np.array(items)

    def element(self, node: Apply, at: Position, *items: Reader) -> Scalar:
        result = items[0](())
        for k, item in enumerate(items[1:], 1):
            result = select(at[0].scalar().eq(k), item(()), result)
        return result


@dataclass(frozen=True)
class RunTime(Primitive):
    """An extent that kernels receive as an argument, so that one kernel serves every size."""

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (0,)

    def make_node(self, n: Any) -> Apply:
        return self.node([integer_scalar(n)], "int64", [])

    def compute(self, node: Apply, n: Array) -> Any:
        return n

    def simplify(self, node: Apply) -> Variable:
        return extent_constant(DynamicDim(static_int(node.inputs[0]) or 0))


def integer_scalar(n: Any) -> Variable:
    """An integer, or a symbolic one, as an int64 scalar."""
    if isinstance(n, (int, np.integer)):
        return extent_constant(n if isinstance(n, DynamicDim) else int(n))
    x = as_variable(n)
    if x.ndim or x.dtype in dtypes.FLOATS:
        raise TypeError(f"expected an integer scalar, not {x} of type {x.type}")
    return x.astype("int64")


def as_shape(shape: Any, ndim: int | None = None) -> Variable:
    """A sequence of integers, an integer vector or one integer, as a shape vector."""
    if isinstance(shape, Variable) and shape.ndim == 1:
        if isinstance(producer(shape), (ShapeOf, Pack)):
            return shape
        length = shape.type.shape[0] if ndim is None else ndim
        if length is None:
            raise ValueError(f"the length of the shape {shape} is not known: pass ndim")
        shape = [shape[i] for i in range(length)]
    elif not isinstance(shape, (list, tuple)) and not getattr(shape, "ndim", 0):
        shape = [shape]
    result: Variable = Pack()(*map(integer_scalar, shape))
    return result


def static_int(n: Variable) -> int | None:
    """The value of an integer scalar, if it is known yet."""
    op = producer(n)
    if isinstance(n, Constant):
        return derived(int(n.data), DynamicDim(0) if n.varying else 0)
    if isinstance(op, ShapeOf) and op.axis is not None:
        return operands(n)[0].type.shape[op.axis]
    return None


def known_extents(shape: Variable) -> tuple[int | None, ...]:
    """What is known of the values in a shape vector."""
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


def shape(x: Any) -> Variable:
    result: Variable = ShapeOf()(x)
    return result


def lengths(x: Variable) -> list[Variable]:
    return [ShapeOf(axis)(x) for axis in range(x.ndim)]


def product_of(extents: Sequence[Variable]) -> Variable:
    return functools.reduce(operator.mul, extents) if extents else extent_constant(1)


def size(x: Any) -> Variable:
    """The number of elements."""
    return product_of(lengths(as_variable(x)))


run_time = RunTime()
