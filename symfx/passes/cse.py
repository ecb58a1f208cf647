"""Common subexpression elimination, and the removal of nodes that do nothing."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from symfx import ops
from symfx.graph import Apply, Variable
from symfx.graph.rewrite import AnyGraph, Graph, merging, remake


def cse(graph: AnyGraph, keep: Collection[Variable] = ()) -> AnyGraph:
    """Give equal computations one node. The variables in `keep` stay on their own."""
    return graph.rewritten(merging(keep))


def drop_identities(graph: Graph) -> Graph:
    """Remove the markers, and the quantizers of sites in float. Only gradients needed them."""

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        op = node.op
        if isinstance(op, ops.Identity) or (isinstance(op, ops.Quantize) and op.format is None):
            return inputs[:1]
        return remake(node, inputs)

    return graph.rewritten(visit)
