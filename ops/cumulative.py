"""Cumulative sums and products, and the positions of nonzero elements, which follow from them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, overload

import numpy as np

from symfx.graph import Apply, TensorLike, Variable, as_variable
from symfx.ir.index import COMBINE, Index, Position, Reader, loops
from symfx.ir.scalar import Scalar, select
from symfx.util.dtypes import Array

from .axes import AxisRule, kept_axes
from .base import Gradients, Primitive, normal_axes
from .creation import arange, zeros
from .elemwise import eq, gate, switch
from .indexing import Scatter, set_subtensor
from .reductions import UFUNCS, total_dtype
from .shapes import lengths

__all__ = ["Cumulative", "RunSums", "cumprod", "cumsum", "flatnonzero", "nonzero"]


@dataclass(frozen=True)
class Cumulative(Primitive):
    """Gives the cumulative "sum" or "prod" along `axis`, term by term and in the input's dtype."""

    kind: str
    axis: int

    def make_node(self, x: Variable) -> Apply:
        return self.node([x], x.dtype, x.type.shape)

    def compute(self, node: Apply, x: Array) -> Array:
        return UFUNCS[self.kind].accumulate(x, self.axis, x.dtype)

    def pullback(self, g: Variable, y: Variable, x: Variable) -> Gradients:
        def from_the_end(terms: Variable) -> Variable:
            backwards = (*[slice(None)] * self.axis, slice(None, None, -1))
            return cumsum(terms[backwards], self.axis)[backwards]

        if self.kind == "sum":
            return [from_the_end(g)]
        # Before the first zero, a factor can be divided out of the products. That zero's slope
        # comes from the products without it, and the factors after it have none.
        is_zero = eq(x, 0)
        zeros_seen = cumsum(is_zero, self.axis)
        is_first_zero = is_zero & eq(zeros_seen, 1)
        without_zero = self(switch(is_first_zero, 1, x))
        before_zero = from_the_end(g * y) / switch(is_zero, 1, x)
        at_zero = gate(is_first_zero, from_the_end(g * without_zero))
        return [switch(eq(zeros_seen, 0), before_zero, at_zero)]

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return kept_axes(node, set(range(node.outputs[0].ndim)) - {self.axis})

    def simplify(self, node: Apply) -> Variable | None:
        return node.inputs[0] if node.inputs[0].static_shape[self.axis] < 2 else None

    def scatters(self, node: Apply) -> bool:
        return True

    def scatter(self, node: Apply, output: Reader, x: Reader) -> Scatter:
        shape = list(node.inputs[0].static_shape)
        shape[self.axis] -= 1
        every, at = loops(shape)
        following = list(at)
        following[self.axis] += 1
        serial = list(at[self.axis].terms)
        parallel = [loop for loop in every if loop not in serial]
        value = COMBINE[self.kind](output(at), output(following))
        return Scatter(serial, parallel, following, value, add=False)

    def __str__(self) -> str:
        return f"Cum{self.kind}{{{self.axis}}}"


@dataclass(frozen=True)
class RunSums(Primitive):
    """Gives the cumulative sums along the last axis but one, which is short. Only the compiler makes it.

    Each element adds up its own terms, so all are independent.
    """

    @property
    def cost(self) -> int:
        return 32

    def make_node(self, x: Variable) -> Apply:
        return self.node([x], x.dtype, x.type.shape)

    def compute(self, node: Apply, x: Array) -> Array:
        return np.add.accumulate(x, -2, x.dtype)

    def terms(self, node: Apply) -> int:
        return node.inputs[0].static_shape[-2]

    def element(self, node: Apply, at: Position, x: Reader) -> Scalar:
        *before, place, after = at
        total = x([*before, Index(), after])
        for term in range(1, self.terms(node)):
            total = select(place.scalar() < term, total, total + x([*before, Index(term), after]))
        return total


def _cumulative(kind: str, x: TensorLike, axis: int | None) -> Variable:
    x = as_variable(x)
    if axis is None:
        x = x.flatten()
    op = Cumulative(kind, *normal_axes(axis or 0, x.ndim))
    return op(x.astype(total_dtype(x.dtype)))


def cumsum(x: TensorLike, axis: int | None = None) -> Variable:
    """The cumulative sums along an axis, or by default of the flattened tensor.

    Floats are added in their own dtype and in order, but a GPU adds a long axis run by run, unless
    the precision is exact. Integers and booleans widen as in `sum`.
    """
    return _cumulative("sum", x, axis)


def cumprod(x: TensorLike, axis: int | None = None) -> Variable:
    """The cumulative products along an axis, or by default of the flattened tensor."""
    return _cumulative("prod", x, axis)


def flatnonzero(a: TensorLike) -> Variable:
    """The positions of the nonzero elements of the flattened tensor."""
    chosen = as_variable(a).flatten().astype("bool")
    n = lengths(chosen)[0]
    targets = switch(chosen, cumsum(chosen) - 1, n)  # The zeros go to a spare place at the end.
    return set_subtensor(zeros([n + 1], "int64")[targets], arange(n))[: chosen.sum()]


@overload
def nonzero(a: TensorLike, return_matrix: Literal[False] = False) -> tuple[Variable, ...]: ...


@overload
def nonzero(a: TensorLike, return_matrix: Literal[True]) -> Variable: ...


@overload
def nonzero(a: TensorLike, return_matrix: bool) -> Variable | tuple[Variable, ...]: ...


def nonzero(a: TensorLike, return_matrix: bool = False) -> Variable | tuple[Variable, ...]:
    """The indices of the nonzero elements, in C order, as one vector for each axis.

    With `return_matrix`, these are the rows of one matrix.
    """
    x = as_variable(a)
    if not x.ndim:
        raise ValueError("nonzero needs a tensor with at least one axis")
    rest = flatnonzero(x)
    later: list[Variable] = []
    for n in reversed(lengths(x)[1:]):
        later.insert(0, rest % n)
        rest = rest // n
    return as_variable([rest, *later]) if return_matrix else (rest, *later)
