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

STEPS, BATCH = 400, 1000
rng, ((images, labels), test) = sx.RandomStreams(0), sample()
data, targets = sx.shared(images[:, None], "data"), sx.shared(labels, "targets")
x, y, step, chosen = T.tensor4("x"), T.ivector("y"), T.iscalar("step"), T.lvector("chosen")
shapes = dict(conv=(6, 1, 6, 6), local=(6, 3, 3, 6, 4, 4), dense=(784, 60), deep=(54, 60))
conv, local, dense, deep, out, skip = params = weights(
    shapes | dict(out=(60, 10), skip=(54, 10)), 0.05
)

maps = T.nnet.relu(T.nnet.conv2d(x, conv, subsample=3))
parts = T.tanh(T.nnet.conv2d(maps, local, subsample=2, unshared=True)).flatten(2)
hidden = T.nnet.lwta(0.5 * (x.flatten(2) @ dense) + parts @ deep, 2)
hidden = nn.dropout(hidden, 0.5, rng, active=step < STEPS - 40)
logits = hidden @ out + 0.5 * (disconnected_grad(parts) @ skip)
loss = nn.softmax_cross_entropy(logits, y).mean()

precision = precision_named(*sys.argv[1:])
updates, batch = (
    optim.sarprop(loss, params, rng, 1e-3, min_step=1e-3),
    {x: data[chosen], y: targets[chosen]},
)
train = sx.function([chosen, step], loss, updates, batch, precision)
measures = [nn.class_errors(logits, y).mean(), *nn.sparsity(hidden)]
evaluate = sx.function([x, y], measures, givens={step: STEPS}, precision=precision)
for number, rows in enumerate(np.random.default_rng(0).integers(len(labels), size=(STEPS, BATCH))):
    train(rows, number)
error, mean, zeros = evaluate(test[0][:, None], test[1])
print(f"hidden units: mean {mean:.2f}, {zeros:.0%} zero; test error {error:.1%}")
