"""A 2-D LSTM in four directions classifies MNIST digits: image_lstm.py [FORMAT]."""

import sys

import numpy as np
from digits import precision_named, sample, weights

import symfx as sx
import symfx.tensor as T
from symfx import nn, optim

UNITS, BATCH = 16, 50
rng, ((images, labels), test) = np.random.default_rng(0), sample()
x, y = T.tensor3("x"), T.ivector("y")
shapes = dict(W=(4, 16, 5 * UNITS), V_h=(4, UNITS, 5 * UNITS), V_v=(4, UNITS, 5 * UNITS))
*recurrent, W_out = params = weights(shapes | dict(b=(4, 5 * UNITS), W_out=(4 * UNITS, 10)), 0.2)

blocks = x.reshape((-1, 7, 4, 7, 4)).transpose(0, 2, 4, 1, 3).reshape((-1, 16, 7, 7))
features = nn.lstm_2d(blocks, *recurrent).sum((3, 4)).swapaxes(0, 1).flatten(2)
logits = features / 4 @ W_out
loss = nn.softmax_cross_entropy(logits, y).mean()

precision = precision_named(*sys.argv[1:])
train = sx.function([x, y], loss, optim.adam(loss, params, 0.01), precision=precision)
errors = sx.function([x, y], nn.class_errors(logits, y), precision=precision)
for chosen in rng.integers(len(labels), size=(800, BATCH)):
    train(images[chosen], labels[chosen])
batches = zip(*(np.split(part, len(part) // BATCH) for part in test), strict=True)
print(f"test error {np.mean([errors(*batch) for batch in batches]):.1%}")
