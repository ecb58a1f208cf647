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


def read(path, header_bytes):
    """The bytes that follow the header of a compressed file."""
    with gzip.open(path) as file:
        return np.frombuffer(file.read(), "uint8", offset=header_bytes)


def load(folder, part):
    """The images and labels of one part of MNIST, "train" or "t10k"."""
    images = read(folder / f"{part}-images-idx3-ubyte.gz", header_bytes=16)
    labels = read(folder / f"{part}-labels-idx1-ubyte.gz", header_bytes=8)
    return lasagne.utils.floatX(images.reshape(-1, 1, 28, 28) / 256), labels.astype("int32")


def batches(images, labels, size=50):
    """Yield full batches, in a random order."""
    order = np.random.permutation(len(labels))
    for start in range(0, len(labels) - size + 1, size):
        rows = order[start : start + size]
        yield images[rows], labels[rows]


folder = Path(sys.argv[1])
epochs = int(sys.argv[2]) if len(sys.argv) > 2 else 2

np.random.seed(0)
x = T.tensor4("x")
y = T.ivector("y")
net = layers.InputLayer((None, 1, 28, 28), x)
for filters in (16, 32):
    net = layers.Conv2DLayer(net, filters, 5)
    net = layers.MaxPool2DLayer(net, 2)
net = layers.dropout(net, 0.5)
net = layers.DenseLayer(net, 128)
net = layers.DenseLayer(net, 10, nonlinearity=lasagne.nonlinearities.softmax)

loss = lasagne.objectives.categorical_crossentropy(layers.get_output(net), y).mean()
params = layers.get_all_params(net, trainable=True)
updates = lasagne.updates.nesterov_momentum(loss, params, learning_rate=0.02)
train = theano.function([x, y], loss, updates=updates)
guesses = T.argmax(layers.get_output(net, deterministic=True), axis=1)
error = theano.function([x, y], T.mean(T.neq(guesses, y), dtype=theano.config.floatX))

training = load(folder, "train")
test = load(folder, "t10k")
for epoch in range(epochs):
    mean_loss = np.mean([train(*batch) for batch in batches(*training)])
    mean_error = np.mean([error(*batch) for batch in batches(*test)])
    print(f"epoch {epoch + 1}: loss {mean_loss:.3f}, test error {mean_error:.2%}")
