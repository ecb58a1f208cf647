"""What the passes know about the rounding of one function."""

from __future__ import annotations

from symfx import ops
from symfx.graph import Apply
from symfx.graph.rewrite import Graph
from symfx.graph.shared import SharedVariable
from symfx.passes.scales import NewHistories
from symfx.precision import Precision, report
from symfx.precision.placement import SiteTable, infer_sites
from symfx.precision.site import site_of
from symfx.precision.state import PrecisionState


class Rounding:
    """One function's sites, and the state that compiling it adds.

    The passes add to a draft. The user's `Precision` learns of the function only in `commit`.
    """

    def __init__(self, forward: Graph, precision: Precision | None) -> None:
        self.precision = precision
        self.seed = precision.seed if precision else 0
        self.accumulator = precision.narrow_accumulator if precision else None
        self.draft = precision.state.draft() if precision else PrecisionState()
        self.sites = infer_sites(forward, precision, self.draft) if precision else SiteTable()
        self.new_histories: NewHistories = {}
        self.counters: dict[int, SharedVariable] = self.draft.counters if self.sites.trains else {}
        """The counters of stochastic rounding. Inference has its own, so as not to disturb training."""
        self._forward_loops: list[Apply] = []

    def note_loops(self, rounded: Graph) -> None:
        """Remember the loops of the rounded forward graph, whose carries the report lists."""
        if self.precision is not None:
            self._forward_loops = ops.scans(rounded.roots)

    def commit(self, differentiated: Graph) -> None:
        """Share the function's sites and state with later functions, now that it has compiled."""
        for (owner, key), history in self.new_histories.items():
            owner.histories[key] = history
        if self.precision is None:
            return
        for site in filter(None, map(site_of, differentiated.toposort())):
            self.draft.sites.setdefault(site.name, site)
            site.stats.counted |= self.sites.trains
        left_in_float = [
            *(f"site {site.name}" for site in self.sites.float_sites),
            *report.float_products(differentiated),
            *report.float_carries(self._forward_loops),
            *report.float_state(differentiated, self.sites.stored.values()),
        ]
        self.draft.left_in_float.update(dict.fromkeys(left_in_float))
        self.precision.state.commit(self.draft)
