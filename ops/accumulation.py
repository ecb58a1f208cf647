"""Products whose partial sums are rounded or wrapped, one term at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from symfx.formats import Accumulator, Float
from symfx.graph import Apply, Variable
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

    `symfx.passes.accumulators` replaces it, once the operands' fixed-point types are known.
    """

    product: Contraction
    accumulator: Accumulator | Float

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return self.product.shape_inputs

    def plain(self, *inputs: Variable) -> Apply:
        """Make the node of the same product without the accumulator, and so without the keys."""
        return self.product.make_node(*inputs[: 2 + len(self.shape_inputs)])

    def make_node(self, *inputs: Variable) -> Apply:
        (y,) = self.plain(*inputs).outputs
        return self.node(inputs, y.dtype, y.type.shape)

    def __str__(self) -> str:
        return f"{self.product}{{{self.accumulator}}}"


def _sum_to_odd(a: Scalar, b: Scalar) -> Scalar:
    """Add two float64 numbers, and set the sum's last bit if it is inexact.

    Rounding that to a narrower format then gives what rounding the exact sum would.
    """
    total = a + b
    # Knuth's TwoSum gives the rounding error exactly.
    b_part = total - a
    error = (a - (total - b_part)) + (b - b_part)
    word = total.view("int64")
    towards_exact = select((error > 0).eq(total > 0), word + 1, word - 1)
    is_even = (word & 1).eq(0)
    return select((abs(error) > 0) & is_even, towards_exact, word).view(total.dtype)


@dataclass(frozen=True)
class OrderedDot(Primitive):
    """A `Dot` whose sums start from zero and take their terms in `order`, through `accumulator`.

    The operands' dtype holds each term exactly. A third input has the keys of stochastic rounding.
    """

    accumulator: Accumulator | Float
    order: Terms

    @property
    def cost(self) -> int:
        return 40

    def make_node(self, a: Variable, b: Variable, *keys: Variable) -> Apply:
        return self.node([a, b, *keys], a.dtype, Dot().make_node(a, b).outputs[0].type.shape)

    def terms(self, node: Apply) -> int:
        return math.prod(self.order.shape)

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        """The order of terms forbids dividing a sum, and noise depends on an element's position."""
        if len(node.inputs) > 2:
            return ()
        return [rule for rule in Dot().axis_rules(node) if rule.output is not None]

    def _add(self, total: Scalar, term: Scalar, number: Scalar, *keys: Scalar) -> Scalar:
        """Add one term to a sum. `number` identifies this addition, to draw its noise."""
        if isinstance(self.accumulator, Accumulator):
            return self.accumulator.confine(total + term)
        noise = dither(number, *keys).to(total.dtype) if keys else None
        return self.accumulator.formula(_sum_to_odd(total, term), noise=noise)

    def compute(self, node: Apply, a: Array, b: Array, *keys: Array) -> Array:
        (y,) = node.outputs
        words = [const(word, "uint32") for key in keys for word in key]
        total = const(np.zeros(y.static_shape), y.dtype)
        first = np.arange(math.prod(y.static_shape)).reshape(y.static_shape) * self.terms(node)
        for position in np.ndindex(*self.order.loops):
            k = self.order.term_at([Index(i) for i in position]).offset
            term = const(a[..., :, k, None] * b[..., None, k, :], y.dtype)
            number = const(first + k if keys else 0, "int64")
            total = self._add(total, term, number, *words)
        return total.evaluated()

    def element(self, node: Apply, at: Position, a: Reader, b: Reader, *keys: Reader) -> Scalar:
        *stack, row, column = at
        (y,) = node.outputs
        words = [key([Index(i)]) for key in keys for i in range(2)]

        def step(total: Scalar, position: Position) -> Scalar:
            k = self.order.term_at(position)
            number = ravel([*at, k], [*y.static_shape, self.terms(node)]).scalar()
            return self._add(total, a([*stack, row, k]) * b([*stack, k, column]), number, *words)

        return recurrence(y.dtype, self.order.loops, step)

    def __str__(self) -> str:
        return f"OrderedDot{{{self.accumulator}}}"
