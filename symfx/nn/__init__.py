"""Layers, recurrences, losses and noise."""

from symfx.nn.attending import SelfAttention, attention, rotary
from symfx.nn.factored import FactoredOutput
from symfx.nn.layers import ConvMaxout, Layer, Maxout, Sequential, Softmax
from symfx.nn.losses import class_errors, masked_difference, softmax_cross_entropy, sparsity
from symfx.nn.modules import BatchNorm, Conv2d, Embedding, LayerNorm, Linear, Module, RMSNorm
from symfx.nn.noise import fractional_regions, gaussian_dropout
from symfx.nn.recurrent import blstm, gru, lstm, lstm_2d, lstm_cell
from symfx.tensor.random import dropout

__all__ = [
    "BatchNorm", "Conv2d", "ConvMaxout", "Embedding", "FactoredOutput", "Layer", "LayerNorm",
    "Linear", "Maxout", "Module", "RMSNorm", "SelfAttention", "Sequential", "Softmax", "attention",
    "blstm", "class_errors", "dropout", "fractional_regions", "gaussian_dropout", "gru", "lstm",
    "lstm_2d", "lstm_cell", "masked_difference", "rotary", "softmax_cross_entropy", "sparsity",
]  # fmt: skip
