"""Matrix products that take their terms in order, through a register or a tensor core."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from symfx.formats import Accumulator, Float
from symfx.formats.floats import NAMED
from symfx.formats.tensor_cores import FusedSum, binade
from symfx.graph import Apply, Variable
from symfx.ir.index import Index, Position, Reader, ravel, recurrence
from symfx.ir.scalar import Scalar, apply, const, select
from symfx.util.dtypes import Array

from .axes import AxisRule
from .base import Pointwise, Primitive
from .products import Dot, Terms
from .random import dither

__all__ = ["Binade", "OrderedDot", "OrderedProduct", "TensorCoreDot", "Unmark"]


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
class Unmark(Pointwise):
    """Splits the result of an `OrderedDot` into the sums, and whether each has ever overflowed.

    A loop carries one number for each sum, so that is marked on the sum itself: by a fraction on a
    whole number, and by the last bit of the float64 that holds a narrower float. A float that is
    summed in float32 needs no mark, since it stays infinite.
    """

    accumulator: Accumulator | Float

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return [inputs[0], "bool"]

    def formula(self, marked: Scalar) -> list[Scalar]:
        if isinstance(self.accumulator, Accumulator):
            whole = apply("floor", marked + 0.25)
            return [whole, abs(marked - whole) > 0]
        if marked.dtype == "float32":
            return [marked, abs(marked).eq(math.inf)]
        word = marked.view("int64")
        return [(word & -2).view(marked.dtype), (word & 1).ne(0)]


class OrderedProduct(Primitive):
    """The base of the products whose sums are recurrences. Their first inputs are two matrices."""

    def make_node(self, a: Variable, b: Variable, *others: Variable) -> Apply:
        return self.node([a, b, *others], a.dtype, Dot().make_node(a, b).outputs[0].type.shape)

    def terms(self, node: Apply) -> int:
        return node.inputs[0].static_shape[-1]

    @staticmethod
    def _undivided_sums(node: Apply) -> list[AxisRule]:
        """The rules of a `Dot` but one: the order of terms forbids dividing a sum."""
        return [rule for rule in Dot().axis_rules(node) if rule.output is not None]


@dataclass(frozen=True)
class OrderedDot(OrderedProduct):
    """A `Dot` whose sums take their terms in `order`, through `accumulator`. See `Unmark`.

    The operands' dtype holds each term exactly. For a `Float`, it is float32 only if that rounds
    each sum as the accumulator alone would. `extras` names the further inputs:

    - "table" replaces each product, and is indexed by the bit patterns of two codes;
    - "unit" is a scalar that multiplies each term;
    - "initial" has the sums to start from, in place of zeros;
    - "keys" are those of stochastic rounding.
    """

    accumulator: Accumulator | Float
    order: Terms
    extras: tuple[str, ...] = ()

    multiply: Callable[[Scalar, Scalar], Scalar] | None = None
    """A formula that replaces each product."""

    @property
    def cost(self) -> int:
        return 40

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        """Noise and initial sums depend on an element's position, which forbids any division."""
        return () if {"initial", "keys"}.intersection(self.extras) else self._undivided_sums(node)

    def _term(
        self, node: Apply, a: Scalar, b: Scalar, look_up: Callable[[Scalar, Scalar], Scalar]
    ) -> Scalar:
        """The product of two elements. `look_up` reads the table."""
        if "table" not in self.extras and self.multiply is None:
            return a * b
        codes = [select(x.eq(x), x, 0).to("int64") for x in (a, b)]
        if self.multiply is not None:
            product = self.multiply(*codes).to(a.dtype)
        else:
            rows, columns = node.inputs[2 + self.extras.index("table")].static_shape
            product = look_up(codes[0] & (rows - 1), codes[1] & (columns - 1))
        return product + (a * 0 + b * 0)  # A NaN stays one.

    def _add(self, total: Scalar, term: Scalar, number: Scalar, *keys: Scalar) -> Scalar:
        """Add one term to a marked sum. `number` identifies this addition, to draw its noise."""
        if isinstance(self.accumulator, Accumulator):
            return self.accumulator.confine_and_mark(total + term)
        if total.dtype == "float32":
            is_half = self.accumulator == NAMED["float16"]
            exact = total + term
            return apply("round_to_half", exact) if is_half else self.accumulator.formula(exact)
        noise = dither(number, *keys).to(total.dtype) if keys else None
        unmarked, overflowed = Unmark(self.accumulator).formula(total)
        exact = _sum_to_odd(unmarked, term)
        overflowed |= self.accumulator.exceeded_by(exact, noise)
        rounded = self.accumulator.formula(exact, noise=noise)
        return ((rounded.view("int64") & -2) | overflowed.to("int64")).view(total.dtype)

    def compute(self, node: Apply, a: Array, b: Array, *others: Array) -> Array:
        (y,) = node.outputs
        extras = dict(zip(self.extras, others, strict=True))
        words = [const(word, "uint32") for word in extras.get("keys", ())]

        def look_up(row: Scalar, column: Scalar) -> Scalar:
            return const(extras["table"][row.evaluated(), column.evaluated()], y.dtype)

        total = const(extras.get("initial", np.zeros(y.static_shape)), y.dtype)
        first = np.arange(math.prod(y.static_shape)).reshape(y.static_shape) * self.terms(node)
        for position in np.ndindex(*self.order.loops):
            k = self.order.term_at([Index(i) for i in position]).offset
            left, right = const(a[..., :, k, None], y.dtype), const(b[..., None, k, :], y.dtype)
            term = self._term(node, left, right, look_up) * extras.get("unit", 1)
            total = self._add(total, term, const(first + k if words else 0, "int64"), *words)
        return total.evaluated()

    def element(self, node: Apply, at: Position, a: Reader, b: Reader, *others: Reader) -> Scalar:
        *stack, row, column = at
        (y,) = node.outputs
        extras = dict(zip(self.extras, others, strict=True))
        words = [extras["keys"]([Index(i)]) for i in range(2)] if "keys" in extras else []

        def look_up(*codes: Scalar) -> Scalar:
            shape = node.inputs[2 + self.extras.index("table")].static_shape
            return extras["table"]([Index.of(*pair) for pair in zip(codes, shape, strict=True)])

        def step(total: Scalar, position: Position) -> Scalar:
            k = self.order.term_at(position)
            term = self._term(node, a([*stack, row, k]), b([*stack, k, column]), look_up)
            if "unit" in extras:
                term *= extras["unit"](())
            number = ravel([*at, k], [*y.static_shape, self.terms(node)]).scalar()
            return self._add(total, term, number, *words)

        initial = extras["initial"](at) if "initial" in extras else None
        return recurrence(y.dtype, self.order.loops, step, initial)

    def __str__(self) -> str:
        return f"OrderedDot{{{self.accumulator}}}"


