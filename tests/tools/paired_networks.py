"""Whole networks of the layers in paired_layers.py, and their training in both libraries."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import symfx as sx
import symfx.tensor as T
from symfx import optim

from tools import paired_layers as layers
from tools.paired_layers import Attention, FeedForward, Linear, Matrix, Norm, Pair, Reading
from tools.support import symbolic

# These are binary fractions, so that a tie is a tie in both libraries.
RATE = 2.0**-5
DECAY = 0.875
SQUARE_DECAY = 0.75
OPTIMISERS = "sgd", "momentum", "nesterov", "adam"


class PairedNetwork(NamedTuple):
    pair: Pair
    layers: list
    x: np.ndarray
    y: np.ndarray
    optimiser: str = "sgd"
    may_skip: bool = False
    """Whether a switch guards each update against a loss that is not finite."""

    def trained_in_symfx(self, precision, device, steps):
        """Each step's loss and gradients, and then the parameters and buffers."""
        x, y = symbolic(self.x, "x"), symbolic(self.y, "y")
        h = x
        for layer in self.layers:
            h = layer.in_symfx(h)
        p = T.nnet.softmax(h.reshape((-1, h.shape[-1])))
        loss = T.nnet.categorical_crossentropy(p, y.flatten()).mean()
        params = [both.symfx for both in self.pair.params]
        grads = sx.grad(loss, params)
        settings = {"sgd": (), "adam": (DECAY, SQUARE_DECAY)}.get(self.optimiser, (DECAY,))
        updates = getattr(optim, self.optimiser)(grads, params, RATE, *settings)
        if self.may_skip:
            updates = {old: T.switch(T.isnan(loss), old, new) for old, new in updates.items()}
        updates |= self.pair.updates
        train = sx.function([x, y], [loss, *grads], updates, precision=precision, device=device)
        results = [result for _ in range(steps) for result in train(self.x, self.y)]
        return results + [both.symfx.get_value() for both in self._state]

    def trained_in_torch(self, q, steps):
        params = [both.torch for both in self.pair.params]
        moments = [[torch.zeros_like(p), torch.zeros_like(p)] for p in params]
        results = []
        for step in range(1, steps + 1):
            h = torch.tensor(self.x)
            for layer in self.layers:
                h = layer.in_torch(h, q)
            loss = F.cross_entropy(h.flatten(0, -2), torch.tensor(self.y).flatten())
            grads = torch.autograd.grad(loss, params)
            results += [loss, *grads]
            with torch.no_grad():
                for p, g, own in zip(params, grads, moments, strict=True):
                    p.copy_(q.storage(p + self._change(g, own, step, q)))
        return [x.detach().numpy() for x in results + [both.torch for both in self._state]]

    def _change(self, g, moments, step, q):
        if self.optimiser == "sgd":
            return -RATE * g
        if self.optimiser == "adam":
            moments[0] = q.momentum(DECAY * moments[0] + (1 - DECAY) * g)
            moments[1] = SQUARE_DECAY * moments[1] + (1 - SQUARE_DECAY) * g * g
            deviation = (moments[1] / (1 - SQUARE_DECAY**step)).sqrt()
            size = float(np.float32(RATE / (1 - DECAY**step)))  # optim.adam has it in float32.
            return -size * moments[0] / (deviation + 1e-8)
        moments[0] = q.momentum(DECAY * moments[0] - RATE * g)
        return moments[0] if self.optimiser == "momentum" else DECAY * moments[0] - RATE * g

    @property
    def _state(self):
        return self.pair.params + self.pair.buffers

    def names(self, steps):
        """What each of the results is."""
        of_step = ["the loss", *(f"the gradient of {p.symfx}" for p in self.pair.params)]
        of_steps = [f"{name} in step {step}" for step in range(steps) for name in of_step]
        return of_steps + [str(both.symfx) for both in self._state]


def gpt(dtype="float64", blocks=2, length=48, width=64, words=50):
    pair = Pair(0, dtype)
    stack = [layers.Embedding(pair, words, length, width)]
    for name in (f"h{i}" for i in range(blocks)):
        stack += [Attention(pair, f"{name}.attn", Norm(pair, f"{name}.ln1", width), length, width)]
        up = Linear(pair, f"{name}.up", width, 4 * width)
        down = Linear(pair, f"{name}.down", 4 * width, width)
        stack += [FeedForward(Norm(pair, f"{name}.ln2", width), up, "gelu", down)]
    stack += [Norm(pair, "ln", width), Reading(Linear(pair, "head", width, words, has_bias=False))]
    x, y = pair.rng.integers(words, size=(2, 2, length))
    return PairedNetwork(pair, stack, x, y, "adam")


