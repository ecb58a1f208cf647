"""Refusing each key of `sites=` and of `layers=` that would have no effect."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from symfx.graph.shared import SharedVariable
from symfx.precision.factory import SiteFactory
from symfx.precision.flow import is_lookup
from symfx.precision.policy import Key, matching
from symfx.precision.roles import RoleAnalysis


def check_sites(roles: RoleAnalysis, factory: SiteFactory, trains: bool) -> None:
    """Each key must match a site of this function or an earlier one, or one that training will add."""
    precision, draft = factory.precision, factory.draft
    for site, variable in factory.placed.items():
        keys = precision.overrides_for(site.name, variable)
        draft.matched.update(keys)
        if not keys:
            _refuse_namesake("sites", precision.overrides, site.name, roles)

    unmatched = [key for key in precision.overrides if key not in draft.matched]
    for key in unmatched:
        # To ask for float is harmless where there is no site.
        is_harmless = precision.overrides[key] is None
        absent = _absent_sites(roles, only_to_come=not is_harmless)
        if any(matching([key], [name, x]) for name, x in absent):
            draft.matched.update([key] if is_harmless else [])
        elif isinstance(key, str) or trains:
            known = ", ".join(
                dict.fromkeys([*draft.sites, *(site.name for site in factory.placed)])
            )
            raise ValueError(f"sites[{key!r}] matches no site; the sites are: {known or 'none'}")


def _absent_sites(roles: RoleAnalysis, only_to_come: bool) -> Iterator[tuple[str, SharedVariable]]:
    """Yield the names of the sites that each shared variable might have, each with the variable."""
    draft = roles.draft
    moved_elsewhere = {parameter for _, parameter in draft.facts.added}
    for x in dict.fromkeys([*roles.flow.state, *draft.names]):
        name = draft.names.get(x, x.name or "param")
        role = "bias" if x in roles.added_buffers else draft.parameters.get(x)
        role = "weight" if role == "computed" else role
        gradient = [f"{role}.grad"] if role else []
        if not only_to_come:
            parts = ["storage", "momentum", *filter(None, [role]), *gradient]
        elif roles.buffers.is_buffer(x) and x not in draft.parameters:
            parts = []
        elif f"{name}.storage" in draft.known_sites:
            parts = ["momentum"] if x in moved_elsewhere else []
        else:
            parts = [
                "storage",
                "momentum",
                *(gradient if roles.precision.placement == "values" else []),
            ]
        yield from ((f"{name}.{part}", x) for part in parts)


def check_layers(roles: RoleAnalysis) -> None:
    """Each key must match a product of this function or of an earlier one."""
    precision, draft = roles.precision, roles.draft
    products = [product for layer in roles.layers for product in layer.products]
    for product in products:
        keys = matching(precision.layers, product.aliases)
        if is_lookup(product.node) and precision.placement_for(product.override) == "operands":
            keys = [key for key in keys if precision.layers[key] is None]  # It stays float.
        draft.matched_layers.update(keys)
        if product.override is None:
            _refuse_namesake("layers", precision.layers, product.name, roles)
    for key in precision.layers:
        if key not in draft.matched_layers:
            known = ", ".join(filter(None, (product.name for product in products))) or "none"
            raise ValueError(
                f"layers[{key!r}] matches no layer. A layer goes by its weight's name, or without a "
                f"weight by its sx.scope; this function's products are: {known}"
            )


def _refuse_namesake(keyword: str, keys: Collection[Key], name: str, roles: RoleAnalysis) -> None:
    """Refuse a new variable that a key misses only because another model's has its name.

    That happens when a notebook's cell runs twice.
    """
    earlier = roles.precision.state.names
    if not keys or not earlier:
        return
    present = {earlier.get(x) for x in roles.flow.state}
    for x in roles.flow.state:
        given, own = roles.draft.names.get(x, ""), x.name or "param"
        is_renamed = x not in earlier and given not in ("", own) and own in earlier.values()
        if is_renamed and own not in present and name.removeprefix(given)[:1] in ("", ".", "#"):
            for key in matching(keys, [own + name.removeprefix(given)]) if name else ():
                raise ValueError(
                    f"{keyword}[{key!r}] would skip {name}, since another variable had the name "
                    f"{own!r} in an earlier function. Make a new Precision for a new model, or give "
                    "the variables different names"
                )
