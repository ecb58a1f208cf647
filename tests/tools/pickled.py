"""Write the pickle that test_release.py opens: pickled.py PATH

It holds a model in the middle of training, and the losses of the steps that followed.
"""

import pickle
import sys

import numpy as np

import symfx as sx
import symfx.tensor as T
from symfx import nn, optim

FP8 = sx.float_format("float8_e4m3fn")
X = np.linspace(-1, 1, 24, dtype="float32").reshape(6, 4)
Y = np.int32([0, 1, 2, 0, 1, 2])


def model():
    """It has moving ranges, delayed scales, stochastic rounding, dropout and a loop."""
    network = nn.Sequential((4,), [nn.Maxout(3, 2), nn.Softmax(3, dropout=0.5)], seed=0)
    x, y = T.matrix("x"), T.ivector("y")
    rows, _ = sx.scan(lambda row, last: row + last / 2, T.cumsum(x, 1)[:, ::-1], T.zeros(4))
    rows = sx.quantize(rows, sx.Scaled(FP8, history=2))
    loss = T.nnet.categorical_crossentropy(network(rows, training=True), y).mean()
    number = sx.DynamicFixed(8, initial_range=2, interval=None, rounding="stochastic")
    precision = sx.Precision(number, inputs=sx.Scaled(FP8, history=3), seed=5)
    updates = optim.momentum(loss, network.params, 0.5)
    return network, sx.function([x, y], loss, updates, precision=precision, device="numpy")


def steps(train, count):
    losses = []
    for _ in range(count):
        losses.append(float(train(X, Y)))
        train.precision.update_ranges(1)
    return losses


if __name__ == "__main__":
    network, train = model()
    steps(train, 3)
    state = pickle.dumps((network, train), protocol=4)
    with open(sys.argv[1], "wb") as file:
        pickle.dump({"state": state, "losses": steps(train, 4)}, file, protocol=4)
