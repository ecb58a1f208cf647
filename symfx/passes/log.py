"""The record of what each pass made, for users to inspect."""

from __future__ import annotations

from typing import TypeVar

from symfx.codegen import StaticGraph
from symfx.graph.rewrite import Graph
from symfx.util.renamed import PASSES

Logged = TypeVar("Logged", Graph, StaticGraph)


class PassLog:
    """The graph after each pass, in order. The compiler writes it, and never reads it."""

    def __init__(self) -> None:
        self._graphs: dict[str, Graph | StaticGraph] = {}

    def add(self, name: str, graph: Logged) -> Logged:
        """Record the result of a pass, and return it."""
        self._graphs[name] = graph
        return graph

    def add_if_changed(self, name: str, before: Logged, after: Logged) -> Logged:
        """As `add`, for a pass that few graphs need, and that returns the others as they are."""
        return after if after is before else self.add(name, after)

    def graphs(self) -> dict[str, Graph]:
        """The record, in the form that listings show."""
        return {
            name: graph if isinstance(graph, Graph) else graph.as_graph()
            for name, graph in self._graphs.items()
        }


def with_released_names(graphs: dict[str, Graph]) -> dict[str, Graph]:
    """Follow each pass that a release called otherwise by an entry under that name."""
    listed = {}
    for name, graph in graphs.items():
        listed[name] = graph
        listed.update((old, graph) for old, new in PASSES.items() if new == name)
    return listed
