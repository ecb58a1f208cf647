"""Making the substitutions that `function(givens=...)` asks for."""

from __future__ import annotations

from dataclasses import replace

import networkx as nx

from symfx.graph import Variable
from symfx.graph.rewrite import Graph, Substitution, leaves, rebuild


def apply_givens(graph: Graph) -> Graph:
    """Replace each key of `graph.givens` by its value."""
    plain = replace(graph, givens=())
    return plain.mapped(rebuild(plain.roots, replaced=_resolved(dict(graph.givens))))


def _resolved(givens: Substitution) -> Substitution:
    """Replace the keys that the values themselves read. Keys that form a cycle are only swapped."""
    needs: nx.DiGraph[Variable] = nx.DiGraph()
    needs.add_nodes_from(givens)
    for key, value in givens.items():
        for other in leaves([value], stop=givens):
            if other in givens and other is not key:
                needs.add_edge(other, key)
    if not nx.is_directed_acyclic_graph(needs):
        return givens
    done: Substitution = {}
    for key in nx.topological_sort(needs):
        value = givens[key]
        done[key] = rebuild([value], replaced=dict(done)).get(value, value)
    return done
