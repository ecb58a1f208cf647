"""Layers that are written twice: in symfx as users write them, and in PyTorch with quantizers.

A layer is made for a `Pair` of networks, which holds the state of both. `in_symfx(h)` knows nothing
of precision. `in_torch(h, q)` rounds by hand, with the `Quantizers` in `q`.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import symfx as sx
import symfx.tensor as T
from symfx.tensor.nnet import bn

EPSILON = 2.0**-16


class Both(NamedTuple):
    """The same thing in each library."""

    symfx: object
    torch: object


class Pair:
    """The parameters and buffers of two networks that start out equal."""

    def __init__(self, seed, dtype="float64"):
        self.rng = np.random.default_rng(seed)
        self.dtype = dtype
        self.params = []
        self.buffers = []
        self.updates = {}
        """symfx's updates of the buffers."""

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def state(self, name, value, is_trained=True):
        value = np.asarray(value, self.dtype)
        both = Both(sx.shared(value, name), torch.tensor(value, requires_grad=is_trained))
        (self.params if is_trained else self.buffers).append(both)
        return both

    def normal(self, name, shape, deviation, mean=0, is_trained=True):
        return self.state(name, self.rng.normal(mean, deviation, shape), is_trained)


def relu(z):
    """As in Theano, its gradient at zero is a half."""
    return torch.maximum(z, torch.zeros_like(z))


def gelu(z, tanh):
    return 0.5 * z * (1 + tanh(0.7978845608 * (z + 0.044715 * z * z * z)))


NONLINEARITIES = {
    "relu": Both(T.nnet.relu, relu),
    "tanh": Both(T.tanh, torch.tanh),
    "silu": Both(lambda z: z * T.nnet.sigmoid(z), F.silu),
    "gelu": Both(lambda z: gelu(z, T.tanh), lambda z: gelu(z, torch.tanh)),
}


class Matrix:
    """A weight: a parameter, or something that is computed from parameters and buffers."""

    KINDS = "plain", "transposed", "pruned", "gain", "normalised", "low rank"

    def __init__(self, pair, name, rows, columns, kind="plain"):
        self.kind = kind
        shape = (columns, rows) if kind == "transposed" else (rows, columns)
        self.state = [pair.normal(name, shape, rows**-0.5, is_trained=kind != "low rank")]
        if kind == "pruned":
            self.state += [pair.state(f"{name}.mask", pair.rng.random(shape) < 0.7, False)]
        elif kind in ("gain", "normalised"):
            self.state += [pair.normal(f"{name}.gain", columns, 0.1, mean=1)]
        elif kind == "low rank":
            self.state += [pair.normal(f"{name}.A", (rows, 2), 0.2)]
            self.state += [pair.normal(f"{name}.B", (2, columns), 0.2)]

    def _made_from(self, W, *rest):
        if self.kind in ("pruned", "gain"):
            return W * rest[0]
        if self.kind == "normalised":
            return rest[0] * W / (W * W).sum(0) ** 0.5
        if self.kind == "low rank":
            return W + rest[0] @ rest[1]
        return W.T if self.kind == "transposed" else W

    def in_symfx(self):
        return self._made_from(*(x.symfx for x in self.state))

    def in_torch(self, q):
        return q.weight(self._made_from(*(x.torch for x in self.state)))


class Linear:
    def __init__(self, pair, name, rows, columns, kind="plain", has_bias=True, is_raw=False):
        self.name, self.is_raw = name, is_raw
        self.W = Matrix(pair, name, rows, columns, kind)
        self.b = pair.normal(f"{name}.b", columns, 0.1) if has_bias else None

    def in_symfx(self, h):
        z = h @ self.W.in_symfx()
        return z if self.b is None else z + self.b.symfx

    def unrounded_sum(self, h, q):
        z = q.times_weight(h, self.W.in_torch(q), self.is_raw)
        return z if self.b is None else z + q.weight(self.b.torch)

    def in_torch(self, h, q):
        """The caller has rounded `h`, since others may read it too."""
        q = q.layer(self.name)
        return q.value(self.unrounded_sum(h, q))


class Norm:
    """A layer norm or an RMS norm, in one of the ways in which people write them."""

    KINDS = "layer", "rms", "reciprocal"

    def __init__(self, pair, name, width, kind="layer"):
        self.kind = kind
        self.gain = pair.normal(f"{name}.gain", width, 0.1, mean=1)
        self.shift = pair.normal(f"{name}.shift", width, 0.1) if kind == "layer" else None

    def in_symfx(self, h):
        gain = self.gain.symfx
        if self.kind == "layer":
            deviation = T.sqrt(h.var(-1, keepdims=True) + EPSILON)
            return (h - h.mean(-1, keepdims=True)) / deviation * gain + self.shift.symfx
        square = T.mean(h * h, -1, keepdims=True) + EPSILON
        return gain * h / T.sqrt(square) if self.kind == "rms" else h * square**-0.5 * gain

    def in_torch(self, h, q):
        if self.kind == "layer":
            return F.layer_norm(h, h.shape[-1:], self.gain.torch, self.shift.torch, EPSILON)
        return F.rms_norm(h, h.shape[-1:], self.gain.torch, EPSILON)


