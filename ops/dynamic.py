"""Finding the extents that depend on values, and not only on the arguments' shapes."""

from __future__ import annotations

from symfx.graph import Apply, Constant, Variable, operands, producer, toposort

from .accumulation import Accumulated
from .base import Primitive
from .branching import IfElse
from .loops import Loop, Outside, Scan, Step
from .shapes import Pack, ShapeOf

__all__ = ["dynamic_extents", "is_irregular"]


def _is_static(value: Variable) -> bool:
    """Whether a value is known as soon as shapes are."""
    pending = [value]
    seen = set()
    while pending:
        x = pending.pop()
        op = producer(x)
        if x in seen or isinstance(x, Constant) or isinstance(op, ShapeOf):
            continue
        if not isinstance(op, Primitive) or isinstance(op, (Step, Accumulated)):
            return False
        seen.add(x)
        pending += operands(x)
    return True


def dynamic_extents(node: Apply) -> list[Variable]:
    """The integers on which a node's shapes depend, and that its inputs' shapes do not tell."""
    if not isinstance(node.op, Primitive):
        return []
    extents = []
    for position in node.op.shape_inputs:
        shape = node.inputs[position]
        extents += operands(shape) if producer(shape) == Pack() else [shape]
    if isinstance(node.op, IfElse):  # A branch is chosen before any shape is worked out.
        return extents
    return [n for n in extents if not _is_static(n)]


def is_irregular(loop: Loop) -> bool:
    """Whether a shape in a loop's body may differ between steps."""
    for node in toposort(loop.results, Outside(loop.step)):
        if not isinstance(node.op, Primitive):
            return True
        if isinstance(node.op, Scan) and node.op.stops:
            return True
        if any(loop.step in n.loops for n in dynamic_extents(node)):
            return True
    return False
