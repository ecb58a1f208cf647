"""A bidirectional LSTM with CTC reads strips of three MNIST digits: digit_strips.py [FORMAT]."""

import sys

import numpy as np
from digits import precision_named, sample, weights

import symfx as sx
import symfx.tensor as T
from symfx import nn, optim

DIGITS = 3
FRAMES = 21
FEATURES = 4 * 28  # A frame is four columns of pixels.
CLASSES = 11  # Class 0 is the blank, and digit d is class d + 1.
UNITS = 64
STEPS = 1500
BATCH = 32

rng = np.random.default_rng(0)
training, test = sample()


def strips(images, labels):
    """Draw a batch of strips: their frames `(FRAMES, BATCH, FEATURES)`, and their classes."""
    chosen = rng.integers(len(labels), size=(BATCH, DIGITS))
    frames = images[chosen].swapaxes(2, 3).reshape(BATCH, FRAMES, FEATURES)
    return frames.swapaxes(0, 1), labels[chosen] + 1


x = T.tensor3("x")
labels = T.imatrix("labels")
lengths = np.full(BATCH, FRAMES)

shapes = {
    "W_f": (FEATURES, 4 * UNITS),
    "W_b": (FEATURES, 4 * UNITS),
    "V_f": (UNITS, 4 * UNITS),
    "V_b": (UNITS, 4 * UNITS),
    "W_out": (2 * UNITS, CLASSES),
    "b_out": (CLASSES,),
}
params = weights(shapes)
W_f, W_b, V_f, V_b, W_out, b_out = params

hidden, _ = nn.blstm(x @ W_f, x @ W_b, V_f, V_b)
activations = hidden @ W_out + b_out
loss = T.nnet.ctc.ctc(activations, labels, lengths).mean()

precision = precision_named(*sys.argv[1:])
updates = optim.adam(loss, params, learning_rate=0.01)
train = sx.function([x, labels], loss, updates, precision=precision)
read = sx.function([x], T.nnet.ctc.best_path(activations, lengths), precision=precision)

for _ in range(STEPS):
    train(*strips(*training))

batches = [strips(*test) for _ in range(20)]
wrong = np.mean([read(frames)[:, :DIGITS] != digits for frames, digits in batches])
print(f"{wrong:.1%} of the test digits are misread")