class FeedForward:
    """Two layers with a shortcut, after a norm if one is given. With a `gate`, there are three."""

    def __init__(self, norm, up, nonlinearity, down, gate=None):
        self.norm, self.up, self.down, self.gate = norm, up, down, gate
        self.f = NONLINEARITIES[nonlinearity]

    def in_symfx(self, h):
        x = self.norm.in_symfx(h) if self.norm else h
        hidden = self.f.symfx(self.up.in_symfx(x))
        return h + self.down.in_symfx(hidden * self.gate.in_symfx(x) if self.gate else hidden)

    def in_torch(self, h, q):
        if self.norm:
            x = q.value(self.norm.in_torch(h, q))
        else:
            x = h = q.value(h)
        hidden = self.f.torch(self.up.in_torch(x, q))
        if self.gate:
            hidden = hidden * self.gate.in_torch(x, q)
        return h + self.down.in_torch(q.value(hidden), q)


class TwoBranches:
    """A sum of two products, which has one pre-activation."""

    def __init__(self, first, second):
        self.first, self.second = first, second

    def in_symfx(self, h):
        return T.tanh(self.first.in_symfx(h) + self.second.in_symfx(T.sin(h)))

    def in_torch(self, h, q):
        h = q.value(h)
        terms = self.first.unrounded_sum(h, q), self.second.unrounded_sum(q.value(h.sin()), q)
        return torch.tanh(q.value(sum(terms)))


