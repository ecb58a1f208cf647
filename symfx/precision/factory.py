"""Turning the keys that the analysis finds into sites, which the functions of a `Precision` share."""

from __future__ import annotations

import itertools

from symfx.formats import DynamicFixed
from symfx.graph.shared import SharedVariable
from symfx.precision.keys import Anchor, Override, SiteKey, numbered
from symfx.precision.policy import Precision
from symfx.precision.site import Site
from symfx.precision.state import PrecisionState


class SiteFactory:
    """Finds or makes the sites of one function. New ones are entered in `draft`."""

    def __init__(self, precision: Precision, draft: PrecisionState) -> None:
        self.precision = precision
        self.draft = draft
        self.placed: dict[Site, SharedVariable | None] = {}
        """The sites that the function has asked for, each with the variable that it rounds, if any."""
        self._new: set[Site] = set()

    def key_of(
        self, x: SharedVariable, what: str, role: str, override: Override | None = None
    ) -> SiteKey:
        """The key of a site that is named after a shared variable, such as `W.storage`."""
        name = f"{self.draft.name_of(x)}.{what}"
        return SiteKey(name, role, (Anchor(what, frozenset([x])),), override)

    def site(
        self, key: SiteKey, variable: SharedVariable | None = None, range_of: Site | None = None
    ) -> Site:
        """The site for a key, which rounds the value of `variable` if one is given.

        A new one shares the range of `range_of`, if both ranges move.
        """
        site = self._find_or_make(key, variable, range_of)
        self.placed[site] = variable
        return site

    def with_gradient(
        self, key: SiteKey, variable: SharedVariable | None = None
    ) -> tuple[Site, ...]:
        """The sites that round a tensor and its gradient."""
        site = self.site(key, variable)
        if key.role == "gradient":
            return (site,)
        gradient = self.site(key._replace(name=site.name).gradient)
        if site in self._new and variable is None:
            site.gradient = gradient
        # A site that other uses share must stay as it is.
        return (site,) if site.gradient is not None else (site, gradient.backward_only)

    def storage(self, x: SharedVariable) -> Site:
        """The site of a stored value. A weight or a bias has one range, in storage and in use."""
        role = self.draft.parameters.get(x)
        in_use = None
        if role in ("weight", "bias"):
            key = self.key_of(x, role, role)
            in_use = self.draft.known_sites.get(key.name) or self._find_or_make(key, x, None)
        return self.site(self.key_of(x, "storage", "storage"), x, range_of=in_use)

    def _find_or_make(
        self, key: SiteKey, variable: SharedVariable | None, range_of: Site | None
    ) -> Site:
        """A site whose name is taken by one of another format gets a number."""
        draft = self.draft
        for number in itertools.count(1):
            name = numbered(key.name, number)
            format = self.precision.format_for(name, key.role, variable, key.override)
            if name not in draft.known_sites:
                stats = None
                if range_of and range_of.stats.rule and isinstance(format, DynamicFixed):
                    stats = range_of.stats
                site = draft.known_sites[name] = Site(name, key.role, format, stats)
                site.is_overridden = bool(self.precision.overrides_for(name, variable))
                self._new.add(site)
            if draft.known_sites[name].format == format:
                break
        draft.anchors[name] = draft.anchors.get(name, frozenset()).union(key.anchors)
        return draft.known_sites[name]
