"""The graphs that a function's passes have made, each with what it added."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from symfx import ops
from symfx.graph.origin import Lineage
from symfx.graph.rewrite import Graph
from symfx.passes.log import PURPOSES
from symfx.runtime.program import Program
from symfx.viewer.nodes import Item, NodeList
from symfx.viewer.places import Places
from symfx.viewer.shapes import CallShapes


def _together(graphs: Sequence[Graph]) -> Graph:
    inputs = [x for graph in graphs for x in graph.inputs]
    outputs = [y for graph in graphs for y in graph.outputs]
    return Graph(inputs, outputs, {x: new for graph in graphs for x, new in graph.updates.items()})


def _side_by_side(logs: Sequence[Mapping[str, Graph]]) -> Iterator[tuple[str, Graph]]:
    """Join the logs of several stages. A stage that skips a pass stays as it was."""
    latest: dict[int, Graph] = {}
    for name in sorted({name for log in logs for name in log}, key=list(PURPOSES).index):
        latest.update((number, log[name]) for number, log in enumerate(logs) if name in log)
        yield name, _together([latest[number] for number in sorted(latest)])


def later_graphs(programs: Sequence[Program]) -> dict[str, Graph]:
    """The graph after each pass that follows `instrument`, with all the stages of the latest call."""
    plans = [plan for program in programs for plan in program.every_plan()]
    logs = [[program.log.graphs() for program in programs], [plan.log.graphs() for plan in plans]]
    return {name: graph for own in logs for name, graph in _side_by_side(own)}


def node_lists(
    graphs: Mapping[str, Graph],
    places: Places,
    shapes: CallShapes,
    kernels: Mapping[Lineage, Collection[int]],
) -> Iterator[tuple[str, list[Item]]]:
    """The rows after each pass."""
    earlier: set[Lineage] | None = None
    names: dict[Lineage, str] = {}
    for name, graph in graphs.items():
        nodes = graph.toposort()
        types = shapes.types_in(graph)
        yield name, NodeList(graph, places.add(nodes), types, earlier, kernels, names).items
        earlier = {node.lineage for node in nodes}
        names.update((x.lineage, x.op.name) for x in nodes if isinstance(x.op, ops.NamedProduct))


def pass_item(name: str, nodes: Sequence[Item]) -> Item:
    """The row of one pass."""
    return {
        "name": name,
        "purpose": PURPOSES[name],
        "nodes": len(nodes),
        "added": sum("added" in node for node in nodes),
    }
