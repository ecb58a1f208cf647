"""The nonlinearities and losses of neural networks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from symfx.graph import Apply, TensorLike, Variable, as_variable
from symfx.ir.elementary import nearest_int64, precise_exp, precise_quotient
from symfx.ir.scalar import Scalar, evaluator
from symfx.util import dtypes
from symfx.util.checks import check_integer
from symfx.util.dtypes import Array

from .axes import AxisRule, kept_axes
from .base import ArrayOrVariable, Gradients, Pointwise, Primitive, known_shape, normal_axes
from .casts import cast, rounds_once
from .creation import arange
from .elemwise import Elemwise, clip, eq, exp, expm1, isinf, log, minimum, rectify, switch
from .shapes import lengths
from .views import reshape, shape_padleft

__all__ = [
    "LogSoftmax", "Normalising", "Softmax", "binary_crossentropy", "categorical_crossentropy",
    "elu", "hard_sigmoid", "logsoftmax", "maxout", "relu", "selu", "softmax", "softsign",
    "weighted_log",
]  # fmt: skip

_precise_exp = Elemwise("precise_exp", evaluator(precise_exp), precise_exp, operations=40)
_precise_quotient = Elemwise(
    "precise_quotient", evaluator(precise_quotient), precise_quotient, arity=3, operations=20
)

SELU_SCALE = 1.0507009873554805
SELU_ALPHA = 1.6732632423543772


@dataclass(frozen=True)
class NearestInt64(Pointwise):
    """Rounds float32 values from 0 to 2**50 to int64, faster than a cast does."""

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return ["int64"]

    def formula(self, x: Scalar) -> Scalar:
        return nearest_int64(x)


@dataclass(frozen=True)
class Normalising(Primitive):
    """The base of `Softmax` and `LogSoftmax`, which normalise floats along `axis`."""

    axis: int

    def make_node(self, x: TensorLike) -> Apply:
        x = as_variable(x)
        if x.dtype not in dtypes.FLOATS:
            raise TypeError(f"{self} needs floats, not {x.dtype}")
        return self.node([x], x.dtype, x.type.shape)

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return kept_axes(node, set(range(node.outputs[0].ndim)) - {self.axis})

    def shifted(self, x: ArrayOrVariable) -> ArrayOrVariable:
        """Subtract the maximum along the axis, so that no exponential overflows."""
        if known_shape(x)[self.axis] == 0:
            return x
        top: ArrayOrVariable = x.max(self.axis, keepdims=True)
        return x - top


@dataclass(frozen=True)
class Softmax(Normalising):
    """Gives `exp(x) / sum(exp(x))`, where only each exponential and the result round to x's dtype.

    NumPy uses float64 for that. Kernels add float32 exponentials as integers, so that the result
    depends neither on the order nor on a math library.
    """

    def compute(self, node: Apply, x: Array) -> Array:
        e = np.exp(self.shifted(x).astype("float64")).astype(x.dtype).astype("float64")
        return np.asarray(e * (1 / e.sum(self.axis, keepdims=True)))

    def expand(self, node: Apply) -> Variable:
        (x,) = node.inputs
        length = x.static_shape[self.axis]
        if x.dtype == "float64" or not length:
            e = exp(self.shifted(x))
            return e * (1 / e.sum(self.axis, keepdims=True))
        top = x.max(self.axis, keepdims=True)
        e = _precise_exp(x - top)
        # No term is above 1, and a long axis takes fewer fraction bits, so the sum fits in int64.
        frac_bits = 40 if length < 2**22 else 28
        scale = 2.0**frac_bits
        total = NearestInt64()(e * scale).sum(self.axis, keepdims=True)
        # One float cannot hold the sum, so a second holds what the first rounds off.
        high = total.astype(x.dtype)
        low = (total - high.astype("int64")).astype(x.dtype)
        # `top - top` turns a row whose maximum is not finite into NaN.
        return _precise_quotient(e, high / scale + (top - top), low / scale)

    def pullback(self, g: Variable, y: Variable, x: Variable) -> Gradients:
        return [(g - (g * y).sum(self.axis, keepdims=True)) * y]


@dataclass(frozen=True)
class LogSoftmax(Normalising):
    """Gives `x - log(sum(exp(x)))`, which stays finite where a softmax would underflow to 0."""

    def compute(self, node: Apply, x: Array) -> Array:
        z = self.shifted(x)
        total = np.exp(z).sum(self.axis, "float64", keepdims=True).astype(x.dtype)
        return np.asarray(z - np.log(total))

    def expand(self, node: Apply) -> Variable:
        z = self.shifted(node.inputs[0])
        return z - log(exp(z).sum(self.axis, keepdims=True))

    def pullback(self, g: Variable, y: Variable, x: Variable) -> Gradients:
        return [g - exp(y) * g.sum(self.axis, keepdims=True)]


def _normalise(op: type[Normalising], x: TensorLike, axis: int) -> Variable:
    x = as_variable(x)
    (axis,) = normal_axes(axis, x.ndim)
    return op(1)(shape_padleft(x)) if x.ndim == 1 else op(axis)(x)


def softmax(x: TensorLike, axis: int = -1) -> Variable:
    """The probabilities `exp(x) / sum(exp(x))` along an axis, computed without overflow.

    As in Theano, a vector gives a matrix of one row.
    """
    return _normalise(Softmax, x, axis)


def logsoftmax(x: TensorLike, axis: int = -1) -> Variable:
    """The logarithm of `softmax`, computed as `x - log(sum(exp(x)))` without overflow.

    As in Theano, a vector gives a matrix of one row.
    """
    return _normalise(LogSoftmax, x, axis)


@rounds_once
def relu(x: TensorLike, alpha: TensorLike = 0) -> Variable:
    """The rectifier: `x` where it is positive, and `alpha * x` elsewhere.

    At 0 the gradient is the mean of the two slopes.
    """
    if dtypes.is_weak(alpha) and alpha == 0:
        return rectify(x)
    x = as_variable(x)
    x = cast(x, (alpha * x).dtype)
    if x.dtype not in dtypes.FLOATS:  # An integer cannot always be negated.
        return switch(x > 0, x, alpha * x)
    return rectify(x) - alpha * rectify(-x)


def maxout(x: TensorLike, pieces: int, axis: int = -1) -> Variable:
    """The maximum of each run of `pieces` adjacent elements. Every tie gets the whole gradient."""
    check_integer("the number of pieces", pieces, 1, 2**31)
    x = as_variable(x)
    (axis,) = normal_axes(axis, x.ndim)
    shape: list[Variable | int] = list(lengths(x))
    shape[axis : axis + 1] = [shape[axis] // pieces, pieces]
    return reshape(x, shape).max(axis + 1)


def weighted_log(weight: Variable, logarithm: Variable) -> Variable:
    """The product of a target and a log-probability, in which `0 * log(0)` is 0."""
    return weight * switch(eq(weight, 0) & isinf(logarithm), 0, logarithm)


@rounds_once
def categorical_crossentropy(coding_dist: TensorLike, true_dist: TensorLike) -> Variable:
    """The cross-entropy of each row of probabilities `p` in `coding_dist`.

    Against a distribution `t` of the same rank, it is `-sum(t * log(p))` over the last axis.
    Against a vector of integer labels, it is `-log(p[i, t[i]])`.
    """
    p, target = as_variable(coding_dist), as_variable(true_dist)
    if target.ndim == p.ndim:
        return -weighted_log(target, log(p)).sum(-1)
    if (p.ndim, target.ndim) != (2, 1) or target.dtype in dtypes.FLOATS:
        raise TypeError(
            f"categorical_crossentropy of {p.type} needs targets of the same rank, "
            f"or an integer vector for a matrix, not {target.type}"
        )
    rows = lengths(p)[0]
    return -log(p)[arange(rows), reshape(target, [rows])]


@rounds_once
def binary_crossentropy(output: TensorLike, target: TensorLike) -> Variable:
    """The elementwise cross-entropy `-(target * log(output) + (1 - target) * log(1 - output))`."""
    p, t = as_variable(output), as_variable(target)
    t = cast(t, dtypes.promote([t.dtype, p.dtype]))
    return -(weighted_log(t, log(p)) + weighted_log(1.0 - t, log(1.0 - p)))


@rounds_once
def elu(x: TensorLike, alpha: TensorLike = 1) -> Variable:
    """The exponential linear unit: `x` where it is positive, else `alpha * (exp(x) - 1)`."""
    x = as_variable(x)
    return switch(x > 0, x, alpha * expm1(minimum(x, 0)))


@rounds_once
def selu(x: TensorLike) -> Variable:
    """The scaled exponential linear unit, which is about `1.0507 * elu(x, 1.6733)`."""
    return SELU_SCALE * elu(x, SELU_ALPHA)


@rounds_once
def softsign(x: TensorLike) -> Variable:
    """The function `x / (1 + abs(x))`, which runs from -1 to 1."""
    x = as_variable(x)
    x = x if x.dtype in dtypes.FLOATS else cast(x, "floatX")
    return x / (1 + abs(x))


@rounds_once
def hard_sigmoid(x: TensorLike) -> Variable:
    """A piecewise linear sigmoid: `clip(0.2 * x + 0.5, 0, 1)`."""
    return clip(as_variable(x) * 0.2 + 0.5, 0, 1)
