"""Layers that hold their own parameters. Each weight has the layer's name, which `layers=` goes by."""

from __future__ import annotations

import math

import numpy as np

from symfx import ops
from symfx.graph import TensorLike, Variable, as_variable
from symfx.graph.shared import SharedVariable, shared
from symfx.ops import rounds_once
from symfx.tensor.nnet import bn
from symfx.util.checks import check_integer
from symfx.util.dtypes import Array
from symfx.util.settings import config

Seed = np.random.Generator | int | None
"""A generator, which several layers may share, or the seed of one."""


class Module:
    """The base of layers and models. It collects the parameters of the modules in its attributes."""

    _own_params: tuple[SharedVariable, ...] = ()

    def parameter(self, name: str, value: Array) -> SharedVariable:
        """Make a parameter of this module, of dtype floatX."""
        self._own_params += (shared(np.asarray(value, config.floatX), name),)
        return self._own_params[-1]

    def _parts(self) -> list[Module]:
        """The modules among its attributes, also within lists and tuples."""
        values = [x for own in vars(self).values() for x in _items(own)]
        return [x for x in values if isinstance(x, Module)]

    @property
    def params(self) -> list[SharedVariable]:
        """Its own parameters and then those of its parts, each once."""
        of_parts = [p for part in self._parts() for p in part.params]
        return list(dict.fromkeys([*self._own_params, *of_parts]))

    @property
    def updates(self) -> dict[SharedVariable, Variable]:
        """The new running statistics of its parts, from the latest call of each in training."""
        return {x: new for part in self._parts() for x, new in part.updates.items()}


def _items(value: object) -> list[object]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _normal(rng: Seed, std: float, *shape: int) -> Array:
    for n in shape:
        check_integer("a layer's size", n, 1, 2**31)
    return np.random.default_rng(rng).normal(0, std, shape)


class Linear(Module):
    """`x @ W + b` on the last axis. `W` starts normal, by default with a variance of `1 / inputs`."""

    def __init__(
        self,
        name: str,
        inputs: int,
        outputs: int,
        rng: Seed = None,
        bias: bool = True,
        std: float | None = None,
    ) -> None:
        std = max(1, inputs) ** -0.5 if std is None else std
        self.W = self.parameter(name, _normal(rng, std, inputs, outputs))
        self.b = self.parameter(f"{name}.b", np.zeros(outputs)) if bias else None

    def __call__(self, x: TensorLike) -> Variable:
        y = ops.dot(x, self.W)
        return y if self.b is None else y + self.b


class Conv2d(Module):
    """Correlates images `(B, inputs, H, W)` with filters of `size` by `size`, which start as He's."""

    def __init__(
        self,
        name: str,
        inputs: int,
        outputs: int,
        size: int,
        rng: Seed = None,
        stride: int = 1,
        pad: int = 0,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        check_integer("groups", groups, 1, 2**31)
        if inputs % groups or outputs % groups:
            raise ValueError(
                f"{name}: {groups} groups do not divide {inputs} and {outputs} channels"
            )
        shape = outputs, inputs // groups, size, size
        self.W = self.parameter(
            name, _normal(rng, (2 / max(1, math.prod(shape[1:]))) ** 0.5, *shape)
        )
        self.b = self.parameter(f"{name}.b", np.zeros(outputs)) if bias else None
        self.stride, self.pad, self.groups = stride, pad, groups

    def __call__(self, x: TensorLike) -> Variable:
        y = ops.conv2d(
            x,
            self.W,
            border_mode=self.pad,
            subsample=(self.stride, self.stride),
            filter_flip=False,
            num_groups=self.groups,
        )
        return y if self.b is None else y + ops.shape_padright(self.b, 2)


class Embedding(Module):
    """Looks up a vector of `width` for each integer below `count`."""

    def __init__(
        self, name: str, count: int, width: int, rng: Seed = None, std: float = 1.0
    ) -> None:
        self.W = self.parameter(name, _normal(rng, std, count, width))

    def __call__(self, indices: TensorLike) -> Variable:
        return self.W[as_variable(indices)]


@rounds_once
def _by_root_mean_square(x: Variable, gain: Variable, epsilon: float) -> Variable:
    return x / ops.sqrt(ops.mean(x * x, -1, keepdims=True) + epsilon) * gain


class RMSNorm(Module):
    """Divides the last axis by its root mean square, and multiplies it by a `gain`."""

    def __init__(self, name: str, width: int, epsilon: float = 1e-5) -> None:
        self.gain = self.parameter(f"{name}.gain", np.ones(width))
        self.epsilon = epsilon

    def __call__(self, x: TensorLike) -> Variable:
        return _by_root_mean_square(ops.as_float(x), self.gain, self.epsilon)


@rounds_once
def _standardised(x: Variable, gain: Variable, shift: Variable, epsilon: float) -> Variable:
    return _by_root_mean_square(x - ops.mean(x, -1, keepdims=True), gain, epsilon) + shift


class LayerNorm(RMSNorm):
    """Gives the last axis a mean of 0 and a variance of 1, and then a `gain` and a `shift`."""

    def __init__(self, name: str, width: int, epsilon: float = 1e-5) -> None:
        super().__init__(name, width, epsilon)
        self.shift = self.parameter(f"{name}.shift", np.zeros(width))

    def __call__(self, x: TensorLike) -> Variable:
        return _standardised(ops.as_float(x), self.gain, self.shift, self.epsilon)


class BatchNorm(Module):
    """Normalises each channel of `(B, channels, ...)` by the batch, or else by running statistics.

    A function that trains must be given `updates`, in which those move by the share `momentum`.
    """

    def __init__(
        self, name: str, channels: int, momentum: float = 0.1, epsilon: float = 1e-5
    ) -> None:
        self.gain = self.parameter(f"{name}.gain", np.ones(channels))
        self.shift = self.parameter(f"{name}.shift", np.zeros(channels))
        self.mean = shared(np.zeros(channels, config.floatX), f"{name}.mean")
        self.variance = shared(np.ones(channels, config.floatX), f"{name}.variance")
        self.momentum, self.epsilon = momentum, epsilon
        self._updates: dict[SharedVariable, Variable] = {}

    @property
    def updates(self) -> dict[SharedVariable, Variable]:
        """The new running statistics, from the latest call in training."""
        return dict(self._updates)

    def __call__(self, x: TensorLike, training: bool) -> Variable:
        x = as_variable(x)
        axes = 0, *range(2, x.ndim)
        running = self.mean, self.variance
        if not training:
            return bn.batch_normalization_test(
                x, self.gain, self.shift, *running, axes, self.epsilon
            )
        y, _, _, *new = bn.batch_normalization_train(
            x, self.gain, self.shift, axes, self.epsilon, self.momentum, *running
        )
        self._updates = dict(zip(running, new, strict=True))
        return y
