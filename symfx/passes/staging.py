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
    graph: Graph
    extents: list[Variable]  # outputs whose values later stages are specialised to
    host_nodes: list[Apply]  # performed on the outputs


def split(graph: Graph) -> list[Stage]:
    level: dict[Variable, int] = defaultdict(int)  # the first stage that can compute a variable
    extents: dict[int, dict[Variable, None]] = defaultdict(dict)
    host_nodes: dict[int, list[Apply]] = defaultdict(list)
    for node in graph.toposort():
        stage = max((level[x] for x in node.inputs), default=0)
        for n in ops.dynamic_extents(node):
            extents[level[n]][n] = None
            stage = max(stage, level[n] + 1)
        if not isinstance(node.op, ops.Primitive):
            host_nodes[stage].append(node)
            stage += 1
        level.update(dict.fromkeys(node.outputs, stage))

    stages = []
    for stage in range(max(level.values(), default=0)):
        wanted = [*extents[stage], *(x for node in host_nodes[stage] for x in node.inputs)]
        part = Graph(graph.inputs, list(dict.fromkeys(wanted)))
        stages.append(Stage(part, list(extents[stage]), host_nodes[stage]))
    return [*stages, Stage(graph, [], [])]
