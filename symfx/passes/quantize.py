"""Inserting the quantizers that a table of sites asks for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from symfx import ops
from symfx.graph import Apply, Variable, producer
from symfx.graph.rewrite import Graph, Substitution, remake
from symfx.precision.site import Site
from symfx.precision.table import SiteTable


def insert_quantizers(graph: Graph, sites: SiteTable) -> Graph:
    """Round the forward graph and the updates. A quantizer's `grad` rounds the backward graph."""
    if not (sites.products or sites.uses or sites.values or sites.stored):
        return graph
    unrounded: Substitution = {}
    shared: dict[tuple[Variable, tuple[Site, ...]], Variable] = {}

    def for_one_use(x: Variable, chain: tuple[Site, ...]) -> Variable:
        """Uses that round their gradient share a quantizer, so that it is summed before that."""
        if not any(site.gradient for site in chain):
            return _through(chain, x)
        if (x, chain) not in shared:
            shared[x, chain] = _through(chain, x)
        return shared[x, chain]

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        for position, x in enumerate(node.inputs):
            if (node, position) in sites.uses:
                inputs[position] = for_one_use(inputs[position], sites.uses[node, position])
            elif node in sites.unrounded_readers.get(x, ()):
                inputs[position] = unrounded[x]
        # A loop binds the carries themselves, and does not read them.
        if isinstance(node.op, ops.Scan):
            count = node.op.carries
            inputs[1 + count : 1 + 2 * count] = [unrounded[x] for x in ops.Loop.of(node).carries]
        if node in sites.products:
            outputs = sites.products[node](*inputs, return_list=True)
            outputs[0].name = node.outputs[0].name
        else:
            outputs = list(remake(node, inputs))
        unrounded.update(zip(node.outputs, outputs, strict=True))
        return [
            _through(sites.values.get(y, ()), output, counts=y not in sites.uncounted)
            for y, output in zip(node.outputs, outputs, strict=True)
        ]

    result = replace(graph, conditions=sites.conditions).rewritten(visit)

    # No node computes an update that only copies another variable, so none has rounded it.
    updates = dict(result.updates)
    for site, target in sites.stored.items():
        if graph.updates[target].owner is None:
            updates[target] = site.forward(updates[target])

    # A given replaces the value that goes into a quantizer.
    givens = [
        (unrounded.get(key, key), value)
        for (key, _), (_, value) in zip(graph.givens, result.givens, strict=True)
    ]
    return replace(result, updates=updates, givens=givens)


def _through(chain: Sequence[Site], x: Variable, counts: bool = True) -> Variable:
    for site in chain:
        x = site.forward(x, counts)
    return x


def round_gradient(x: Variable, gradient: Variable, sites: SiteTable) -> Variable:
    """Round what `grad` returns for `x`. This gradient has passed through no quantizer of `x`."""
    if x in sites.parameter_gradients:
        return sites.parameter_gradients[x].forward(gradient)
    op = producer(x)
    if sites.rounds_values and isinstance(op, ops.Quantize) and op.site is not None:
        return op.site.backward(gradient, op.counts)
    return gradient
