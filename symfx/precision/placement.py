"""The analysis that decides where a function rounds. It returns a table, and changes nothing."""

from __future__ import annotations

from dataclasses import dataclass, field

from symfx import ops
from symfx.formats import DynamicFixed
from symfx.graph import Apply, Variable
from symfx.graph.rewrite import Graph
from symfx.graph.shared import SharedVariable
from symfx.precision.flow import Flow, Use, is_float_state
from symfx.precision.optimiser import Optimiser
from symfx.precision.policy import Precision
from symfx.precision.roles import RoleAnalysis, SiteKey
from symfx.precision.site import Site
from symfx.precision.state import PrecisionState


class NoMatchError(ValueError):
    """A function has nothing for a precision to round."""


@dataclass
class SiteTable:
    """Where one function rounds. The table of a function without a precision is empty."""

    uses: dict[Use, Site] = field(default_factory=dict)
    """The inputs that are rounded for one node alone, such as a weight on its way to a product."""

    values: dict[Variable, list[Site]] = field(default_factory=dict)
    """The variables that are rounded for all their readers, by each site in turn."""

    unrounded_readers: dict[Variable, list[Apply]] = field(default_factory=dict)
    """The nodes that read such a variable as it was before rounding."""

    uncounted: set[Variable] = field(default_factory=set)
    """The variables that borrow the range of their site, and have no say in it."""

    stored: dict[Site, SharedVariable] = field(default_factory=dict)
    """The sites that round an update, and the variable that each is stored in."""

    parameter_gradients: dict[Variable, Site] = field(default_factory=dict)
    """The site of each parameter's gradient, which is rounded once for all the parameter's uses."""

    operands: set[Site] = field(default_factory=set)
    """The sites that round only what enters a product."""

    rounds_values: bool = False
    """Whether the placement is "values", under which the results of `grad` are rounded too."""

    trains: bool = False
    """Whether the function differentiates, or updates a parameter. Only then does it count."""

    float_sites: list[Site] = field(default_factory=list)
    """The sites that were found, and that the policy leaves in float."""


def infer_sites(graph: Graph, precision: Precision, draft: PrecisionState) -> SiteTable:
    """Find the sites of a forward graph and of its updates. New ones are entered in `draft`."""
    return SiteInference(graph, precision, draft).run()


