"""A small transformer learns to reverse sequences with Adam, in float32, FP8 and MXFP4.

python examples/transformer.py [FORMAT ...]
"""

import sys

import numpy as np

import symfx as sx
import symfx.tensor as T
from symfx import optim

TOKENS, LENGTH, WIDTH, HEADS, BATCH, STEPS = 16, 8, 32, 2, 32, 300
PRECISIONS = {
    "float32": lambda: None,
    "fp8": lambda: sx.Precision(sx.number_format("fp8"), gradients=sx.number_format("fp8_e5m2")),
    "mxfp4": lambda: sx.Precision(
        sx.number_format("mxfp4"), gradients=sx.number_format("mxfp4", "stochastic")
    ),
}


def accuracy(precision):
    rng, params = np.random.default_rng(0), []

    def weights(name, rows, columns):
        params.append(sx.shared(np.float32(rng.normal(0, rows**-0.5, (rows, columns))), name))
        return params[-1]

    def normalised(h):
        return h / T.sqrt(T.mean(h * h, -1, keepdims=True) + 1e-5)

    def by_head(h):
        return h.reshape((BATCH, LENGTH, HEADS, -1)).transpose(0, 2, 1, 3)

    x, y = (T.TensorType("int64", (BATCH, LENGTH))(name) for name in "xy")
    h = weights("tokens", TOKENS, WIDTH)[x] + weights("places", LENGTH, WIDTH)
    n = normalised(h)
    q, k, v = (by_head(n @ weights(name, WIDTH, WIDTH)) for name in ("Wq", "Wk", "Wv"))
    attention = T.nnet.softmax(q @ k.swapaxes(2, 3) * (WIDTH / HEADS) ** -0.5)
    h += (attention @ v).transpose(0, 2, 1, 3).reshape(h.shape) @ weights("Wo", WIDTH, WIDTH)
    hidden = T.nnet.relu(normalised(h) @ weights("W1", WIDTH, 2 * WIDTH))
    h += hidden @ weights("W2", 2 * WIDTH, WIDTH)
    p = T.nnet.softmax((normalised(h) @ weights("out", WIDTH, TOKENS)).reshape((-1, TOKENS)))
    loss = T.nnet.categorical_crossentropy(p, y.flatten()).mean()

    right = T.mean(T.eq(T.argmax(p, 1), y.flatten()), dtype="float32")
    train = sx.function([x, y], right, optim.adam(loss, params, 0.005), precision=precision)
    batches = rng.integers(TOKENS, size=(STEPS, BATCH, LENGTH))  # each is new to the model
    return np.mean([train(batch, batch[:, ::-1]) for batch in batches][-20:])


for name in sys.argv[1:] or PRECISIONS:
    print(f"{name}: {accuracy(PRECISIONS[name]()):.1%} of tokens right")