def resnet20(dtype="float64", batch=4, side=32):
    pair = Pair(0, dtype)
    stack = [layers.NormedConvolution(pair, "stem", 3, 16, is_raw=True), _relu()]
    channels = 16
    for number, filters in enumerate([16] * 3 + [32] * 3 + [64] * 3):
        stack += [layers.Residual(pair, f"b{number}", channels, filters, filters // channels)]
        channels = filters
    stack += [layers.mean_over(2, 3), Reading(Linear(pair, "head", 64, 10))]
    x = pair.rng.normal(size=(batch, 3, side, side)).astype(dtype)
    return PairedNetwork(pair, stack, x, pair.rng.integers(10, size=batch), "momentum")


def _relu():
    return layers.Formula(layers.NONLINEARITIES["relu"])


def random_network(seed):
    """A stem on tokens, vectors or images, up to three blocks on a sequence, and a head."""
    pair = Pair(seed)
    rng, batch, length, classes = pair.rng, 5, 9, 7
    width = pair.choose(6, 8, 40)
    stem = pair.choose("tokens", "vectors", "images")
    if stem == "tokens":
        x = rng.integers(classes, size=(batch, length))
        stack = [layers.Embedding(pair, classes, length, width)]
    elif stem == "vectors":
        x = rng.normal(size=(batch, length, 4))
        stack = [Reading(_linear(pair, "stem", 4, width, is_raw=True)), _relu()]
    else:
        x = rng.normal(size=(batch, 2, 6, 6))
        stack = _image_stem(pair, length, width)
    stack += [_block(pair, f"h{i}", length, width) for i in range(rng.integers(1, 4))]

    is_pooled = pair.choose(False, True)
    if pair.choose(False, True):
        stack += [Norm(pair, "ln", width, pair.choose(*Norm.KINDS))]
    stack += [layers.mean_over(1)] if is_pooled else []
    if stem == "tokens" and pair.choose(False, True):
        stack += [layers.TiedHead(stack[0])]
    else:
        stack += [Reading(_linear(pair, "head", width, classes))]
    y = rng.integers(classes, size=batch if is_pooled else (batch, length))
    return PairedNetwork(pair, stack, x, y, pair.choose(*OPTIMISERS), pair.choose(False, True))


def _linear(pair, name, rows, columns, is_raw=False):
    kind, has_bias = pair.choose("plain", *Matrix.KINDS), pair.choose(False, True)
    return Linear(pair, name, rows, columns, kind, has_bias, is_raw)


def _image_stem(pair, length, width):
    stack = [layers.NormedConvolution(pair, "stem", 2, width, is_raw=True), _relu()]
    stack += [layers.Residual(pair, "block", width, width)] if pair.choose(False, True) else []
    halve = pair.choose(
        layers.average_pooling,
        lambda: layers.PooledConvolution(pair, "pooled", width),
        lambda: layers.Residual(pair, "strided", width, width, stride=2),
    )
    return [*stack, halve(), layers.pixels_as_tokens(length, width)]


def _block(pair, name, length, width):
    def norm():
        return Norm(pair, f"{name}.ln", width, pair.choose(*Norm.KINDS))

    def linear(part, rows=width, columns=width):
        return _linear(pair, f"{name}.{part}", rows, columns)

    kind = pair.choose("attention", "feed forward", "feed forward", "two branches")
    if kind == "attention":
        ways = pair.choose(*Attention.MASKS), pair.choose(*Attention.SOFTMAXES)
        return Attention(pair, f"{name}.attn", norm(), length, width, *ways)
    if kind == "two branches":
        return layers.TwoBranches(linear("first"), linear("second"))
    return FeedForward(
        norm() if pair.choose(False, True) else None,
        linear("up", columns=12),
        pair.choose(*layers.NONLINEARITIES),
        linear("down", rows=12),
        linear("gate", columns=12) if pair.choose(False, True) else None,
    )
