"""Placing the sites of a function's updates: each parameter and each momentum, before it is stored."""

from __future__ import annotations

from collections.abc import Iterator

from symfx.graph.shared import SharedVariable
from symfx.precision.factory import SiteFactory
from symfx.precision.keys import numbered
from symfx.precision.optimiser import Optimiser, new_values
from symfx.precision.site import Site
from symfx.precision.table import SiteTable


def place_on_updates(
    optimiser: Optimiser, factory: SiteFactory, table: SiteTable
) -> dict[Site, SharedVariable]:
    """Enter the sites in the table, and return those of momenta, each with its parameter."""
    draft, updates = factory.draft, optimiser.updates
    sites: dict[SharedVariable, Site] = {}
    momenta: dict[Site, SharedVariable] = {}
    for parameter in dict.fromkeys([*updates, *optimiser.flow.state, *draft.names]):
        if not draft.is_parameter(parameter):
            continue
        if parameter in updates:
            sites[parameter] = factory.storage(parameter)
            for x in optimiser.reduced_sums(parameter):
                table.values.setdefault(x, []).append(sites[parameter])
        for number, x in enumerate(_momenta(parameter, optimiser, factory), 1):
            if x not in sites:
                sites[x] = factory.site(
                    factory.key_of(parameter, numbered("momentum", number), "momentum"), x
                )
                momenta[sites[x]] = parameter
    for x in updates:
        if x not in sites and x in factory.precision.overrides:
            sites[x] = factory.storage(x)

    for x, site in sites.items():
        table.stored[site] = x
        # The parameter's update reads a new momentum before any switch that may discard it.
        rounded = new_values(updates[x]) if site in momenta else [updates[x]]
        for value in rounded:
            if value.owner is not None:
                table.values.setdefault(value, []).append(site)
    return momenta


def _momenta(
    parameter: SharedVariable, optimiser: Optimiser, factory: SiteFactory
) -> Iterator[SharedVariable]:
    """Yield the sums of gradients that this function updates, and that any adds to a parameter."""
    draft, updates = factory.draft, optimiser.updates
    added = optimiser.added_to(parameter) if parameter in updates else set()
    for x, new in updates.items():
        is_added_elsewhere = (x, parameter) in draft.facts.added
        # Without decay, what another function adds is an accumulator, which that one clears.
        if x in added or (is_added_elsewhere and optimiser.decays(x, new)):
            if not draft.is_parameter(x) and optimiser.is_momentum(x):
                yield x
