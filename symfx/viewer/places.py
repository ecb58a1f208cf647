"""Saying to which layer each node belongs, and to which part of the step.

A layer is a product with all that follows it up to the next one. That is decided once, on the graph
that the precision pass reads. The nodes of the other passes are then placed by their lineage.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from symfx import ops
from symfx.graph import Apply, Variable, toposort
from symfx.graph.origin import Lineage
from symfx.graph.rewrite import Graph, value_inputs
from symfx.passes.rounding import Rounding
from symfx.precision import Precision
from symfx.precision.flow import Flow, is_float_state
from symfx.precision.linear import LayerProduct
from symfx.precision.roles import RoleAnalysis
from symfx.precision.site import Site, site_of

PARTS = ("forward", "backward", "update", "counters")

NO_LAYER = "(no layer)"
"""Stands for the layer of what serves several, or none."""

COUNTERS = (ops.Overflow, ops.Record, ops.RangeUpdate)


class Place(NamedTuple):
    """A layer, unless that is still open, and one of `PARTS`."""

    layer: str | None
    part: str


def ancestry(node: Apply) -> Iterator[Lineage]:
    """A node's lineage, then that of the node it was made from, and so on."""
    lineage: Lineage | None = node.lineage
    while lineage is not None:
        yield lineage
        lineage = lineage.parent


def earlier_forms(node: Apply) -> Iterator[Lineage]:
    """A node's ancestry through copies and rewrites. A gradient is no form of its forward node."""
    return itertools.takewhile(lambda lineage: lineage.relation != "gradient", ancestry(node))


def _roles_in(forward: Graph, precision: Precision) -> RoleAnalysis:
    """The precision pass's analysis of a graph, made on a draft so that the precision stays as it is."""
    draft = precision.state.draft()
    draft.learn(draft.facts.with_training_of(forward))
    return RoleAnalysis(Flow(forward, draft.facts.trained), precision, draft)


def _products(roles: RoleAnalysis) -> Iterator[tuple[Apply, str, str]]:
    """Each forward product and each lookup in its order, with its own name and its layer's.

    Products that are added up are one layer, and so are those whose names differ only in a number.
    """
    taken = {product.name for layer in roles.layers for product in layer.products}

    def name_of(product: LayerProduct) -> str:
        if product.name:
            return re.sub(r"#\d+$", "", product.name)
        table = roles.draft.name_of(product.all_weights[0].variables[0])
        return f"{table} lookup" if table in taken else table

    found = {}
    for layer in roles.layers:
        name = " + ".join(sorted(set(map(name_of, layer.products))))
        found.update({product.node: (product.name, name) for product in layer.products})
    return ((node, *found[node]) for node in roles.flow.nodes if node in found)


def _parts(graph: Graph, flow: Flow) -> dict[Apply, str]:
    """The part of each node of a graph whose gradients are still requests."""
    requests = [node for node in flow.nodes if isinstance(node.op, ops.Gradient)]
    ends = [x for node in requests for x in node.inputs] + list(graph.outputs)
    ends += [value for _, value in graph.givens]
    for_ends = set(toposort(ends))
    for_updates = set(toposort(graph.updates.values()))

    def part_of(node: Apply) -> str:
        if node in for_ends and node.outputs[0] not in flow.backward:
            return "forward"
        is_update = node in for_updates and not isinstance(node.op, ops.Gradient)
        return "update" if is_update else "backward"

    return {node: part_of(node) for node in flow.nodes}


def _readers(nodes: Iterable[Apply]) -> dict[Variable, list[Apply]]:
    readers = defaultdict(list)
    for node in nodes:
        for x in node.inputs:
            readers[x].append(node)
    return readers


