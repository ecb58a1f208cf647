"""Saying what each product of a differentiated graph really multiplies."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from symfx import ops
from symfx.formats import AnyAccumulator, Format
from symfx.graph import Apply
from symfx.graph.rewrite import Graph
from symfx.graph.shared import SharedVariable
from symfx.precision.flow import rounded_by
from symfx.precision.site import Site, site_of_op
from symfx.util.dtypes import FLOATS

Quantizers = list[ops.Quantize | None]
"""For each operand of a product: the quantizer that it comes from, which may be a site's in float."""


@dataclass(frozen=True)
class ProductRecord:
    """What was applied to one product. `a` and `b` are its operands' formats, or None for float.

    They are X and W in "forward", dY and W in "input_grad", and X and dY in "weight_grad". Without
    an `accumulator`, the sums are in the tensors' dtype.
    """

    name: str
    a: Format | None
    b: Format | None
    accumulator: AnyAccumulator | None
    sites: tuple[Site | None, ...] = field(default=(None, None), repr=False)
    """The site of each operand, unless it is rounded by hand or has none."""

    rotation: ops.Hadamard | None = None
    multiplier: ops.Multiplier | None = None

    layer: str = field(default="", repr=False)

    counter: SharedVariable | None = field(default=None, repr=False)
    """How many of its sums have overflowed, and how many there were. Checkpoints leave it out."""

    @property
    def overflows(self) -> float:
        """The share of its sums that saturated or wrapped, in all calls since it was compiled."""
        overflowed, sums = (0, 0) if self.counter is None else self.counter.get_value().tolist()
        return float(overflowed / max(1, sums))


class ProductOperands(NamedTuple):
    """One product's node, and the quantizers of its operands."""

    node: Apply
    quantizers: Quantizers
    dtypes: list[str]

    @property
    def formats(self) -> list[Format | None]:
        """The format of each operand."""
        return [None if op is None else op.format for op in self.quantizers]

    @property
    def sites(self) -> tuple[Site | None, ...]:
        """The site of each operand."""
        return tuple(map(site_of_op, self.quantizers))

    @property
    def dtypes_without_site(self) -> list[str]:
        """The dtype of each operand that no quantizer reaches."""
        return [dtype for dtype, op in zip(self.dtypes, self.quantizers, strict=True) if op is None]

    def __str__(self) -> str:
        def shown(op: ops.Quantize | None) -> str:
            if op is None or op.format is None:
                return "float"
            return op.site.name if op.site else str(op.format)

        operands = ", ".join(map(shown, self.quantizers))
        return f"{self.node.op}({operands}), created at {self.node.origin}"


def products_of(graph: Graph) -> list[ProductOperands]:
    """Each product of floats, in the order in which they run."""
    found = []
    for node in graph.toposort():
        if isinstance(op := node.op, ops.Contraction) and node.outputs[0].dtype in FLOATS:
            operands = op.operands(node) if isinstance(op, ops.NamedProduct) else node.inputs[:2]
            quantizers = list(map(rounded_by, operands))
            found.append(ProductOperands(node, quantizers, [x.dtype for x in operands]))
    return found
