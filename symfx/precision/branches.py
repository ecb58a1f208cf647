"""Finding the values that a cost needs only in one branch of an `ifelse`.

While that branch is idle their gradients are zero, which says nothing about the ranges they need.
"""

from __future__ import annotations

from collections.abc import Sequence

from symfx import ops
from symfx.graph import Variable
from symfx.graph.rewrite import value_inputs
from symfx.precision.flow import Flow

Branches = frozenset[ops.Outcome]
"""Some conditions, each with the outcome that it must have."""


def branches_of(flow: Flow, results: Sequence[Variable]) -> dict[Variable, Branches]:
    """For each value that a cost depends on, the branches that every way from it to a cost takes.

    In a function that takes no gradient, its `results` stand for the costs.
    """
    starts = [x for request in flow.requests for x in (*request.known, request.cost) if x]
    return ops.branches_needing(flow.nodes, starts or results, value_inputs)
