"""Building one product from the parts of a datapath: its multiplier, its registers and its scales.

Sums pass between those parts as values in a float that holds them exactly. An integer register
turns them into codes on the way in, and back on the way out.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from symfx import ops
from symfx.formats import (
    Accumulator,
    AnyAccumulator,
    Chunked,
    FixedPoint,
    Float,
    SharedScale,
    TensorCore,
)
from symfx.formats.accumulator import registers
from symfx.formats.floats import NAMED
from symfx.graph import Apply, Constant, Variable
from symfx.ir.extent import ceil_div, is_dynamic
from symfx.passes.fixed_point_analysis import FixedPointType
from symfx.passes.multipliers import TracedMultiplier, table_of
from symfx.passes.narrow_operands import NarrowAnalysis, Significance
from symfx.precision.datapath_checks import AccumulatorError, block_of, refusal

CACHE_LINE = 16
"""The float32 elements in a line of the cache."""


class Sums(NamedTuple):
    """Some sums, and whether each has ever overflowed."""

    values: Variable
    overflowed: Variable


class Datapath:
    """Builds the outputs of one `Accumulated` node, whose inputs have known shapes and types."""

    def __init__(self, node: Apply, inputs: list[Variable], narrow: NarrowAnalysis) -> None:
        assert isinstance(node.op, ops.Accumulated)
        self.op = op = node.op
        self.origin = node.origin
        self.dtype = node.outputs[0].dtype
        self.operands = op.operands(inputs)
        self.initial = op.initial(inputs)
        self._shape = inputs[2 : 2 + len(op.shape_inputs)]
        self._keys = op.keys(inputs)
        self._draws = itertools.count()
        self._overflows: Variable = Constant(np.int64(0))

        left, right = (narrow[operand.elements] for operand in self.operands)
        self._term = left * right if left and right and not op.multiplier else None
        """The significance of the product of two elements, if that is known."""

        types = narrow.types
        self.types: list[FixedPointType] = []
        """The types of the two operands' elements, if their codes are needed."""
        if op.multiplier or isinstance(registers(op.accumulator)[0], Accumulator):
            for side, x, format in zip(("left", "right"), inputs, op.formats, strict=False):
                type = types.of_elements(format) if isinstance(format, SharedScale) else types[x]
                if type is None:
                    raise self._refusal(
                        f"an integer accumulator adds codes, and the {side} operand is not fixed "
                        "point of at most 32 bits. Raw data needs Precision(inputs=...), dropout "
                        "may rescale only by a power of two, and other formats need a Float "
                        "accumulator"
                    )
                self.types.append(type)
        self.masks = {x for type in self.types for x in type.masks}

    def _refusal(self, cause: str) -> AccumulatorError:
        return refusal(self.op.name, self.origin, cause)

    @property
    def _term_type(self) -> FixedPointType:
        left, right = self.types
        return left * right

    def outputs(self, exact: bool) -> list[Variable]:
        """The product, and the counts of its sums."""
        a, b = self.operands
        plain = self.op.plain(a.elements, b.elements, *self._shape)
        axes = self.op.product.summed(1, b.elements.ndim)
        terms = math.prod(b.elements.static_shape[axis] for axis in axes)
        is_bare = not (a.factors or b.factors or self.initial)
        if exact and is_bare and self._stays_exact(self.op.accumulator, terms):
            y = plain.outputs[0]
        else:
            y = self.op.product.as_matrices(plain, self._multiply)
        return [y, ops.stack([self._overflows, ops.run_time(math.prod(y.static_shape))])]

    def _stays_exact(self, accumulator: AnyAccumulator | None, terms: int) -> bool:
        """Whether no sum can overflow, so that a plain product is the same, and much faster."""
        if not isinstance(accumulator, Accumulator) or self.op.multiplier:
            return False
        return accumulator.bits is None or self._term_type.bound * terms < 2 ** (
            accumulator.bits - 1
        )

    def _multiply(self, a: Variable, b: Variable, order: ops.Terms) -> Variable:
        """Sum the elements, and apply the scales: those of blocks to each run, and the others last."""
        of_blocks: dict[int, Variable] = {}
        last = []
        for position in (1, 0) if self.op.swapped else (0, 1):
            format, factors = self.op.formats[position], self.operands[position].factors
            for rule, factor in zip(format.scales[::-1] if format else (), factors, strict=True):
                if rule.per == "tensor":
                    last.append(ops.reshape(factor, []))
                elif rule.per == "block":
                    of_blocks[position] = self._as_matrix(factor, position)
                else:  # A convolution's padding puts zeros among the copies of a row's scale.
                    axes = (a.ndim - 1 - position,)
                    peak = ops.Peak(axes, finite=False)(self._as_matrix(factor, position))
                    last.append(ops.restore_axes(peak, axes))

        initial = self.initial
        for factor in last:
            initial = initial and initial.astype("float64") / factor
        if of_blocks:
            sums = self._by_blocks(a, b, order, of_blocks, initial)
        else:
            sums = self._add_up(a, b, order, self.op.accumulator, initial)
        self._overflows = sums.overflowed.sum(dtype="int64")
        return math.prod(last, start=sums.values.astype(self.dtype)).astype(self.dtype)

    def _as_matrix(self, factor: Variable, position: int) -> Variable:
        """An operand's scales, laid out as the matrix of its elements is."""
        found: list[Variable] = []

        def keep(a: Variable, b: Variable, order: ops.Terms) -> Variable:
            found.extend([a, b])
            return ops.Dot()(a, b)

        tensors = [operand.elements for operand in self.operands]
        tensors[position] = ops.broadcast_to(factor, tensors[position].static_shape)
        self.op.product.as_matrices(self.op.plain(*tensors, *self._shape), keep)
        return found[position]

    def _by_blocks(
        self,
        a: Variable,
        b: Variable,
        order: ops.Terms,
        scales: dict[int, Variable],
        initial: Variable | None,
    ) -> Sums:
        """Sum each run within a block from zero, scale it, and add the runs up.

        Blocks lie along the axis that `order` takes outermost, so here it comes innermost.
        """
        chunked = self.op.accumulator
        if not isinstance(chunked, Chunked):
            chunked = Chunked(chunked, math.gcd(*map(block_of, self.op.formats)))
        along, *across = order.axes
        order = order._replace(axes=(*across, along))
        cells = math.prod(order.loops[:-1])

        def lines(x: Variable, position: int) -> Variable:
            """Make `(..., cells, rows or columns, terms)` of the matrix of one operand."""
            x = _in_order(x.swapaxes(-1, -2) if position else x, order)
            return ops.reshape(x, [*x.static_shape[:-1], cells, order.shape[along]]).swapaxes(
                -2, -3
            )

        runs = self._runs(lines(a, 0), lines(b, 1), chunked)
        values = runs.values.astype(self.dtype)
        for position, scale in scales.items():
            firsts = lines(scale, position)[..., :: chunked.terms].swapaxes(-1, -2)
            values *= ops.shape_padaxis(firsts, -1 - position)
        *stack, _, count, rows, columns = runs.values.static_shape
        shape = [*stack, cells * count, rows, columns]
        runs = Sums(ops.reshape(values, shape), ops.reshape(runs.overflowed, shape))
        return self._joined(runs, chunked.outer, initial)

    def _add_up(
        self,
        a: Variable,
        b: Variable,
        order: ops.Terms,
        accumulator: AnyAccumulator | None,
        initial: Variable | None = None,
    ) -> Sums:
        """The product of two stacks of matrices, in any accumulator."""
        if isinstance(accumulator, (Chunked, TensorCore)):
            rows, columns = _in_order(a, order), _in_order(b.swapaxes(-1, -2), order)
            if isinstance(accumulator, TensorCore):
                return self._on_tensor_core(rows, columns, accumulator, initial)
            return self._joined(self._runs(rows, columns, accumulator), accumulator.outer, initial)

        terms = a.static_shape[-1]
        if initial is None and self._stays_exact(accumulator, terms):
            if (largest := self._term_type.bound * terms) > 2**53:
                raise self._refusal("its exact sums may need more than the 53 bits of a float64")
            dtype = "float32" if largest <= 2**24 and self.dtype == "float32" else "float64"
            values = ops.Dot()(a.astype(dtype), b.astype(dtype))
            return Sums(values, ops.zeros(values.static_shape, "bool"))

        register = accumulator or NAMED["float32"]
        extras: dict[str, Variable] = {}
        multiply, largest_term = None, 0
        if self.types:
            a, b = (_codes(x, type) for x, type in zip((a, b), self.types, strict=True))
            largest_term = self._term_type.bound
        if self.op.multiplier is not None:
            if (table := self._table(self.op.multiplier)) is not None:
                extras["table"], largest_term = Constant(table), int(abs(table).max())
            else:
                multiply = TracedMultiplier(self.op.multiplier, self.op.swapped)
                largest_term = max(largest_term, 2**32)  # Its results are not known.
            if isinstance(register, Float):
                extras["unit"] = ops.Decode("float64")(1.0, self._term_type.frac_bits)
        if (
            isinstance(register, Float)
            and initial is None
            and _sums_in_float32(register, self._term)
        ):
            return _in_order_through(ops.OrderedDot(register, order), a, b, "float32")
        return self._in_register(a, b, order, register, largest_term, initial, extras, multiply)

    def _table(self, multiplier: ops.Multiplier) -> np.ndarray | None:
        """The multiplier's table, with a row for each code of the node's first input."""
        formats = [ops.element_format(format) for format in self.op.formats]
        for format, type in zip(formats, self.types, strict=True):
            assert isinstance(format, FixedPoint)
            if type.bound > 2 ** (format.bits - format.signed):
                raise self._refusal(f"its multiplier is for {format}, which has been made wider")
        try:
            table = table_of(multiplier, *(formats[::-1] if self.op.swapped else formats))
        except ValueError as error:
            raise self._refusal(str(error)) from None
        return np.ascontiguousarray(table.T) if self.op.swapped and table is not None else table

    def _in_register(
        self,
        a: Variable,
        b: Variable,
        order: ops.Terms,
        register: Accumulator | Float,
        largest_term: int,
        initial: Variable | None,
        extras: dict[str, Variable],
        multiply: TracedMultiplier | None = None,
    ) -> Sums:
        """Add the terms one by one. For an integer register, they are codes within `largest_term`."""
        dtype = "float64"
        if isinstance(register, Accumulator) and register.bits is not None:
            reach = 2**register.bits + 2 * largest_term  # A sum and its mark take so many halves.
            if reach > 2**53:
                raise self._refusal(
                    f"an accumulator of {register.bits} bits that may overflow is too wide to "
                    "simulate: it and each product of two codes must fit in 52 bits"
                )
            if reach <= 2**24 and initial is None:
                dtype = "float32"
        if initial is not None and isinstance(register, Accumulator):
            extras["initial"] = ops.round(_codes(initial, self._term_type))
        elif initial is not None:  # The last bit is for the mark.
            extras["initial"] = ops.Unmark(register).make_node(initial.astype("float64")).outputs[0]
        extras = {name: x.astype(dtype) for name, x in extras.items()}
        if self._keys is not None and isinstance(register, Float) and register.stochastic:
            extras["keys"] = self._keys + np.uint32(next(self._draws) * 0x9E3779B9 % 2**32)

        op = ops.OrderedDot(register, order, tuple(extras), multiply)
        values, overflowed = _in_order_through(op, a, b, dtype, *extras.values())
        if isinstance(register, Accumulator):
            exact = "float64" if self.dtype == "float64" else dtype
            values = ops.Decode(exact)(values, self._term_type.frac_bits)
        return Sums(values, overflowed)

    def _on_tensor_core(
        self, rows: Variable, columns: Variable, core: TensorCore, initial: Variable | None
    ) -> Sums:
        """The product of each of `rows` with each of `columns`. Zeros fill the last instruction."""
        formats = [ops.element_format(format) for format in self.op.formats]
        rule = core.rule(*formats)
        dtype = "float32" if rule.fits_float32 and initial is None else "float64"
        terms = ceil_div(rows.static_shape[-1], rule.terms) * rule.terms
        a, b = (_padded(x.astype(dtype), terms) for x in (rows, columns))
        matrices = []
        binades = []
        for x, format in zip((a, b.swapaxes(-1, -2)), formats, strict=True):
            assert isinstance(format, Float)
            matrices.append(_stored(x))
            binades.append(_stored(ops.Binade(format.exponents[0])(x)))
        start = [] if initial is None else [initial.astype("float32").astype(dtype)]
        values = ops.TensorCoreDot(rule)(*matrices, *binades, *start)
        return Sums(values, ops.isinf(values))

    def _runs(self, rows: Variable, columns: Variable, chunked: Chunked) -> Sums:
        """The sum of each run of terms, as `(..., runs, rows, columns)`. The last run may be short.

        It is not padded, since a multiplier need not give zero for zeros.
        """
        terms = rows.static_shape[-1]
        count, rest = terms // chunked.terms, terms % chunked.terms
        spans = [(0, count, chunked.terms)] if count or not rest else []
        spans += [(terms - rest, 1, rest)] if rest else []
        parts = []
        for start, runs, length in spans:
            a, b = (
                ops.reshape(
                    x[..., start : start + runs * length], [*x.static_shape[:-1], runs, length]
                ).swapaxes(-2, -3)
                for x in (rows, columns)
            )
            parts.append(self._add_up(a, b.swapaxes(-1, -2), ops.Terms((length,)), chunked.inner))
        return Sums(*(_stacked(own) for own in zip(*parts, strict=True)))

    def _joined(
        self, runs: Sums, outer: Accumulator | Float | None, initial: Variable | None
    ) -> Sums:
        """Add runs in order, as the product of a row of ones with them."""
        *stack, count, rows, columns = runs.values.static_shape
        ones = ops.ones([*stack, 1, count], "float64")
        terms = ops.reshape(runs.values, [*stack, count, rows * columns])
        initial = initial and ops.reshape(initial, [*stack, 1, rows * columns])
        largest_term = 0
        if isinstance(outer, Accumulator):
            terms = _codes(terms, self._term_type)
            largest_term = self._largest_run()
        register = outer or NAMED["float32"]
        sums = self._in_register(
            ones, terms, ops.Terms((count,)), register, largest_term, initial, {}
        )
        values, overflowed = (ops.reshape(x, [*stack, rows, columns]) for x in sums)
        return Sums(values, overflowed | runs.overflowed.any(-3))

    def _largest_run(self) -> int:
        """A bound on the code of any run's sum. That of an exact register is taken to be 2**50."""
        widths = [
            x.bits or 50 for x in registers(self.op.accumulator) if isinstance(x, Accumulator)
        ]
        return 1 << min(50, max(widths))


