"""Finding the layers of a forward graph, and naming each of their tensors by its role.

Names come from parameters, never from the order of nodes, so that training and inference share
sites although dropout makes their graphs differ.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from symfx import ops
from symfx.graph import Apply, Variable, toposort
from symfx.graph.rewrite import value_inputs
from symfx.graph.shared import SharedVariable
from symfx.precision.activations import finished, leads_to_log, nonlinearity
from symfx.precision.buffers import BufferAnalysis
from symfx.precision.flow import Flow, Provenance, Use, is_float_carry, is_lookup, state_behind
from symfx.precision.keys import Anchor, SiteKey, numbered
from symfx.precision.linear import LayerFinder, LayerProduct, LinearLayer
from symfx.precision.policy import Precision
from symfx.precision.state import PrecisionState
from symfx.precision.weights import WeightAnalysis


class Upstream(NamedTuple):
    """The deepest layers that a value depends on."""

    depth: int = 0
    layers: frozenset[LinearLayer] = frozenset()

    @property
    def name(self) -> str:
        """The name of what is made from their results."""
        return "+".join(sorted(layer.name for layer in self.layers))

    @property
    def identities(self) -> list[Anchor]:
        """Those of their products."""
        return [product.identity for layer in self.layers for product in layer.products]


class Names:
    """Hands out names, and numbers those that are asked for again."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def take(self, name: str) -> str:
        """The name, with the lowest number that is free."""
        candidates = (numbered(name, number) for number in itertools.count(1))
        free = next(candidate for candidate in candidates if candidate not in self._taken)
        self._taken.add(free)
        return free


