"""Nonlinearities and losses."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.graph import Apply, Variable, as_variable
from symfx.ir.elementary import precise_exp, precise_quotient
from symfx.ir.scalar import evaluator
from symfx.util import dtypes
from symfx.util.checks import check_integer
from symfx.util.dtypes import Array

from .axes import AxisRule, kept_axes
from .base import Primitive, normal_axes
from .creation import arange
from .elemwise import Elemwise, clip, exp, expm1, log, minimum, rectify, round, switch
from .shapes import lengths
from .views import reshape, shape_padleft

__all__ = [
    "LogSoftmax", "Normalising", "Softmax", "binary_crossentropy", "categorical_crossentropy",
    "elu", "hard_sigmoid", "logsoftmax", "maxout", "relu", "selu", "softmax", "softsign",
]  # fmt: skip

_precise_exp = Elemwise("precise_exp", evaluator(precise_exp), precise_exp, operations=40)
_precise_quotient = Elemwise(
    "precise_quotient", evaluator(precise_quotient), precise_quotient, arity=3, operations=20
)


@dataclass(frozen=True)
class Normalising(Primitive):
    axis: int

    def make_node(self, x: Any) -> Apply:
        x = as_variable(x)
        if x.dtype not in dtypes.FLOATS:
            raise TypeError(f"{self} needs floats, not {x.dtype}")
        return self.node([x], x.dtype, x.type.shape)

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return kept_axes(node, set(range(node.outputs[0].ndim)) - {self.axis})

    def shifted(self, x: Any) -> Any:
        """`x` less its maximum, for an array or a variable."""
        shape = x.static_shape if isinstance(x, Variable) else x.shape
        return x - x.max(self.axis, keepdims=True) if shape[self.axis] else x


@dataclass(frozen=True)
class Softmax(Normalising):
    """exp(x) / sum(exp(x)), where only each exponential and the result round to x's dtype.

    NumPy uses float64 for that. Kernels add float32 exponentials as integers, so that the result
    depends neither on the order nor on a math library.
    """

    def compute(self, node: Apply, x: Array) -> Any:
        e = np.exp(self.shifted(x).astype("float64")).astype(x.dtype).astype("float64")
        return e * (1 / e.sum(self.axis, keepdims=True))

    def expand(self, node: Apply) -> Variable:
        (x,) = node.inputs
        if x.dtype == "float64" or not x.static_shape[self.axis]:
            e = exp(self.shifted(x))
            return e * (1 / e.sum(self.axis, keepdims=True))
        top, unit = (
            x.max(self.axis, keepdims=True),
            2.0 ** (40 if x.static_shape[self.axis] < 2**22 else 28),
        )
        e = _precise_exp(x - top)
        total = round(e * unit).astype("int64").sum(self.axis, keepdims=True)
        high = total.astype(x.dtype)
        low = (total - high.astype("int64")).astype(x.dtype)
        # A row whose maximum is not finite becomes NaN.
        return _precise_quotient(e, high / unit + (top - top), low / unit)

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


def elu(x: Any, alpha: Any = 1) -> Variable:
    x = as_variable(x)
    return switch(x > 0, x, alpha * expm1(minimum(x, 0)))


def selu(x: Any) -> Variable:
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


def softsign(x: Any) -> Variable:
    return as_variable(x) / (1 + abs(as_variable(x)))


def hard_sigmoid(x: Any) -> Variable:
    return clip(as_variable(x) * 0.2 + 0.5, 0, 1)
