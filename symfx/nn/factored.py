"""Exact SGD on a large sparse target (Vincent, de Brébisson and Bouthillier 2015)."""

from __future__ import annotations

from typing import Any

import numpy as np

from symfx import dtypes, ops
from symfx.graph import Variable
from symfx.state import SharedVariable, shared
from symfx.tensor import identity_like
from symfx.tensor.expecting import Expect
from symfx.tensor.slinalg import solve

Updates = dict[SharedVariable, Variable]


class FactoredOutput:
    """A linear output layer, from its weights `(D, d)`, of which a step costs the same for any `D`.

    It keeps them as `V @ U`, with `P` the inverse of `U`, and `Q = W.T @ W`. `U` drifts towards
    singular, so apply `restart()` every 10 to 100 steps. That alone costs in proportion to `D`.
    """

    def __init__(self, W: Any, name: str = "output") -> None:
        W = np.asarray(W)
        if W.ndim != 2 or W.dtype.name not in dtypes.FLOATS:
            raise TypeError(f"FactoredOutput needs a float matrix (D, d), not {W.dtype}{W.shape}")
        eye = np.eye(W.shape[1], dtype=W.dtype)
        parts = dict(V=W, U=eye, P=eye, Q=W.T @ W)
        self.V, self.U, self.P, self.Q = (shared(x, f"{name}.{k}") for k, x in parts.items())

    def weights(self) -> Variable:
        return self.V @ self.U

    def step(
        self, H: Any, indices: Any, values: Any, lr: Any
    ) -> tuple[Variable, Variable, Updates]:
        """`(loss, grad_H, updates)` for the loss `sum((H @ W.T - Y)**2)`.

        Row `i` of `Y` has `values[i]` at `indices[i]`, and repeats add. Train the layers below with
        `known_grads={H: grad_H}`. `2 * lr` times the largest eigenvalue of `H @ H.T` must be below 1.
        """
        expect, (V, U, P, Q) = Expect("FactoredOutput.step"), (self.V, self.U, self.P, self.Q)
        expect("V", V, "D d")
        H, a = expect("H", H, "m d").astype(V.dtype), ops.cast(2 * lr, V.dtype)
        indices, values = expect("indices", indices, "m K", True), expect("values", values, "m K")
        rows = ops.switch(indices < 0, indices + V.shape[0], indices)
        y = ops.shape_padright(values.astype(V.dtype))
        same = ops.eq(ops.shape_padright(rows, 2), rows)
        YY = ops.gate(same, ops.shape_padright(y) * y[..., 0]).sum((1, 3))
        G = (y * V[indices]).sum(1) @ U
        Z = H @ Q - G
        M, HZ, HH = H @ Z.T - G @ H.T + YY, H.T @ Z, H @ H.T
        inverse = P + a * (H.T @ solve(identity_like(HH) - a * HH, H @ P))
        updates: Updates = {
            U: U - a * (U @ H.T @ H),
            P: inverse,
            V: ops.inc_subtensor(V[indices], a * y * (H @ inverse)[:, None]),
            Q: Q - a * (HZ + HZ.T) + a * a * (H.T @ M @ H),
        }
        return M.trace(), 2 * Z, updates

    def restart(self) -> Updates:
        """The updates that make `U` the identity, and leave the weights as they are."""
        W, eye = self.weights(), identity_like(self.U)
        return {self.V: W, self.U: eye, self.P: eye, self.Q: W.T @ W}