class RoleAnalysis:
    """Finds the layers of a forward graph, and the role of each tensor in them."""

    def __init__(self, flow: Flow, precision: Precision, draft: PrecisionState) -> None:
        self.flow = flow
        self.precision = precision
        self.draft = draft
        self.values: dict[Variable, SiteKey] = {}
        """The pre-activations, the activations and the marked values."""
        self.marked: set[Variable] = set()
        self.sources: dict[Use, Provenance] = {}
        """Where each operand comes from that is not a weight."""
        self.inputs: dict[Use, SiteKey] = {}
        """The operands that are raw data."""
        self.read_by_products: set[Variable] = set()
        """The activations that have a site only because products read them."""
        self.unrounded: dict[Variable, list[Apply]] = {}
        """The readers that skip a value's site."""
        self.added_buffers: set[SharedVariable] = set()
        """What is added to a product, and is not its bias."""
        self.site_names = Names()
        self._product_names = Names()
        self._uses: Counter[Anchor] = Counter()
        self._upstream: dict[Variable, Upstream] = {}

        self.weights = WeightAnalysis(flow, draft.facts, self._may_be_data)
        self.buffers = BufferAnalysis(flow, draft.facts, self.weights.varying)
        products = {node: LayerProduct(node, own) for node, own in self.weights.weights.items()}
        self.layers = self._find_layers(products)
        for product in products.values():
            self._address(product)
        # Overrides go by names, which needed the layers. Products that they tell apart are no sum.
        if any(len({own.override for own in layer.products}) > 1 for layer in self.layers):
            self.layers = self._find_layers(products)

        self.learned = self._find_learned(products.values())
        """The values that depend on a parameter. The others are raw data."""
        self._name_layers()
        self._name_operands()
        self._name_last_activations()
        self._apply_marks()

    def _may_be_data(self, x: Variable) -> bool:
        draft = self.draft
        if x in draft.facts.trained or x in draft.facts.seen:
            return draft.facts.is_untrained(x)
        return x not in draft.parameters and (bool(self.flow.requests) or x in draft.data)

    def _find_layers(self, products: dict[Apply, LayerProduct]) -> list[LinearLayer]:
        """Parameters that have the same name are numbered in the order in which this meets them."""
        finder = LayerFinder(self.flow, products, self._is_bias)
        for node in self.flow.nodes:
            for weight in products[node].all_weights if node in products else ():
                if not weight.is_computed:
                    self.draft.name_of(weight.variables[0])
            finder.visit(node)
        return list(finder.layers)

    def _is_bias(self, source: Provenance, layer: LinearLayer) -> bool:
        (x,) = state_behind(source.variable)
        name = f"{self.draft.name_of(x)}.bias"
        keys = self.precision.overrides_for(name, None)
        is_asked_for = name in keys and self.precision.overrides[keys[-1]] is not None
        if (
            is_asked_for
            or self.precision.overrides.get(x)
            or self.buffers.is_bias(x, layer.parameters)
        ):
            return True
        self.added_buffers.add(x)
        return False

    def _address(self, product: LayerProduct) -> None:
        """Name a product after its weight or its scope, and look up what the policy says of it."""
        weights = product.all_weights
        variables = [x for weight in weights for x in weight.variables]
        used_as = self._other_names(product)
        if weights:
            names = self._weight_names(product)
            kind = "lookup" if is_lookup(product.node) else "product"
            self._identify(product, kind, [weight.variables[0] for weight in weights])
        else:
            names = [scope] if (scope := product.node.origin.scope) else []
        if names and not is_lookup(product.node):
            product.name = self._product_names.take(min(names))
        of_variables = [used_as.get(x) or self.draft.names.get(x, x.name) for x in variables]
        aliases = [*names, product.name, *of_variables]
        product.aliases = [*filter(None, aliases), *variables]
        product.override = self.precision.override_for(product.aliases, bool(weights))

    def _other_names(self, product: LayerProduct) -> dict[Variable, str]:
        """The names by which a product uses those of its parameters that are tied to others."""
        variables = [x for weight in product.all_weights for x in weight.variables]
        uses = [node for x in variables for node in self.flow.readers[x]]
        named = {node: node.op.name for node in uses if isinstance(node.op, ops.UsedAs)}
        if not named:
            return {}
        on_the_way = {node for weight in product.all_weights for node, _ in weight.source.path}
        on_the_way.update(toposort(weight.source.variable for weight in product.all_weights))
        return {node.inputs[0]: name for node, name in named.items() if node in on_the_way}

    def _weight_names(self, product: LayerProduct) -> list[str]:
        used_as = self._other_names(product)
        firsts = [weight.variables[0] for weight in product.all_weights]
        return [used_as.get(x) or self.draft.name_of(x) for x in firsts]

    def _identify(self, product: LayerProduct, kind: str, variables: Iterable[Variable]) -> None:
        anchor = Anchor(kind, frozenset(variables))
        self._uses[anchor] += 1
        product.identity = anchor.part(str(self._uses[anchor]))

    def _find_learned(self, products: Iterable[LayerProduct]) -> set[Variable]:
        flow = self.flow
        state = [x for x in flow.state if x in flow.parametric and x not in self.weights.data]
        parameters = [x for x in state if not self.buffers.is_buffer(x)]
        results = [product.node.outputs[0] for product in products if product.weights]
        return flow.downstream([*parameters, *results, *flow.carries])

    def _deepest(self, variables: Iterable[Variable]) -> Upstream:
        found = [self._upstream[x] for x in variables if x in self._upstream]
        depth = max((each.depth for each in found), default=0)
        groups = [each.layers for each in found if each.depth == depth]
        return Upstream(depth, frozenset().union(*groups))

    def _name_layers(self) -> None:
        """Name each layer after its weights, or else after its scope or the layers before it."""
        by_end = {layer.end: layer for layer in self.layers}
        for node in self.flow.nodes:
            before = self._deepest(value_inputs(node))
            if (layer := by_end.get(node.outputs[0])) is not None:
                self._name_layer(layer, before)
                if layer.name:
                    before = Upstream(before.depth + 1, frozenset([layer]))
            if before.layers:
                self._upstream.update(dict.fromkeys(node.outputs, before))

    def _name_layer(self, layer: LinearLayer, before: Upstream) -> None:
        scope = layer.products[0].node.origin.scope
        if layer.end in self.learned:
            names = [name for product in layer.products for name in self._weight_names(product)]
            after_weights = min(names, default="")
            layer.name = self.site_names.take(after_weights or scope or before.name or "product")
        for product in layer.products:
            if not product.weights:
                variables = [x for identity in before.identities for x in identity.variables]
                self._identify(product, f"{product.node.origin.scope} attention", variables)
                product.name = product.name or self._product_names.take(layer.name or "product")
        if layer.name:
            self._add(layer.end, layer, "preactivation")

    def _add(self, x: Variable, layer: LinearLayer, role: str) -> None:
        if x not in self.values:
            anchors = tuple(product.identity.part(role) for product in layer.products)
            name = self.site_names.take(f"{layer.name}.{role}")
            self.values[x] = SiteKey(name, role, anchors, layer.override)

    def _source(self, edge: Use) -> Provenance:
        """The value that an operand is a view of, or that dropout makes it from."""
        source = self.flow.source(edge)
        for step in source.scalings:  # In `x * gain`, the way back has led to the gain.
            if source.variable not in self.weights.varying and not source.marked:
                source = source.after(step)
        return source if source.variable in self.values else finished(source)

    def _name_operands(self) -> None:
        """Name the values that products read: activations, the states of loops, and raw data."""
        names: dict[Variable, str] = {}
        readers: dict[Variable, list[Anchor]] = defaultdict(list)
        for layer in self.layers:
            for product in layer.products:
                for position in product.positions:
                    if position in product.weights:
                        continue
                    edge = product.node, position
                    source = self.sources[edge] = self._source(edge)
                    x = source.variable
                    if source.marked or not layer.name or x in self.values:
                        continue
                    if is_float_carry(x):
                        names.setdefault(x, f"{layer.name}.state.activation")
                    elif x in self._upstream:
                        names.setdefault(x, f"{self._upstream[x].name}.activation")
                    elif x not in self.learned:
                        self.inputs[edge] = self.own_key(layer, product, position)
                    readers[x].append(product.identity.part(f"reads {position}"))

        # A value that an earlier function's product has read keeps the number that it had there.
        known = {x: self._known_name(name, readers[x]) for x, name in names.items()}
        for x in sorted(names, key=lambda x: known[x] is None):
            made_by = [own.part("activation") for own in self._deepest([x]).identities]
            name = self.site_names.take(known[x] or names[x])
            self.values[x] = SiteKey(name, "activation", (*readers[x], *made_by))
        self.read_by_products.update(names)

    def _known_name(self, name: str, readers: list[Anchor]) -> str | None:
        anchors = self.draft.anchors
        candidates = [other for other in anchors if other.removeprefix(name)[:1] in ("", "#")]
        return next((other for other in candidates if not anchors[other].isdisjoint(readers)), None)

    def own_key(self, layer: LinearLayer, product: LayerProduct, position: int) -> SiteKey:
        """A new site, for an operand that one product rounds by itself."""
        role = (
            "activation"
            if self.sources[product.node, position].variable in self.learned
            else "input"
        )
        name = self.site_names.take(f"{layer.name or product.name}.input")
        anchor = product.identity.part(f"{role} {position}")
        return SiteKey(name, role, (anchor,), product.override)

    def _name_last_activations(self) -> None:
        """Where no product reads a layer's result, its nonlinearity gives the activation."""
        flow = self.flow
        read = {
            layer
            for source in self.sources.values()
            for layer in self._deepest([source.variable]).layers
        }
        asked = [request for request in flow.requests if request.cost is not None]
        differentiated = {x for request in asked for x in (*request.wrt, *request.known)}
        for layer in self.layers:
            y = nonlinearity(flow, layer.end) if layer.name and layer not in read else None
            if y is not None:
                # A rounded probability may be 0, so no logarithm reads one.
                logs = [node for node in flow.readers[y] if leads_to_log(flow, node)]
                if not (logs and y in differentiated):
                    self._add(y, layer, "activation")
                    self.unrounded[y] = logs

    def _apply_marks(self) -> None:
        """A mark renames the site that its input is, or else makes one."""
        for node in self.flow.nodes:
            if isinstance(node.op, ops.Mark):
                x = node.inputs[0] if node.inputs[0] in self.values else node.outputs[0]
                override = self.values[x].override if x in self.values else None
                self.values[x] = SiteKey(node.op.name, node.op.role, override=override)
                self.marked.add(x)
                self.read_by_products.discard(x)
