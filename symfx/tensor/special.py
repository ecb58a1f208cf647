"""The functions that SciPy and PyTensor keep in `special`."""

from __future__ import annotations

from symfx import ops
from symfx.graph import TensorLike, Variable
from symfx.ops import rounds_once

__all__ = ["log_softmax", "logit", "softmax", "xlogy"]


def _normalised(kind: type[ops.Normalising], c: TensorLike, axis: int | None) -> Variable:
    x = ops.as_float(c)
    if axis is None:
        return ops.reshape(kind(0)(x.flatten()), x.shape)
    return kind(*ops.normal_axes(axis, x.ndim))(x)


def softmax(c: TensorLike, axis: int | None = None) -> Variable:
    """The softmax along an axis, or by default over all elements. A vector stays a vector."""
    return _normalised(ops.Softmax, c, axis)


def log_softmax(c: TensorLike, axis: int | None = None) -> Variable:
    """The logarithm of `softmax`, computed without overflow."""
    return _normalised(ops.LogSoftmax, c, axis)


@rounds_once
def logit(x: TensorLike) -> Variable:
    """The inverse of the sigmoid, `log(x / (1 - x))`."""
    p = ops.as_float(x)
    return ops.log(p / (1 - p))


@rounds_once
def xlogy(x: TensorLike, y: TensorLike) -> Variable:
    """The product `x * log(y)`, which is 0 where both are 0."""
    weight, p = ops.operands_of(x, y)
    return ops.weighted_log(weight, ops.log(p))
