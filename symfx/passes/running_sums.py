"""Computing a long running sum from those of short runs, so that it fills a GPU.

Each element is the sum of the earlier runs' totals, plus the elements of its own run up to itself.
The order of the terms depends on the length alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from symfx import ops
from symfx.codegen import StaticGraph
from symfx.graph import Apply, Variable, toposort
from symfx.graph.rewrite import remake
from symfx.ir.extent import ceil_div
from symfx.util.dtypes import FLOATS

RUN = 16
"""The elements of a run."""
LONG = 256
"""The length from which a running sum is split."""
MANY_LINES = 2**16
"""So many sums keep a GPU busy with a thread each, if adjacent ones are adjacent in memory."""


def split_running_sums(graph: StaticGraph) -> StaticGraph:
    """Split the long running sums, apart from those of floats that must keep their order."""

    def is_worth_splitting(node: Apply) -> bool:
        op = node.op
        if not isinstance(op, ops.Cumulative) or op.kind != "sum":
            return False
        (x,) = node.inputs
        if (graph.ordered and x.dtype in FLOATS) or 0 in x.static_shape:
            return False
        length = x.static_shape[op.axis]
        is_coalesced = math.prod(x.static_shape[op.axis + 1 :]) >= RUN
        has_many_lines = math.prod(x.static_shape) >= MANY_LINES * length
        return length >= LONG and not (is_coalesced and has_many_lines)

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if not is_worth_splitting(node):
            return remake(node, inputs)
        assert isinstance(node.op, ops.Cumulative)
        (x,) = inputs
        shape, axis = x.static_shape, node.op.axis
        lines = [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])]
        return [ops.reshape(_running_sums(ops.reshape(x, lines)), shape)]

    return graph.rewritten(visit) if any(map(is_worth_splitting, toposort(graph.roots))) else graph


def _running_sums(x: Variable) -> Variable:
    """The running sums along the second of three axes."""
    before, length, after = x.static_shape
    count = ceil_div(length, RUN)
    runs = ops.reshape(ops.resized(x, {1: count * RUN}), [before, count, RUN, after])
    sums = ops.RunSums()(runs)
    if count > 1:
        totals = _running_sums(runs.sum(2, x.dtype))
        earlier = ops.Pad(((0, 1, before), (1, 1, count), (0, 1, after)))(totals)
        sums += ops.shape_padaxis(earlier, 2)
    return ops.resized(ops.reshape(sums, [before, count * RUN, after]), {1: length})
