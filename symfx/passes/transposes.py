"""Rounding a matrix as it lies in memory, and only once, however many products read it.

A weight's gradient takes the layer's input transposed, and has sites of its own. But a transposed
matrix is slow to read, and under one scale for the tensor, all those sites get the same values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from symfx import ops
from symfx.codegen import StaticGraph
from symfx.graph import Apply, Variable, operands, producer, toposort
from symfx.graph.rewrite import merging, remake


def share_rounding(graph: StaticGraph, moves_transposes: bool) -> StaticGraph:
    """Merge the sites that round the same, perhaps after moving transposes behind the quantizers."""
    if not any(_rounds_for_a_product(node) for node in toposort(graph.roots)):
        return graph
    merge = merging(())
    first: dict[object, Sequence[Variable]] = {}

    def merge_sites(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        op = node.op
        if not isinstance(op, (ops.Quantize, ops.Overflow)):
            return merge(node, inputs)
        key = (type(op), op.format, *inputs)
        if key not in first:
            first[key] = merge(node, inputs)
        return first[key]

    if moves_transposes:
        graph = graph.rewritten(_before_transposing)
    return graph.rewritten(merge_sites)


def _rounds_for_a_product(node: Apply) -> bool:
    return isinstance(node.op, ops.Quantize) and node.op.edge is not None


def _before_transposing(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    """The visitor that rounds a matrix in place of its transpose, and takes a peak before any view."""
    op = node.op
    if isinstance(op, ops.Peak) and not node.outputs[0].ndim:
        (x,) = inputs
        while isinstance(producer(x), (ops.DimShuffle, ops.Reshape)):
            x = operands(x)[0]
        return [replace(op, axes=tuple(range(x.ndim)))(x)]
    rounds = isinstance(op, (ops.Quantize, ops.Elements))
    if not (rounds or isinstance(op, ops.Overflow)):
        return remake(node, inputs)
    x, *others = inputs
    if x.ndim < 2 or (rounds and x.ndim != node.outputs[0].ndim):
        return remake(node, inputs)
    if producer(x) != ops.DimShuffle((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)):
        return remake(node, inputs)

    def transposed(other: Variable) -> Variable:
        if math.prod(other.static_shape) == 1:
            return other
        return ops.shape_padleft(other, x.ndim - other.ndim).swapaxes(-1, -2)

    outputs = remake(node, [operands(x)[0], *map(transposed, others)])
    return [outputs[0].swapaxes(-1, -2)] if rounds else outputs
