"""Linear algebra of single matrices. `solve` and `inv` run in kernels, and the factorisations on the host."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx import ops
from symfx.graph import Apply, Op, TensorLike, TensorType, Variable, as_variable
from symfx.tensor import formulas
from symfx.tensor.arranging import diagonal, identity_like, trace, tril, triu
from symfx.tensor.slinalg import solve
from symfx.util.checks import check_choice, check_integer
from symfx.util.dtypes import FLOATS, Array

__all__ = [
    "cholesky", "det", "eigh", "inv", "kron", "matrix_dot", "matrix_power", "norm", "pinv", "qr",
    "slogdet", "solve", "svd", "trace",
]  # fmt: skip

_dot = ops.UnroundedDot()


@dataclass(frozen=True)
class NumpyLinalg(Op):
    """Calls a function of `numpy.linalg` on a matrix, with some `options`. Its results have these `ranks`."""

    name: str
    ranks: tuple[int, ...]
    options: tuple[Any, ...] = ()

    def make_node(self, a: TensorLike) -> Apply:
        x = _matrix(a)
        return Apply(self, [x], [TensorType(x.dtype, [None] * rank)() for rank in self.ranks])

    def perform(self, node: Apply, inputs: list[Array], output_storage: list[list[Any]]) -> None:
        found = getattr(np.linalg, self.name)(*inputs, *self.options)
        results = found if isinstance(found, tuple) else [found]
        for cell, result in zip(output_storage, results, strict=True):
            cell[0] = np.asarray(result, node.outputs[0].dtype)

    def L_op(
        self, inputs: list[Variable], outputs: list[Variable], output_grads: list[Variable]
    ) -> Sequence[Any]:
        (x,), y, g = inputs, outputs[-1], output_grads[-1]
        match self.name:
            case "det":
                return [g * y * inv(x).T]
            case "slogdet":
                return [g * inv(x).T]
            case "cholesky":
                inner = _dot(y.T, g)
                inner = tril(inner) - identity_like(inner) * inner / 2
                return [_folded(solve(y.T, solve(y.T, inner.T).T), "L")]
            case "eigh":
                return [_folded(_eigh_slope(*outputs, *output_grads), *self.options)]
            case "pinv":
                left = _dot(_dot(y, y.T), g)
                right = _dot(_dot(g, y.T), y)
                rest = left - _dot(_dot(left, x), y) + right - _dot(y, _dot(x, right))
                return [(rest - _dot(_dot(y, g.T), y)).T]
        raise NotImplementedError(f"the gradient of {self.name} is not implemented")

    def __str__(self) -> str:
        return self.name


def _eigh_slope(
    values: Variable, vectors: Variable, of_values: Variable, of_vectors: Variable
) -> Variable:
    """The gradient of a symmetric matrix, given those of its eigenvalues and eigenvectors."""
    gaps = values - ops.shape_padright(values)
    turns = _dot(vectors.T, of_vectors)
    off_diagonal = ops.gate(ops.neq(turns, 0), turns / gaps)
    inner = ops.switch(identity_like(gaps), of_values, off_diagonal)
    return _dot(_dot(vectors, inner), vectors.T)


def _folded(slope: Variable, triangle: str) -> Variable:
    """The gradient of a symmetric matrix of which only the triangle "L" or "U" is read."""
    both = slope + slope.T - identity_like(slope) * diagonal(slope)
    return tril(both) if triangle == "L" else triu(both)


def _matrix(a: TensorLike) -> Variable:
    x = as_variable(a)
    if x.ndim != 2:
        raise TypeError(f"expected a matrix, not {x.type}")
    return x if x.dtype in FLOATS else x.astype("float64")


def inv(a: TensorLike) -> Variable:
    """The inverse of a matrix. A singular one raises LinAlgError."""
    return solve(a, identity_like(_matrix(a)))


def pinv(a: TensorLike) -> Variable:
    """The pseudo-inverse of Moore and Penrose."""
    return NumpyLinalg("pinv", (2,))(a)


def det(a: TensorLike) -> Variable:
    """The determinant."""
    return NumpyLinalg("det", (0,))(a)


def slogdet(a: TensorLike) -> list[Variable]:
    """The sign of the determinant, and the logarithm of its magnitude."""
    return NumpyLinalg("slogdet", (0, 0))(a, return_list=True)


def cholesky(a: TensorLike, lower: bool = True) -> Variable:
    """The triangular factor `L` of `a = L @ L.T`, or its transpose. Only that triangle of `a` is read."""
    return NumpyLinalg("cholesky", (2,))(a) if lower else cholesky(_matrix(a).T).T


def eigh(a: TensorLike, UPLO: str = "L") -> list[Variable]:
    """The eigenvalues, ascending, and the eigenvectors of a symmetric matrix, from its triangle `UPLO`."""
    check_choice("UPLO", UPLO, ("L", "U"))
    return NumpyLinalg("eigh", (1, 2), (UPLO,))(a, return_list=True)


def svd(a: TensorLike, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """The singular value decomposition `[U, s, Vh]`, or only `s`. It has no gradient."""
    ranks = (2, 1, 2) if compute_uv else (1,)
    return NumpyLinalg("svd", ranks, (bool(full_matrices), bool(compute_uv)))(a)


def qr(a: TensorLike, mode: str = "reduced") -> Any:
    """The factors `[Q, R]`, "reduced" or "complete", or with "r" only the second. It has no gradient."""
    check_choice("mode", mode, ("reduced", "complete", "r"))
    return NumpyLinalg("qr", (2,) if mode == "r" else (2, 2), (mode,))(a)


def matrix_dot(*matrices: TensorLike) -> Variable:
    """The product of some matrices, from left to right."""
    return as_variable(functools.reduce(ops.dot, matrices))


def matrix_power(M: TensorLike, n: int) -> Variable:
    """A matrix to a whole power, which may be negative."""
    check_integer("the power", n, -(2**16), 2**16)
    x = as_variable(M) if n >= 0 else inv(M)
    return matrix_dot(*[x] * abs(n)) if n else identity_like(x)


def kron(a: TensorLike, b: TensorLike) -> Variable:
    """The Kronecker product of two matrices."""
    left, right = as_variable(a), as_variable(b)
    if (left.ndim, right.ndim) != (2, 2):
        raise TypeError(f"kron needs two matrices, not {left.type} and {right.type}")
    blocks = left[:, None, :, None] * right[:, None, :]
    return ops.reshape(blocks, [left.shape[axis] * right.shape[axis] for axis in (0, 1)])


def norm(
    x: TensorLike,
    ord: float | str | None = None,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
) -> Variable:
    """The norm of vectors or of matrices, as in NumPy. For matrices, `ord` is "fro", 1, -1 or infinite."""
    x = as_variable(x)
    axes = ops.normal_axes(axis, x.ndim)
    if ord is None or ord == "fro":
        return formulas.norm(x, 2, axes, keepdims)
    order = float(ord)  # Theano took "inf" too.
    if len(axes) == 1:
        return (
            formulas.norm(x, order, axes, keepdims)
            if order
            else ops.neq(x, 0).sum(axes, keepdims=keepdims)
        )
    if len(axes) != 2 or abs(order) not in (1, np.inf):
        raise NotImplementedError(f"there is no norm of order {ord} over {len(axes)} axes")
    sums = abs(x).sum(axes[0] if abs(order) == 1 else axes[1], keepdims=True)
    return (ops.max if order > 0 else ops.min)(sums, axes, keepdims)
