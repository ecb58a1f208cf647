"""The ops that divide a tensor among the ranks of an MPI job, and that join their parts again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from symfx.graph import Apply, Variable
from symfx.ir.index import Position, Reader
from symfx.ir.scalar import Scalar
from symfx.util.dtypes import Array

from .axes import AxisRule, kept_axes
from .base import Primitive
from .views import View

__all__ = ["Divide", "Exchange"]


@dataclass(frozen=True)
class Divide(View):
    """Gives its input unchanged, and says that each rank works on one part of `axis`."""

    axis: int

    def make_node(self, x: Variable) -> Apply:
        return self.node([x], x.dtype, x.type.shape)

    def compute(self, node: Apply, x: Array) -> Array:
        return x

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return kept_axes(node, range(node.outputs[0].ndim))

    def element(self, node: Apply, at: Position, x: Reader) -> Scalar:
        return x(at)


@dataclass(frozen=True)
class Exchange(Primitive):
    """Gives the "sum", "prod", "max" or "min" of all ranks' tensors, or "gather"s them into `rows`.

    It has no kernel: a plan is cut into stages at these nodes.
    """

    kind: str
    rows: int = 0

    def make_node(self, x: Variable) -> Apply:
        shape = (self.rows, *x.static_shape[1:]) if self.kind == "gather" else x.static_shape
        return self.node([x], x.dtype, shape)

    def picks_from(self, node: Apply) -> Sequence[int]:
        return (0,) if self.kind == "gather" else ()

    def __str__(self) -> str:
        return f"Exchange{{{self.kind}}}"
