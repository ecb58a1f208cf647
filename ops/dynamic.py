"""Which of a node's extents depend on values, and so are not known along with the shapes."""

from __future__ import annotations

from symfx.graph import Apply, Constant, Variable, operands, producer, toposort

from .base import Primitive
from .branching import IfElse
from .loops import Loop, Scan, Step
from .shapes import Pack, ShapeOf

__all__ = ["dynamic_extents", "is_irregular"]


def _is_static(x: Variable) -> bool:
    """Whether a value is known as soon as shapes are."""
    pending, seen = [x], set()
    while pending:
        x = pending.pop()
        op = producer(x)
        if x in seen or isinstance(x, Constant) or isinstance(op, ShapeOf):
            continue
        if not isinstance(op, Primitive) or isinstance(op, Step):
            return False
        seen.add(x)
        pending += operands(x)
    return True


def dynamic_extents(node: Apply) -> list[Variable]:
    """The integers on which a node's shapes depend, and that its inputs' shapes do not tell."""
    if not isinstance(node.op, Primitive):
        return []
    shapes = [node.inputs[i] for i in node.op.shape_inputs]
    items = [n for x in shapes for n in (operands(x) if producer(x) == Pack() else [x])]
    return [n for n in items if isinstance(node.op, IfElse) or not _is_static(n)]


def is_irregular(loop: Loop) -> bool:
    """Whether a shape in the body may differ between steps."""
    for node in toposort(loop.results):
        if loop.step in node.outputs[0].loops and (
            not isinstance(node.op, Primitive)
            or (isinstance(node.op, Scan) and node.op.stops)
            or any(loop.step in n.loops for n in dynamic_extents(node))
        ):
            return True
    return False
