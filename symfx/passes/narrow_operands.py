"""Finding the operands that are a narrow value, times factors that are constant along the sum.

The scale of a tensor or of a row is such a factor. It moves out of the sum, and the narrow values
then fit one of the target's matrix instructions. That changes a result by float32's rounding alone.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from symfx import ops
from symfx.codegen import Guard, MatmulInstruction, StaticGraph
from symfx.formats import Block, FixedPoint, Float, Format, SharedScale
from symfx.graph import Apply, Constant, Variable, operands, producer, toposort
from symfx.graph.rewrite import remake
from symfx.passes.fixed_point_analysis import FixedPointAnalysis
from symfx.util.dtypes import FLOATS
from symfx.util.traced import always_at_most

FLOAT32_TOP = 128
"""Every finite float32 lies below two to this power."""
MODERATE = 40
"""Scales move out of a sum only if the exponents of the remaining values lie within this."""


@dataclass(frozen=True)
class Significance:
    """Says that each finite value has at most so many significant `bits`.

    It is a multiple of `2**least`, and lies below `2**most`, unless a block's scale says otherwise.
    """

    bits: int
    least: int
    most: int

    scales: frozenset[Variable] = frozenset()
    """The powers of two by which the values are multiplied beyond that."""

    def __mul__(self, other: Significance) -> Significance:
        """The significance of the product of two values."""
        least, most = self.least + other.least, self.most + other.most
        return Significance(self.bits + other.bits, least, most, self.scales | other.scales)

    def __or__(self, other: Significance) -> Significance:
        """The significance of a value that is one of two."""
        bits, most = max(self.bits, other.bits), max(self.most, other.most)
        return Significance(bits, min(self.least, other.least), most, self.scales | other.scales)


def _significance_of(format: Format | None) -> Significance | None:
    """That of a format whose numbers are the same in every step."""
    if isinstance(format, Float):
        low, high = format.exponents
        return Significance(format.frac_bits + 1, low - format.frac_bits, high + 1)
    if isinstance(format, FixedPoint):
        bits, range = format.runtime_params
        return Significance(bits - format.signed, -format.frac_bits_at(bits, range), range + 1)
    return None


class NarrowAnalysis:
    """Maps each variable to its `Significance`, or to None. `types` has those of fixed point."""

    def __init__(self, types: FixedPointAnalysis) -> None:
        self.types = types
        self._found: dict[Variable, Significance | None] = {}

    def __getitem__(self, x: Variable) -> Significance | None:
        if (found := self._found.get(x)) is not None:
            return found
        type = self.types[x]
        if type is None or type.masks:
            return None
        bits = max(1, type.bound - 1).bit_length()
        if type.moving:  # Its range is not known, but each step is a normal float32.
            return Significance(bits, -126, 128) if len(type.moving) == 1 else None
        return Significance(bits, -type.shift, type.bound.bit_length() - type.shift)

    def visit(self, node: Apply) -> None:
        """Analyse a node's first output. The nodes that it reads must have been visited."""
        self.types.visit(node)
        if isinstance(node.op, ops.Scan):
            self._found.update((stack, self[x]) for x, stack in ops.stacks_of(node))
        elif node.outputs[0].dtype == "float32":
            self._found[node.outputs[0]] = self._derive(node)

    def _derive(self, node: Apply) -> Significance | None:
        op = node.op
        assert isinstance(op, ops.Primitive)
        if isinstance(op, ops.Quantize) and isinstance(op.format, Float):
            return _significance_of(op.format)
        if isinstance(op, ops.Quantize) and isinstance(op.format, Block):
            element = _significance_of(op.format.element)
            if element is None or isinstance(op.format.scale, Float):
                return None
            return replace(element, scales=frozenset([original_of(node.inputs[1])]))
        if isinstance(op, ops.Elements):
            element = _significance_of(op.format.element)
            if isinstance(op, ops.BlockValues):
                scale = _significance_of(op.scale)
                return element * scale if element and scale else None
            return element
        picked = [self[node.inputs[i]] for i in op.picks_from(node)]
        known = [own for own in picked if own is not None]
        return functools.reduce(operator.or_, known) if known and known == picked else None

    def instruction_for(
        self, a: Variable, b: Variable, instructions: Sequence[MatmulInstruction]
    ) -> MatmulInstruction | None:
        """The first of some instructions that holds two operands exactly."""
        for instruction in instructions:
            if all(self._fits(x, instruction) for x in (a, b)):
                return instruction
        return None

    def _fits(self, x: Variable, instruction: MatmulInstruction) -> bool:
        if instruction.largest_code:
            type = self.types[x]
            if type is None:
                return False
            highest = type.bound - 1 if instruction.holds_least and _is_rounded(x) else type.bound
            return highest <= instruction.largest_code
        found = self[x]
        if found is None or x.dtype != "float32":
            return False
        if found.bits > instruction.significant_bits:
            return False
        if instruction.rescales:
            return True
        has_float32_range = instruction.top >= FLOAT32_TOP
        stays_below = has_float32_range or (found.most <= instruction.top and not found.scales)
        return stays_below and found.least >= instruction.least_step

    def guards_for(self, x: Variable, instruction: MatmulInstruction) -> list[Guard]:
        """The guards under which an instruction for floats holds `x`: no scale may be tiny."""
        found = self[x]
        assert found is not None
        least = 2.0 ** (instruction.least_step - found.least)
        return [Guard(scale < least, None, "codes") for scale in found.scales]


