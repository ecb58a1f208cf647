"""Solving linear systems."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from symfx.graph import Apply, Variable
from symfx.util.dtypes import Array

from .base import Gradients, Primitive, common_extent
from .creation import arange
from .elemwise import eq, isinf, isnan, switch
from .joins import concatenate
from .loops import recur
from .products import dot

__all__ = ["Solve"]


@dataclass(frozen=True)
class Solve(Primitive):
    """Gives the `x` of `a @ x = b`, for matrices of one dtype.

    Kernels use Gauss-Jordan elimination with partial pivoting.
    """

    def make_node(self, a: Variable, b: Variable) -> Apply:
        n = common_extent([*a.type.shape, b.type.shape[0]])
        return self.node([a, b], a.dtype, [n, b.type.shape[1]])

    def compute(self, node: Apply, a: Array, b: Array) -> Array:
        return np.linalg.solve(a, b)

    def pullback(self, g: Variable, x: Variable, a: Variable, b: Variable) -> Gradients:
        back = self(a.T, g)
        return [-dot(back, x.T), back]

    def faults(self, node: Apply) -> list[Variable]:
        """The matrix counts as singular if finite inputs give a solution that is not finite."""
        bad_a, bad_b, bad_x = ((isnan(z) | isinf(z)).any() for z in (*node.inputs, *node.outputs))
        return [bad_x & ~bad_a & ~bad_b]

    def fault(self, suffix: str) -> Exception:
        return np.linalg.LinAlgError(f"Singular matrix{suffix}")

    def expand(self, node: Apply) -> Variable:
        a, b = node.inputs
        if 0 in b.static_shape:
            return b
        rows = arange(a.shape[0])

        def eliminate(table: Variable, k: Variable) -> list[Variable]:
            """Swap the pivot's row into row `k`, and clear column `k` in all the others."""
            pivot = switch(rows < k, -1, abs(table[:, k])).argmax()
            pivot_row = table[pivot] / table[pivot, k]
            swapped = switch(eq(rows, pivot)[:, None], table[k], table)
            factors = switch(eq(rows, pivot), table[k, k], table[:, k])
            cleared = swapped - factors[:, None] * pivot_row
            return [switch(eq(rows, k)[:, None], pivot_row, cleared)]

        (reduced,) = recur(eliminate, [concatenate([a, b], 1)], [rows])
        return reduced[:, a.shape[0] :]
