"""Nonlinearities, dropout and losses."""

from symfx.ops import (
    binary_crossentropy,
    categorical_crossentropy,
    logsoftmax,
    maxout,
    relu,
    sigmoid,
    softmax,
    softplus,
)
from symfx.streams import dropout

__all__ = [
    "binary_crossentropy",
    "categorical_crossentropy",
    "dropout",
    "logsoftmax",
    "maxout",
    "relu",
    "sigmoid",
    "softmax",
    "softplus",
]
