"""Convolution, nonlinearities, dropout and losses."""

from symfx.ops import (
    binary_crossentropy,
    categorical_crossentropy,
    conv2d,
    logsoftmax,
    maxout,
    relu,
    sigmoid,
    softmax,
    softplus,
)
from symfx.streams import dropout
from symfx.tensor.nnet import abstract_conv

__all__ = [
    "abstract_conv",
    "binary_crossentropy",
    "categorical_crossentropy",
    "conv2d",
    "dropout",
    "logsoftmax",
    "maxout",
    "relu",
    "sigmoid",
    "softmax",
    "softplus",
]
