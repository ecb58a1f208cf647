"""The state of one `Precision.calibrating` block."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from symfx.graph.shared import SharedVariable, set_values
from symfx.precision.site import Site
from symfx.util.dtypes import Array


class Calibration:
    def __init__(
        self, sites: Mapping[str, Site], rule: str, restore: Iterable[SharedVariable] | None
    ):
        self.restore = None if restore is None else list(restore)
        for x in self.restore or ():
            if not isinstance(x, SharedVariable):
                raise TypeError(f"restore must list shared variables, not {x!r}")
        self.sites, self.rule = sites, rule
        self.saved: dict[SharedVariable, Array] = {}
        self.adopted: list[Site] = []
        self.trained = False
        self._save(self.restore or ())
        self._adopt()

    def _save(self, variables: Iterable[SharedVariable]) -> None:
        self.saved.update({x: x.get_value() for x in variables if x not in self.saved})

    def _adopt(self) -> None:
        """Prepare the sites, to which a function compiled in the block may have added."""
        for site in list(self.sites.values())[len(self.adopted) :]:
            self._save([*site._grid, *site._meter.statistics])
            self.adopted.append(site)
            site._meter.peak.set_value(0)
            if self.rule == "paper" and site._meter.rule:
                site.bits = 32

    def enter(self, updated: Iterable[SharedVariable], trains: bool) -> str | None:
        """Note a call, and say which rule's graph it needs; None for the ordinary one."""
        self._adopt()
        self._save(updated)
        self.trained |= trains
        return None if self.rule == "paper" and self.trained else self.rule

    def _put_back(self, variables: Iterable[SharedVariable]) -> None:
        set_values({x: self.saved[x] for x in variables})

    def finish(self) -> None:
        meters = [site._meter for site in self.adopted]
        results = {x for meter in meters for x in (meter.range, meter.peak)}
        if self.rule == "peak":
            self._cover_peaks()
            self._put_back(x for meter in meters for x in meter.statistics if x not in results)
        self._put_back(bits for site in self.adopted for bits in site._grid[:1])
        everything = [x for x in self.saved if x not in results]
        self._put_back(everything if self.restore is None else self.restore)

    def _cover_peaks(self) -> None:
        moving = [site for site in self.adopted if site._meter.rule]
        for site in moving:
            if not site.peak < float("inf"):
                raise FloatingPointError(f"cannot calibrate: {site.name} held NaN or infinity")
        for site in sorted(moving, key=lambda site: -site.bits):  # of two, the narrower decides
            if (covering := site._covering_range()) is not None:
                site.range = covering

    def abandon(self) -> None:
        self._put_back(self.saved)
