"""Narrow accumulators, which overflow or round after every addition.

`set_accumulators` marks the products. Once shapes and widths are known, `lower_accumulators` gives
each its loop, which is the same on every device.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from symfx import ops
from symfx.codegen import StaticGraph
from symfx.formats import Accumulator, Float
from symfx.graph import Apply, Variable
from symfx.graph.rewrite import Graph, remake
from symfx.passes.fixed_point_analysis import FixedPointAnalysis, FixedPointType
from symfx.util.dtypes import FLOATS


class AccumulatorError(ValueError):
    """A product cannot have the integer accumulator that was asked for."""


def set_accumulators(
    graph: Graph, accumulator_of: Callable[[ops.Contraction], Accumulator | Float | None]
) -> Graph:
    """Take the products' names off, and wrap each that has a narrow accumulator in `Accumulated`."""

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if not isinstance(op := node.op, ops.Contraction) or node.outputs[0].dtype not in FLOATS:
            return remake(node, inputs)
        plain = op.product if isinstance(op, ops.NamedProduct) else op
        accumulator = accumulator_of(op)
        if plain is op and accumulator is None:
            return remake(node, inputs)
        y = plain(*inputs) if accumulator is None else ops.Accumulated(plain, accumulator)(*inputs)
        y.name = node.outputs[0].name
        return [y]

    return graph.rewritten(visit)


def lower_accumulators(
    graph: StaticGraph, types: FixedPointAnalysis
) -> tuple[StaticGraph, set[Variable]]:
    """Replace each `Accumulated` node by a product that adds its terms in order.

    Beside the graph, it returns the arguments that it has taken for masks of zeros and ones.
    """
    masks: set[Variable] = set()

    def type_of(x: Variable, side: str) -> FixedPointType:
        if (type := types[x]) is None:
            raise AccumulatorError(
                f"an integer accumulator adds codes, and the {side} operand is not fixed point of "
                "at most 32 bits. Raw data needs Precision(inputs=...), dropout may rescale only "
                "by a power of two, and other formats need a Float accumulator"
            )
        masks.update(type.masks)
        return type

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if not isinstance(op := node.op, ops.Accumulated):
            outputs = remake(node, inputs)
            assert outputs[0].owner is not None
            types.visit(outputs[0].owner)
            return outputs
        a, b, *rest = inputs
        if isinstance(op.accumulator, Accumulator):
            return [_sum_of_codes(op, inputs, type_of(a, "left"), type_of(b, "right"))]
        total = _in_order(op, a.astype("float64"), b.astype("float64"), *rest)
        return [total.astype(node.outputs[0].dtype)]

    return graph.rewritten(visit), masks


def _in_order(op: ops.Accumulated, *inputs: Variable) -> Variable:
    """The product or convolution, by way of an `OrderedDot`."""
    plain = op.plain(*inputs)
    keys = inputs[len(plain.inputs) :]

    def multiply(a: Variable, b: Variable, order: ops.Terms) -> Variable:
        return ops.OrderedDot(op.accumulator, order)(a, ops.Contiguous()(b), *keys)

    return op.product.as_matrices(plain, multiply)


def _sum_of_codes(
    op: ops.Accumulated, inputs: list[Variable], left: FixedPointType, right: FixedPointType
) -> Variable:
    """The product in an integer accumulator. The codes are whole numbers in a float."""
    a, b, *rest = inputs
    (plain,) = op.plain(*inputs).outputs
    bits = op.accumulator.bits
    assert bits is not None
    largest_term = left.bound * right.bound
    terms = math.prod(b.static_shape[axis] for axis in op.product.summed(1, b.ndim))
    if largest_term * terms < 2 ** (bits - 1):
        return plain  # No sum can overflow, so the exact product is the same, and much faster.
    if 2**bits + largest_term > 2**53:
        raise AccumulatorError(
            f"an accumulator of {bits} bits that may overflow is too wide to simulate: it and each "
            "product of two codes must fit in 52 bits"
        )
    dtype = "float32" if 2**bits + largest_term <= 2**24 else "float64"

    def codes(x: Variable, type: FixedPointType) -> Variable:
        return ops.Encode("float64")(x.astype("float64"), type.frac_bits).astype(dtype)

    sums = _in_order(op, codes(a, left), codes(b, right), *rest)
    return ops.Decode(plain.dtype)(sums, (left * right).frac_bits)