def _sums_in_float32(register: Float, term: Significance | None) -> bool:
    """Whether a sum may be rounded to float32 on its way to the register, with the same result.

    That holds if the terms have no more bits than the register, and float32 more than twice as many.
    """
    if term is None or term.scales or term.least < -126 or term.most > 127:
        return False
    bits = register.frac_bits + 1
    low, high = register.exponents
    is_plain = (
        Float(register.exp_bits, register.frac_bits) == register and -126 <= low and high <= 127
    )
    return is_plain and term.bits <= bits and (1 < bits <= 11 or register == NAMED["float32"])


def _in_order_through(
    op: ops.OrderedDot, a: Variable, b: Variable, dtype: str, *extras: Variable
) -> Sums:
    marked = op(a.astype(dtype), _stored(b.astype(dtype)), *extras)
    return Sums(*ops.Unmark(op.accumulator).make_node(marked).outputs)


def _stored(x: Variable) -> Variable:
    """A copy of some matrices, whose rows do not all fall into the same few sets of a cache."""
    columns = x.static_shape[-1]
    if is_dynamic(columns) or columns % (4 * CACHE_LINE) or x.static_shape[-2] == 1:
        return ops.Contiguous()(x)
    wider = ops.Contiguous()(_padded(x, columns + CACHE_LINE))
    return ops.reshape(wider[..., :columns], x.static_shape)


def _codes(x: Variable, type: FixedPointType) -> Variable:
    """The codes of fixed-point values, as whole numbers in float64."""
    return ops.Encode("float64")(x.astype("float64"), type.frac_bits)


def _in_order(x: Variable, order: ops.Terms) -> Variable:
    """Rearrange the terms along the last axis into the order in which they are taken."""
    *others, terms = x.static_shape
    x = ops.reshape(x, [*others, *order.shape])
    steps = [-1 if axis in order.descending else None for axis in range(len(order.shape))]
    x = x[(..., *(slice(None, None, step) for step in steps))]
    x = x.transpose(*range(len(others)), *(len(others) + axis for axis in order.axes))
    return ops.reshape(x, [*others, terms])


def _padded(x: Variable, terms: int) -> Variable:
    """Lengthen the last axis with zeros."""
    *others, own = x.static_shape
    return x if own == terms else ops.Pad(tuple((0, 1, n) for n in (*others, terms)))(x)


def _stacked(parts: Sequence[Variable]) -> Variable:
    return parts[0] if len(parts) == 1 else ops.concatenate(parts, -3)