def _is_rounded(x: Variable) -> bool:
    """Whether `x` is the copy of two's complement numbers, of which only the least reaches the bound."""
    op = producer(original_of(x))
    format = ops.element_format(op.format) if isinstance(op, (ops.Quantize, ops.Elements)) else None
    return isinstance(format, FixedPoint) and format.signed and not format.symmetric


def copies_before(x: Variable) -> list[Apply]:
    """The nodes that only move elements on the way to `x`, and drop none. The last comes first."""
    nodes = []
    while x.owner is not None and isinstance(op := x.owner.op, ops.Primitive):
        if op.is_view:
            keeps_all = always_at_most(*(math.prod(y.static_shape) for y in (operands(x)[0], x)))
        else:
            keeps_all = isinstance(op, (ops.Pad, ops.Contiguous))
        if not keeps_all:
            break
        if isinstance(operands(x)[0], Constant) and x.dtype not in FLOATS:
            break  # Its values decide an integer constant's step, but its dtype that of a copy.
        nodes.append(x.owner)
        x = operands(x)[0]
    return nodes


def original_of(x: Variable) -> Variable:
    """The tensor of which `x` is a copy, or else `x`."""
    copies = copies_before(x)
    return copies[-1].inputs[0] if copies else x


def copied_like(x: Variable, other: Variable) -> Variable:
    """Move the elements of `other` as those of `x` have been moved from its original."""
    for node in reversed(copies_before(x)):
        (other,) = remake(node, [other, *node.inputs[1:]])
    return other


class Factored(NamedTuple):
    """An operand as a value, times a factor that broadcasts against the product's result."""

    value: Variable
    factor: Variable | None = None


def _factored(op: ops.Contraction, position: int, x: Variable) -> Factored:
    """Split the operand of a product at `position`, if it has a scale that is constant along the sum."""
    node = original_of(x).owner
    if node is None or not isinstance(node.op, ops.Quantize):
        return Factored(x)
    format = node.op.format
    if not isinstance(format, SharedScale) or format.scales[0].per == "block":
        return Factored(x)
    factor = format.factors(*node.op.runtime_params(node))[-1]
    if format.scales[0].per == "tensor":
        factor = ops.reshape(factor, [])
    elif x is node.outputs[0] and _is_constant_along_sum(op, position, factor):
        factor = op.along_result(position, factor)
    else:
        return Factored(x)
    narrow = ops.BlockValues(format) if len(format.scales) > 1 else ops.Elements(format)
    return Factored(copied_like(x, narrow(*node.inputs)), factor)


def _is_constant_along_sum(op: ops.Contraction, position: int, factor: Variable) -> bool:
    if isinstance(op, ops.Convolving) and op.geometry.groups > 1:
        return False  # A group's channels are not those of the result.
    return all(factor.static_shape[axis] == 1 for axis in op.summed(position, factor.ndim))


def move_scales_out(
    graph: StaticGraph, narrow: NarrowAnalysis, instructions: Sequence[MatmulInstruction]
) -> StaticGraph:
    """Multiply each product by its operands' factors, where one of `instructions` then takes it."""

    def visited(x: Variable) -> Variable:
        for node in [original_of(x).owner, *reversed(copies_before(x))]:
            if node is not None:
                narrow.visit(node)
        return x

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        outputs = remake(node, inputs)
        assert outputs[0].owner is not None
        narrow.visit(outputs[0].owner)
        op = node.op
        if not isinstance(op, ops.Contraction) or {x.dtype for x in inputs[:2]} != {"float32"}:
            return outputs
        a, b = (_factored(op, position, inputs[position]) for position in range(2))
        factors = [own.factor for own in (a, b) if own.factor is not None]
        if not factors:
            return outputs
        if not narrow.instruction_for(visited(a.value), visited(b.value), instructions):
            return outputs
        if not all(_is_moderate(narrow[own.value]) for own in (a, b)):
            return outputs
        if len(factors) == 2:
            # The smaller comes first, so that the larger cannot overflow in vain.
            factors = [ops.minimum(*factors), ops.maximum(*factors)]
        return [math.prod(factors, start=op(a.value, b.value, *inputs[2:]))]

    has_scales = any(_has_scales(node) for node in toposort(graph.roots))
    return graph.rewritten(visit) if instructions and has_scales else graph


def _is_moderate(found: Significance | None) -> bool:
    """Whether no sum of products of such values can overflow or underflow a float32."""
    return (
        found is not None
        and -MODERATE <= found.least
        and found.most <= MODERATE
        and not found.scales
    )


def _has_scales(node: Apply) -> bool:
    return isinstance(node.op, ops.Quantize) and isinstance(node.op.format, SharedScale)
