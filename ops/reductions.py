"""Reductions over axes: sums, products, extremes and statistics.

The functions here hide Python's `sum`, `max`, `min`, `any` and `all` within this file.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from symfx.graph import Apply, TensorLike, Variable, as_variable
from symfx.ir.index import Position, Reader, fold
from symfx.ir.scalar import Scalar
from symfx.util import dtypes
from symfx.util.checks import check_choice
from symfx.util.dtypes import FLOATS, Array

from .axes import AxisRule, kept_axes, reduced_axes
from .base import AxisLike, Gradients, Primitive, normal_axes
from .casts import rounds_once
from .creation import arange, zeros
from .elemwise import eq, gate, isnan, sqr, sqrt, switch
from .shapes import lengths, product_of
from .views import broadcast_to, reshape, restore_axes, shape_padright

__all__ = [
    "UFUNCS", "ArgExtreme", "MaxOrZero", "Reduce", "all", "any", "argmax", "argmin", "max",
    "mean", "min", "prod", "std", "sum", "total_dtype", "var",
]  # fmt: skip

UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
"""The NumPy function that combines two terms, for each kind of reduction."""


def _kept_shape(x: Variable, axes: Sequence[int], needs_terms: bool) -> list[int | None]:
    """The shape of `x` without `axes`. With `needs_terms`, none of them may be empty."""
    if needs_terms and 0 in [x.type.shape[axis] for axis in axes]:
        raise ValueError("an empty axis has no largest or smallest element")
    return [n for axis, n in enumerate(x.type.shape) if axis not in axes]


@dataclass(frozen=True)
class Reduce(Primitive):
    """Reduces over `axes` to a "sum", "prod", "max" or "min", as `kind` says.

    Float sums and products accumulate in float64. A maximum is NaN if any term is. Of the terms that
    tie for it, `ties` gives the gradient to "all", to the "first", or in "even" shares.
    """

    kind: str
    axes: tuple[int, ...]
    dtype: str
    ties: str = "all"

    @property
    def accumulator(self) -> str:
        """The dtype in which the terms are combined."""
        return "float64" if self.kind in ("sum", "prod") and self.dtype in FLOATS else self.dtype

    @property
    def cost(self) -> int:
        return 6

    def make_node(self, x: TensorLike) -> Apply:
        x = as_variable(x)
        shape = _kept_shape(x, self.axes, needs_terms=self.kind in ("max", "min"))
        return self.node([x], self.dtype, shape)

    def compute(self, node: Apply, x: Array) -> Array:
        return np.asarray(UFUNCS[self.kind].reduce(x, self.axes, self.accumulator))

    def pullback(self, g: Variable, y: Variable, x: Variable) -> Gradients:
        g = restore_axes(g, self.axes)
        if self.kind == "sum":
            return [broadcast_to(g, x.shape)]
        if self.kind != "prod":
            return [self._to_extremes(g, y, x)]
        # A factor's slope is the product of the others. Zeros are left out, to divide safely.
        is_zero = eq(x, 0)
        nonzero = switch(is_zero, 1, x)
        others = prod(nonzero, self.axes, keepdims=True) / nonzero
        no_other_is_zero = eq(sum(is_zero, self.axes, keepdims=True), is_zero)
        return [gate(no_other_is_zero, g * others)]

    def _to_extremes(self, g: Variable, y: Variable, x: Variable) -> Variable:
        """Pass the gradient of a maximum or a minimum on to the terms that have won."""
        wins = eq(x, restore_axes(y, self.axes))
        if self.ties == "even":
            g = g / sum(wins, self.axes, keepdims=True)
        elif self.ties == "first":
            shape = [n if axis in self.axes else 1 for axis, n in enumerate(lengths(x))]
            numbers = reshape(arange(_count(x, self.axes)), shape)
            wins = eq(numbers, _arg(self.kind, x, self.axes, keepdims=True))
        return gate(wins, g)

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

        reduced = [shape[axis] for axis in self.axes]
        return fold(self.kind, self.accumulator, reduced, term).to(self.dtype)

    def __str__(self) -> str:
        return f"{self.kind.title()}{{{','.join(map(str, self.axes))}}}"


@dataclass(frozen=True)
class MaxOrZero(Reduce):
    """A maximum that is 0 where there are no terms, by which `logsumexp` shifts its exponents."""

    def make_node(self, x: TensorLike) -> Apply:
        x = as_variable(x)
        return self.node([x], self.dtype, _kept_shape(x, self.axes, needs_terms=False))

    def simplify(self, node: Apply) -> Variable:
        if not self.terms(node):
            return zeros(node.outputs[0].static_shape, self.dtype)
        return Reduce(self.kind, self.axes, self.dtype)(*node.inputs)


@dataclass(frozen=True)
class ArgExtreme(Primitive):
    """Finds the first "max" or "min" along the last axis, or the first NaN if there is one."""

    kind: str

    def make_node(self, x: TensorLike) -> Apply:
        x = as_variable(x)
        return self.node([x], "int64", _kept_shape(x, [x.ndim - 1], needs_terms=True))

    def compute(self, node: Apply, x: Array) -> Array:
        return np.asarray(x.argmax(-1) if self.kind == "max" else x.argmin(-1))

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return kept_axes(node, range(node.outputs[0].ndim))

    def expand(self, node: Apply) -> Variable:
        (x,) = node.inputs
        best = shape_padright(_reduce(self.kind, x, -1, x.dtype, keepdims=False))
        n = lengths(x)[-1]
        return min(switch(eq(x, best) | isnan(x), arange(n), n), -1)

    def __str__(self) -> str:
        return f"Arg{self.kind}"


def total_dtype(dtype: str) -> str:
    """The dtype of a sum or a product whose terms have `dtype`."""
    if dtype in FLOATS:
        return dtype
    return "uint64" if dtype in dtypes.UNSIGNED else "int64"


def _reduce(
    kind: str,
    x: TensorLike,
    axis: AxisLike,
    dtype: DTypeLike | None,
    keepdims: bool,
    ties: str = "all",
) -> Variable:
    """Apply a `Reduce`, after checking its axes and choosing its dtype if that is None."""
    check_choice("ties", ties, ("all", "first", "even"))
    x = as_variable(x)
    if dtype is None:
        dtype = x.dtype if kind in ("max", "min") else total_dtype(x.dtype)
    axes = tuple(sorted(normal_axes(axis, x.ndim)))
    result = Reduce(kind, axes, dtypes.checked(dtype), ties)(x) if axes else x.astype(dtype)
    return restore_axes(result, axes) if keepdims else result


def sum(
    input: TensorLike, axis: AxisLike = None, dtype: DTypeLike | None = None, keepdims: bool = False
) -> Variable:
    """The sum over an axis, over several, or by default over all.

    Floats are added in float64 and then rounded to their dtype. Integers and booleans give int64,
    or uint64 if they are unsigned. With `keepdims`, the reduced axes stay, with length 1.
    """
    return _reduce("sum", input, axis, dtype, keepdims)


def prod(
    input: TensorLike, axis: AxisLike = None, dtype: DTypeLike | None = None, keepdims: bool = False
) -> Variable:
    """The product over an axis, over several, or by default over all. Dtypes are as in `sum`."""
    return _reduce("prod", input, axis, dtype, keepdims)


def max(
    x: TensorLike, axis: AxisLike = None, keepdims: bool = False, ties: str = "all"
) -> Variable:
    """The largest element along an axis, along several, or by default of all.

    It is NaN if any element is. Of the elements that tie for it, `ties` gives the whole gradient to
    "all", or to the "first", or divides it in "even" shares.
    """
    return _reduce("max", x, axis, None, keepdims, ties)


def min(
    x: TensorLike, axis: AxisLike = None, keepdims: bool = False, ties: str = "all"
) -> Variable:
    """The smallest element along an axis, along several, or by default of all.

    NaN and `ties` are as in `max`.
    """
    return _reduce("min", x, axis, None, keepdims, ties)


def any(x: TensorLike, axis: AxisLike = None, keepdims: bool = False) -> Variable:
    """Whether any element along the axes is not zero. It is false if there are none."""
    return _reduce("sum", as_variable(x).astype("bool"), axis, "bool", keepdims)


def all(x: TensorLike, axis: AxisLike = None, keepdims: bool = False) -> Variable:
    """Whether no element along the axes is zero. It is true if there are none."""
    return _reduce("prod", as_variable(x).astype("bool"), axis, "bool", keepdims)


def _count(x: Variable, axis: AxisLike) -> Variable:
    """The number of terms in each result of a reduction over `axis`."""
    return product_of([lengths(x)[a] for a in normal_axes(axis, x.ndim)])


@rounds_once
def mean(
    input: TensorLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
) -> Variable:
    """The mean over an axis, over several, or by default over all.

    That of integers or booleans is float64, unless `dtype` says otherwise.
    """
    x = as_variable(input)
    usual_dtype = x.dtype if x.dtype in FLOATS else "float64"
    if dtype is not None and dtypes.checked(dtype) == "float16":
        return mean(x, axis, keepdims=keepdims).astype(dtype)
    return sum(x, axis, dtype or usual_dtype, keepdims) / _count(x, axis)


@rounds_once
def var(
    input: TensorLike, axis: AxisLike = None, ddof: int = 0, keepdims: bool = False
) -> Variable:
    """The variance `sum((x - mean(x)) ** 2) / (n - ddof)` of the `n` elements along the axes."""
    x = as_variable(input)
    squares = sqr(x - mean(x, axis, keepdims=True))
    return sum(squares, axis, keepdims=keepdims) / (_count(x, axis) - ddof)


@rounds_once
def std(
    input: TensorLike, axis: AxisLike = None, ddof: int = 0, keepdims: bool = False
) -> Variable:
    """The standard deviation along the axes, which is the square root of `var`."""
    return sqrt(var(input, axis, ddof, keepdims))


def _arg(kind: str, x: TensorLike, axis: AxisLike, keepdims: bool) -> Variable:
    """Find an extreme over some axes, after joining them into one last axis."""
    x = as_variable(x)
    axes = sorted(normal_axes(axis, x.ndim))
    kept = [a for a in range(x.ndim) if a not in axes]
    rows = x.transpose(kept + axes)
    if len(axes) != 1:
        rows = reshape(rows, [*lengths(rows)[: len(kept)], _count(x, axes)])
    result = ArgExtreme(kind)(rows)
    return restore_axes(result, axes) if keepdims else result


def argmax(x: TensorLike, axis: AxisLike = None, keepdims: bool = False) -> Variable:
    """The position of the largest element along an axis, as int64.

    The first of several wins, and a NaN wins over any number. Over several axes, or by default over
    all, positions count through those axes in C order.
    """
    return _arg("max", x, axis, keepdims)


def argmin(x: TensorLike, axis: AxisLike = None, keepdims: bool = False) -> Variable:
    """The position of the smallest element along an axis. Ties, NaN and axes are as in `argmax`."""
    return _arg("min", x, axis, keepdims)
