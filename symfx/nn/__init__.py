"""Layers, recurrences, losses and noise."""

from symfx.nn.factored import FactoredOutput
from symfx.nn.layers import ConvMaxout, Layer, Maxout, Sequential, Softmax
from symfx.nn.losses import class_errors, masked_difference, softmax_cross_entropy, sparsity
from symfx.nn.noise import fractional_regions, gaussian_dropout
from symfx.nn.recurrent import blstm, gru, lstm, lstm_2d, lstm_cell
from symfx.tensor.random import dropout

__all__ = [
    "ConvMaxout", "FactoredOutput", "Layer", "Maxout", "Sequential", "Softmax", "blstm",
    "class_errors", "dropout", "fractional_regions", "gaussian_dropout", "gru", "lstm", "lstm_2d",
    "lstm_cell", "masked_difference", "softmax_cross_entropy", "sparsity",
]  # fmt: skip
