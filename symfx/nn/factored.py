"""Exact SGD on a large sparse target (Vincent, de Brébisson and Bouthillier 2015)."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from symfx import ops
from symfx.graph import Variable
from symfx.graph.shared import SharedVariable, shared
from symfx.tensor import identity_like
from symfx.tensor.expecting import Expect
from symfx.tensor.slinalg import solve
from symfx.util import dtypes

Updates = dict[SharedVariable, Variable]


def _times(*matrices: Variable) -> Variable:
    return functools.reduce(ops.UnroundedDot(), matrices)


class FactoredOutput:
    """A linear output layer, from its weights `(D, d)`, of which a step costs the same for any `D`.

    It keeps them as `V @ U`, with `P` the inverse of `U`, and `Q = W.T @ W`. `U` drifts towards
    singular, so apply `restart()` every 10 to 100 steps. That alone costs in proportion to `D`.
    A precision rounds `H` and its gradient. The factors stay float, since they must stay consistent.
    """

    def __init__(self, W: Any, name: str = "output") -> None:
        W = np.asarray(W)
        if W.ndim != 2 or W.dtype.name not in dtypes.FLOATS:
            raise TypeError(f"FactoredOutput needs a float matrix (D, d), not {W.dtype}{W.shape}")
        self.name, eye = name, np.eye(W.shape[1], dtype=W.dtype)
        parts = dict(V=W, U=eye, P=eye, Q=W.T @ W)
        self.V, self.U, self.P, self.Q = (shared(x, f"{name}.{k}") for k, x in parts.items())

    def weights(self) -> Variable:
        """The matrix `(D, d)` that the factors stand for."""
        return _times(self.V, self.U)

    def step(
        self, H: Any, indices: Any, values: Any, lr: Any
    ) -> tuple[Variable, Variable, Updates]:
        """`(loss, grad_H, updates)` for the loss `sum((H @ W.T - Y)**2)`.

        Row `i` of `Y` has `values[i]` at `indices[i]`, and repeats add. Train the layers below with
        `known_grads={H: grad_H}`. `2 * lr` times the largest eigenvalue of `H @ H.T` must be below 1.
        """
        expect, (V, U, P, Q) = Expect("FactoredOutput.step"), (self.V, self.U, self.P, self.Q)
        expect("V", V, "D d")
        H = ops.mark(expect("H", H, "m d").astype(V.dtype), f"{self.name}.input")
        a, named = ops.cast(2 * lr, V.dtype), V.copy()  # the copy is not taken for a weight
        indices, values = expect("indices", indices, "m K", True), expect("values", values, "m K")
        rows = ops.switch(indices < 0, indices + V.shape[0], indices)
        y = ops.shape_padright(values.astype(V.dtype))
        same = ops.eq(ops.shape_padright(rows, 2), rows)
        YY = ops.gate(same, ops.shape_padright(y) * y[..., 0]).sum((1, 3))
        G = _times((y * named[indices]).sum(1), U)
        Z = _times(H, Q) - G
        M, HZ, HH = _times(H, Z.T) - _times(G, H.T) + YY, _times(H.T, Z), _times(H, H.T)
        inverse = P + a * _times(H.T, solve(identity_like(HH) - a * HH, _times(H, P)))
        updates: Updates = {
            U: U - a * _times(U, H.T, H),
            P: inverse,
            V: ops.inc_subtensor(V[indices], a * y * _times(H, inverse)[:, None]),
            Q: Q - a * (HZ + HZ.T) + a * a * _times(H.T, M, H),
        }
        return M.trace(), ops.mark(2 * Z, f"{self.name}.input.grad", "gradient"), updates

    def restart(self) -> Updates:
        """The updates that make `U` the identity, and leave the weights as they are."""
        W, eye = self.weights(), identity_like(self.U)
        return {self.V: W, self.U: eye, self.P: eye, self.Q: _times(W.T, W)}