@dataclass(frozen=True)
class Binade(Pointwise):
    """Gives the power of two that each element's exponent field encodes, or 0 for zero."""

    least_exponent: int

    def formula(self, x: Scalar) -> Scalar:
        return binade(x, self.least_exponent)


@dataclass(frozen=True)
class TensorCoreDot(OrderedProduct):
    """A `Dot` that takes a whole number of steps of a tensor core's `rule`.

    After the operands come the `Binade` of each, and perhaps the sums to start from.
    """

    rule: FusedSum

    @property
    def cost(self) -> int:
        return 8

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        """The binades are divided as their operands are."""
        for rule in self._undivided_sums(node) if len(node.inputs) == 4 else ():
            yield AxisRule(
                {**rule.inputs, **{i + 2: n for i, n in rule.inputs.items()}}, rule.output
            )

    def compute(self, node: Apply, *arrays: Array) -> Array:
        (y,) = node.outputs
        a, b, a_binades, b_binades, *initial = arrays
        total = const(initial[0] if initial else np.zeros(y.static_shape), y.dtype)
        for first in range(0, self.terms(node), self.rule.terms):
            run = range(first, first + self.rule.terms)
            products, binades = (
                [const(left[..., :, k, None] * right[..., None, k, :], y.dtype) for k in run]
                for left, right in ((a, b), (a_binades, b_binades))
            )
            total = self.rule.add(total, products, binades)
        return total.evaluated()

    def element(self, node: Apply, at: Position, *inputs: Reader) -> Scalar:
        *stack, row, column = at
        a, b, a_binades, b_binades, *initial = inputs
        count = self.rule.terms

        def step(total: Scalar, position: Position) -> Scalar:
            run = [position[0] * count + k for k in range(count)]
            products, binades = (
                [left([*stack, row, k]) * right([*stack, k, column]) for k in run]
                for left, right in ((a, b), (a_binades, b_binades))
            )
            return self.rule.add(total, products, binades)

        start = initial[0](at) if initial else None
        return recurrence(node.outputs[0].dtype, [self.terms(node) // count], step, start)

    def __str__(self) -> str:
        return "TensorCoreDot"
