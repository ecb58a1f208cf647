"""A network that is a DAG of layers, trained with SARPROP: dag.py [FORMAT].

A layer sums its incoming edges, each times a factor. No gradient goes back along a blocked one.
"""

import sys

import numpy as np
from digits import precision_named, sample, weights

import symfx as sx
import symfx.tensor as T
from symfx import nn, optim
from symfx.gradient import disconnected_grad

STEPS = 400
STEPS_WITH_DROPOUT = 360
BATCH = 1000

streams = sx.RandomStreams(0)
(images, labels), (test_images, test_labels) = sample()

# The training set stays on the device, and a call passes only the rows of its batch.
data = sx.shared(images[:, None], "data")
targets = sx.shared(labels, "targets")
chosen = T.lvector("chosen")
step = T.iscalar("step")
x = T.tensor4("x")
y = T.ivector("y")

shapes = {
    "conv": (6, 1, 6, 6),
    "local": (6, 3, 3, 6, 4, 4),
    "dense": (784, 60),
    "deep": (54, 60),
    "out": (60, 10),
    "skip": (54, 10),
}
params = weights(shapes, scale=0.05)
conv, local, dense, deep, out, skip = params

maps = T.nnet.relu(T.nnet.conv2d(x, conv, subsample=3))
parts = T.tanh(T.nnet.conv2d(maps, local, subsample=2, unshared=True)).flatten(2)
hidden = T.nnet.lwta(0.5 * (x.flatten(2) @ dense) + parts @ deep, size=2)
hidden = nn.dropout(hidden, 0.5, streams, active=step < STEPS_WITH_DROPOUT)
logits = hidden @ out + 0.5 * (disconnected_grad(parts) @ skip)
loss = nn.softmax_cross_entropy(logits, y).mean()

precision = precision_named(*sys.argv[1:])
updates = optim.sarprop(loss, params, streams, initial_step=1e-3, min_step=1e-3)
batch = {x: data[chosen], y: targets[chosen]}
train = sx.function([chosen, step], loss, updates, givens=batch, precision=precision)
measures = [nn.class_errors(logits, y).mean(), *nn.sparsity(hidden)]
evaluate = sx.function([x, y], measures, givens={step: STEPS}, precision=precision)

rng = np.random.default_rng(0)
for number, rows in enumerate(rng.integers(len(labels), size=(STEPS, BATCH))):
    train(rows, number)

error, mean, zeros = evaluate(test_images[:, None], test_labels)
print(f"hidden units: mean {mean:.2f}, {zeros:.0%} zero; test error {error:.1%}")
