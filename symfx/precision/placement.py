"""The analysis that decides where a function rounds. It returns a table, and changes no graph.

1. `Facts` says which shared variables training moves.
2. `RoleAnalysis` finds the products, their weights and their layers, and names each tensor.
3. `ForwardPlacement` and `place_on_updates` give those tensors their sites.
4. `check_sites` and `check_layers` refuse an override that nothing has used.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from symfx import ops
from symfx.graph import Variable
from symfx.graph.rewrite import Graph
from symfx.graph.shared import SharedVariable
from symfx.precision.branches import Branches, branches_of
from symfx.precision.factory import SiteFactory
from symfx.precision.flow import Flow, is_view
from symfx.precision.forward import ForwardPlacement
from symfx.precision.optimiser import SUMS, Optimiser
from symfx.precision.overrides import check_layers, check_sites
from symfx.precision.policy import Precision
from symfx.precision.roles import RoleAnalysis
from symfx.precision.site import Site
from symfx.precision.state import PrecisionState
from symfx.precision.storage import place_on_updates
from symfx.precision.table import SiteTable

NO_MATCH = (
    "the precision matches nothing in this function: no product reads a float shared variable, "
    "and no value is declared with sx.mark"
)


class NoMatchError(ValueError):
    """A function has nothing for a precision to round."""


def infer_sites(graph: Graph, precision: Precision, draft: PrecisionState) -> SiteTable:
    """Find the sites of a forward graph and of its updates. What it shows is entered in `draft`."""
    draft.learn(draft.facts.with_training_of(graph))
    flow = Flow(graph, draft.facts.trained)
    optimiser = Optimiser(flow, graph.updates)
    steps = _steps_from_state(optimiser)
    draft.learn(draft.facts.plus(added=[(x, y) for x, y in steps if x not in graph.updates]))

    table = SiteTable(rounds_values=precision.placement == "values")
    factory = SiteFactory(precision, draft)
    roles = RoleAnalysis(flow, precision, draft)
    draft.data.update(roles.weights.data)
    forward = ForwardPlacement(roles, factory, table)
    forward.run()
    _place_on_gradients(forward)
    momenta = place_on_updates(optimiser, factory, table)
    table.trains = bool(flow.requests or momenta) or any(map(draft.is_parameter, graph.updates))
    if any(isinstance(node.op, ops.IfElse) for node in flow.nodes):
        _note_branches(
            branches_of(flow, graph.results), table, momenta, bool(precision.narrow_accumulator)
        )
    table.float_parameters = list(_float_parameters(roles))

    check_sites(roles, factory, table.trains)
    check_layers(roles)
    # An optimiser's step may be compiled before the function that shows what it moves.
    if not (factory.placed or steps or (table.products and precision.accumulator)):
        raise NoMatchError(NO_MATCH)
    return table


def _steps_from_state(optimiser: Optimiser) -> list[tuple[Variable, Variable]]:
    """In a function that takes no gradient: the pairs of some state and what it is added to."""
    flow = optimiser.flow
    targets = [] if flow.requests else [x for x in flow.state if x in optimiser.updates]
    return [(x, target) for target in targets for x in optimiser.added_to(target)]


def _place_on_gradients(forward: ForwardPlacement) -> None:
    """Round what `grad` returns for a weight or a bias, in the layers that round all their values."""
    factory, table = forward.factory, forward.table
    for x in (x for request in forward.roles.flow.requests for x in request.wrt):
        if not isinstance(x, SharedVariable):
            continue
        role = factory.draft.parameters.get(x)
        key = forward.gradient_keys.get(x)
        if x not in forward.gradient_keys and role in ("weight", "bias") and table.rounds_values:
            key = factory.key_of(x, role, role).gradient  # Only other functions have its layer.
        if key is not None:
            table.parameter_gradients[x] = factory.site(key)


def _note_branches(
    reached: Mapping[Variable, Branches],
    table: SiteTable,
    momenta: dict[Site, SharedVariable],
    accumulates: bool,
) -> None:
    """Find the gradients, the momenta and the products whose every use lies in the same branches."""
    places = [(site.gradient, x) for x, own in table.values.items() for site in own]
    places += [
        (site.gradient, node.outputs[0]) for (node, _), own in table.uses.items() for site in own
    ]
    of_parameters = [
        *((site, x) for x, site in table.parameter_gradients.items()),
        *momenta.items(),
    ]
    for site, x in of_parameters:  # Weight decay outside the branch does not count as a use.
        uses = [node.outputs[0] for node, position in table.uses if node.inputs[position] is x]
        places += [(site, y) for y in uses or [x]]

    for node, op in table.products.items():
        y, recipe = node.outputs[0], table.recipes.get(op.layer, {})
        places += [(site, y) for product in recipe.values() for site in product.sites]
        if reached.get(y) and (recipe or accumulates):
            table.layer_branches[op.layer] = reached[y]

    found: dict[Site, Branches] = {}
    for gradient, x in places:
        if gradient is not None and x in reached:
            found[gradient] = found.get(gradient, reached[x]) & reached[x]
    table.branches = {site: branches for site, branches in found.items() if branches}


def _float_parameters(roles: RoleAnalysis) -> Iterator[str]:
    """Name each trained matrix that is multiplied by other means than a product, and stored in float."""
    precision, draft, flow = roles.precision, roles.draft, roles.flow
    weights = (w for layer in roles.layers for own in layer.products for w in own.all_weights)
    in_weights = {x for weight in weights for x in weight.variables}
    rounds_weights = precision.formats["weight"] or precision.recipe
    for x in flow.state if flow.requests and rounds_weights else ():
        is_matrix = sum(extent > 1 for extent in x.buffer.shape) > 1
        if x in draft.facts.trained and is_matrix and x not in in_weights:
            name = draft.name_of(x)
            is_decided = precision.formats["storage"] or precision.overrides_for(
                f"{name}.storage", x
            )
            if not (is_decided or x in draft.parameters or _is_added(flow, x)):
                yield name


def _is_added(flow: Flow, x: Variable) -> bool:
    """Whether the forward graph adds `x` or a view of it to something, as it does a bias."""
    return any(
        node.op in SUMS or (is_view(node) and _is_added(flow, node.outputs[0]))
        for node in flow.readers[x]
        if node.outputs[0] not in flow.backward
    )
