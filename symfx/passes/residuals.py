"""Choosing the residuals: the forward values that are kept for a backward pass which runs later.

Products, reductions and random bits are never computed again. Views and elementwise ops are, where
that keeps fewer bytes. So the residuals are a minimum cut between the two kinds.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import networkx as nx
import numpy as np

from symfx import ops
from symfx.graph import Apply, Constant, TensorType, Variable, toposort
from symfx.graph.rewrite import leaves, rebuild, value_inputs
from symfx.graph.shared import SharedVariable
from symfx.passes.simplify import Simplifier

UNKNOWN_EXTENT = 64
"""Stands for an extent that depends on a value."""

CHEAP = (
    ops.Pointwise,
    ops.Join,
    ops.Subtensor,
    ops.IncSubtensor,
    ops.Dither,
    ops.ShapeOf,
    ops.Pack,
)

Shapes = Mapping[Variable, Sequence[int]]


def choose_residuals(
    forward: Sequence[Apply],
    roots: Sequence[Variable],
    fleeting: Collection[Variable],
    shapes: Shapes,
) -> list[Variable]:
    """The values to keep, so that `roots` can be computed without the dear nodes of `forward`.

    The `fleeting` leaves may change in the meantime. `shapes` has an example for each input.
    """
    own = set(forward)
    dear = {y for node in forward if not _is_cheap(node) for y in node.outputs if not y.loops}
    dear.update(fleeting)
    nodes = toposort(roots, dear, value_inputs)
    sizes = _sizes(forward, shapes)
    unfit = _unfit_to_keep([node for node in nodes if node in own])

    # Each value is an edge, from where it is made to where it is read. One with no capacity is never cut.
    network: nx.DiGraph[object] = nx.DiGraph()
    network.add_nodes_from(["forward", "backward"])
    wanted = list(roots)
    for node in nodes:
        if node in own:
            pairs = [(x, y) for x in value_inputs(node) for y in node.outputs]
            network.add_edges_from(((x, "read"), (y, "made")) for x, y in pairs)
        else:
            wanted += value_inputs(node)
    values = dict.fromkeys([*(x for node in nodes for x in value_inputs(node)), *roots])
    for x in values:
        if x in dear:
            network.add_edge("forward", (x, "made"))
        capacity = {} if x in unfit else {"capacity": sizes.get(x) or _bytes(x)}
        network.add_edge((x, "made"), (x, "read"), **capacity)
    network.add_edges_from(((x, "read"), "backward") for x in wanted)

    _, (before, after) = nx.minimum_cut(network, "forward", "backward")
    return [x for x in values if (x, "made") in before and (x, "read") in after]


def _is_cheap(node: Apply) -> bool:
    return isinstance(node.op, CHEAP) or _is_view(node)


def _is_view(node: Apply) -> bool:
    return isinstance(node.op, ops.Primitive) and node.op.is_view


def _unfit_to_keep(nodes: Sequence[Apply]) -> set[Variable]:
    """Views, what lies within a loop, and what a quantizer leads to.

    A backward product must see its operands' quantizers, to multiply them in a narrow instruction.
    """
    rounded: set[Variable] = set()
    for node in nodes:
        if isinstance(node.op, ops.Quantize) or not rounded.isdisjoint(value_inputs(node)):
            rounded.update(y for y in node.outputs if y.dtype != "bool")
    return rounded.union(y for node in nodes for y in node.outputs if y.loops or _is_view(node))


def _sizes(nodes: Sequence[Apply], shapes: Shapes) -> dict[Variable, int]:
    """The bytes of each value, given the shapes of the inputs."""
    roots = [y for node in nodes for y in node.outputs]
    state = {x: x.buffer.shape for x in leaves(roots) if isinstance(x, SharedVariable)}
    known = {x: TensorType(x.dtype, shape)() for x, shape in (state | dict(shapes)).items()}
    simplify = Simplifier()
    settled = set(known.values())

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        has_shapes = all(x in settled or isinstance(x, Constant) for x in inputs)
        if not has_shapes or ops.dynamic_extents(node):
            return node.outputs
        outputs = simplify(node, inputs)
        settled.update(outputs)
        return outputs

    return {old: _bytes(new) for old, new in rebuild(roots, visit, known).items()}


def _bytes(x: Variable) -> int:
    """It is at least 1, so that no value is kept in vain."""
    extents = [UNKNOWN_EXTENT if n is None else int(n) for n in x.type.shape]
    return 1 + math.prod(extents) * np.dtype(x.dtype).itemsize
