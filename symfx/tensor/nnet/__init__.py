"""Convolution, nonlinearities, dropout and losses."""

from symfx.ops import (
    binary_crossentropy,
    categorical_crossentropy,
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
from symfx.tensor.nnet import abstract_conv, blocksparse, bn, ctc
from symfx.tensor.nnet.abstract_conv import conv2d
from symfx.tensor.nnet.images import (
    cross_map_norm,
    fractional_max_pool_2d,
    mask_images,
    prob_max_pool_2d,
    sample_boxes,
)
from symfx.tensor.nnet.outputs import crossentropy_softmax_argmax_1hot_with_bias, h_softmax
from symfx.tensor.nnet.units import gelu, lwta, nan_to_zero, silu, stdp
from symfx.tensor.random import dropout

__all__ = [
    "abstract_conv", "binary_crossentropy", "blocksparse", "bn", "categorical_crossentropy",
    "conv2d", "conv3d", "cross_map_norm", "crossentropy_softmax_argmax_1hot_with_bias", "ctc",
    "dropout", "elu", "fractional_max_pool_2d", "gelu", "h_softmax", "hard_sigmoid", "logsoftmax",
    "lwta", "mask_images", "maxout", "nan_to_zero", "prob_max_pool_2d", "relu", "sample_boxes",
    "selu", "sigmoid", "silu", "softmax", "softplus", "softsign", "stdp",
]  # fmt: skip
