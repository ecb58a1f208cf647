"""Exact SGD on a large sparse target (Vincent, de Brébisson and Bouthillier 2015)."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import ArrayLike

from symfx import ops
from symfx.graph import TensorLike, Variable
from symfx.graph.shared import SharedVariable, shared
from symfx.tensor import identity_like
from symfx.tensor.expecting import Expect
from symfx.tensor.slinalg import solve
from symfx.util import dtypes

Updates = dict[SharedVariable, Variable]


def _times(*matrices: Variable) -> Variable:
    """Multiply matrices from left to right, in products that no precision rounds."""
    return functools.reduce(ops.UnroundedDot(), matrices)


class FactoredOutput:
    """A linear output layer, from its weights `(D, d)`, of which a step costs the same for any `D`.

    It keeps them as `V @ U`, with `P` the inverse of `U`, and `Q = W.T @ W`. `U` drifts towards
    singular, so apply `restart()` every 10 to 100 steps. That alone costs in proportion to `D`. A
    precision rounds `H` and its gradient. The factors stay float, since they must stay consistent.
    """

    def __init__(self, W: ArrayLike, name: str = "output") -> None:
        W = np.asarray(W)
        if W.ndim != 2 or W.dtype.name not in dtypes.FLOATS:
            raise TypeError(f"FactoredOutput needs a float matrix (D, d), not {W.dtype}{W.shape}")
        eye = np.eye(W.shape[1], dtype=W.dtype)
        self.name = name
        self.V = shared(W, f"{name}.V")
        self.U = shared(eye, f"{name}.U")
        self.P = shared(eye, f"{name}.P")
        self.Q = shared(W.T @ W, f"{name}.Q")

    def weights(self) -> Variable:
        """The matrix `(D, d)` that the factors stand for."""
        return _times(self.V, self.U)

    def step(
        self, H: TensorLike, indices: TensorLike, values: TensorLike, lr: Variable | float
    ) -> tuple[Variable, Variable, Updates]:
        """One step of SGD on `sum((H @ W.T - Y)**2)`. It returns `(loss, grad_H, updates)`.

        Row `i` of `Y` has `values[i]` at `indices[i]`, and repeats add. Train the layers below with
        `known_grads={H: grad_H}`. `2 * lr` times the largest eigenvalue of `H @ H.T` must be below
        1.
        """
        V, U, P, Q = self.V, self.U, self.P, self.Q
        expect = Expect("FactoredOutput.step")
        expect("V", V, "D d")
        H = ops.mark(expect("H", H, "m d").astype(V.dtype), f"{self.name}.input")
        rate = ops.cast(2 * lr, V.dtype)
        indices = expect("indices", indices, "m K", integer=True)
        values = expect("values", values, "m K")

        # The products with Y need only its K entries in each row.
        rows = ops.switch(indices < 0, indices + V.shape[0], indices)
        y = ops.shape_padright(values.astype(V.dtype))
        same_row = ops.eq(ops.shape_padright(rows, 2), rows)
        YY = ops.gate(same_row, ops.shape_padright(y) * y[..., 0]).sum((1, 3))
        YW = _times((y * ops.AsData()(V)[indices]).sum(1), U)

        # With the error E = H @ W.T - Y, which is never formed, Z is E @ W and M is E @ E.T.
        Z = _times(H, Q) - YW
        M = _times(H, Z.T) - _times(YW, H.T) + YY
        HZ = _times(H.T, Z)
        HH = _times(H, H.T)

        # Woodbury's identity gives the inverse of the new U from a system of the batch's size.
        new_P = P + rate * _times(H.T, solve(identity_like(HH) - rate * HH, _times(H, P)))
        updates: Updates = {
            U: U - rate * _times(U, H.T, H),
            P: new_P,
            V: ops.inc_subtensor(V[indices], rate * y * _times(H, new_P)[:, None]),
            Q: Q - rate * (HZ + HZ.T) + rate * rate * _times(H.T, M, H),
        }
        loss = M.trace()
        grad_H = ops.mark(2 * Z, f"{self.name}.input.grad", "gradient")
        return loss, grad_H, updates

    def restart(self) -> Updates:
        """The updates that make `U` the identity, and leave the weights as they are."""
        W = self.weights()
        eye = identity_like(self.U)
        return {self.V: W, self.U: eye, self.P: eye, self.Q: _times(W.T, W)}
