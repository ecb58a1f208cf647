"""A small transformer learns to reverse sequences with Adam, in float32, FP8 and MXFP4.

python examples/transformer.py [FORMAT ...]
"""

import sys

import numpy as np

import symfx as sx
import symfx.tensor as T
from symfx import optim

TOKENS = 16
LENGTH = 8
WIDTH = 32
HEADS = 2
STEPS = 300
BATCH = 32

PRECISIONS = {
    "float32": lambda: None,
    "fp8": lambda: sx.Precision(sx.number_format("fp8"), gradients=sx.number_format("fp8_e5m2")),
    "mxfp4": lambda: sx.Precision(
        sx.number_format("mxfp4"), gradients=sx.number_format("mxfp4", "stochastic")
    ),
}


def normalised(h):
    """Divide each vector by its root mean square."""
    return h / T.sqrt(T.mean(h * h, axis=-1, keepdims=True) + 1e-5)


def by_head(h):
    """Split `(BATCH, LENGTH, WIDTH)` into `(BATCH, HEADS, LENGTH, WIDTH / HEADS)`."""
    return h.reshape((BATCH, LENGTH, HEADS, -1)).transpose(0, 2, 1, 3)


def accuracy(precision):
    """Train a model in this precision, and return its share of right tokens in the last batches."""
    rng = np.random.default_rng(0)
    params = []

    def weights(name, rows, columns):
        W = sx.shared(np.float32(rng.normal(0, rows**-0.5, (rows, columns))), name)
        params.append(W)
        return W

    batch_of_tokens = T.TensorType("int64", (BATCH, LENGTH))
    x = batch_of_tokens("x")
    y = batch_of_tokens("y")
    h = weights("tokens", TOKENS, WIDTH)[x] + weights("places", LENGTH, WIDTH)

    # Self-attention
    inputs = normalised(h)
    queries = by_head(inputs @ weights("Wq", WIDTH, WIDTH))
    keys = by_head(inputs @ weights("Wk", WIDTH, WIDTH))
    values = by_head(inputs @ weights("Wv", WIDTH, WIDTH))
    attention = T.nnet.softmax(queries @ keys.swapaxes(2, 3) * (WIDTH / HEADS) ** -0.5)
    attended = (attention @ values).transpose(0, 2, 1, 3).reshape(h.shape)
    h += attended @ weights("Wo", WIDTH, WIDTH)

    # The feed-forward block
    hidden = T.nnet.relu(normalised(h) @ weights("W1", WIDTH, 2 * WIDTH))
    h += hidden @ weights("W2", 2 * WIDTH, WIDTH)

    logits = normalised(h) @ weights("out", WIDTH, TOKENS)
    p = T.nnet.softmax(logits.reshape((-1, TOKENS)))
    loss = T.nnet.categorical_crossentropy(p, y.flatten()).mean()
    right = T.mean(T.eq(T.argmax(p, axis=1), y.flatten()), dtype="float32")
    updates = optim.adam(loss, params, learning_rate=0.005)
    train = sx.function([x, y], right, updates, precision=precision)

    # Each batch is new to the model, so the accuracy in training is also that of a test.
    batches = rng.integers(TOKENS, size=(STEPS, BATCH, LENGTH))
    accuracies = [train(batch, batch[:, ::-1]) for batch in batches]
    return np.mean(accuracies[-20:])


for name in sys.argv[1:] or PRECISIONS:
    precision = PRECISIONS[name]()
    print(f"{name}: {accuracy(precision):.1%} of tokens right")
