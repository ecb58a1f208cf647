"""The pass that turns a graph into one rank's share of it, with `Exchange` nodes."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from symfx import ops
from symfx.codegen import Concrete
from symfx.graph import Apply, Variable, toposort
from symfx.graph.rewrite import merging, rebuild, remake
from symfx.parallel.ranks import Ranks
from symfx.passes.all_reduce import combined
from symfx.passes.fixed_point_analysis import Grids
from symfx.passes.sharding import Shard, Shards


def _plain_sums(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    """On one row of a batch, `SumTo` could not tell which axis it is to sum over."""
    outputs = remake(node, inputs)
    made = outputs[0].owner
    return [node.op.expand(made)] if made and isinstance(node.op, ops.SumTo) else outputs


def partition(graph: Concrete, grids: Grids, ranks: Ranks, exact: bool) -> Concrete:
    """Its results are whole, and the same on every rank."""
    graph = graph.rewritten(_plain_sums).rewritten(merging())
    nodes = toposort(graph.roots)
    shards = Shards(nodes, ranks.size)
    for node in nodes:
        grids.visit(node)

    def span(shard: Shard) -> tuple[int, int]:
        first, stop = ranks.bounds(shard.batch)[ranks.rank : ranks.rank + 2]
        return first, stop - first

    @functools.cache
    def held_as(x: Variable, own: Variable, wanted: Shard | None) -> Variable:
        """`own` is what this rank has of `x`."""
        if (shard := shards.of.get(x)) == wanted:
            return own
        if shard is not None:
            own = _gathered(x, own, shard, span(shard)[1])
        return own if wanted is None else _part(own, wanted, *span(wanted))

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        def arranged(wanted: Sequence[Shard | None]) -> list[Variable]:
            return list(map(held_as, node.inputs, inputs, wanted))

        op, cut, whole = node.op, shards.cuts.get(node), [None] * len(inputs)
        if cut is None:
            return remake(node, arranged(whole))
        parts = arranged([cut.inputs.get(i) for i in range(len(inputs))])
        if cut.combines:
            return combined(node, parts, grids, exact) or remake(node, arranged(whole))
        if shard := cut.outputs[0]:
            extents = shard.extents(node.outputs[0], span(shard)[1])
            if isinstance(op, (ops.Reshape, ops.Broadcast, ops.ConvInputGrad, ops.Unpool)):
                parts[op.shape_inputs[0]] = ops.as_shape(extents)
            if cut.counter is not None:
                parts[cut.counter] = ops.Iota()(extents[shard.axis])
        return parts if isinstance(op, ops.Divide) else remake(node, parts)

    new = rebuild(graph.roots, visit)
    return graph.mapped({x: held_as(x, new.get(x, x), None) for x in graph.roots})


def _part(x: Variable, shard: Shard, first: int, rows: int) -> Variable:
    pick = ops.Subtensor(("all", "slice", "all"), gathers=False)
    part = pick(x.reshape(shard.cuboid(x)), ops.as_shape([1, rows]), ops.extent_constant(first))
    return ops.reshape(part, shard.extents(x, rows))


def _gathered(x: Variable, part: Variable, shard: Shard, rows: int) -> Variable:
    outer, batch, inner = shard.cuboid(x)
    sent = ops.reshape(part, [outer, rows, inner]).swapaxes(0, 1)
    return ops.reshape(ops.Exchange("gather", batch)(sent).swapaxes(0, 1), x.extents)
