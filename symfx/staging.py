"""Splitting a graph where the host has to step in: at a user's op, or where a value sets a shape.

A stage recomputes what it shares with an earlier one, and only the last stage updates anything.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from symfx import ops
from symfx.graph import Apply, Constant, Variable, operands, producer
from symfx.rewrite import Graph


class Stage(NamedTuple):
    graph: Graph
    extents: list[Variable]  # outputs whose values later stages are specialised to
    host_nodes: list[Apply]  # performed on the outputs


def split(graph: Graph) -> list[Stage]:
    level: dict[Variable, int] = defaultdict(int)  # the first stage that can compute a variable
    static: set[Variable] = set()  # known as soon as shapes are
    extents: dict[int, dict[Variable, None]] = defaultdict(dict)
    host_nodes: dict[int, list[Apply]] = defaultdict(list)

    def is_static(x: Variable) -> bool:
        return x in static or isinstance(x, Constant)

    for node in graph.toposort():
        stage = max((level[x] for x in node.inputs), default=0)
        if isinstance(node.op, ops.Primitive):
            for shape in (node.inputs[i] for i in node.op.shape_inputs):
                for n in operands(shape) if isinstance(producer(shape), ops.Pack) else [shape]:
                    if not is_static(n):
                        extents[level[n]][n] = None
                        stage = max(stage, level[n] + 1)
            if isinstance(node.op, ops.ShapeOf) or all(map(is_static, node.inputs)):
                static.update(node.outputs)
        else:
            host_nodes[stage].append(node)
            stage += 1
        level.update(dict.fromkeys(node.outputs, stage))

    stages = []
    for stage in range(max(level.values(), default=0)):
        wanted = [*extents[stage], *(x for node in host_nodes[stage] for x in node.inputs)]
        part = Graph(graph.inputs, list(dict.fromkeys(wanted)))
        stages.append(Stage(part, list(extents[stage]), host_nodes[stage]))
    return [*stages, Stage(graph, [], [])]
