"""Matrix products."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from symfx.graph import Apply, TensorLike, Variable, as_variable
from symfx.ir.index import Index, Position, Reader, Summing, product, ravel
from symfx.ir.scalar import Scalar
from symfx.util import dtypes
from symfx.util.dtypes import Array

from .axes import AxisRule
from .base import Gradients, Primitive, common_extent
from .elemwise import mul
from .shapes import lengths, product_of
from .views import reshape, shape_padaxis, shape_padleft, shape_padright, swapaxes

__all__ = ["Contraction", "Dot", "Terms", "UnroundedDot", "dot", "matmul", "outer"]


class Terms(NamedTuple):
    """The order in which a narrow accumulator takes the terms of a matrix product.

    The summed axis is a tensor of `shape`, flattened. Its axes are looped over in the order `axes`,
    outermost first, and those in `descending` from their last element.
    """

    shape: tuple[int, ...]
    axes: tuple[int, ...] = (0,)
    descending: tuple[int, ...] = ()

    @property
    def loops(self) -> list[int]:
        """The extent of each loop, outermost first."""
        return [self.shape[axis] for axis in self.axes]

    def term_at(self, position: Position) -> Index:
        """The index along the summed axis of the term that the loops take at `position`."""
        indices = dict(zip(self.axes, position, strict=True))
        for axis in self.descending:
            indices[axis] = indices[axis] * -1 + (self.shape[axis] - 1)
        return ravel([indices[axis] for axis in sorted(indices)], self.shape)


Multiply = Callable[[Variable, Variable, Terms], Variable]
"""Multiplies two stacks of matrices, and may add up the terms in the given order."""


class Contraction(Primitive):
    """A sum of products of its first two inputs. The precision pass builds layers around it."""

    @property
    def cost(self) -> int:
        return 8

    def summed(self, operand: int, ndim: int) -> tuple[int, ...]:
        """The axes that the sums run over, in input number `operand`, which has rank `ndim`.

        The blocks of a shared scale follow the first of these axes.
        """
        raise NotImplementedError

    def groups(self, operand: int) -> int:
        """The number of separate sums into which an operand's first `summed` axis is divided."""
        return 1

    def along_result(self, operand: int, factor: Variable) -> Variable:
        """Turn a factor of an operand, with length 1 in the `summed` axes, into one of the result."""
        return factor

    def as_matrices(self, node: Apply, multiply: Multiply) -> Variable:
        """Build the output from one call of `multiply`, on two stacks of matrices."""
        raise NotImplementedError


@dataclass(frozen=True)
class Dot(Contraction):
    """Multiplies two matrices, or two stacks of them. The order of each sum is not specified."""

    def make_node(self, a: TensorLike, b: TensorLike) -> Apply:
        a, b = as_variable(a), as_variable(b)
        *stack, rows, depth = a.type.shape
        *other_stack, other_depth, columns = b.type.shape
        common_extent([depth, other_depth])
        shape = [*map(common_extent, zip(stack, other_stack, strict=True)), rows, columns]
        return self.node([a, b], dtypes.promote([a.dtype, b.dtype]), shape)

    def compute(self, node: Apply, a: Array, b: Array) -> Array:
        dtype = node.outputs[0].dtype
        return np.asarray(a.astype(dtype, copy=False) @ b.astype(dtype, copy=False))

    def pullback(self, g: Variable, y: Variable, a: Variable, b: Variable) -> Gradients:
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
        a, b = node.inputs
        return multiply(a, b, Terms((self.terms(node),)))

    def terms(self, node: Apply) -> int:
        return node.inputs[0].static_shape[-1]

    @staticmethod
    def is_thin(node: Apply) -> bool:
        """Whether a product is of integers or vectors, or an outer one.

        Those would waste a tile, and run `as_sum` instead.
        """
        (y,) = node.outputs
        rows, columns = y.static_shape[-2:]
        depth = node.inputs[0].static_shape[-1]
        return y.dtype not in dtypes.FLOATS or any(n <= 1 for n in (rows, columns, depth))

    @staticmethod
    def as_sum(a: Variable, b: Variable) -> Variable:
        """The matrix product as an elementwise product and a sum."""
        terms = shape_padright(a) * shape_padaxis(b, -3)
        return terms.sum(-2, terms.dtype)

    def element(self, node: Apply, at: Position, a: Reader, b: Reader) -> Scalar:
        *stack, row, column = at
        dtype = node.outputs[0].dtype
        return product(
            self.terms(node),
            lambda k: a([*stack, row, k]).to(dtype),
            lambda k: b([*stack, k, column]).to(dtype),
            dtype,
            self.summing(node),
        )

    def summing(self, node: Apply) -> Summing:
        """How a target may add up the terms."""
        return Summing(self.terms(node))


@dataclass(frozen=True)
class UnroundedDot(Primitive):
    """A matrix product that no precision rounds, for algebra that works only if it is accurate."""

    def make_node(self, a: Variable, b: Variable) -> Apply:
        product = Dot()(a, b)
        return self.node([a, b], product.dtype, product.type.shape)

    def pullback(self, g: Variable, y: Variable, a: Variable, b: Variable) -> Gradients:
        return [self(g, swapaxes(b, -1, -2)), self(swapaxes(a, -1, -2), g)]

    def simplify(self, node: Apply) -> Variable:
        return Dot()(*node.inputs)


def dot(a: TensorLike, b: TensorLike) -> Variable:
    """The dot product, as in NumPy, which for two matrices is their matrix product.

    It sums over the last axis of `a` and the last but one of `b`, or its only one. With a scalar,
    it multiplies elementwise.
    """
    if not as_variable(a).ndim or not as_variable(b).ndim:
        return mul(a, b)
    a, b = as_variable(a), as_variable(b)
    if a.ndim == b.ndim == 2:
        return Dot()(a, b)
    if b.ndim > 2:
        b = b.transpose(b.ndim - 2, *range(b.ndim - 2), b.ndim - 1)
    *rows, depth = lengths(a)
    other_depth, *columns = lengths(b)
    left = a if a.ndim == 2 else reshape(a, [product_of(rows), depth])
    right = b if b.ndim == 2 else reshape(b, [other_depth, product_of(columns)])
    return reshape(Dot()(left, right), rows + columns)


def matmul(a: TensorLike, b: TensorLike) -> Variable:
    """The product `a @ b`, where `b` is a vector or a matrix, or both are equally long stacks."""
    a, b = as_variable(a), as_variable(b)
    if a.ndim == b.ndim > 2:
        return Dot()(a, b)
    if not a.ndim or b.ndim not in (1, 2):
        raise TypeError(
            f"@ needs a tensor and a vector or matrix, or stacks of one rank, not {a.type} and {b.type}"
        )
    return dot(a, b)


def outer(x: TensorLike, y: TensorLike) -> Variable:
    """The matrix of the products `x[i] * y[j]`. Both tensors are flattened first."""
    return dot(shape_padright(as_variable(x).flatten()), shape_padleft(as_variable(y).flatten()))
