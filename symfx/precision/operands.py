"""`placement="operands"`: only what enters a product is rounded, forward and backward."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from symfx import ops
from symfx.formats import MX, Format, Scaled
from symfx.graph import Apply, Variable, operands, producer
from symfx.graph.rewrite import Graph, merging, remake
from symfx.precision.site import Site, site_of


def depends_on_edge(format: Format | None) -> bool:
    """Whether two products that read one tensor would round it differently."""
    by_rows = isinstance(format, MX) or (isinstance(format, Scaled) and format.per == "row")
    return by_rows or (format is not None and format.stochastic)


def move_to_edges(graph: Graph, sites: Collection[Site]) -> Graph:
    """After differentiation, round for each product on its own, from the unrounded value.

    Until then one quantizer stands for all the products that read a tensor. A backward product
    sums over another axis than the forward one, so it needs other blocks.
    """
    moving = {site for site in sites if depends_on_edge(site.format)}
    first: dict[Variable, tuple[Variable, ops.Edge]] = {}  # the rounding that counts

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if site_of(node) in moving:
            return inputs[:1]
        if isinstance(op := node.op, ops.Contraction):
            for i, x in enumerate(node.inputs[:2]):
                axes, transposed = op.summed(i, x.ndim), False
                while isinstance(producer(x), ops.DimShuffle) or ops.stacked(x) is not None:
                    transposed |= isinstance(producer(x), ops.DimShuffle)
                    x = operands(x)[0] if (source := ops.stacked(x)) is None else source
                if (site := site_of(x.owner)) in moving:
                    assert site is not None
                    edge = ops.Edge(axes, op.groups(i), f"{op}{i}" + "T" * transposed)
                    counts = first.setdefault(x, (inputs[i], edge)) == (inputs[i], edge)
                    inputs[i] = site.forward(inputs[i], counts, edge)
        return remake(node, inputs)

    return graph.rewritten(visit).rewritten(merging()) if moving else graph
