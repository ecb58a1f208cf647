"""With 8-bit weights, rounding to nearest loses small updates. Stochastic rounding keeps them."""

import numpy as np

import symfx as sx
import symfx.tensor as T
from symfx import optim
from symfx.data import SAMPLE, load

STEPS = 2000
BATCH = 100

data = load("mnist", SAMPLE)
images = data.inputs.reshape(-1, 784) / np.float32(255)


def error_of(precision):
    """Train a linear classifier in this precision, and return its test error."""
    x = T.matrix("x")
    y = T.ivector("y")
    W = sx.shared(np.zeros((784, 10), "float32"), "W")
    logits = T.dot(x, W)
    loss = T.nnet.categorical_crossentropy(T.nnet.softmax(logits), y).mean()
    updates = optim.sgd(loss, [W], learning_rate=0.03)
    train = sx.function([x, y], updates=updates, precision=precision)

    rng = np.random.default_rng(0)
    for rows in rng.choice(data.train, (STEPS, BATCH)):
        train(images[rows], data.labels[rows])

    predict = sx.function([x], T.argmax(logits, axis=1), precision=precision)
    return np.mean(predict(images[data.test]) != data.labels[data.test])


print(f"float32: test error {error_of(None):.1%}")
for rounding in ("even", "stochastic"):
    precision = sx.Precision(None, storage=sx.Fixed(8, 7, rounding=rounding))
    print(f"{rounding}: test error {error_of(precision):.1%}")
