"""The small models from which the stored samples were made."""

import numpy as np

import symfx as sx
import symfx.tensor as T
from symfx import nn, optim
from symfx.tensor.nnet import bn

from tools.support import small_model

X, Y = np.linspace(-1, 1, 24, dtype="float32").reshape(6, 4), np.int32([0, 1, 2, 0, 1, 2])


def network(device="numpy", units=3, bits=8):
    """A training function, an inference function, and the parameters."""
    model = nn.Sequential((4,), [nn.Maxout(units, 2), nn.Softmax(3, dropout=0.5)], seed=0)
    x, y = T.matrix("x"), T.ivector("y")
    loss = T.nnet.categorical_crossentropy(model(x, training=True), y).mean()
    number = sx.DynamicFixed(bits, initial_range=2, interval=3)
    options = dict(precision=sx.Precision(number, inputs=number), device=device)
    train = sx.function([x, y], loss, optim.momentum(loss, model.params, 0.5), **options)
    return train, sx.function([x], model(x), **options), model.params


def values(params):
    return [p.get_value().tolist() for p in params]


def trained(steps, device="numpy"):
    train, predict, params = network(device)
    for _ in range(steps):
        train(X, Y)
    return train, predict, params


NEEDS = {"W1.weight": 3, "W2.weight": 7, "W1.input": 4, "W1.preactivation.grad": 5, "W1.storage": 9}


class Model:
    """Its error is 0.1, and more for each site that has fewer bits than it needs."""

    def __init__(self, interrupt=None):
        self.calls, self.interrupt = 0, interrupt

    def __call__(self, precision):
        self.calls += 1
        if self.calls == self.interrupt:
            raise KeyboardInterrupt
        train, _, data = small_model(precision, "numpy")
        train(*data)
        missing = sum(precision.sites[s].bits < n for s, n in NEEDS.items()) if precision else 0
        return np.nan if missing > 2 else 0.1 + missing / 10


def normalising_network():
    """A training function, an inference function and the state of a model with a batch norm.

    Release 0.1.0 gave its running mean a site, and its gain and its masked weight none.
    """
    rng, x, y = np.random.default_rng(0), T.matrix("x"), T.ivector("y")
    starts = {"V": rng.normal(size=(4, 5)), "W": rng.normal(size=(5, 3))}
    starts |= {"gain": np.full(5, 40), "shift": np.zeros(5), "mask": np.tri(5, 3)}
    starts |= {"mean": np.zeros(5), "variance": np.ones(5)}
    state = [sx.shared(np.float32(value), name) for name, value in starts.items()]
    V, W, gain, shift, mask, mean, variance = state
    z = x @ V
    h, _, _, *new = bn.batch_normalization_train(z, gain, shift, (0,), 1e-4, 0.5, mean, variance)
    inferred = bn.batch_normalization_test(z, gain, shift, mean, variance)
    scores, inferred = (T.tanh(h / 40) @ (W * mask) for h in (h, inferred))
    loss = T.nnet.categorical_crossentropy(T.nnet.softmax(scores), y).mean()
    updates = optim.momentum(loss, state[:4], 0.1) | {mean: new[0], variance: new[1]}
    options = dict(precision=sx.Precision(sx.DynamicFixed(12, initial_range=3)), device="numpy")
    train = sx.function([x, y], loss, updates, **options)
    return train, sx.function([x], inferred, **options), state
