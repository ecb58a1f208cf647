"""Finding the values that a cost needs only in one branch of an `ifelse`.

While that branch is idle their gradients are zero, which says nothing about the ranges they need.
"""

from __future__ import annotations

from symfx import ops
from symfx.graph import Variable
from symfx.graph.rewrite import value_inputs
from symfx.precision.flow import Flow

Branches = frozenset[tuple[Variable, bool]]
"""Some conditions, each with the outcome that it must have."""


def branches_of(flow: Flow) -> dict[Variable, Branches]:
    """For each value that a cost depends on, the branches that every way from it to a cost takes."""
    found: dict[Variable, Branches] = {}

    def reach(x: Variable, branches: Branches) -> None:
        found[x] = found.get(x, branches) & branches

    for request in flow.requests:
        for x in [*request.known] if request.cost is None else [*request.known, request.cost]:
            reach(x, frozenset())
    for node in reversed(flow.nodes):
        for branches in [found[y] for y in node.outputs if y in found]:
            if isinstance(node.op, ops.IfElse) and not node.inputs[0].loops:
                condition, yes, no = node.inputs
                reach(yes, branches | {(condition, True)})
                reach(no, branches | {(condition, False)})
            else:
                for x in value_inputs(node):
                    reach(x, branches)
    return found
