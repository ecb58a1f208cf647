"""The result of the precision pass's analysis: where one function rounds."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from symfx import ops
from symfx.graph import Apply, Variable
from symfx.graph.shared import SharedVariable
from symfx.precision.branches import Branches
from symfx.precision.flow import Use
from symfx.precision.recipes import Product
from symfx.precision.site import Site


class PlacedProduct(NamedTuple):
    """One product of a layer's recipe, with the sites of its operands `a` and `b`."""

    product: Product
    sites: tuple[Site, Site]


@dataclass
class SiteTable:
    """A function's products, parameters and sites. Without a precision, the table is empty."""

    products: dict[Apply, ops.NamedProduct] = field(default_factory=dict)
    """The op that takes the place of each forward product, and names it."""

    recipes: dict[str, dict[str, PlacedProduct]] = field(default_factory=dict)
    """For each layer with a recipe, its products by their kind."""

    float_layers: set[str] = field(default_factory=set)
    """The names of the products that `layers=` or `attention=` leaves in float."""

    raw_layers: set[str] = field(default_factory=set)
    """The names of the products that depend on no parameter."""

    inner_layers: set[str] = field(default_factory=set)
    """The names of the products that only help to compute a weight."""

    uses: dict[Use, tuple[Site, ...]] = field(default_factory=dict)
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

    float_parameters: list[str] = field(default_factory=list)
    """The names of the trained matrices that nothing rounds, although the policy rounds weights."""

    operands: set[Site] = field(default_factory=set)
    """The sites that round only what enters a product."""

    branches: dict[Site, Branches] = field(default_factory=dict)
    """The sites of gradients and momenta that count only in the steps that take these branches."""

    layer_branches: dict[str, Branches] = field(default_factory=dict)
    """The layers whose products run only in the steps that take these branches."""

    rounds_values: bool = False
    """Whether the placement is "values", under which the results of `grad` are rounded too."""

    trains: bool = False
    """Whether the function differentiates, or updates a parameter. Only then does it count."""

    @property
    def forward_sites(self) -> list[Site]:
        """The sites of the forward graph and of the updates, whether or not they have a format."""
        of_recipes = [products["forward"].sites for products in self.recipes.values()]
        chains = [*self.uses.values(), *self.values.values(), self.stored, *of_recipes]
        found = dict.fromkeys(site for chain in chains for site in chain)
        return [site for site in found if not site.is_backward_only]

    @property
    def conditions(self) -> list[Variable]:
        """The conditions that `branches` and `layer_branches` name."""
        every = [*self.branches.values(), *self.layer_branches.values()]
        return list(dict.fromkeys(x for own in every for x, _ in own))

    def recipe_for(self, op: ops.NamedProduct) -> PlacedProduct | None:
        """What a recipe says of a product. One of a higher derivative goes by its last kind."""
        return self.recipes[op.layer][op.kind.split(".")[-1]] if op.layer in self.recipes else None