class Places:
    """The layers of one function, and the place of any of its nodes."""

    def __init__(self, rounding: Rounding) -> None:
        forward = rounding.forward
        roles = _roles_in(forward, rounding.precision or Precision(None))
        products = list(_products(roles))
        self.products = {node: layer for node, _, layer in products}
        """The layer of each product of the forward graph, in the order in which they run."""
        self.by_name = {name: layer for _, name, layer in products}
        """The same, by the names that `Precision.products` gives to the products' layers."""
        self.state: dict[Variable, str] = {}
        """The layer of each shared tensor: that which first reads it, or else which updates it."""
        self._depths: dict[str | None, int] = {}
        self._known: dict[Lineage, Place] = {}
        self._values: dict[Variable, str | None] = {}
        """The layer of each value of the forward pass."""

        nodes = roles.flow.nodes
        parts = _parts(forward, roles.flow)
        layers = self._forward_layers([node for node in nodes if parts[node] == "forward"])
        layers |= self._update_layers([node for node in nodes if node not in layers])
        for x, new in forward.updates.items():
            if x.ndim and new.owner and (layer := layers.get(new.owner)):
                self.state.setdefault(x, layer)
        gradients = rounding.sites.parameter_gradients.items()
        self._sites: dict[Site | None, str | None] = {y: self.state.get(x) for x, y in gradients}
        for node in nodes:
            self._known[node.lineage] = Place(layers.get(node), parts[node])
        for node in nodes:  # The first passes' nodes are what these were made from.
            for lineage in earlier_forms(node):
                self._known.setdefault(lineage, self._known[node.lineage])

    def _deepest(self, layers: Iterable[str | None]) -> str | None:
        """Of some layers, the one that has the most products before it."""
        return max(filter(None, layers), key=lambda x: self._depths.get(x, 0), default=None)

    def _forward_layers(self, nodes: Sequence[Apply]) -> dict[Apply, str | None]:
        """A node belongs to the layer before it, or if there is none, to its first reader's."""
        layers: dict[Apply, str | None] = {}
        for node in nodes:
            before = self._deepest(layers.get(x.owner) for x in value_inputs(node) if x.owner)
            layers[node] = self.products.get(node, before)
            if node in self.products:
                self._depths.setdefault(layers[node], self._depths.get(before, 0) + 1)
        readers = _readers(nodes)
        for node in reversed(nodes):
            later = (layers[reader] for y in node.outputs for reader in readers[y])
            layers[node] = layers[node] or next(filter(None, later), None)
        for node in nodes:
            for x in filter(is_float_state, value_inputs(node)):
                if x.ndim and (layer := layers[node]):
                    self.state.setdefault(x, layer)
        self._values = {y: layer for node, layer in layers.items() for y in node.outputs}
        return layers

    def _update_layers(self, nodes: Sequence[Apply]) -> dict[Apply, str | None]:
        """A node belongs to the layer whose tensors it reads, or else to that of all its readers."""
        values: dict[Variable, str | None] = {**self._values, **self.state}
        layers: dict[Apply, str | None] = {}
        for node in nodes:
            if isinstance(node.op, ops.Gradient):
                wrt = node.op.request(node.inputs).wrt
                values.update(zip(node.outputs, map(values.get, wrt), strict=True))
            else:  # A scalar, such as the norm of all gradients, ties no layers together.
                before = self._deepest(values.get(x) for x in value_inputs(node) if x.ndim)
                layers[node] = self.products.get(node, before)
                values.update(dict.fromkeys(node.outputs, layers[node]))
        readers = _readers(layers)
        for node in reversed(layers):
            later = {layers[reader] for y in node.outputs for reader in readers[y]}
            layers[node] = layers[node] or (later.pop() if len(later) == 1 else NO_LAYER)
        return layers

    def inherited(self, node: Apply) -> Place | None:
        """The place of a node, or else of the nearest one that it was made from."""
        is_gradient = False
        for lineage in ancestry(node):
            if (place := self._known.get(lineage)) is not None:
                return Place(place.layer, "backward") if is_gradient else place
            is_gradient |= lineage.relation == "gradient"
        return None

    def add(self, nodes: Sequence[Apply]) -> Mapping[Apply, Place]:
        """Place the nodes of a pass. What one does not inherit, it takes from its neighbours."""
        places: dict[Apply, Place] = {}
        for node in nodes:
            layer, part = self.inherited(node) or (None, "")
            inputs = value_inputs(node)
            read = [places[x.owner] for x in inputs if x.owner in places]
            before = [*(place.layer for place in read), *map(self.state.get, inputs)]
            layer = layer or self._sites.get(site_of(node)) or self._deepest(before)
            part = part or max((x.part for x in read if x.part), key=PARTS.index, default="")
            places[node] = Place(layer, "counters" if isinstance(node.op, COUNTERS) else part)

        readers = _readers(nodes)
        for node in reversed(nodes):
            layer, part = places[node]
            later = [places[reader] for y in node.outputs for reader in readers[y]]
            layer = layer or next((place.layer for place in later if place.layer), None)
            part = part or min((place.part for place in later), key=PARTS.index, default="update")
            places[node] = Place(layer, part)
            if not isinstance(node.op, ops.Gradient):  # That one stands for all layers.
                self._known[node.lineage] = places[node]
        return places
