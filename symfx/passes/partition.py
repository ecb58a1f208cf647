"""Turning a graph into one rank's share of it, with `Exchange` nodes where the ranks meet.

Nodes are rebuilt on the rank's rows, and the whole tensors that they meet are sliced. So noise and
masks keep their positions, and a function means the same on any number of ranks.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from symfx import ops
from symfx.codegen import StaticGraph
from symfx.graph import Apply, Variable, toposort
from symfx.graph.rewrite import rebuild, remake
from symfx.parallel import Ranks
from symfx.passes.all_reduce import all_reduce
from symfx.passes.cse import cse
from symfx.passes.fixed_point_analysis import FixedPointAnalysis
from symfx.passes.sharding import Shard, ShardingAnalysis


def partition(
    graph: StaticGraph, types: FixedPointAnalysis, ranks: Ranks, exact: bool
) -> StaticGraph:
    """This rank's share of the graph. Its results are whole, and the same on every rank."""
    graph = cse(graph.rewritten(_plain_sums))
    nodes = toposort(graph.roots)
    divided = ShardingAnalysis(nodes, ranks.size)
    for node in nodes:
        types.visit(node)

    def count(shard: Shard) -> int:
        bounds = ranks.bounds(shard.batch)
        return bounds[ranks.rank + 1] - bounds[ranks.rank]

    @functools.cache
    def resharded(x: Variable, own: Variable, wanted: Shard | None) -> Variable:
        """Turn `own`, which is what this rank has of `x`, into the part that is wanted."""
        shard = divided.tensors.get(x)
        if shard == wanted:
            return own
        whole = own if shard is None else _gathered(x, own, shard, count(shard))
        if wanted is None:
            return whole
        return _part(whole, wanted, ranks.bounds(wanted.batch)[ranks.rank], count(wanted))

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        def on_whole_inputs() -> Sequence[Variable]:
            pairs = zip(node.inputs, inputs, strict=True)
            return remake(node, [resharded(x, own, None) for x, own in pairs])

        if (sharding := divided.nodes.get(node)) is None:
            return on_whole_inputs()
        parts = [
            resharded(x, inputs[position], sharding.inputs.get(position))
            for position, x in enumerate(node.inputs)
        ]
        if sharding.reduces:
            return all_reduce(node, parts, types, exact) or on_whole_inputs()
        if (shard := sharding.outputs[0]) is not None:
            shape = shard.part_shape(node.outputs[0], count(shard))
            if sharding.shape is not None:
                parts[sharding.shape] = ops.as_shape(shape)
            if sharding.counter is not None:
                parts[sharding.counter] = ops.Iota()(shape[shard.axis])
        return parts if isinstance(node.op, ops.Divide) else remake(node, parts)

    new = rebuild(graph.roots, visit)
    return graph.mapped({x: resharded(x, new.get(x, x), None) for x in graph.roots})


def _plain_sums(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    """Expand each `SumTo`. On one row of a batch, it could not tell which axis to sum over."""
    outputs = remake(node, inputs)
    made = outputs[0].owner
    return [node.op.expand(made)] if made and isinstance(node.op, ops.SumTo) else outputs


def _part(x: Variable, shard: Shard, first: int, rows: int) -> Variable:
    """Slice some of the batch's rows from a whole tensor."""
    pick = ops.Subtensor(("all", "slice", "all"), gathers=False)
    step_and_length = ops.as_shape([1, rows])
    part = pick(x.reshape(shard.cuboid(x)), step_and_length, ops.extent_constant(first))
    return ops.reshape(part, shard.part_shape(x, rows))


def _gathered(x: Variable, part: Variable, shard: Shard, rows: int) -> Variable:
    """Gather the whole of `x` from the ranks' parts. This rank's has so many rows."""
    outer, batch, inner = shard.cuboid(x)
    sent = ops.reshape(part, [outer, rows, inner]).swapaxes(0, 1)
    received = ops.Exchange("gather", batch)(sent)
    return ops.reshape(received.swapaxes(0, 1), x.static_shape)
