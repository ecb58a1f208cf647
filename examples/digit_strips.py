"""A bidirectional LSTM with CTC reads strips of three MNIST digits: digit_strips.py [FORMAT]."""

import sys

import numpy as np
from digits import precision_named, sample, weights

import symfx as sx
import symfx.tensor as T
from symfx import nn, optim

UNITS, BATCH, DIGITS, FRAMES = 64, 32, 3, 21
rng, (training, test) = np.random.default_rng(0), sample()


def strips(images, labels):
    """Frames of four columns, `(time, batch, 112)`, and classes from 1, since 0 is the blank."""
    chosen = rng.integers(len(labels), size=(BATCH, DIGITS))
    columns = images[chosen].swapaxes(2, 3).reshape(BATCH, FRAMES, -1)
    return columns.swapaxes(0, 1), labels[chosen] + 1


x, labels, lengths = T.tensor3("x"), T.imatrix("labels"), np.full(BATCH, FRAMES)
shapes = dict(W_f=(112, 4 * UNITS), W_b=(112, 4 * UNITS), V_f=(UNITS, 4 * UNITS))
shapes |= dict(V_b=(UNITS, 4 * UNITS), W_out=(2 * UNITS, 11), b_out=(11,))
W_f, W_b, V_f, V_b, W_out, b_out = params = weights(shapes)
activations = nn.blstm(x @ W_f, x @ W_b, V_f, V_b)[0] @ W_out + b_out
loss = T.nnet.ctc.ctc(activations, labels, lengths).mean()

precision = precision_named(*sys.argv[1:])
train = sx.function([x, labels], loss, optim.adam(loss, params, 0.01), precision=precision)
read = sx.function([x], T.nnet.ctc.best_path(activations, lengths), precision=precision)
for _ in range(1500):
    train(*strips(*training))
batches = [strips(*test) for _ in range(20)]
wrong = np.mean([read(frames)[:, :DIGITS] != digits for frames, digits in batches])
print(f"{wrong:.1%} of the test digits are misread")
