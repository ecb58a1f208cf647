"""Splitting a graph where the host has to step in: at a user's op, or where a value sets a shape.

A stage recomputes what it shares with an earlier one, and only the last stage updates anything.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from symfx import ops
from symfx.graph import Apply, Variable
from symfx.graph.rewrite import Graph


class Stage(NamedTuple):
    """A part of a call that runs without the host."""

    graph: Graph

    extents: list[Variable]
    """The outputs to whose values later stages are specialised."""

    host_nodes: list[Apply]
    """The nodes that the host performs on the other outputs."""

    @property
    def is_last(self) -> bool:
        return not self.extents and not self.host_nodes


def split(graph: Graph) -> list[Stage]:
    """The stages of a graph, in order. Most graphs are one stage."""
    first_stage: dict[Variable, int] = defaultdict(int)  # Each variable is known from there on.
    extents: dict[int, dict[Variable, None]] = defaultdict(dict)
    host_nodes: dict[int, list[Apply]] = defaultdict(list)
    for node in graph.toposort():
        stage = max((first_stage[x] for x in node.inputs), default=0)
        for extent in ops.dynamic_extents(node):
            extents[first_stage[extent]][extent] = None
            stage = max(stage, first_stage[extent] + 1)
        if not isinstance(node.op, ops.Primitive):
            host_nodes[stage].append(node)
            stage += 1
        first_stage.update(dict.fromkeys(node.outputs, stage))

    stages = []
    for stage in range(max(first_stage.values(), default=0)):
        wanted = [*extents[stage], *(x for node in host_nodes[stage] for x in node.inputs)]
        part = Graph(graph.inputs, list(dict.fromkeys(wanted)))
        stages.append(Stage(part, list(extents[stage]), host_nodes[stage]))
    return [*stages, Stage(graph, [], [])]
