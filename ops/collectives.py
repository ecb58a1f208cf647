"""Where a tensor is divided among the ranks of an MPI job, and where their parts meet again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from symfx.graph import Apply
from symfx.ir.index import Position, Reader
from symfx.ir.scalar import Scalar
from symfx.util.dtypes import Array

from .axes import AxisRule, kept_axes
from .base import Primitive
from .views import View

__all__ = ["Divide", "Exchange"]


@dataclass(frozen=True)
class Divide(View):
    """The tensor itself. Each rank works on one part of this axis."""

    axis: int

    def make_node(self, x: Any) -> Apply:
        return self.node([x], x.dtype, x.type.shape)

    def compute(self, node: Apply, x: Array) -> Any:
        return x

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return kept_axes(node, range(node.outputs[0].ndim))

    def element(self, node: Apply, at: Position, x: Reader) -> Scalar:
        return x(at)


@dataclass(frozen=True)
class Exchange(Primitive):
    """The "sum", "prod", "max" or "min" of all ranks' tensors; or to "gather" them into `rows`.

    It has no kernel: a plan is cut into stages at these nodes.
    """

    kind: str
    rows: int = 0

    def make_node(self, x: Any) -> Apply:
        gathers = self.kind == "gather"
        return self.node(
            [x], x.dtype, [self.rows, *x.static_shape[1:]] if gathers else x.static_shape
        )

    def picks_from(self, node: Apply) -> Sequence[int]:
        return (0,) if self.kind == "gather" else ()

    def __str__(self) -> str:
        return f"Exchange{{{self.kind}}}"
