"""Rounding the operands of the layers that have a recipe.

That waits until the graph has been differentiated, so that each of a layer's products finds its
operands unrounded, and rounds them in its own way.
"""

from __future__ import annotations

from collections.abc import Sequence

from symfx import ops
from symfx.graph import Apply, Variable
from symfx.graph.rewrite import Graph, remake
from symfx.precision.table import SiteTable


def apply_recipes(graph: Graph, sites: SiteTable) -> Graph:
    """Put any rotation, and then a quantizer, before each operand of those products."""
    if not sites.recipes:
        return graph

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        op = node.op
        if isinstance(op, ops.NamedProduct) and (placed := sites.recipe_for(op)):
            for position, site in zip(op.positions, placed.sites, strict=True):
                x = inputs[position].astype(node.outputs[0].dtype)
                edge = ops.Edge(op.summed(position, x.ndim), op.groups(position), "sum")
                if (rotation := placed.product.rotation) is not None:
                    x = ops.Rotate(rotation, edge.axes[0], edge.groups)(x)
                x = _drawn_like(inputs[position], x)
                inputs[position] = site.forward(x, not op.is_of_higher_order, edge)
        return remake(node, inputs)

    return graph.rewritten(visit)


def _drawn_like(operand: Variable, x: Variable) -> Variable:
    """Pass an operand's `StepDraw` on to `x`, which is made of it and which the quantizer reads."""
    node = operand.owner
    if x is operand or node is None or not isinstance(node.op, ops.StepDraw):
        return x
    drawn: Variable = node.op(x, *node.inputs[1:])
    return drawn
