"""Running sums and products, and the positions of nonzero elements, which follow from them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from symfx.graph import Apply, Variable, as_variable
from symfx.ir.index import COMBINE, Reader, loops
from symfx.util.dtypes import Array

from .axes import AxisRule, kept_axes
from .base import Primitive, normal_axes
from .creation import arange, zeros
from .elemwise import eq, gate, switch
from .indexing import Scatter, set_subtensor
from .reductions import UFUNCS, total_dtype
from .shapes import lengths

__all__ = ["Cumulative", "cumprod", "cumsum", "flatnonzero", "nonzero"]


@dataclass(frozen=True)
class Cumulative(Primitive):
    """Each result is the one before it, combined with one more element, in the input's dtype."""

    kind: str
    axis: int

    def make_node(self, x: Any) -> Apply:
        return self.node([x], x.dtype, x.type.shape)

    def compute(self, node: Apply, x: Array) -> Any:
        return UFUNCS[self.kind].accumulate(x, self.axis, x.dtype)

    def pullback(self, g: Variable, y: Variable, x: Variable) -> Sequence[Any]:
        def from_the_end(terms: Variable) -> Variable:
            backwards = (*[slice(None)] * self.axis, slice(None, None, -1))
            return cumsum(terms[backwards], self.axis)[backwards]

        if self.kind == "sum":
            return [from_the_end(g)]
        zero = eq(x, 0)
        seen = cumsum(zero, self.axis)
        first = zero & eq(seen, 1)  # the only zero that has a gradient
        products = self(switch(first, 1, x))
        slopes = from_the_end(g * y) / switch(zero, 1, x)
        return [switch(eq(seen, 0), slopes, gate(first, from_the_end(g * products)))]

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
        later = [index + int(axis == self.axis) for axis, index in enumerate(at)]
        serial = list(at[self.axis].terms)
        value = COMBINE[self.kind](output(at), output(later))
        return Scatter(serial, [loop for loop in every if loop not in serial], later, value, False)

    def __str__(self) -> str:
        return f"Cum{self.kind}{{{self.axis}}}"


def _running(kind: str, x: Any, axis: int | None) -> Variable:
    x = as_variable(x).flatten() if axis is None else as_variable(x)
    return Cumulative(kind, *normal_axes(axis or 0, x.ndim))(x.astype(total_dtype(x.dtype)))


def cumsum(x: Any, axis: int | None = None) -> Variable:
    return _running("sum", x, axis)


def cumprod(x: Any, axis: int | None = None) -> Variable:
    return _running("prod", x, axis)


def flatnonzero(a: Any) -> Variable:
    """The positions of the nonzero elements of the flattened tensor."""
    chosen = as_variable(a).flatten().astype("bool")
    n = lengths(chosen)[0]
    targets = switch(chosen, cumsum(chosen) - 1, n)  # the others go to a spare place
    return set_subtensor(zeros([n + 1], "int64")[targets], arange(n))[: chosen.sum()]


def nonzero(a: Any, return_matrix: bool = False) -> Any:
    """For each axis, the indices of the nonzero elements."""
    x = as_variable(a)
    if not x.ndim:
        raise ValueError("nonzero needs a tensor with at least one axis")
    rest, indices = flatnonzero(x), list[Variable]()
    for n in lengths(x)[:0:-1]:
        rest, indices = rest // n, [rest % n, *indices]
    return as_variable([rest, *indices]) if return_matrix else (rest, *indices)
