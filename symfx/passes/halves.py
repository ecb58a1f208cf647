"""Cutting a finished training graph into a forward and a backward half, which run at different times.

The graph has been rounded and differentiated as a whole. Its *seeds* are the inputs that hold the
gradients of its forward outputs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from symfx import ops
from symfx.graph import Apply, Constant, Variable, toposort
from symfx.graph.rewrite import Graph, Substitution, rebuild, remake, value_inputs
from symfx.passes.residuals import Shapes, choose_residuals


class Halves(NamedTuple):
    """The two halves of a graph. Each makes the updates that belong to it."""

    forward: Graph
    """From the arguments to the forward outputs, and then the residuals."""

    backward: Graph
    """From the arguments, the residuals and the seeds to the gradients.

    Of the arguments it reads only the shapes.
    """


def halve(graph: Graph, shapes: Shapes, count: int, stated: Collection[Variable]) -> Halves:
    """Cut a graph whose first `count` outputs are the forward ones, as the `stated` updates are.

    `shapes` has an example for each argument. The other inputs are the seeds.
    """
    arguments = list(shapes)
    seeds = [x for x in graph.inputs if x not in shapes]
    outputs, gradients = graph.outputs[:count], graph.outputs[count:]
    nodes = graph.toposort()
    early = set(toposort([*outputs, *(new for x, new in graph.updates.items() if x in stated)]))

    # A counter belongs to the half that rounds its tensor.
    rounding = [node for node in nodes if isinstance(node.op, ops.Quantize) and node not in early]
    late = _downstream(nodes, [*seeds, *(node.outputs[0] for node in rounding)])
    first_updates = {x: new for x, new in graph.updates.items() if new not in late}
    last_updates = {x: new for x, new in graph.updates.items() if new in late}

    # A backward loop reads the stacks of forward ones, which their siblings collect.
    seeded = _downstream(nodes, seeds)
    steps = {node.inputs[0] for node in early if isinstance(node.op, ops.Scan)}
    siblings = [node for node in ops.scans(graph.roots) if node.inputs[0] in steps]
    stacks = [y for node in siblings for y in node.outputs if not y.loops and y not in seeded]

    forward = toposort([*outputs, *first_updates.values(), *stacks])
    backward = Graph([], gradients, last_updates)
    residuals = choose_residuals(forward, backward.roots, {*arguments, *first_updates}, shapes)
    kept, restored = _as_they_lie(residuals, forward)
    stand_ins = [x.type(x.name) for x in kept]
    replaced = {
        x: ops.dimshuffle(new, restored[x]) for x, new in zip(residuals, stand_ins, strict=True)
    }
    backward = backward.mapped(rebuild(backward.roots, replaced=replaced))
    return Halves(
        Graph(arguments, [*outputs, *kept], first_updates),
        Graph([*arguments, *stand_ins, *seeds], backward.outputs, backward.updates),
    )


def _downstream(nodes: Sequence[Apply], sources: Iterable[Variable]) -> set[Variable]:
    """Some variables, and all that reads their values or their shapes."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _as_they_lie(
    residuals: Sequence[Variable], nodes: Sequence[Apply]
) -> tuple[list[Variable], dict[Variable, list[int]]]:
    """Transpose each residual to its order in memory, and give the axes that undo that.

    What follows a convolution has its channels last, and an output is always in C order.
    """
    images: set[Variable] = set()
    for node in nodes:
        op = node.op.product if isinstance(node.op, ops.Accumulated) else node.op
        keeps_order = isinstance(op, (ops.Pointwise, ops.Pool, ops.SpecifyShape))
        y = node.outputs[0]
        follows = keeps_order and any(x in images and x.ndim == y.ndim for x in node.inputs)
        if follows or isinstance(op, ops.Convolving):
            images.add(y)
    orders = {x: [0, *range(2, x.ndim), 1] if x in images else [*range(x.ndim)] for x in residuals}
    kept = [ops.dimshuffle(x, order) for x, order in orders.items()]
    return kept, {x: np.argsort(order).tolist() for x, order in orders.items()}


def without_seeds(
    backward: Graph, absent: Collection[Variable], present: Collection[Variable]
) -> tuple[Graph, list[int]]:
    """The backward half for a call in which some outputs have no gradient.

    What only those reach is left out, so that it neither costs time nor turns 0 into NaN. The second
    result has the positions of the gradients that remain.
    """
    from_absent, from_present = set(absent), set(present)
    for node in backward.toposort():
        for reached in (from_absent, from_present):
            if not reached.isdisjoint(value_inputs(node)):
                reached.update(node.outputs)
    idle = {x for x in from_absent - from_present if not x.loops}

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if node.outputs[0] in from_present:
            pairs = zip(node.inputs, inputs, strict=True)
            inputs = [ops.zeros_like(new) if old in idle else new for old, new in pairs]
        return remake(node, inputs)

    positions = [i for i, x in enumerate(backward.outputs) if x not in idle]
    graph = Graph(
        [x for x in backward.inputs if x not in absent],
        [backward.outputs[i] for i in positions],
        {x: new for x, new in backward.updates.items() if new not in idle},
    )
    # `grad` broadcasts each seed to the shape of its output.
    zeros: Substitution = {x: Constant(np.zeros((), x.dtype)) for x in absent}
    return graph.mapped(rebuild(graph.roots, visit, zeros)), positions
