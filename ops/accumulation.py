"""Products whose partial sums are rounded or wrapped, one term at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.formats import Accumulator, Float
from symfx.graph import Apply
from symfx.ir.index import Index, Position, Reader, ravel, recurrence
from symfx.ir.scalar import Scalar, const, select
from symfx.util.dtypes import Array

from .axes import AxisRule
from .base import Primitive
from .products import Contraction, Dot, Terms
from .random import dither

__all__ = ["Accumulated", "OrderedDot"]


@dataclass(frozen=True)
class Accumulated(Primitive):
    """A product with a narrow accumulator. If that is stochastic, a last input has its two keys.

    `symfx.passes.accumulators` replaces it, once the operands' grids are known.
    """

    product: Contraction
    accumulator: Accumulator | Float

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return self.product.shape_inputs

    def plain(self, *inputs: Any) -> Apply:
        return self.product.make_node(*inputs[: 2 + len(self.shape_inputs)])

    def make_node(self, *inputs: Any) -> Apply:
        (y,) = self.plain(*inputs).outputs
        return self.node(inputs, y.dtype, y.type.shape)

    def __str__(self) -> str:
        return f"{self.product}{{{self.accumulator}}}"


def _sum_to_odd(a: Scalar, b: Scalar) -> Scalar:
    """`a + b`, with its last bit set if it is inexact, so that rounding it again rounds once."""
    total = a + b
    part = total - a
    error, word = (a - (total - part)) + (b - part), total.view("int64")
    neighbour = select((error > 0).eq(total > 0), word + 1, word - 1)
    return select((abs(error) > 0) & (word & 1).eq(0), neighbour, word).view(total.dtype)


@dataclass(frozen=True)
class OrderedDot(Primitive):
    """`Dot`, added up from zero in the order of `order`. The operands' dtype holds each term exactly."""

    accumulator: Accumulator | Float
    order: Terms

    @property
    def cost(self) -> int:
        return 40

    def make_node(self, a: Any, b: Any, *keys: Any) -> Apply:
        return self.node([a, b, *keys], a.dtype, Dot().make_node(a, b).outputs[0].type.shape)

    def terms(self, node: Apply) -> int:
        return math.prod(self.order.shape)

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        """The order of terms forbids dividing a sum, and noise depends on an element's position."""
        if len(node.inputs) > 2:
            return ()
        return [rule for rule in Dot().axis_rules(node) if rule.output is not None]

    def _add(self, total: Scalar, term: Scalar, number: Scalar, *keys: Scalar) -> Scalar:
        if isinstance(self.accumulator, Accumulator):
            return self.accumulator.confine(total + term)
        noise = dither(number, *keys).to(total.dtype) if keys else None
        return self.accumulator.formula(_sum_to_odd(total, term), noise=noise)

    def compute(self, node: Apply, a: Array, b: Array, *keys: Array) -> Any:
        (y,), words = node.outputs, [const(word, "uint32") for key in keys for word in key]
        total = const(np.zeros(y.static_shape), y.dtype)
        first = np.arange(math.prod(y.static_shape)).reshape(y.static_shape) * self.terms(node)
        for digits in np.ndindex(*self.order.loops):
            k = self.order.index(list(map(Index, digits))).offset
            term = const(a[..., :, k, None] * b[..., None, k, :], y.dtype)
            total = self._add(total, term, const(first + k if keys else 0, "int64"), *words)
        return total.evaluated()

    def element(self, node: Apply, at: Position, a: Reader, b: Reader, *keys: Reader) -> Scalar:
        (*stack, row, column), (y,) = at, node.outputs
        words = [key([Index(i)]) for key in keys for i in range(2)]

        def step(total: Scalar, digits: Position) -> Scalar:
            k = self.order.index(digits)
            number = ravel([*at, k], [*y.static_shape, self.terms(node)]).scalar()
            return self._add(total, a([*stack, row, k]) * b([*stack, k, column]), number, *words)

        return recurrence(y.dtype, self.order.loops, step)

    def __str__(self) -> str:
        return f"OrderedDot{{{self.accumulator}}}"
