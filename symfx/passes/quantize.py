"""Inserting the quantizers that a table of sites asks for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from symfx import ops
from symfx.graph import Apply, Variable, producer
from symfx.graph.rewrite import Graph, Substitution, rebuild, remake
from symfx.precision.placement import SiteTable


def insert_quantizers(graph: Graph, sites: SiteTable) -> Graph:
    """Round the forward graph and the updates. A quantizer's `grad` rounds the backward graph."""
    if not (sites.uses or sites.values or sites.stored):
        return graph
    unrounded: Substitution = {}

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        for position, x in enumerate(node.inputs):
            if (node, position) in sites.uses:
                inputs[position] = sites.uses[node, position].forward(inputs[position])
            elif node in sites.unrounded_readers.get(x, ()):
                inputs[position] = unrounded[x]
        if isinstance(
            node.op, ops.Scan
        ):  # It binds the carries themselves, and does not read them.
            count = node.op.carries
            inputs[1 + count : 1 + 2 * count] = [unrounded[x] for x in ops.Loop.of(node).carries]
        outputs = list(remake(node, inputs))
        unrounded.update(zip(node.outputs, outputs, strict=True))
        for position, y in enumerate(node.outputs):
            for site in sites.values.get(y, ()):
                outputs[position] = site.forward(outputs[position], y not in sites.uncounted)
        return outputs

    result = graph.mapped(rebuild(graph.roots, visit))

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


def round_gradient(x: Variable, gradient: Variable, sites: SiteTable) -> Variable:
    """Round what `grad` returns for `x`. This gradient has passed through no quantizer of `x`."""
    if x in sites.parameter_gradients:
        return sites.parameter_gradients[x].forward(gradient)
    op = producer(x)
    if sites.rounds_values and isinstance(op, ops.Quantize) and op.site is not None:
        return op.site.backward(gradient, op.counts)
    return gradient
