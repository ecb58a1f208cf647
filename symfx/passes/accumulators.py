"""Narrow accumulators: the pass that gives each `Accumulated` product its loop, on every device."""

from __future__ import annotations

import math
from collections.abc import Sequence

from symfx import ops
from symfx.codegen import Concrete
from symfx.formats import Accumulator
from symfx.graph import Apply, Variable
from symfx.graph.rewrite import remake
from symfx.passes.fixed_point_analysis import Grid, Grids


class AccumulatorError(ValueError):
    """A product cannot have the integer accumulator that was asked for."""


def accumulate(graph: Concrete, grids: Grids) -> tuple[Concrete, set[Variable]]:
    """The graph, and the arguments that it takes for masks of zeros and ones."""
    masks: set[Variable] = set()

    def grid_of(x: Variable, side: str) -> Grid:
        if (grid := grids[x]) is None:
            raise AccumulatorError(
                f"an integer accumulator adds codes, and the {side} operand is not fixed point of "
                "at most 32 bits. Raw data needs Precision(inputs=...), dropout may rescale only "
                "by a power of two, and other formats need a Float accumulator"
            )
        masks.update(grid.masks)
        return grid

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if not isinstance(op := node.op, ops.Accumulated):
            outputs = remake(node, inputs)
            assert outputs[0].owner is not None
            grids.visit(outputs[0].owner)
            return outputs
        (a, b, *rest), (y,) = inputs, op.plain(*inputs).outputs
        if isinstance(op.accumulator, Accumulator):
            return [_of_codes(op, inputs, grid_of(a, "left"), grid_of(b, "right"))]
        return [_in_order(op, a.astype("float64"), b.astype("float64"), *rest).astype(y.dtype)]

    return graph.rewritten(visit), masks


def _in_order(op: ops.Accumulated, *inputs: Variable) -> Variable:
    plain = op.plain(*inputs)
    keys = inputs[len(plain.inputs) :]

    def multiply(a: Variable, b: Variable, order: ops.Terms) -> Variable:
        return ops.OrderedDot(op.accumulator, order)(a, ops.Contiguous()(b), *keys)

    return op.product.as_matrices(plain, multiply)


def _of_codes(op: ops.Accumulated, inputs: list[Variable], left: Grid, right: Grid) -> Variable:
    (a, b, *rest), (y,), bits = inputs, op.plain(*inputs).outputs, op.accumulator.bits
    assert bits is not None
    term = left.bound * right.bound
    if term * math.prod(b.extents[axis] for axis in op.product.summed(1, b.ndim)) < 2 ** (bits - 1):
        return y  # no sum can overflow, so the exact product is the same, and much faster
    if 2**bits + term > 2**53:
        raise AccumulatorError(
            f"an accumulator of {bits} bits that may overflow is too wide to simulate: it and each "
            "product of two codes must fit in 52 bits"
        )
    dtype = "float32" if 2**bits + term <= 2**24 else "float64"
    a, b = (
        ops.Encode("float64")(x.astype("float64"), grid.frac_bits).astype(dtype)
        for x, grid in ((a, left), (b, right))
    )
    return ops.Decode(y.dtype)(_in_order(op, a, b, *rest), (left * right).frac_bits)
