"""The passes that run once for each function, before any shape is known."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import networkx as nx

from symfx import ops
from symfx.autodiff.backprop import differentiate
from symfx.graph import Apply, Variable
from symfx.graph.rewrite import Graph, Substitution, leaves, merging, rebuild, remake
from symfx.passes.stabilise import stabilise
from symfx.precision.equipment import Equipment
from symfx.precision.placement import Placement


def run_passes(graph: Graph, placement: Placement | None, equipment: Equipment) -> dict[str, Graph]:
    """The graph after each pass, in order."""
    passes: dict[str, Callable[[Graph], Graph]] = {
        "input": lambda graph: graph,
        "detach": detach,
        "stabilise": lambda graph: stabilise(graph, named(graph)),
        "merge_forward": lambda graph: graph.rewritten(merging(keep=named(graph))),
        "quantize": lambda graph: placement.insert(graph) if placement else graph,
        "grad": lambda graph: replay(graph, placement),
        "givens": apply_givens,
        "merge": lambda graph: graph.rewritten(drop_identities).rewritten(merging()),
        "operands": lambda graph: placement.move_to_edges(graph) if placement else graph,
        "equip": equipment,
        "count": lambda graph: placement.count(graph) if placement else graph,
    }
    stages = {}
    for name, run in passes.items():
        graph = stages[name] = run(graph)
    return stages


def detach(graph: Graph) -> Graph:
    """Drop the backward graphs, and keep the requests for them."""

    def follow(node: Apply) -> Sequence[Variable]:
        return node.inputs[node.op.results :] if isinstance(node.op, ops.Gradient) else node.inputs

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if isinstance(node.op, ops.Gradient):
            return node.op.request(inputs).wrap([])
        return remake(node, inputs)

    return graph.mapped(rebuild(graph.roots, visit, follow=follow))


def named(graph: Graph) -> set[Variable]:
    """The variables whose identity matters: no rewrite may bypass one, or merge it with a twin."""
    found = {key for key, _ in graph.givens}
    for node in graph.toposort():
        if isinstance(node.op, ops.Gradient):
            request = node.op.request(node.inputs)
            found.update(request.wrt, request.known, request.constants)
    return found


def replay(graph: Graph, placement: Placement | None) -> Graph:
    """Differentiate the rewritten forward graph, innermost request first."""

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if not isinstance(node.op, ops.Gradient):
            return remake(node, inputs)
        request = node.op.request(inputs)
        grads = differentiate(request)
        if placement:
            grads = list(map(placement.round_gradient, request.wrt, grads))
        results = [ops.Identity()(g) for g in grads]  # a later request may name one of them
        return results

    return graph.rewritten(visit)


def apply_givens(graph: Graph) -> Graph:
    """Substitute. A value may read other keys, which are replaced in it unless they form a cycle."""
    values = dict(graph.givens)
    needs: nx.DiGraph[Variable] = nx.DiGraph()
    needs.add_nodes_from(values)
    for key, value in values.items():
        read = leaves([value], stop=values)
        needs.add_edges_from((other, key) for other in read if other in values and other is not key)
    if nx.is_directed_acyclic_graph(needs):
        done: Substitution = {}
        for key in nx.topological_sort(needs):
            done[key] = rebuild([values[key]], replaced=dict(done)).get(values[key], values[key])
        values = done
    plain = Graph(graph.inputs, graph.outputs, graph.updates)
    return plain.mapped(rebuild(plain.roots, replaced=values))


def drop_identities(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    op = node.op
    if isinstance(op, ops.Identity) or (isinstance(op, ops.Quantize) and op.format is None):
        return inputs[:1]
    return remake(node, inputs)