class SiteInference:
    """Gives a site to each role that `RoleAnalysis` and `Optimiser` find in one graph."""

    def __init__(self, graph: Graph, precision: Precision, draft: PrecisionState) -> None:
        self.graph = graph
        self.precision = precision
        self.draft = draft
        self.table = SiteTable(rounds_values=precision.placement == "values")
        self._found: dict[Site, None] = {}

    def run(self) -> SiteTable:
        graph, table, draft = self.graph, self.table, self.draft
        requests = ops.requests_in(graph.toposort())
        differentiated = [x for request in requests for x in request.wrt]
        trained = {x for x in differentiated if is_float_state(x)}
        trained.update(x for x in graph.updates if is_float_state(x) and x.ndim)
        flow = Flow(graph, trained)

        def is_data(x: SharedVariable) -> bool:
            if x in draft.parameters:
                return False
            return x not in trained if requests else x in draft.data

        named = {x for r in requests if r.cost is not None for x in (*r.wrt, *r.known)}
        roles = RoleAnalysis(flow, draft.name_of, is_data, named, bool(requests))
        for parameter, role in roles.parameters.items():
            draft.parameters.setdefault(parameter, role)
        draft.data.update(roles.data)
        table.trains = bool(requests) or any(x in draft.parameters for x in graph.updates)
        table.unrounded_readers = roles.unrounded

        if table.rounds_values:
            self._place_on_values(roles)
        else:
            self._place_on_operands(roles)
        self._place_on_updates(Optimiser(flow, graph.updates))
        self._check_overrides(roles)
        if table.rounds_values:
            for x in differentiated:
                if isinstance(x, SharedVariable) and x in draft.parameters:
                    table.parameter_gradients[x] = self._gradient_site(x)

        found = dict.fromkeys([*table.uses.values(), *self._found, *table.stored])
        table.float_sites = [site for site in found if site.format is None]
        has_products = any(isinstance(node.op, ops.Contraction) for node in flow.nodes)
        if not found and not (has_products and self.precision.accumulator):
            raise NoMatchError(
                "the precision matches nothing in this function: no product reads a float shared "
                "variable, and no value is declared with sx.mark"
            )
        return table

    def _place_on_values(self, roles: RoleAnalysis) -> None:
        """Round every tensor that has a role, as the paper does."""
        for use, parameter in roles.uses.items():
            self.table.uses[use] = self._use_site(parameter)
        for use, key in roles.inputs.items():
            self.table.uses[use] = self._site(key.name, key.role)
        for x, key in roles.values.items():
            self._round_with_gradient(x, key)
        self.table.uncounted = roles.pooled

    def _place_on_operands(self, roles: RoleAnalysis) -> None:
        """Round only the operands of products, and the values that marks declare."""
        table = self.table
        for node, result, operands in roles.operands():
            for position, operand in operands.items():
                if isinstance(operand, SiteKey):
                    table.uses[node, position] = self._site(operand.name, operand.role)
                else:
                    table.uses[node, position] = self._use_site(operand)
            # The gradient of a product's result is an operand of the backward products.
            gradient = self._site(f"{result}.grad", "gradient")
            table.values[node.outputs[0]] = [_backward_only(result, gradient)]
            table.operands.add(gradient)
        table.operands.update(table.uses.values())
        operand_names = {site.name for site in table.uses.values()}
        for x, key in roles.values.items():
            if x in roles.marked and key.name not in operand_names:
                self._round_with_gradient(x, key)

    def _place_on_updates(self, optimiser: Optimiser) -> None:
        """Round each parameter and each momentum before it is stored."""
        updates, draft = self.graph.updates, self.draft
        sites: dict[SharedVariable, Site] = {}
        for parameter in updates:
            if parameter not in draft.parameters:
                continue
            sites[parameter] = self._storage_site(parameter)
            for x in optimiser.reduced_sums(parameter):
                self._round(x, sites[parameter])
            momenta = [x for x in optimiser.momenta(parameter) if x not in draft.parameters]
            for number, momentum in enumerate(momenta, 1):
                suffix = f"#{number}" if number > 1 else ""
                name = f"{draft.name_of(parameter)}.momentum{suffix}"
                sites.setdefault(momentum, self._site(name, "momentum", momentum))
        for x in updates:
            if x not in sites and x in self.precision.overrides:
                sites[x] = self._site(f"{draft.name_of(x)}.storage", "storage", x)
        for x, site in sites.items():
            self.table.stored[site] = x
            if updates[x].owner is not None:
                self._round(updates[x], site)

    def _check_overrides(self, roles: RoleAnalysis) -> None:
        """Refuse a key of `sites=` that matches nothing, not even a site that training would have."""
        draft = self.draft
        for parameter in roles.parameters:
            if self.table.rounds_values:
                self._gradient_site(parameter)
            self._storage_site(parameter)
            momentum = f"{draft.name_of(parameter)}.momentum"
            draft.matched.update(self.precision.overrides_for(momentum, None))
        for key in self.precision.overrides:
            if key not in draft.matched and (isinstance(key, str) or self.table.trains):
                known = ", ".join(draft.known_sites) or "none"
                raise ValueError(f"sites[{key!r}] matches no site; the sites are: {known}")

    def _round(self, x: Variable, site: Site) -> None:
        self.table.values.setdefault(x, []).append(site)
        self._found[site] = None

    def _round_with_gradient(self, x: Variable, key: SiteKey) -> None:
        is_new = key.name not in self.draft.known_sites
        site = self._site(key.name, key.role)
        self._round(x, site)
        if key.role == "gradient" or site.gradient is not None:
            return
        gradient = self._site(f"{key.name}.grad", "gradient")
        if is_new:
            site.gradient = gradient
        else:  # Other functions share this site, so it must stay as it is.
            self.table.values[x].append(_backward_only(key.name, gradient))

    def _use_site(self, parameter: SharedVariable) -> Site:
        role = self.draft.parameters[parameter]
        return self._site(f"{self.draft.name_of(parameter)}.{role}", role, parameter)

    def _gradient_site(self, parameter: SharedVariable) -> Site:
        role = self.draft.parameters[parameter]
        return self._site(f"{self.draft.name_of(parameter)}.{role}.grad", "gradient")

    def _storage_site(self, parameter: SharedVariable) -> Site:
        name = f"{self.draft.name_of(parameter)}.storage"
        return self._site(name, "storage", parameter, range_of=self._use_site(parameter))

    def _site(
        self,
        name: str,
        role: str,
        variable: SharedVariable | None = None,
        range_of: Site | None = None,
    ) -> Site:
        """The site of this name, which is made if no function has had it yet.

        It rounds the value of `variable`, and shares the range of `range_of` if both ranges move.
        """
        draft = self.draft
        draft.matched.update(self.precision.overrides_for(name, variable))
        if name not in draft.known_sites:
            format = self.precision.format_for(name, role, variable)
            stats = None
            if range_of is not None and range_of.stats.rule and isinstance(format, DynamicFixed):
                stats = range_of.stats
            draft.known_sites[name] = Site(name, role, format, stats)
        return draft.known_sites[name]


def _backward_only(name: str, gradient: Site) -> Site:
    """A site that rounds a tensor's gradient, and leaves the tensor itself as it is."""
    site = Site(name, "preactivation", None)
    site.gradient = gradient
    return site
