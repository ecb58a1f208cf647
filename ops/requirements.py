"""Checking a condition on values while a function runs."""

from __future__ import annotations

from dataclasses import dataclass

from symfx.graph import Apply, Variable
from symfx.ir.index import Position, Reader
from symfx.ir.scalar import Scalar
from symfx.util.dtypes import Array

from .base import Gradients, Primitive

__all__ = ["Require"]


@dataclass(frozen=True)
class Require(Primitive):
    """Gives its first input. Unless all of its second is true, it raises a ValueError of `problem`."""

    problem: str

    def make_node(self, x: Variable, holds: Variable) -> Apply:
        return self.node([x, holds], x.dtype, x.type.shape)

    def compute(self, node: Apply, x: Array, holds: Array) -> Array:
        if not holds.all():
            raise self.fault("")
        return x

    def pullback(self, g: Variable, y: Variable, x: Variable, holds: Variable) -> Gradients:
        return [g]

    def faults(self, node: Apply) -> list[Variable]:
        return [~node.inputs[1]]

    def fault(self, suffix: str) -> Exception:
        return ValueError(f"{self.problem}{suffix}")

    def element(self, node: Apply, at: Position, x: Reader, holds: Reader) -> Scalar:
        return x(at)

    def __str__(self) -> str:
        return "Require"
