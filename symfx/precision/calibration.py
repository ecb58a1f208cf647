"""Calibration: finding ranges from some calls, and then undoing all else that those calls did."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from symfx.graph.shared import SharedVariable, set_values
from symfx.precision.site import Site
from symfx.util.dtypes import Array


class Calibration:
    """The state of one `Precision.calibrating` block: its sites, and the values to put back."""

    def __init__(
        self, sites: Mapping[str, Site], rule: str, restore: Iterable[SharedVariable] | None
    ) -> None:
        self.restore = None if restore is None else list(restore)
        for x in self.restore or ():
            if not isinstance(x, SharedVariable):
                raise TypeError(f"restore must list shared variables, not {x!r}")
        self.sites = sites
        self.rule = rule
        self.saved: dict[SharedVariable, Array] = {}
        self.adopted: dict[Site, None] = {}
        self.reached: set[Site] = set()
        self.trained = False
        self._save(self.restore or ())
        self._adopt_new_sites()

    def enter(
        self, sites: Iterable[Site], updated: Iterable[SharedVariable], trains: bool
    ) -> str | None:
        """Note that a function with these sites is about to be called, and say which rule's graph it must run.

        None stands for its ordinary graph.
        """
        self._adopt_new_sites()
        self._save(updated)
        self.reached.update(sites)
        self.trained |= trains
        return None if self.rule == "paper" and self.trained else self.rule

    def finish(self) -> None:
        """Keep the ranges and the peaks that were found, and put the rest back."""
        all_stats = [site.stats for site in self.adopted]
        results = {x for stats in all_stats for x in (stats.range, stats.peak)}
        if self.rule == "peak":
            self._cover_peaks()
            self._put_back(x for stats in all_stats for x in stats.statistics if x not in results)
        self._put_back(bits for site in self.adopted for bits in site.runtime_params[:1])
        everything = [x for x in self.saved if x not in results]
        self._put_back(everything if self.restore is None else self.restore)
        for site in self.reached:
            site.stats.is_fitted = True

    def abandon(self) -> None:
        """Put everything back, the ranges too."""
        self._put_back(self.saved)

    def _adopt_new_sites(self) -> None:
        """Prepare the sites. A function that is compiled within the block may add more."""
        for site in [site for site in self.sites.values() if site not in self.adopted]:
            self._save([*site.runtime_params, *site.stats.statistics])
            self.adopted[site] = None
            site.stats.peak.set_value(0)
            if self.rule == "paper" and site.stats.rule:
                site.bits = 32

    def _cover_peaks(self) -> None:
        """Set each moving range to the least that covers its site's peak."""
        moving = [site for site in self.adopted if site.stats.rule]
        for site in moving:
            if not math.isfinite(site.peak):
                raise FloatingPointError(f"cannot calibrate: {site.name} held NaN or infinity")
        # Of two sites that share a range, the narrower comes last, and so decides.
        for site in sorted(moving, key=lambda site: -site.bits):
            if (covering := site.covering_range()) is not None:
                site.range = covering

    def _save(self, variables: Iterable[SharedVariable]) -> None:
        self.saved.update({x: x.get_value() for x in variables if x not in self.saved})

    def _put_back(self, variables: Iterable[SharedVariable]) -> None:
        set_values({x: self.saved[x] for x in variables})
