"""Giving each product its own quantizers, where the placement is "operands".

Until a graph is differentiated, one quantizer stands for all the products that read a tensor. But a
backward product sums over another axis than the forward one, so it needs other blocks, and it draws
other noise.
"""

from __future__ import annotations

from collections.abc import Sequence

from symfx import ops
from symfx.formats import Format
from symfx.graph import Apply, Variable, operands, producer
from symfx.graph.rewrite import Graph, remake
from symfx.passes.cse import cse
from symfx.precision.site import site_of
from symfx.precision.table import SiteTable


def round_per_product(graph: Graph, sites: SiteTable, sums_elements: bool) -> Graph:
    """Round each operand of each product on its own, from the unrounded value.

    If an accumulator `sums_elements`, each product needs the quantizers of all its shared scales.
    """
    moving = {site for site in sites.operands if _depends_on_product(site.format, sums_elements)}
    if not moving:
        return graph
    # A tensor that is rounded several times is counted once, in its first rounding.
    first: dict[Variable, tuple[Variable, ops.Edge]] = {}

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if site_of(node) in moving:
            return inputs[:1]
        if isinstance(op := node.op, ops.Contraction):
            for position, operand in enumerate(node.inputs[:2]):
                rounded, is_transposed = _behind_views(operand)
                site = site_of(rounded.owner)
                if site is None or site not in moving:
                    continue
                plain = op.product if isinstance(op, ops.NamedProduct) else op
                use = f"{plain}{position}T" if is_transposed else f"{plain}{position}"
                edge = ops.Edge(op.summed(position, operand.ndim), op.groups(position), use)
                rounding = (inputs[position], edge)
                counts = first.setdefault(rounded, rounding) == rounding
                inputs[position] = site.forward(inputs[position], counts, edge)
        return remake(node, inputs)

    return cse(graph.rewritten(visit))


def _depends_on_product(format: Format | None, sums_elements: bool) -> bool:
    """Whether two products that read one tensor would round it differently."""
    if format is None:
        return False
    return format.stochastic or any(
        sums_elements or scale.per != "tensor" for scale in format.scales
    )


def _behind_views(x: Variable) -> tuple[Variable, bool]:
    """Walk back through transposes and the stacks of loops, and say whether there was a transpose."""
    is_transposed = False
    while True:
        if (collected := ops.stacked(x)) is not None:
            x = collected
        elif isinstance(producer(x), ops.DimShuffle):
            x = operands(x)[0]
            is_transposed = True
        else:
            return x, is_transposed
