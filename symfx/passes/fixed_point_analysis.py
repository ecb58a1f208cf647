"""Finding the tensors that are fixed point: whole multiples of a power of two, within a bound.

A quantizer's result is, and so are views, sums and products of such tensors. A product of two of
them can be computed exactly, in integers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from symfx import ops
from symfx.formats import Binary, FixedPoint, Format, SharedScale
from symfx.graph import Apply, Constant, Variable, operands, producer
from symfx.util.dtypes import FLOATS

LARGEST_BOUND = 2**32
LARGEST_SHIFT = 126
"""A constant whose step lies beyond the normal numbers of float32 does not count as fixed point."""
LARGEST_CONSTANT = 4096
"""A constant with more elements than this is not looked into."""


@dataclass(frozen=True)
class FixedPointType:
    """Says that each value is NaN, or `code * 2**-frac_bits` for a whole `code` within ±`bound`."""

    bound: int

    shift: int = 0
    """The part of `frac_bits` that is known when compiling."""

    moving: tuple[tuple[Variable, Variable], ...] = ()
    """Pairs of a run-time width and range. Each adds `bits - range` to `frac_bits`."""

    masks: frozenset[Variable] = frozenset()
    """The arguments that must hold only zeros and ones, or the type is wrong."""

    def __mul__(self, other: FixedPointType) -> FixedPointType:
        """The type of the product of two values."""
        return FixedPointType(
            self.bound * other.bound,
            self.shift + other.shift,
            self.moving + other.moving,
            self.masks | other.masks,
        )

    @property
    def frac_bits(self) -> Variable:
        """The number of fraction bits, as a run-time value."""
        widths = (bits - range for bits, range in self.moving)
        return ops.add_all(Constant(np.int32(self.shift)), *widths)


class FixedPointAnalysis:
    """Maps each variable to its `FixedPointType`, or to None if it has none.

    `widths` has the current values of the run-time widths. `is_mask(x)` says whether `x` is an
    argument that may be taken for zeros and ones. `given` has the types of some leaves.
    """

    def __init__(
        self,
        widths: Mapping[Variable, int],
        is_mask: Callable[[Variable], bool],
        given: Mapping[Variable, FixedPointType],
    ) -> None:
        self._widths = widths
        self._is_mask = is_mask
        self._found: dict[Variable, FixedPointType | None] = dict(given)

    def __getitem__(self, x: Variable) -> FixedPointType | None:
        if isinstance(x, Constant):
            return _type_of_constant(x)
        return self._found.get(x) or _type_of_dtype(x.dtype)

    def visit(self, node: Apply) -> None:
        """Find the types of a node's outputs. The nodes that it reads must have been visited."""
        if isinstance(node.op, ops.Scan):
            self._found.update((stack, self[x]) for x, stack in ops.stacks_of(node))
            return
        y = node.outputs[0]
        type = self._derive(node) if y.dtype in FLOATS else None
        if type and type.bound > 2**24:
            # Rounding to float32 leaves a multiple of the step, but may reach a power of two.
            type = replace(type, bound=1 << (type.bound - 1).bit_length())
        self._found[y] = type if type and type.bound <= LARGEST_BOUND else None

    def _derive(self, node: Apply) -> FixedPointType | None:
        op, inputs = node.op, node.inputs
        assert isinstance(op, ops.Primitive)
        if isinstance(op, ops.Quantize):
            return self._of_quantizer(op.format, op.runtime_params(node))
        if type(op) is ops.Elements:
            return self.of_elements(op.format)
        if op == ops.mul:
            return self._of_product(*inputs)
        if op == ops.sqr:
            base = self[inputs[0]]
            return None if base is None else base * base
        if op == ops.true_div:
            return self._of_quotient(*inputs)
        if op in (ops.add, ops.sub):
            return _common([self[x] for x in inputs], sum)
        return _common([self[inputs[i]] for i in op.picks_from(node)], max)

    def of_elements(self, format: SharedScale) -> FixedPointType | None:
        """The type of a format's elements, which nothing changes at run time."""
        params = [Constant(np.int32(n)) for n in format.element.runtime_params]
        return self._of_quantizer(format.element, params)

    def _of_quantizer(
        self, format: Format | None, params: Sequence[Variable]
    ) -> FixedPointType | None:
        if isinstance(format, Binary):
            return FixedPointType(1, format.frac_bits)
        if not isinstance(format, FixedPoint):
            return None
        bits, range = params
        width = int(bits.data) if isinstance(bits, Constant) else self._widths.get(bits)
        if width is None:
            return None
        bound = 2 ** (width - format.signed)
        if format.symmetric or not format.signed:
            bound -= 1
        if isinstance(range, Constant):
            return FixedPointType(bound, format.frac_bits_at(width, int(range.data)))
        return FixedPointType(bound, -format.signed, ((bits, range),))

    def _of_product(self, a: Variable, b: Variable) -> FixedPointType | None:
        left, right = self[a], self[b]
        if left and (mask := self._of_mask(b)):
            return left * mask
        if right and (factor := self._of_mask(a) or left):
            return factor * right
        return None

    def _of_quotient(self, a: Variable, b: Variable) -> FixedPointType | None:
        """Only a division by a constant power of two keeps a value in fixed point."""
        dividend, divisor = self[a], self[b]
        if dividend and divisor and divisor.bound == 1 and isinstance(b, Constant) and b.data.all():
            return dividend * FixedPointType(1, -divisor.shift)
        return None

    def _of_mask(self, x: Variable) -> FixedPointType | None:
        """The type of an argument that holds zeros and ones, or of a view or a cast of one."""
        while isinstance(op := producer(x), ops.Primitive) and (op.is_view or type(op) is ops.Cast):
            x = operands(x)[0]
        if x.dtype != "bool" and self._is_mask(x):  # A boolean needs no such assumption.
            return FixedPointType(1, masks=frozenset([x]))
        return None


