"""What the passes know about the rounding of one function."""

from __future__ import annotations

from symfx import ops
from symfx.formats import Float, TensorCore
from symfx.formats.accumulator import can_overflow, registers
from symfx.graph import Apply, Op
from symfx.graph.rewrite import Graph
from symfx.graph.shared import SharedVariable
from symfx.precision import Precision, report
from symfx.precision.datapath_checks import misfit, refusal
from symfx.precision.notices import warn_once
from symfx.precision.placement import infer_sites
from symfx.precision.products import ProductOperands, ProductRecord, products_of
from symfx.precision.recipes import Product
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
                self._record(op, product, precision)
            elif None in product.formats:
                self.left_in_float[str(product)] = None
            missed = product.dtypes_without_site
            if precision.formats["input"] is None:  # Integers are raw data.
                missed = [dtype for dtype in missed if dtype in FLOATS]
            if missed and self._should_be_rounded(op, precision):
                self._unasked.append(op.name if isinstance(op, ops.NamedProduct) else str(product))

    def _record(self, op: ops.NamedProduct, product: ProductOperands, precision: Precision) -> None:
        """Say what is applied to a product, and refuse it if that does not fit together."""
        placed = self.sites.recipe_for(op)
        own = placed.product if placed else Product(None, None)
        accumulator = own.accumulator
        if accumulator is None and not self._is_left_out(op, product):
            accumulator = precision.accumulator
        a, b = product.formats
        name = op.name
        counter = self.draft.sum_counter(name) if can_overflow(accumulator) else None
        self.products[name] = ProductRecord(
            name, a, b, accumulator, product.sites, own.rotation, own.multiplier, op.layer, counter
        )
        datapath = self._datapath(op)
        of_elements = datapath.accumulator if datapath and self._sums_elements(op) else None
        if cause := misfit((a, b), of_elements, own.rotation, own.multiplier):
            raise refusal(name, product.node.origin, cause)

    def _is_left_out(self, op: ops.NamedProduct, product: ProductOperands) -> bool:
        """Whether an override has left a product in float, which its sums then are too."""
        assert self.precision is not None
        if op.layer in self.sites.float_layers:
            return True
        is_overridden = any(site.is_overridden for site in product.sites if site)
        return not any(product.formats) and (is_overridden or op.layer in self.sites.recipes)

    def _should_be_rounded(self, op: Op, precision: Precision) -> bool:
        if not isinstance(op, ops.NamedProduct):  # It is the optimiser's, or a custom gradient's.
            return precision.formats["gradient"] is not None
        table = self.sites
        if op.layer in table.inner_layers | table.raw_layers | table.float_layers:
            return False
        return precision.formats["activation" if op.kind == "forward" else "gradient"] is not None

    @property
    def sums_elements(self) -> bool:
        """Whether the precision's own accumulator sums elements. A `Float` there sums values."""
        accumulator = self.precision and self.precision.narrow_accumulator
        return accumulator is not None and not isinstance(accumulator, Float)

    def _sums_elements(self, op: ops.NamedProduct) -> bool:
        placed = self.sites.recipe_for(op)
        has_own = placed and (placed.product.accumulator or placed.product.multiplier)
        return bool(has_own) or self.sums_elements

    def _datapath(self, op: ops.NamedProduct) -> ops.Accumulated | None:
        if (record := self.products.get(op.name)) is None:
            return None
        placed = self.sites.recipe_for(op)
        if not (record.counter or record.multiplier or (placed and placed.product.accumulator)):
            return None
        swapped = op.positions != (0, 1)
        a, b = (record.a, record.b) if self._sums_elements(op) else (None, None)
        formats = (b, a) if swapped else (a, b)
        return ops.Accumulated(
            op.product, record.accumulator, record.multiplier, formats, op.name, swapped
        )

    def accumulated(self, node: Apply) -> ops.Accumulated | None:
        """The op for a product that has an accumulator or a multiplier to simulate."""
        if isinstance(node.op, ops.NamedProduct):
            return self._datapath(node.op)
        # It is the optimiser's, or a custom gradient's. Under a recipe, that is no layer.
        precision = self.precision
        if precision is None or precision.recipe or precision.narrow_accumulator is None:
            return None
        if isinstance(registers(precision.accumulator)[0], TensorCore):
            return None  # Its operands have no formats.
        assert isinstance(node.op, ops.Contraction)
        return ops.Accumulated(node.op, precision.accumulator)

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
