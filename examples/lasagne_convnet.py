"""A Lasagne program that knows nothing of symfx. It needs Lasagne 0.1 or later.

python -m symfx.compat [--format dfxp] lasagne_convnet.py MNIST_FOLDER [EPOCHS]
"""

import gzip
import sys
from pathlib import Path

import lasagne
import numpy as np
import theano
import theano.tensor as T
from lasagne import layers


def load(part):
    def read(name, header):
        with gzip.open(Path(sys.argv[1]) / f"{part}-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), "uint8", offset=header)

    images = read("images-idx3", 16).reshape(-1, 1, 28, 28)
    return lasagne.utils.floatX(images / 256), read("labels-idx1", 8).astype("int32")


def batches(images, labels, size=50):
    order = np.random.permutation(len(labels))
    for start in range(0, len(labels) - size + 1, size):
        yield images[order[start : start + size]], labels[order[start : start + size]]


np.random.seed(0)
x, y = T.tensor4("x"), T.ivector("y")
net = layers.InputLayer((None, 1, 28, 28), x)
for filters in (16, 32):
    net = layers.MaxPool2DLayer(layers.Conv2DLayer(net, filters, 5), 2)
net = layers.DenseLayer(layers.dropout(net, 0.5), 128)
net = layers.DenseLayer(net, 10, nonlinearity=lasagne.nonlinearities.softmax)

loss = lasagne.objectives.categorical_crossentropy(layers.get_output(net), y).mean()
updates = lasagne.updates.nesterov_momentum(loss, layers.get_all_params(net, trainable=True), 0.02)
train = theano.function([x, y], loss, updates=updates)
guesses = T.argmax(layers.get_output(net, deterministic=True), axis=1)
error = theano.function([x, y], T.mean(T.neq(guesses, y), dtype=theano.config.floatX))

training, test = load("train"), load("t10k")
for epoch in range(int(sys.argv[2]) if sys.argv[2:] else 2):
    mean_loss = np.mean([train(*batch) for batch in batches(*training)])
    mean_error = np.mean([error(*batch) for batch in batches(*test)])
    print(f"epoch {epoch + 1}: loss {mean_loss:.3f}, test error {mean_error:.2%}")