class Attention:
    """Causal self-attention with two heads, after a norm and with a shortcut."""

    MASKS = "buffer", "switch"
    SOFTMAXES = "op", "by hand"

    def __init__(self, pair, name, norm, length, width, mask="buffer", softmax="op"):
        self.name, self.norm, self.softmax = name, norm, softmax
        self.by_head = -1, length, 2, width // 2
        self.scale = (width // 2) ** -0.5
        self.qkv = Linear(pair, f"{name}.qkv", width, 3 * width)
        self.out = Linear(pair, f"{name}.out", width, width)
        self.past = np.tri(length, dtype=bool)
        added = np.where(self.past, 0, -1e4)
        self.mask = pair.state(f"{name}.mask", added, False) if mask == "buffer" else None

    def _heads(self, z):
        width = 2 * self.by_head[-1]
        parts = (z[:, :, i * width : (i + 1) * width] for i in range(3))
        return [part.reshape(self.by_head).swapaxes(1, 2) for part in parts]

    def in_symfx(self, h):
        queries, keys, values = self._heads(self.qkv.in_symfx(self.norm.in_symfx(h)))
        with sx.scope(self.name):
            scores = queries @ keys.swapaxes(2, 3) * self.scale
            scores = scores + self.mask.symfx if self.mask else T.switch(self.past, scores, -1e4)
            powers = T.exp(scores - scores.max(-1, keepdims=True))
            by_hand = powers / powers.sum(-1, keepdims=True)
            attended = (T.nnet.softmax(scores) if self.softmax == "op" else by_hand) @ values
        return h + self.out.in_symfx(attended.swapaxes(1, 2).reshape(h.shape))

    def in_torch(self, h, q):
        own = q.layer("attention")
        z = self.qkv.in_torch(q.value(self.norm.in_torch(h, q)), q)
        queries, keys, values = map(own.result, self._heads(z))
        scores = own.value(own.times_value(queries, keys.mT)) * self.scale
        attention = scores.masked_fill(~torch.tensor(self.past), -1e4).softmax(-1)
        attended = own.value(own.times_value(own.value(attention), values))
        return h + self.out.in_torch(q.result(attended.swapaxes(1, 2).reshape(h.shape)), q)


class Embedding:
    """Tokens, and their places."""

    def __init__(self, pair, words, length, width):
        self.table = pair.normal("tokens", (words, width), 0.5)
        self.places = pair.normal("places", (length, width), 0.2)
        self.rounded_table = None

    def in_symfx(self, x):
        return self.table.symfx[x] + self.places.symfx

    def in_torch(self, x, q):
        self.rounded_table = q.weight(self.table.torch)
        return q.value(self.rounded_table[x] + q.weight(self.places.torch))


class TiedHead:
    def __init__(self, embedding):
        self.embedding = embedding

    def in_symfx(self, h):
        return h @ self.embedding.table.symfx.T

    def in_torch(self, h, q):
        return q.value(q.times_weight(q.value(h), self.embedding.rounded_table.T))


class Reading:
    """A linear layer that alone reads its operand."""

    def __init__(self, linear):
        self.linear = linear

    def in_symfx(self, h):
        return self.linear.in_symfx(h)

    def in_torch(self, h, q):
        own = q.layer(self.linear.name)
        return self.linear.in_torch(own.raw(h) if self.linear.is_raw else own.value(h), q)


class NormedConvolution:
    """A convolution, and a batch norm that keeps running statistics."""

    def __init__(self, pair, name, channels, filters, size=3, stride=1, is_raw=False):
        self.pair, self.stride, self.pad, self.is_raw = pair, stride, size // 2, is_raw
        self.K = pair.normal(name, (filters, channels, size, size), (channels * size**2) ** -0.5)
        self.gain = pair.normal(f"{name}.gain", filters, 0.1, mean=1)
        self.shift = pair.normal(f"{name}.shift", filters, 0.1)
        self.mean = pair.state(f"{name}.mean", np.zeros(filters), False)
        self.variance = pair.state(f"{name}.variance", np.ones(filters), False)

    def in_symfx(self, x):
        steps = (self.stride, self.stride)
        z = T.nnet.conv2d(x, self.K.symfx, border_mode=self.pad, subsample=steps, filter_flip=False)
        running = self.mean.symfx, self.variance.symfx
        y, _, _, *new = bn.batch_normalization_train(
            z, self.gain.symfx, self.shift.symfx, "spatial", EPSILON, 0.25, *running
        )
        self.pair.updates.update(zip(running, new, strict=True))
        return y

    def in_torch(self, x, q):
        x = q.raw(x) if self.is_raw else x
        z = q.value(q.convolved(x, q.weight(self.K.torch), self.stride, self.is_raw))
        state = self.mean.torch, self.variance.torch, self.gain.torch, self.shift.torch
        return F.batch_norm(z, *state, training=True, momentum=0.25, eps=EPSILON)


class Residual:
    """A ResNet's basic block. Where it strides, its shortcut is a projection."""

    def __init__(self, pair, name, channels, filters, stride=1):
        self.first = NormedConvolution(pair, f"{name}.first", channels, filters, stride=stride)
        self.second = NormedConvolution(pair, f"{name}.second", filters, filters)
        self.shortcut = None
        if stride > 1:
            self.shortcut = NormedConvolution(pair, f"{name}.skip", channels, filters, 1, stride)

    def in_symfx(self, x):
        y = self.second.in_symfx(T.nnet.relu(self.first.in_symfx(x)))
        return T.nnet.relu(y + (self.shortcut.in_symfx(x) if self.shortcut else x))

    def in_torch(self, x, q):
        x = q.value(x)
        y = self.second.in_torch(q.value(relu(self.first.in_torch(x, q))), q)
        return relu(y + (self.shortcut.in_torch(x, q) if self.shortcut else x))


class PooledConvolution:
    """A convolution with a bias, max pooling, and a tanh."""

    def __init__(self, pair, name, channels):
        self.K = pair.normal(name, (channels, channels, 3, 3), (9 * channels) ** -0.5)
        self.b = pair.normal(f"{name}.b", channels, 0.1)

    def in_symfx(self, x):
        z = T.nnet.conv2d(x, self.K.symfx, border_mode=1, filter_flip=False)
        return T.tanh(T.signal.pool.pool_2d(z + self.b.symfx[:, None, None], (2, 2), True))

    def in_torch(self, x, q):
        z = q.convolved(q.value(x), q.weight(self.K.torch))
        z = q.value(z + q.weight(self.b.torch)[:, None, None])
        peaks = F.max_pool2d(z.detach(), 2)
        # As in Theano, each of several equal maxima gets the whole gradient.
        is_peak = z == F.interpolate(peaks, scale_factor=2)
        return torch.tanh(peaks + F.avg_pool2d((z - z.detach()) * is_peak, 2, divisor_override=1))


class Formula:
    """A step without parameters, in which nothing is rounded."""

    def __init__(self, both):
        self.both = both

    def in_symfx(self, h):
        return self.both.symfx(h)

    def in_torch(self, h, q):
        return self.both.torch(h)


def mean_over(*axes):
    def in_torch(h):
        return h.sum(axes) / int(np.prod([h.shape[axis] for axis in axes]))

    return Formula(Both(lambda h: h.mean(axes), in_torch))


def average_pooling():
    def in_symfx(x):
        return T.signal.pool.pool_2d(x, (2, 2), True, mode="average_exc_pad")

    return Formula(Both(in_symfx, lambda x: F.avg_pool2d(x, 2)))


def pixels_as_tokens(length, width):
    def rearranged(x):
        return x.reshape((-1, width, length)).swapaxes(1, 2)

    return Formula(Both(rearranged, rearranged))
