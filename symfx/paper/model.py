"""The paper's dense maxout network, as an ordinary graph: no quantizer is placed by hand."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import symfx as sx
import symfx.tensor as T
from symfx.paper.mnist import CLASSES, Dataset

MAX_NORM = 1.9365


class Layer(NamedTuple):
    units: int
    pieces: int | None  # None for the softmax
    keep: float  # the probability that dropout keeps an input
    scale: float  # what inference multiplies the weights and biases by


PI_MNIST = (Layer(240, 5, 0.8, 1.0), Layer(240, 5, 0.5, 0.5), Layer(CLASSES, None, 0.5, 0.5))


def _activation(z: sx.Variable, layer: Layer) -> sx.Variable:
    if layer.pieces is None:  # the paper sends the output's error straight to the softmax's input
        return sx.straight_through(T.nnet.softmax(z), z)
    return T.nnet.maxout(z, layer.pieces)


class Network:
    """`train(rows, rate, momentum)` takes a step, and `errors(rows)` counts mistakes.

    The data set lives on the device, so a call sends only the numbers of its rows.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        data: Dataset,
        precision: sx.Precision | None,
        device: str,
        rng: np.random.RandomState,
    ) -> None:
        rows, rate, momentum = T.ivector("rows"), T.scalar("rate"), T.scalar("momentum")
        x = sx.shared(data.images, "images", borrow=True)[rows].astype("float32") / 255
        labels = sx.shared(data.labels, "labels", borrow=True)[rows]

        self.parameters: list[sx.SharedVariable] = []
        y, inferred, inputs = x, x, data.images.shape[1]
        for i, layer in enumerate(layers, 1):
            shape = inputs, layer.units * (layer.pieces or 1)
            bound = math.sqrt(6 / sum(shape))
            start = rng.uniform(-bound, bound, shape) if layer.pieces else np.zeros(shape)
            W = sx.shared(start.astype("float32"), f"W{i}")
            b = sx.shared(np.zeros(shape[1], "float32"), f"b{i}")
            self.parameters += [W, b]
            masks = sx.RandomStreams(rng.randint(2**30))
            y = _activation(
                T.dot(T.nnet.dropout(y, 1 - layer.keep, masks, rescale=False), W) + b, layer
            )
            inferred = _activation(T.dot(inferred, W * layer.scale) + b * layer.scale, layer)
            inputs = layer.units

        targets = T.eq(labels[:, None], T.arange(CLASSES))
        grads = sx.grad(None, self.parameters, known_grads={y: (y - targets) / CLASSES})
        self.momenta = [
            sx.shared(np.zeros_like(p.get_value()), f"v{p.name}") for p in self.parameters
        ]
        updates = []
        for parameter, velocity, g in zip(self.parameters, self.momenta, grads, strict=True):
            step = momentum * velocity - rate * g
            new = parameter + step
            if parameter.ndim == 2:
                norm = T.sqrt(T.sum(T.sqr(new), axis=0))
                new = (new * T.minimum(norm, MAX_NORM)) / (1e-7 + norm)
            updates += [(velocity, step), (parameter, new)]

        self.precision = precision
        self.train = sx.function([rows, rate, momentum], [], updates, None, precision, device)
        mistakes = T.sum(T.neq(T.argmax(inferred, axis=1), labels))
        self.errors = sx.function([rows], mistakes, precision=precision, device=device)

    def state_sha256(self) -> str:
        """A hash of the parameters, the momenta and the ranges. A zero's sign does not count."""
        digest = hashlib.sha256()
        for variable in (*self.parameters, *self.momenta):
            digest.update((variable.get_value() + 0).astype("<f4").tobytes())
        sites = self.precision.sites if self.precision else {}
        digest.update(repr(sorted((name, site.range) for name, site in sites.items())).encode())
        return digest.hexdigest()
