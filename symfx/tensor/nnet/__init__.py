"""Convolution, nonlinearities, dropout and losses."""

from symfx.ops import (
    binary_crossentropy,
    categorical_crossentropy,
    conv2d,
    conv3d,
    elu,
    hard_sigmoid,
    logsoftmax,
    maxout,
    relu,
    selu,
    sigmoid,
    softmax,
    softplus,
    softsign,
)
from symfx.streams import dropout
from symfx.tensor.nnet import abstract_conv

__all__ = [
    "abstract_conv", "binary_crossentropy", "categorical_crossentropy", "conv2d", "conv3d",
    "dropout", "elu", "hard_sigmoid", "logsoftmax", "maxout", "relu", "selu", "sigmoid", "softmax",
    "softplus", "softsign",
]  # fmt: skip
