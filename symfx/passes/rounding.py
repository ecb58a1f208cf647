"""What the passes know about the rounding of one function."""

from __future__ import annotations

from symfx import ops
from symfx.formats import Accumulator, Float
from symfx.graph import Apply, Op
from symfx.graph.rewrite import Graph
from symfx.graph.shared import SharedVariable
from symfx.precision import Precision, report
from symfx.precision.notices import warn_once
from symfx.precision.placement import infer_sites
from symfx.precision.products import ProductOperands, ProductRecord, products_of
from symfx.precision.site import Site, site_of
from symfx.precision.state import PrecisionState
from symfx.precision.table import SiteTable
from symfx.util.dtypes import FLOATS


class Rounding:
    """One function's table of sites, and what it adds to the state of its `Precision`.

    The passes add to a draft of that state, and the `Precision` itself does not change.
    """

    def __init__(self, forward: Graph, precision: Precision | None, draft: PrecisionState) -> None:
        self.forward = forward
        self.precision = precision
        self.draft = draft
        """The state to add to. Once it has been committed, this is the precision's own."""
        self.seed = precision.seed if precision else 0
        self.sites = infer_sites(forward, precision, draft) if precision else SiteTable()
        self.counters: dict[int, SharedVariable] = draft.counters if self.sites.trains else {}
        """The counters of stochastic rounding. Inference has its own, so as not to disturb training."""
        self.used_sites: dict[str, Site] = {}
        """The sites that round something in the finished graph."""
        self.products: dict[str, ProductRecord] = {}
        self.left_in_float: dict[str, None] = {}
        self._unasked: list[str] = []
        """The products with an operand that no site rounds, and that the policy did not leave out."""
        self._forward_loops: list[Apply] = []

    def note_loops(self, rounded: Graph) -> None:
        """Remember the loops of the rounded forward graph, whose carries the report lists."""
        if self.precision is not None:
            self._forward_loops = ops.scans(rounded.roots)

    def note_products(self, graph: Graph) -> None:
        """Record what each product multiplies, while the graph still has the sites in float."""
        if (precision := self.precision) is None:
            return
        for product in products_of(graph):
            op = product.node.op
            if isinstance(op, ops.NamedProduct) and op.layer not in self.sites.inner_layers:
                a, b = product.formats
                accumulator = None if self._is_left_out(op, product) else precision.accumulator
                self.products[op.name] = ProductRecord(op.name, a, b, accumulator, product.sites)
            elif None in product.formats:
                self.left_in_float[str(product)] = None
            missed = product.dtypes_without_site
            if precision.formats["input"] is None:  # Integers are raw data.
                missed = [dtype for dtype in missed if dtype in FLOATS]
            if missed and self._should_be_rounded(op, precision):
                self._unasked.append(op.name if isinstance(op, ops.NamedProduct) else str(product))

    def _is_left_out(self, op: ops.NamedProduct, product: ProductOperands) -> bool:
        """Whether an override has left a product in float, which its sums then are too."""
        assert self.precision is not None
        if op.layer in self.sites.float_layers:
            return True
        return not any(product.formats) and any(
            site.is_overridden for site in product.sites if site
        )

    def _should_be_rounded(self, op: Op, precision: Precision) -> bool:
        if not isinstance(op, ops.NamedProduct):  # It is the optimiser's, or a custom gradient's.
            return precision.formats["gradient"] is not None
        table = self.sites
        if op.layer in table.inner_layers | table.raw_layers | table.float_layers:
            return False
        return precision.formats["activation" if op.kind == "forward" else "gradient"] is not None

    def accumulator_of(self, op: ops.Contraction) -> Accumulator | Float | None:
        """The narrow accumulator of a product, if it has one."""
        if isinstance(op, ops.NamedProduct):
            if op.name not in self.products or self.products[op.name].accumulator is None:
                return None
        return self.precision.narrow_accumulator if self.precision else None

    def note_result(self, differentiated: Graph) -> None:
        """Record the sites that are left in the finished graph, and what is not rounded in it."""
        if self.precision is None:
            return
        sites = filter(None, map(site_of, differentiated.toposort()))
        self.used_sites = {site.name: site for site in sites}
        lines = [
            *(f"site {site.name}" for site in self.sites.forward_sites if site.format is None),
            *self.left_in_float,
            *report.float_carries(self._forward_loops),
            *report.float_state(differentiated, self.sites.stored.values()),
        ]
        self.left_in_float = dict.fromkeys(lines)

    def warn(self) -> None:
        """Warn of what stays float without having been asked to."""
        text = "these products have an operand that nothing rounds: {}. sx.mark can declare a site"
        warn_once(self.draft, text, self._unasked)
        text = (
            "these trained parameters stay float, since they enter no product and storage is float: "
            "{}. To say what is meant, give each a format or None in sites="
        )
        warn_once(self.draft, text, self.sites.float_parameters)
