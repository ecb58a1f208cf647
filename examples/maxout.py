"""The paper's maxout network in 10-bit dynamic fixed point, on the bundled sample of MNIST."""

import numpy as np

import symfx as sx
import symfx.tensor as T
from symfx.data import SAMPLE, load

UNITS = 240
PIECES = 5
BATCH = 100
CALIBRATION_STEPS = 90
EPOCHS = 8
LEARNING_RATE = 0.05
MOMENTUM = 0.5
MAX_NORM = 1.9365

rng = np.random.default_rng(0)
masks = sx.RandomStreams(0)
data = load("mnist", SAMPLE)
images = data.inputs.reshape(-1, 784) / np.float32(255)
targets = np.eye(10, dtype="float32")[data.labels]


def parameters(number, rows, columns, at_zero=False):
    """Make the weights and the bias of one layer."""
    bound = 0 if at_zero else np.sqrt(6 / (rows + columns))
    W = sx.shared(rng.uniform(-bound, bound, (rows, columns)).astype("float32"), f"W{number}")
    b = sx.shared(np.zeros(columns, "float32"), f"b{number}")
    return W, b


def with_dropout(h, W, b, drop):
    """The linear part of a layer in training."""
    return T.dot(T.nnet.dropout(h, drop, masks, rescale=False), W) + b


def scaled(h, W, b, scale):
    """The linear part of a layer in testing, where a scale takes the place of dropout."""
    return T.dot(h, W * scale) + b * scale


x = T.matrix("x")
t = T.matrix("t")

W1, b1 = parameters(1, 784, UNITS * PIECES)
h = T.nnet.maxout(with_dropout(x, W1, b1, drop=0.2), PIECES)
W2, b2 = parameters(2, UNITS, UNITS * PIECES)
h = T.nnet.maxout(with_dropout(h, W2, b2, drop=0.5), PIECES)
W3, b3 = parameters(3, UNITS, 10, at_zero=True)
logits = with_dropout(h, W3, b3, drop=0.5)
params = [W1, b1, W2, b2, W3, b3]

# The cross-entropy's gradient at the logits is y - t, so that passes straight through the softmax.
y = sx.straight_through(T.nnet.softmax(logits), logits)
grads = sx.grad(None, params, known_grads={y: (y - t) / 10})

# The test network has the same parameters, and no dropout.
h = T.nnet.maxout(scaled(x, W1, b1, scale=1.0), PIECES)
h = T.nnet.maxout(scaled(h, W2, b2, scale=0.5), PIECES)
inferred = T.nnet.softmax(scaled(h, W3, b3, scale=0.5))

updates = {}
for p, g in zip(params, grads, strict=True):
    velocity = sx.shared(np.zeros_like(p.get_value()))
    updates[velocity] = MOMENTUM * velocity - LEARNING_RATE * g
    updates[p] = p + updates[velocity]
    if p.ndim == 2:  # Each column of weights is held to a largest norm.
        norm = T.sqrt(T.sum(T.sqr(updates[p]), axis=0))
        updates[p] = updates[p] * T.minimum(norm, MAX_NORM) / (1e-7 + norm)

# This is all that low precision takes. Without `precision=`, the same graph trains in float32.
precision = sx.Precision(sx.DynamicFixed(10, interval=9), storage=sx.DynamicFixed(12, interval=9))
train = sx.function([x, t], updates=updates, precision=precision)
predict = sx.function([x], T.argmax(inferred, axis=1), precision=precision)

with precision.calibrating("paper"):
    for rows in rng.choice(data.train, (CALIBRATION_STEPS, BATCH)):
        train(images[rows], targets[rows])

for epoch in range(1, EPOCHS + 1):
    for rows in rng.permutation(data.train).reshape(-1, BATCH):
        train(images[rows], targets[rows])
    error = np.mean(predict(images[data.test]) != data.labels[data.test])
    print(f"epoch {epoch}: test error {error:.1%}")
