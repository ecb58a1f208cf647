"""The record of what each pass made, for users to inspect."""

from __future__ import annotations

from typing import TypeVar

from symfx.codegen import StaticGraph
from symfx.graph.rewrite import Graph
from symfx.util.renamed import PASSES

Logged = TypeVar("Logged", Graph, StaticGraph)

PURPOSES = {
    "input": "This is the graph as it was given.",
    "detach": "It drops the backward graph, and keeps the request for it.",
    "stabilise": "It replaces formulas such as log(softmax(z)) by their stable forms.",
    "cse_forward": "It merges equal nodes of the forward graph.",
    "quantize": "It names the products, and inserts a quantizer for each site.",
    "tie_draws": "It makes a loop that is computed again draw the same rounding noise.",
    "grad": "It differentiates the rounded graph, and rounds the gradients.",
    "givens": "It replaces the variables that givens= names.",
    "recipes": "It rotates and rounds the operands of each product that has a recipe.",
    "cse": "It drops the markers and the sites in float, and merges equal nodes.",
    "operands": "It gives each product its own quantizers, where their blocks or draws differ.",
    "set_accumulators": "It takes the products' names off, and marks those with narrow sums.",
    "seed_rounding": "It gives each stochastic quantizer its noise.",
    "attach_scales": "It computes the scales that each format asks for.",
    "split_operands": "It hands a narrow accumulator the elements and the scales apart.",
    "instrument": "It counts each site's overflows, and moves the ranges.",
    "float16": "It computes float16 in float32, and rounds each result.",
    "host_loops": "It makes one node of each loop that the host has to step through.",
    "specialise": "It fixes the shapes, folds constants, and moves products out of loops.",
    "accumulate": "It builds each product with a narrow accumulator from ordered sums.",
    "partition": "It keeps this rank's share of the batch, and adds the exchanges.",
    "move_scales_out": "It applies the scale of a tensor or a row after the sum.",
    "share_rounding": "It merges the quantizers that round one tensor in the same way.",
    "expand": "It breaks composite ops up, such as softmax and convolution.",
    "lower_to_integers": "It multiplies the codes of narrow operands, where the target can.",
    "split_k": "It cuts long products into parts, so that they fill the GPU.",
    "split_running_sums": "It cuts long running sums into parts, so that they fill the GPU.",
}
"""What each pass does, in the order in which they run."""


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
