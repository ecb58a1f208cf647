"""Narrow accumulators, which overflow or round after every addition.

`set_accumulators` marks the products, and `split_operands` parts their elements from their scales.
Once shapes and widths are known, `lower_accumulators` gives each its loops, which are the same on
every device.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from symfx import ops
from symfx.codegen import StaticGraph
from symfx.formats import SharedScale
from symfx.graph import Apply, Variable, operands, producer
from symfx.graph.rewrite import Graph, remake
from symfx.passes.datapaths import Datapath
from symfx.passes.fixed_point_analysis import FixedPointAnalysis
from symfx.passes.narrow_operands import NarrowAnalysis
from symfx.passes.simplify import Simplifier
from symfx.precision.datapath_checks import AccumulatorError, refusal
from symfx.util.dtypes import FLOATS

__all__ = ["AccumulatorError", "lower_accumulators", "set_accumulators", "split_operands"]


def set_accumulators(graph: Graph, op_for: Callable[[Apply], ops.Accumulated | None]) -> Graph:
    """Take the products' names off, and make an `Accumulated` of each for which `op_for` has one."""

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if not isinstance(op := node.op, ops.Contraction) or node.outputs[0].dtype not in FLOATS:
            return remake(node, inputs)
        new = op_for(node) or (op.product if isinstance(op, ops.NamedProduct) else op)
        if new is op:
            return remake(node, inputs)
        y = new.make_node(*inputs).outputs[0]
        y.name = node.outputs[0].name
        return [y]

    return graph.rewritten(visit)


def split_operands(graph: Graph) -> Graph:
    """Give each `Accumulated` the elements and the factors of its operands with shared scales."""
    if not any(map(_scaled_operands, graph.toposort())):
        return graph

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if not (scaled := _scaled_operands(node)):
            return remake(node, inputs)
        assert isinstance(node.op, ops.Accumulated)
        for position, format in scaled.items():
            x = inputs[position]
            if isinstance(producer(x), ops.Cast):  # Float16 is rounded in float32.
                (x,) = operands(x)
            if x.owner is None or not isinstance(rounding := x.owner.op, ops.Quantize):
                cause = f'the elements of {format} can be summed only under placement="operands"'
                raise refusal(node.op.name, node.origin, cause)
            inputs.append(ops.Elements(format)(*x.owner.inputs))
            inputs += format.factors(*rounding.runtime_params(x.owner))
        return node.op.make_node(*inputs).outputs

    return graph.rewritten(visit)


def _scaled_operands(node: Apply) -> dict[int, SharedScale]:
    formats = node.op.formats if isinstance(node.op, ops.Accumulated) else ()
    return {i: format for i, format in enumerate(formats) if isinstance(format, SharedScale)}


def lower_accumulators(
    graph: StaticGraph, types: FixedPointAnalysis, exact: bool
) -> tuple[StaticGraph, set[Variable]]:
    """Replace each `Accumulated` node by products that add their terms in order.

    `exact` says that the later passes keep a plain product of fixed-point operands exact. Beside
    the graph, it returns the arguments that it has taken for masks of zeros and ones.
    """
    masks: set[Variable] = set()
    narrow = NarrowAnalysis(types)

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if not isinstance(node.op, ops.Accumulated):
            outputs = remake(node, inputs)
            assert outputs[0].owner is not None
            narrow.visit(outputs[0].owner)
            return outputs
        datapath = Datapath(node, inputs, narrow)
        masks.update(datapath.masks)
        return datapath.outputs(exact)

    return graph.rewritten(visit).rewritten(Simplifier()), masks
