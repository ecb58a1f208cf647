"""Differentiating a graph again, once its forward part has been rewritten.

`grad` wraps its results in a `Gradient` node, which remembers the request. The compiler drops the
results, stabilises and rounds the forward graph, and then answers the request anew.
"""

from __future__ import annotations

from collections.abc import Sequence

from symfx import ops
from symfx.autodiff.backprop import backward_graph
from symfx.graph import Apply, Variable
from symfx.graph.rewrite import Graph, rebuild, remake
from symfx.passes.quantize import round_gradient
from symfx.precision.table import SiteTable


def detach(graph: Graph) -> Graph:
    """Drop the backward graphs, and keep the requests for them."""

    def follow(node: Apply) -> Sequence[Variable]:
        if isinstance(node.op, ops.Gradient):
            return node.inputs[node.op.results :]
        return node.inputs

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if isinstance(node.op, ops.Gradient):
            return node.op.request(inputs).wrap([])
        return remake(node, inputs)

    return graph.mapped(rebuild(graph.roots, visit, follow=follow))


def named(graph: Graph) -> set[Variable]:
    """The variables that a request or a given names. No rewrite may bypass or merge one."""
    found = {key for key, _ in graph.givens}
    for request in ops.requests_in(graph.toposort()):
        found.update(request.wrt, request.known, request.constants)
    return found


def differentiate(graph: Graph, sites: SiteTable) -> Graph:
    """Replace each request by its backward graph, innermost first."""

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if not isinstance(node.op, ops.Gradient):
            return remake(node, inputs)
        request = node.op.request(inputs)
        pairs = zip(request.wrt, backward_graph(request), strict=True)
        gradients = [round_gradient(x, gradient, sites) for x, gradient in pairs]
        # Each is a variable of its own, since a later request may name it.
        return [ops.Identity()(gradient) for gradient in gradients]

    return graph.rewritten(visit)
