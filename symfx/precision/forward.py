"""Placing the sites of a forward graph, layer by layer: on all its values, or on its operands."""

from __future__ import annotations

from collections import defaultdict

from symfx import ops
from symfx.graph import Variable
from symfx.graph.shared import SharedVariable
from symfx.precision.factory import SiteFactory
from symfx.precision.flow import Provenance, Use, is_lookup, rounded_by, state_behind
from symfx.precision.keys import Override, SiteKey
from symfx.precision.linear import LayerProduct, LinearLayer
from symfx.precision.recipes import KINDS, Recipe
from symfx.precision.roles import RoleAnalysis
from symfx.precision.site import Site
from symfx.precision.table import PlacedProduct, SiteTable
from symfx.precision.weights import Weight


class ForwardPlacement:
    """Enters a site in the table for each role that `RoleAnalysis` has found."""

    def __init__(self, roles: RoleAnalysis, factory: SiteFactory, table: SiteTable) -> None:
        self.roles = roles
        self.factory = factory
        self.table = table
        self.precision = roles.precision
        self.gradient_keys: dict[SharedVariable, SiteKey | None] = {}
        """For each parameter that a layer uses as it is: the site of its gradient, if it has one."""
        self._computed: dict[tuple[Variable, Override | None], SiteKey] = {}
        """The sites of the weights that are computed."""

        # A tensor that its readers want in different formats is rounded for each on its own.
        wanted: dict[Variable, set[Override | None]] = defaultdict(set)
        for product in (own for layer in roles.layers for own in layer.products):
            sources = [roles.sources.get((product.node, i)) for i in product.positions]
            for source in [*filter(None, sources), *(w.source for w in product.all_weights)]:
                wanted[source.variable].add(product.override)
        self._disputed = {x for x, overrides in wanted.items() if len(overrides) > 1}
        self._divided = {x for x in roles.read_by_products if wanted[x] != {None}}
        """The activations that some product does not read at their own site."""

    def run(self) -> None:
        """Fill the table."""
        self._note_parameters()
        for layer in self.roles.layers:
            for product in layer.products:
                self._name(layer, product)
                if product.override and isinstance(recipe := product.override.format, Recipe):
                    self._place_recipe(product, recipe)
                elif self.is_on_values(layer):
                    self._place_on_values(layer, product)
                elif not is_lookup(product.node) and (layer.name or self._rounds_raw(layer)):
                    self._place_on_operands(layer, product)
            for source in layer.biases:
                self._place_on_parameter(layer, source, "bias")
        self._name_inner_products()
        self._round_values()

    def is_on_values(self, layer: LinearLayer) -> bool:
        """Whether all of a layer's tensors are rounded, as in the paper, or only its operands."""
        return bool(layer.name) and self.precision.placement_for(layer.override) == "values"

    def _rounds_raw(self, layer: LinearLayer) -> bool:
        """Whether a product of raw data has sites. In the paper's placement it is no layer."""
        return layer.override is not None or not self.table.rounds_values

    def _note_parameters(self) -> None:
        known = self.factory.draft.parameters
        found: dict[SharedVariable, str] = {}
        for layer in self.roles.layers:
            for weight in (w for product in layer.products for w in product.all_weights):
                x = weight.variables[0]
                if found.get(x) in (None, "computed"):
                    found[x] = "computed" if weight.is_computed else "weight"
            for source in layer.biases:
                found.setdefault(state_behind(source.variable)[0], "bias")
        for x, role in found.items():
            # Training has the last word on whether a weight is computed, since it stores it.
            is_revised = self.roles.flow.requests and {known.get(x), role} == {"weight", "computed"}
            if x not in known or is_revised:
                known[x] = role
        for layer in self.roles.layers:  # These names are not for computed weights to take.
            for weight in (w for product in layer.products for w in product.all_weights):
                x = weight.variables[0]
                if found.pop(x, None) == "weight":
                    self.roles.site_names.take(self.factory.key_of(x, "weight", "weight").name)

    def _name(self, layer: LinearLayer, product: LayerProduct) -> None:
        if isinstance(op := product.node.op, ops.Contraction):
            weight = max(product.weights, default=1)
            self.table.products[product.node] = ops.NamedProduct(op, product.name, weight)
            if product.override == Override(None):
                self.table.float_layers.add(product.name)
            if not layer.name:
                self.table.raw_layers.add(product.name)

    def _name_inner_products(self) -> None:
        for node, weight in self.roles.weights.inner.items():
            if isinstance(node.op, ops.Contraction):
                name = f"({', '.join(map(str, state_behind(weight)))})"
                self.table.products[node] = ops.NamedProduct(node.op, name, 1)
                self.table.inner_layers.add(name)

    def _place_recipe(self, product: LayerProduct, recipe: Recipe) -> None:
        """Give each operand of each of a layer's three products a site, such as `W.forward.a`."""
        self.gradient_keys.update((weight.variables[0], None) for weight in product.all_weights)
        if is_lookup(product.node):
            return
        second = "weight" if product.weights else "activation"
        roles = [("activation", second), ("gradient", second), ("activation", "gradient")]
        placed = self.table.recipes[product.name] = {}
        for kind, own_roles in zip(KINDS, roles, strict=True):
            own = recipe.product(kind)
            sites = []
            for letter, role, format in zip("ab", own_roles, (own.a, own.b), strict=True):
                anchors = (product.identity.part(f"{kind} {letter}"),)
                key = SiteKey(f"{product.name}.{kind}.{letter}", role, anchors, Override(format))
                is_weight = role == "weight"
                variable = product.all_weights[0].variables[0] if is_weight else None
                sites.append(self.factory.site(key, variable))
            placed[kind] = PlacedProduct(own, (sites[0], sites[1]))

    def _place_on_values(self, layer: LinearLayer, product: LayerProduct) -> None:
        # A weight of integers or booleans, such as `W > 0`, has nothing to round.
        for weight in (w for i in product.positions for w in product.weights.get(i, ())):
            if not weight.is_computed:
                self._place_on_parameter(layer, weight.source, "weight")
            elif self._needs_site(weight.source, layer) and not rounded_by(weight.source.variable):
                key = self._computed_key(weight, product)
                sites = self.factory.with_gradient(key, weight.variables[0])
                self.table.uses[self._edge_for(weight.source)] = sites
        for position in product.positions:
            if position not in product.weights:
                self._place_on_value(layer, product, position)

    def _needs_site(self, source: Provenance, layer: LinearLayer) -> bool:
        return not source.marked or layer.override is not None

    def _place_on_parameter(self, layer: LinearLayer, source: Provenance, role: str) -> None:
        """Round a weight or a bias before any view or mask, and its gradient once for all its uses."""
        (x,) = state_behind(source.variable)
        if not self.is_on_values(layer):
            self.gradient_keys.setdefault(x, None)
            return
        if (known := self.factory.draft.parameters[x]) != "computed":
            role = known
        key = self.factory.key_of(x, role, role, layer.override)
        self.gradient_keys.setdefault(x, key.gradient)
        if self._needs_site(source, layer):
            self.table.uses[self._edge_for(source)] = (self.factory.site(key, x),)

    def _place_on_value(self, layer: LinearLayer, product: LayerProduct, position: int) -> None:
        """See to it that an operand which is not a weight arrives in its layer's format."""
        roles, edge = self.roles, (product.node, position)
        source = roles.sources[edge]
        x = source.variable
        key = roles.values.get(x)
        if edge in roles.inputs:
            self.table.uses[edge] = (self.factory.site(roles.inputs[edge]),)
        elif layer.override is not None or (key is not None and key.override is not None):
            own = roles.own_key(layer, product, position)
            # A pre-activation's gradient is an operand of its own layer, which alone rounds it.
            is_result = key is not None and key.role == "preactivation"
            sites = (self.factory.site(own),) if is_result else self.factory.with_gradient(own)
            self.table.uses[self._own_edge(source)] = sites
        elif key is not None and x in self._divided:
            self.table.uses[self._own_edge(source)] = self.factory.with_gradient(key)
        elif key is None and not source.marked and not rounded_by(x):
            # It depends on a parameter, such as a norm's gain, but on no layer to be named after.
            own = roles.own_key(layer, product, position)
            roles.values[x] = own
            if x in self._disputed:
                self._divided.add(x)
                self.table.uses[self._own_edge(source)] = self.factory.with_gradient(own)

    def _edge_for(self, source: Provenance) -> Use:
        is_shared = source.variable in self._disputed or source.marked
        return self._own_edge(source) if is_shared else source.edge

    def _own_edge(self, source: Provenance) -> Use:
        """The earliest place on an operand's way from which nothing else is computed."""
        *way, edge = source.path
        for node, position in reversed(way):
            if isinstance(node.op, ops.Mark) or self.roles.flow.readers[node.outputs[0]][1:]:
                break
            edge = node, position
        return edge

    def _computed_key(self, weight: Weight, product: LayerProduct) -> SiteKey:
        which = weight.source.variable, product.override
        if which not in self._computed:
            key = self.factory.key_of(weight.variables[0], "weight", "weight", product.override)
            name = self.roles.site_names.take(key.name)
            anchors = key.anchors if name == key.name else (product.identity.part("weight"),)
            self._computed[which] = key._replace(name=name, anchors=anchors)
        return self._computed[which]

    def _place_on_operands(self, layer: LinearLayer, product: LayerProduct) -> None:
        """Round what enters the forward product, and the gradient that enters the backward ones."""
        table, node = self.table, product.node
        for position in product.positions:
            if position in product.weights:
                site = self._weight_operand(layer, product, product.weights[position])
            else:
                site = self.factory.site(self._operand_key(layer, product, position))
            if site is not None:
                table.uses[node, position] = (site,)
                table.operands.add(site)
        anchors = (product.identity.part("preactivation"),)
        result = SiteKey(f"{product.name}.preactivation", "preactivation", anchors, layer.override)
        gradient = self.factory.site(
            self.roles.values[layer.end].gradient if layer.name else result.gradient
        )
        table.values[node.outputs[0]] = [gradient.backward_only]
        table.operands.add(gradient)

    def _weight_operand(
        self, layer: LinearLayer, product: LayerProduct, weights: list[Weight]
    ) -> Site | None:
        """The site of an operand that is a weight, unless that is rounded by hand."""
        factory, first = self.factory, weights[0]
        x = first.variables[0]
        self.gradient_keys.update((weight.variables[0], None) for weight in weights)
        operand = self.roles.flow.source(first.source.path[-1])
        if (mark := operand.marked) and layer.override is None:
            return factory.site(SiteKey(mark.name, mark.role))
        if first.is_computed:
            is_rounded = rounded_by(first.source.variable)
            return None if is_rounded else factory.site(self._computed_key(first, product), x)
        if operand.variable is x:
            role = "bias" if factory.draft.parameters[x] == "bias" else "weight"
            return factory.site(factory.key_of(x, role, role, layer.override), x)
        # Joined weights share blocks, and so a site.
        anchors = (product.identity.part("joined"),)
        return factory.site(SiteKey(f"{layer.name}.joined", "weight", anchors, layer.override))

    def _operand_key(self, layer: LinearLayer, product: LayerProduct, position: int) -> SiteKey:
        roles, edge = self.roles, (product.node, position)
        source = roles.sources[edge]
        if layer.override is None and (mark := source.marked):
            return SiteKey(mark.name, mark.role)
        if layer.override is None and source.variable in roles.values:
            return roles.values[source.variable]._replace(override=None)
        return roles.inputs.get(edge) or roles.own_key(layer, product, position)

    def _round_values(self) -> None:
        """Round the pre-activations, the activations and the marked values for all their readers."""
        roles, table = self.roles, self.table
        operand_names = {site.name for site in table.operands}
        for x, key in roles.values.items():
            if x in self._divided:
                self._round_for_other_readers(x, key)
            elif self.precision.placement_for(key.override) == "values" or (
                x in roles.marked and key.name not in operand_names
            ):
                table.values.setdefault(x, []).extend(self.factory.with_gradient(key))
        table.unrounded_readers = roles.unrounded

        # Training counts the value before pooling. The one after it borrows that range.
        for layer in roles.layers if roles.flow.requests else ():
            if layer.unpooled is not None and self.is_on_values(layer):
                table.values[layer.unpooled] = list(table.values[layer.end])
                table.uncounted.add(layer.end)

    def _round_for_other_readers(self, x: Variable, key: SiteKey) -> None:
        """An override of a product changes nothing for what else reads its operand, such as a shortcut."""
        ways = {source.edge for source in self.roles.sources.values()}
        for node in self.roles.flow.readers[x] if self.table.rounds_values else ():
            for edge in [(node, i) for i, y in enumerate(node.inputs) if y is x]:
                if edge not in ways and not isinstance(node.op, ops.Scan):
                    self.table.uses[edge] = self.factory.with_gradient(key)
