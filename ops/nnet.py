"""Nonlinearities and losses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx import dtypes
from symfx.dtypes import Array
from symfx.formats import check_integer
from symfx.graph import Apply, Variable, as_variable

from .base import Primitive, normal_axes
from .creation import arange
from .elemwise import exp, log, rectify
from .shapes import lengths
from .views import reshape, shape_padleft


@dataclass(frozen=True)
class Normalising(Primitive):
    axis: int

    def make_node(self, x: Any) -> Apply:
        x = as_variable(x)
        if x.dtype not in dtypes.FLOATS:
            raise TypeError(f"{self} needs floats, not {x.dtype}")
        return self.node([x], x.dtype, x.type.shape)

    def shifted(self, x: Any) -> Any:
        """`x` less its maximum, for an array or a variable."""
        shape = x.extents if isinstance(x, Variable) else x.shape
        return x - x.max(self.axis, keepdims=True) if shape[self.axis] else x


@dataclass(frozen=True)
class Softmax(Normalising):
    """exp(x) / sum(exp(x)). Each exponential is rounded to x's dtype; the rest is float64."""

    def _softmax(self, x: Any, exp: Any) -> Any:
        e = exp(self.shifted(x).astype("float64")).astype(x.dtype).astype("float64")
        return (e * (1 / e.sum(self.axis, keepdims=True))).astype(x.dtype)

    def compute(self, node: Apply, x: Array) -> Any:
        return self._softmax(x, np.exp)

    def expand(self, node: Apply) -> Variable:
        return self._softmax(node.inputs[0], exp)

    def pullback(self, g: Variable, y: Variable, x: Variable) -> Sequence[Any]:
        return [(g - (g * y).sum(self.axis, keepdims=True)) * y]


@dataclass(frozen=True)
class LogSoftmax(Normalising):
    def compute(self, node: Apply, x: Array) -> Any:
        z = self.shifted(x)
        return z - np.log(np.exp(z).sum(self.axis, "float64", keepdims=True).astype(x.dtype))

    def expand(self, node: Apply) -> Variable:
        z: Variable = self.shifted(node.inputs[0])
        return z - log(exp(z).sum(self.axis, keepdims=True))

    def pullback(self, g: Variable, y: Variable, x: Variable) -> Sequence[Any]:
        return [g - exp(y) * g.sum(self.axis, keepdims=True)]


def _normalise(op: type[Normalising], x: Any, axis: int) -> Variable:
    x = as_variable(x)
    (axis,) = normal_axes(axis, x.ndim)
    result: Variable = op(1)(shape_padleft(x)) if x.ndim == 1 else op(axis)(x)
    return result


def softmax(x: Any, axis: int = -1) -> Variable:
    """Probabilities along an axis. As in Theano, a vector gives a matrix of one row."""
    return _normalise(Softmax, x, axis)


def logsoftmax(x: Any, axis: int = -1) -> Variable:
    return _normalise(LogSoftmax, x, axis)


def relu(x: Any, alpha: Any = 0) -> Variable:
    """`x` where it is positive, else `alpha * x`. At 0 the gradient is the mean of the slopes."""
    if dtypes.is_weak(alpha) and alpha == 0:
        return rectify(x)
    return rectify(x) - alpha * rectify(-as_variable(x))


def maxout(x: Any, pieces: int, axis: int = -1) -> Variable:
    """The maximum of each run of `pieces` adjacent elements. Every tie gets the whole gradient."""
    check_integer("the number of pieces", pieces, 1, 2**31)
    x = as_variable(x)
    (axis,) = normal_axes(axis, x.ndim)
    shape: list[Any] = lengths(x)
    shape[axis : axis + 1] = [shape[axis] // pieces, pieces]
    return reshape(x, shape).max(axis + 1)


def categorical_crossentropy(coding_dist: Any, true_dist: Any) -> Variable:
    """The loss of each row, against a distribution or against integer labels."""
    p, target = as_variable(coding_dist), as_variable(true_dist)
    if target.ndim == p.ndim:
        return -(target * log(p)).sum(-1)
    if (p.ndim, target.ndim) != (2, 1) or target.dtype in dtypes.FLOATS:
        raise TypeError(
            f"categorical_crossentropy of {p.type} needs targets of the same rank, "
            f"or an integer vector for a matrix, not {target.type}"
        )
    rows = lengths(p)[0]
    return -log(p)[arange(rows), reshape(target, [rows])]


def binary_crossentropy(output: Any, target: Any) -> Variable:
    p, t = as_variable(output), as_variable(target)
    return -(t * log(p) + (1.0 - t) * log(1.0 - p))
