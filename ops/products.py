"""Matrix products."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from symfx.graph import Apply, Variable, as_variable
from symfx.ir.index import Index, Position, Reader, Summing, product, ravel
from symfx.ir.scalar import Scalar
from symfx.util import dtypes
from symfx.util.dtypes import Array

from .axes import AxisRule
from .base import Primitive, common_extent
from .elemwise import mul
from .shapes import lengths, product_of
from .views import reshape, shape_padaxis, shape_padleft, shape_padright, swapaxes

__all__ = ["Contraction", "Dot", "Terms", "UnroundedDot", "dot", "matmul", "outer"]


class Terms(NamedTuple):
    """The order in which a narrow accumulator takes the terms of a matrix product.

    The summed axis is `shape`, flattened. Its digits are visited in the order `axes`, outermost
    first, and those in `descending` from their last value.
    """

    shape: tuple[int, ...]
    axes: tuple[int, ...] = (0,)
    descending: tuple[int, ...] = ()

    @property
    def loops(self) -> list[int]:
        return [self.shape[axis] for axis in self.axes]

    def index(self, position: Position) -> Index:  # type: ignore[override]
        digits = dict(zip(self.axes, position, strict=True))
        digits.update((a, digits[a] * -1 + (self.shape[a] - 1)) for a in self.descending)
        return ravel([digits[axis] for axis in sorted(digits)], self.shape)


Multiply = Callable[[Variable, Variable, Terms], Variable]


class Contraction(Primitive):
    """A sum of products of its first two inputs: what the precision pass builds layers around."""

    @property
    def cost(self) -> int:
        return 8

    def summed(self, operand: int, ndim: int) -> tuple[int, ...]:
        """The axes of an operand that the sums run over. Blocks of a shared scale follow the first."""
        raise NotImplementedError

    def groups(self, operand: int) -> int:
        """Into how many separate sums that first axis is divided."""
        return 1

    def as_matrices(self, node: Apply, multiply: Multiply) -> Variable:
        """The output, by way of one product of two stacks of matrices."""
        raise NotImplementedError


@dataclass(frozen=True)
class Dot(Contraction):
    """The product of two matrices, or of two stacks. The order of each sum is not specified."""

    def make_node(self, a: Any, b: Any) -> Apply:
        a, b = as_variable(a), as_variable(b)
        (*stack, rows, depth), (*other_stack, other_depth, columns) = a.type.shape, b.type.shape
        common_extent([depth, other_depth])
        shape = [*map(common_extent, zip(stack, other_stack, strict=True)), rows, columns]
        return self.node([a, b], dtypes.promote([a.dtype, b.dtype]), shape)

    def compute(self, node: Apply, a: Array, b: Array) -> Any:
        dtype = node.outputs[0].dtype
        return a.astype(dtype, copy=False) @ b.astype(dtype, copy=False)

    def pullback(self, g: Variable, y: Variable, a: Variable, b: Variable) -> Sequence[Any]:
        return [self(g, swapaxes(b, -1, -2)), self(swapaxes(a, -1, -2), g)]

    def summed(self, operand: int, ndim: int) -> tuple[int, ...]:
        return (ndim - 1 - operand,)

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        *stack, rows, columns = range(node.outputs[0].ndim)
        for axis in stack:
            yield AxisRule({0: axis, 1: axis}, axis)
        yield AxisRule({0: rows}, rows)
        yield AxisRule({1: columns}, columns)
        yield AxisRule({0: columns, 1: rows}, None)

    def as_matrices(self, node: Apply, multiply: Multiply) -> Variable:
        return multiply(node.inputs[0], node.inputs[1], Terms((self.terms(node),)))

    def terms(self, node: Apply) -> int:
        return node.inputs[0].static_shape[-1]

    @staticmethod
    def is_thin(node: Apply) -> bool:
        """Integers, vectors and outer products would waste a tile, and run `as_sum`."""
        (a, _), (y,) = node.inputs, node.outputs
        return y.dtype not in dtypes.FLOATS or min(*y.static_shape[-2:], a.static_shape[-1]) <= 1

    @staticmethod
    def as_sum(a: Variable, b: Variable) -> Variable:
        terms: Variable = shape_padright(a) * shape_padaxis(b, -3)
        return terms.sum(-2, terms.dtype)

    def element(self, node: Apply, at: Position, a: Reader, b: Reader) -> Scalar:
        (*stack, row, column), dtype = at, node.outputs[0].dtype
        return product(
            self.terms(node),
            lambda k: a([*stack, row, k]).to(dtype),
            lambda k: b([*stack, k, column]).to(dtype),
            dtype,
            Summing(self.terms(node)),
        )


@dataclass(frozen=True)
class UnroundedDot(Primitive):
    """A matrix product that no precision rounds, for algebra that works only if it is accurate."""

    def make_node(self, a: Any, b: Any) -> Apply:
        product = Dot()(a, b)
        return self.node([a, b], product.dtype, product.type.shape)

    def pullback(self, g: Variable, y: Variable, a: Variable, b: Variable) -> Sequence[Any]:
        return [self(g, b.T), self(a.T, g)]

    def simplify(self, node: Apply) -> Variable:
        return Dot()(*node.inputs)


def dot(a: Any, b: Any) -> Variable:
    """NumPy's `dot`: the last axis of `a` against the last but one of `b`, or its only one."""
    if not as_variable(a).ndim or not as_variable(b).ndim:
        return mul(a, b)
    a, b = as_variable(a), as_variable(b)
    if a.ndim == b.ndim == 2:
        return Dot()(a, b)
    if b.ndim > 2:
        b = b.transpose(b.ndim - 2, *range(b.ndim - 2), b.ndim - 1)
    (*rows, depth), (other_depth, *columns) = lengths(a), lengths(b)
    left = a if a.ndim == 2 else reshape(a, [product_of(rows), depth])
    right = b if b.ndim == 2 else reshape(b, [other_depth, product_of(columns)])
    return reshape(Dot()(left, right), rows + columns)


def matmul(a: Any, b: Any) -> Variable:
    """`a @ b`, where `b` is a vector or a matrix, or both are equal stacks of matrices."""
    a, b = as_variable(a), as_variable(b)
    if a.ndim == b.ndim > 2:
        return Dot()(a, b)
    if not a.ndim or b.ndim not in (1, 2):
        raise TypeError(
            f"@ needs a tensor and a vector or matrix, or stacks of one rank, not {a.type} and {b.type}"
        )
    return dot(a, b)


def outer(x: Any, y: Any) -> Variable:
    return dot(shape_padright(as_variable(x).flatten()), shape_padleft(as_variable(y).flatten()))
