"""A 2-D LSTM in four directions classifies MNIST digits: image_lstm.py [FORMAT]."""

import sys

import numpy as np
from digits import precision_named, sample, weights

import symfx as sx
import symfx.tensor as T
from symfx import nn, optim

DIRECTIONS = 4
CHANNELS = 16
UNITS = 16
STEPS = 800
BATCH = 50

rng = np.random.default_rng(0)
(images, labels), (test_images, test_labels) = sample()

x = T.tensor3("x")
y = T.ivector("y")

shapes = {
    "W": (DIRECTIONS, CHANNELS, 5 * UNITS),
    "V_h": (DIRECTIONS, UNITS, 5 * UNITS),
    "V_v": (DIRECTIONS, UNITS, 5 * UNITS),
    "b": (DIRECTIONS, 5 * UNITS),
    "W_out": (DIRECTIONS * UNITS, 10),
}
params = weights(shapes, scale=0.2)
W, V_h, V_v, b, W_out = params

# Each block of 4 by 4 pixels becomes the channels of one cell, in an image of 7 by 7.
blocks = x.reshape((-1, 7, 4, 7, 4)).transpose(0, 2, 4, 1, 3).reshape((-1, CHANNELS, 7, 7))
outputs = nn.lstm_2d(blocks, W, V_h, V_v, b)  # The shape is (DIRECTIONS, BATCH, UNITS, 7, 7).
features = outputs.sum(axis=(3, 4)).swapaxes(0, 1).flatten(2)
logits = (features / 4) @ W_out
loss = nn.softmax_cross_entropy(logits, y).mean()

precision = precision_named(*sys.argv[1:])
updates = optim.adam(loss, params, learning_rate=0.01)
train = sx.function([x, y], loss, updates, precision=precision)
errors = sx.function([x, y], nn.class_errors(logits, y), precision=precision)

for rows in rng.integers(len(labels), size=(STEPS, BATCH)):
    train(images[rows], labels[rows])

test_batches = np.arange(len(test_labels)).reshape(-1, BATCH)
error = np.mean([errors(test_images[rows], test_labels[rows]) for rows in test_batches])
print(f"test error {error:.1%}")
