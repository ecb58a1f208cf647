"""Reductions over axes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.graph import Apply, Variable, as_variable
from symfx.ir.index import Position, Reader, fold
from symfx.ir.scalar import Scalar
from symfx.util import dtypes
from symfx.util.dtypes import FLOATS, Array

from .axes import AxisRule, kept_axes, reduced_axes
from .base import Primitive, normal_axes
from .creation import arange
from .elemwise import eq, gate, isnan, sqr, sqrt, switch
from .shapes import lengths, product_of
from .views import broadcast_to, reshape, restore_axes, shape_padright

__all__ = [
    "UFUNCS", "ArgExtreme", "Reduce", "all", "any", "argmax", "argmin", "max", "mean", "min",
    "prod", "std", "sum", "var",
]  # fmt: skip

UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def _kept_shape(x: Variable, axes: Sequence[int], needs_terms: bool) -> list[int | None]:
    if needs_terms and 0 in [x.type.shape[axis] for axis in axes]:
        raise ValueError("an empty axis has no largest or smallest element")
    return [n for axis, n in enumerate(x.type.shape) if axis not in axes]


@dataclass(frozen=True)
class Reduce(Primitive):
    """A sum, product, maximum or minimum.

    Float sums and products accumulate in float64. A maximum is NaN if any term is, and every
    term that ties for it gets the whole gradient.
    """

    kind: str
    axes: tuple[int, ...]
    dtype: str

    @property
    def accumulator(self) -> str:
        return "float64" if self.kind in ("sum", "prod") and self.dtype in FLOATS else self.dtype

    @property
    def cost(self) -> int:
        return 6

    def make_node(self, x: Any) -> Apply:
        x = as_variable(x)
        return self.node([x], self.dtype, _kept_shape(x, self.axes, self.kind in ("max", "min")))

    def compute(self, node: Apply, x: Array) -> Any:
        return UFUNCS[self.kind].reduce(x, self.axes, self.accumulator)

    def pullback(self, g: Variable, y: Variable, x: Variable) -> Sequence[Any]:
        g = restore_axes(g, self.axes)
        if self.kind == "sum":
            return [broadcast_to(g, x.shape)]
        if self.kind != "prod":
            return [gate(eq(x, restore_axes(y, self.axes)), g)]
        zero = eq(x, 0)
        nonzero = switch(zero, 1, x)
        others = prod(nonzero, self.axes, keepdims=True) / nonzero
        return [gate(eq(sum(zero, self.axes, keepdims=True), zero), g * others)]

    def picks_from(self, node: Apply) -> Sequence[int]:
        return (0,) if self.kind in ("max", "min") else ()

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return reduced_axes(node, self.axes)

    def terms(self, node: Apply) -> int:
        return math.prod(node.inputs[0].static_shape[axis] for axis in self.axes)

    def element(self, node: Apply, at: Position, x: Reader) -> Scalar:
        shape = node.inputs[0].static_shape

        def term(within: Position) -> Scalar:
            outer, inner = iter(at), iter(within)
            return x([next(inner if axis in self.axes else outer) for axis in range(len(shape))])

        return fold(self.kind, self.accumulator, [shape[a] for a in self.axes], term).to(self.dtype)

    def __str__(self) -> str:
        return f"{self.kind.title()}{{{','.join(map(str, self.axes))}}}"


@dataclass(frozen=True)
class ArgExtreme(Primitive):
    """The first position of the maximum or minimum along the last axis, or of the first NaN."""

    kind: str

    def make_node(self, x: Any) -> Apply:
        x = as_variable(x)
        return self.node([x], "int64", _kept_shape(x, [x.ndim - 1], needs_terms=True))

    def compute(self, node: Apply, x: Array) -> Any:
        return x.argmax(-1) if self.kind == "max" else x.argmin(-1)

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return kept_axes(node, range(node.outputs[0].ndim))

    def expand(self, node: Apply) -> Variable:
        (x,) = node.inputs
        best = shape_padright(_reduce(self.kind, x, -1, x.dtype, False))
        n = lengths(x)[-1]
        return min(switch(eq(x, best) | isnan(x), arange(n), n), -1)

    def __str__(self) -> str:
        return f"Arg{self.kind}"


def total_dtype(dtype: str) -> str:
    """Of a sum or a product."""
    return dtype if dtype in FLOATS else "uint64" if dtype in dtypes.UNSIGNED else "int64"


def _reduce(kind: str, x: Any, axis: Any, dtype: Any, keepdims: bool) -> Variable:
    x = as_variable(x)
    if dtype is None:
        dtype = x.dtype if kind in ("max", "min") else total_dtype(x.dtype)
    axes = tuple(sorted(normal_axes(axis, x.ndim)))
    result: Variable = Reduce(kind, axes, dtypes.checked(dtype))(x) if axes else x.astype(dtype)
    return restore_axes(result, axes) if keepdims else result


def sum(input: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Variable:
    return _reduce("sum", input, axis, dtype, keepdims)


def prod(input: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Variable:
    return _reduce("prod", input, axis, dtype, keepdims)


def max(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    return _reduce("max", x, axis, None, keepdims)


def min(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    return _reduce("min", x, axis, None, keepdims)


def any(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    return _reduce("sum", as_variable(x).astype("bool"), axis, "bool", keepdims)


def all(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    return _reduce("prod", as_variable(x).astype("bool"), axis, "bool", keepdims)


def _count(x: Variable, axis: Any) -> Variable:
    return product_of([lengths(x)[a] for a in normal_axes(axis, x.ndim)])


def mean(input: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Variable:
    """The mean. That of integers or booleans is float64, unless `dtype` says otherwise."""
    x = as_variable(input)
    dtype = dtype or (x.dtype if x.dtype in FLOATS else "float64")
    return sum(x, axis, dtype, keepdims) / _count(x, axis)


def var(input: Any, axis: Any = None, ddof: int = 0, keepdims: bool = False) -> Variable:
    x = as_variable(input)
    squares = sqr(x - mean(x, axis, keepdims=True))
    return sum(squares, axis, keepdims=keepdims) / (_count(x, axis) - ddof)


def std(input: Any, axis: Any = None, ddof: int = 0, keepdims: bool = False) -> Variable:
    result: Variable = sqrt(var(input, axis, ddof, keepdims))
    return result


def _arg(kind: str, x: Any, axis: Any, keepdims: bool) -> Variable:
    x = as_variable(x)
    axes = sorted(normal_axes(axis, x.ndim))
    kept = [a for a in range(x.ndim) if a not in axes]
    rows = x.transpose(kept + axes)
    if len(axes) != 1:
        rows = reshape(rows, [*lengths(rows)[: len(kept)], _count(x, axes)])
    result: Variable = ArgExtreme(kind)(rows)
    return restore_axes(result, axes) if keepdims else result


def argmax(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    return _arg("max", x, axis, keepdims)


def argmin(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    return _arg("min", x, axis, keepdims)
