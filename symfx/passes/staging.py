"""Splitting a graph where the host has to step in: at a user's op, or where a value sets a shape.

A stage recomputes what it shares with an earlier one, and only the last stage updates anything.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from symfx import ops
from symfx.graph import Apply, Constant, Variable
from symfx.graph.rewrite import Graph, leaves
from symfx.util.dtypes import Array


class Stage(NamedTuple):
    """A part of a call that runs without the host."""

    graph: Graph

    results: list[Variable]
    """The variables whose values the graph's outputs hold, unless they lie in an idle branch."""

    extents: list[Variable]
    """The results to whose values later stages are specialised."""

    host_nodes: dict[Apply, list[ops.Outcome]]
    """The nodes that the host performs on the other results, each if its outcomes hold."""

    @property
    def is_last(self) -> bool:
        return not self.extents and not self.host_nodes


def split(graph: Graph) -> list[Stage]:
    """The stages of a graph, in order. Most graphs are one stage.

    What only one branch of an `ifelse` needs comes in a later stage than the condition.
    """
    nodes = graph.toposort()
    needing = ops.branches_needing(nodes, graph.roots, lambda node: node.inputs)
    first_stage: dict[Variable, int] = defaultdict(int)  # Each variable is known from there on.
    chosen: dict[Variable, int] = {}  # Each extent is computed there.
    host_nodes: dict[int, dict[Apply, list[ops.Outcome]]] = defaultdict(dict)

    def outcomes_for(variables: Sequence[Variable]) -> list[ops.Outcome]:
        """The outcomes, of the conditions met so far, without which none of `variables` is needed."""
        common = frozenset.intersection(*(needing[x] for x in variables if x in needing))
        if not common:
            return []
        return [(x, is_true) for x in chosen for is_true in (True, False) if (x, is_true) in common]

    def after(outcomes: Sequence[ops.Outcome]) -> int:
        return max((chosen[condition] + 1 for condition, _ in outcomes), default=0)

    extents: dict[int, dict[Variable, list[ops.Outcome]]] = defaultdict(dict)
    conditions = {node.inputs[0] for node in nodes if isinstance(node.op, ops.IfElse)}

    def choose(extent: Variable) -> int:
        """Give an extent the earliest stage in which it can be computed, and return that."""
        if extent not in chosen:
            outcomes = outcomes_for([extent]) if extent.owner else []
            chosen[extent] = max(first_stage[extent], after(outcomes))
            extents[chosen[extent]][extent] = outcomes
        return chosen[extent]

    for condition in leaves(graph.roots) if conditions else ():
        if condition in conditions:
            choose(condition)
    for node in nodes:
        stage = max((first_stage[x] for x in node.inputs), default=0)
        for extent in ops.dynamic_extents(node):
            stage = max(stage, choose(extent) + 1)
        if not isinstance(node.op, ops.Primitive):
            outcomes = outcomes_for(node.outputs)
            stage = max(stage, after(outcomes))
            host_nodes[stage][node] = outcomes
            stage += 1
        first_stage.update(dict.fromkeys(node.outputs, stage))
        for y in node.outputs:
            if y in conditions:  # It is met before its branches, and so before its `ifelse`.
                choose(y)

    count = max(first_stage.values(), default=0)
    stages = [_stage(graph, extents[stage], host_nodes[stage]) for stage in range(count)]
    return [*stages, Stage(graph, [], [], {})]


def _stage(
    graph: Graph,
    extents: dict[Variable, list[ops.Outcome]],
    host_nodes: dict[Apply, list[ops.Outcome]],
) -> Stage:
    """The stage that computes some extents and the inputs of some nodes, each under its outcomes."""
    wanted = dict(extents)
    for node, outcomes in host_nodes.items():
        for x in node.inputs:
            wanted[x] = [outcome for outcome in wanted.get(x, outcomes) if outcome in outcomes]
    outputs = [
        ops.only_if(outcomes, x, Constant(placeholder(x))) if outcomes else x
        for x, outcomes in wanted.items()
    ]
    return Stage(Graph(graph.inputs, outputs), list(wanted), list(extents), host_nodes)


def placeholder(x: Variable) -> Array:
    """A value for a variable of an idle branch, which nothing reads."""
    return np.zeros([n or 0 for n in x.type.shape], x.dtype)
