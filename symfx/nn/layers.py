"""Layers. Each is a description; `Sequential` gives a list of them parameters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from symfx import ops
from symfx.graph import TensorLike, TensorType, Variable, as_variable
from symfx.graph.shared import SharedVariable, shared
from symfx.tensor.random import RandomStreams, dropout
from symfx.util.checks import check_integer
from symfx.util.dtypes import Array
from symfx.util.settings import config

Shape = tuple[int, ...]
"""The shape of one example, which has no batch axis."""


@dataclass(frozen=True)
class Layer:
    """The base class of layers, which hold no parameters and compute `activate(linear(x, W, b))`.

    In training, the share `dropout` of a layer's inputs is dropped.
    """

    dropout: float = field(default=0.0, kw_only=True)

    def initial(self, shape: Shape, rng: np.random.RandomState) -> tuple[Array, Array]:
        """The first weights and biases, for inputs of this shape."""
        raise NotImplementedError

    def linear(self, x: Variable, W: Variable, b: Variable) -> Variable:
        """The part before the nonlinearity. By default it is `x @ W + b`, of flattened examples."""
        return ops.dot(ops.flatten(x, 2), W) + b

    def activate(self, z: Variable) -> Variable:
        """Apply the nonlinearity to the result of `linear`."""
        raise NotImplementedError

    def output_shape(self, shape: Shape) -> Shape:
        """The shape of one example's output, given that of its input."""
        raise NotImplementedError

    def _check(self, *names: str) -> None:
        """Check that these fields are positive integers."""
        for name in names:
            check_integer(name, getattr(self, name), 1, 2**31)


def _glorot(rng: np.random.RandomState, shape: Shape, fans: int) -> Array:
    """Draw uniform weights by Glorot and Bengio's rule. `fans` is the fan-in plus the fan-out."""
    bound = math.sqrt(6 / fans)
    return rng.uniform(-bound, bound, shape)


@dataclass(frozen=True)
class Maxout(Layer):
    """A dense maxout layer. Each of its `units` is the maximum of `pieces` affine functions."""

    units: int
    pieces: int

    def __post_init__(self) -> None:
        self._check("units", "pieces")

    def initial(self, shape: Shape, rng: np.random.RandomState) -> tuple[Array, Array]:
        rows = math.prod(shape)
        columns = self.units * self.pieces
        return _glorot(rng, (rows, columns), rows + columns), np.zeros(columns)

    def activate(self, z: Variable) -> Variable:
        return ops.maxout(z, self.pieces)

    def output_shape(self, shape: Shape) -> Shape:
        return (self.units,)


@dataclass(frozen=True)
class SoftmaxLayer(Layer):
    """A dense layer that gives probabilities of `classes` classes. Its weights start at zero."""

    classes: int

    def __post_init__(self) -> None:
        self._check("classes")

    def initial(self, shape: Shape, rng: np.random.RandomState) -> tuple[Array, Array]:
        return np.zeros((math.prod(shape), self.classes)), np.zeros(self.classes)

    def activate(self, z: Variable) -> Variable:
        return ops.softmax(z)

    def output_shape(self, shape: Shape) -> Shape:
        return (self.classes,)


@dataclass(frozen=True)
class ConvMaxout(Layer):
    """A convolutional maxout layer: correlation, max pooling, a bias, and maxout across channels.

    It gives `maps` feature maps, each from `pieces` filters of `size` by `size`. Pooling windows
    start every `pool_stride` (default: `pool`), and the last may overhang. `ties` gives the
    gradient to the "first" of a window's maxima, or to "all".
    """

    maps: int
    pieces: int
    size: int
    pad: int = 0
    pool: int = 1
    pool_stride: int | None = None
    ties: str = "first"

    def __post_init__(self) -> None:
        self._check("maps", "pieces", "size", "pool")

    def initial(self, shape: Shape, rng: np.random.RandomState) -> tuple[Array, Array]:
        filter_shape = self._filter_shape(shape)
        fan_in = shape[0] * self.size**2
        fan_out = self.maps * self.size**2 // self.pool**2
        return _glorot(rng, filter_shape, fan_in + fan_out), np.zeros(self.maps * self.pieces)

    def _filter_shape(self, shape: Shape) -> Shape:
        if len(shape) != 3:
            raise ValueError(f"{self} needs inputs of (channels, height, width), not {shape}")
        return self.maps * self.pieces, shape[0], self.size, self.size

    def linear(self, x: Variable, W: Variable, b: Variable) -> Variable:
        z = ops.conv2d(x, W, border_mode=self.pad, filter_flip=False)
        if self.pool > 1 or self.pool_stride:
            z = ops.pool_2d(z, self.pool, stride=self.pool_stride, ties=self.ties)
        return z + ops.shape_padright(b, 2)

    def activate(self, z: Variable) -> Variable:
        return ops.maxout(z, self.pieces, axis=1)

    def output_shape(self, shape: Shape) -> Shape:
        # The ops know the shape, so they are applied to a batch of one.
        W = TensorType("floatX", self._filter_shape(shape))()
        x = TensorType("floatX", (1, *shape))()
        b = TensorType("floatX", (1,))()
        return self.maps, *self.linear(x, W, b).static_shape[2:]


Softmax = SoftmaxLayer  # Within symfx, `Softmax` is the op.


class Sequential:
    """A network of layers, one after the other, with parameters named W1, b1, W2 and so on.

    `shape` is that of one example. `seed` decides the first weights and the dropout masks.

    >>> model = Sequential((1, 28, 28), [ConvMaxout(8, 2, 5, pool=4), Softmax(10)], seed=0)
    >>> [p.get_value().shape for p in model.params]
    [(16, 1, 5, 5), (16,), (288, 10), (10,)]
    """

    def __init__(self, shape: Sequence[int], layers: Sequence[Layer], seed: int | None = None):
        self.layers = list(layers)
        rng = np.random.RandomState(seed)
        shape = tuple(shape)
        self.weights: list[SharedVariable] = []
        self.biases: list[SharedVariable] = []
        for number, layer in enumerate(self.layers, 1):
            W, b = (value.astype(config.floatX) for value in layer.initial(shape, rng))
            self.weights.append(shared(W, f"W{number}"))
            self.biases.append(shared(b, f"b{number}"))
            shape = layer.output_shape(shape)
        self.streams = RandomStreams(rng.randint(2**30))

    @property
    def params(self) -> list[SharedVariable]:
        """All the parameters, in the order W1, b1, W2 and so on."""
        return [p for pair in zip(self.weights, self.biases, strict=True) for p in pair]

    def __call__(self, x: TensorLike, training: Variable | bool = False) -> Variable:
        """The last layer's output for a batch. Dropout applies only in `training`."""
        y = as_variable(x)
        for layer, W, b in zip(self.layers, self.weights, self.biases, strict=True):
            y = dropout(y, layer.dropout, self.streams, active=training)
            y = layer.activate(layer.linear(y, W, b))
        return y