def _common(
    types: Sequence[FixedPointType | None], combine: Callable[[list[int]], int]
) -> FixedPointType | None:
    """A type with the finest step of `types`, whose steps must differ by known powers of two.

    `combine` gives its bound, from theirs in units of that step.
    """
    if not types or None in types:
        return None
    nonzero = [type for type in types if type and type.bound]  # Zero suits every step.
    if not nonzero:
        return FixedPointType(0)
    if len({type.moving for type in nonzero}) > 1:
        return None
    shift = max(type.shift for type in nonzero)
    bounds = [type.bound << (shift - type.shift) for type in nonzero]
    masks = frozenset[Variable]().union(*(type.masks for type in nonzero))
    return FixedPointType(combine(bounds), shift, nonzero[0].moving, masks)


def _type_of_dtype(dtype: str) -> FixedPointType | None:
    if dtype == "bool":
        return FixedPointType(1)
    if dtype in ("int8", "uint8", "int16", "uint16"):
        return FixedPointType(max(-np.iinfo(dtype).min, np.iinfo(dtype).max))
    return None


def _type_of_constant(x: Constant) -> FixedPointType | None:
    if x.varying or x.data.size > LARGEST_CONSTANT or not np.isfinite(x.data).all():
        return None
    sizes = [abs(value) for value in np.unique(x.data).tolist() if value]
    shift = max(map(_fraction_bits, sizes), default=0)
    bound = int(Fraction(max(sizes, default=0)) * Fraction(2) ** shift)
    is_usable = bound <= LARGEST_BOUND and abs(shift) <= LARGEST_SHIFT
    return FixedPointType(bound, shift) if is_usable else None


def _fraction_bits(size: float) -> int:
    """The place of a number's last set bit, counted to the right of the point."""
    numerator, denominator = size.as_integer_ratio()
    last_set_bit = numerator & -numerator
    return denominator.bit_length() - last_set_bit.bit_length()
