"""Linear systems."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.graph import Apply, Variable
from symfx.util.dtypes import Array

from .base import Primitive, common_extent
from .creation import arange
from .elemwise import eq, isinf, isnan, switch
from .joins import concatenate
from .loops import recur
from .products import dot

__all__ = ["Solve"]


@dataclass(frozen=True)
class Solve(Primitive):
    """The `x` of `a @ x = b`, for matrices of one dtype, by Gauss-Jordan with partial pivoting."""

    def make_node(self, a: Any, b: Any) -> Apply:
        n = common_extent([*a.type.shape, b.type.shape[0]])
        return self.node([a, b], a.dtype, [n, b.type.shape[1]])

    def compute(self, node: Apply, a: Array, b: Array) -> Any:
        return np.linalg.solve(a, b)

    def pullback(self, g: Variable, x: Variable, a: Variable, b: Variable) -> Sequence[Any]:
        back = self(a.T, g)
        return [-dot(back, x.T), back]

    def faults(self, node: Apply) -> list[Variable]:
        a, b, x = ((isnan(z) | isinf(z)).any() for z in (*node.inputs, *node.outputs))
        return [x & ~a & ~b]

    def fault(self, suffix: str) -> Exception:
        return np.linalg.LinAlgError(f"Singular matrix{suffix}")

    def expand(self, node: Apply) -> Variable:
        a, b = node.inputs
        if 0 in b.static_shape:
            return b
        rows = arange(a.shape[0])

        def eliminate(table: Variable, k: Variable) -> list[Variable]:
            best = switch(rows < k, -1, abs(table[:, k])).argmax()
            row = table[best] / table[best, k]
            swapped = switch(eq(rows, best)[:, None], table[k], table)
            factors = switch(eq(rows, best), table[k, k], table[:, k])
            return [switch(eq(rows, k)[:, None], row, swapped - factors[:, None] * row)]

        return recur(eliminate, [concatenate([a, b], 1)], [rows])[0][:, a.shape[0] :]
