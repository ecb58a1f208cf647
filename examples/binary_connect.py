"""BinaryConnect (Courbariaux, Bengio and David, 2015): binary weights in both propagations, and
clipped float weights that gather the updates."""

import numpy as np

import symfx as sx
import symfx.tensor as T
from symfx import optim
from symfx.data import SAMPLE, load

data, rng = load("mnist", SAMPLE), np.random.default_rng(0)
images = data.inputs.reshape(-1, 784) / np.float32(255)
binary = sx.Binary(frac_bits=4)  # ±1/16, which keeps the sums near 1

x, y = T.matrix("x"), T.ivector("y")
shapes = {"W1": (784, 256), "W2": (256, 10)}
W1, W2 = (sx.shared(np.float32(rng.uniform(-0.01, 0.01, s)), name) for name, s in shapes.items())
z = T.nnet.relu(x @ W1) @ W2
loss = T.nnet.categorical_crossentropy(T.nnet.softmax(z), y).mean()
updates = optim.adam(loss, [W1, W2], 0.001)
for W in (W1, W2):
    updates[W] = T.clip(updates[W], -binary.largest, binary.largest)

precision = sx.Precision(None, weights=binary)
train = sx.function([x, y], updates=updates, precision=precision)
predict = sx.function([x], T.argmax(z, 1), precision=precision)
for rows in rng.choice(data.train, (600, 100)):
    train(images[rows], data.labels[rows])
print("weights:", *np.unique(predict.trace(images[:1])["W1.weight"]))
print(f"test error {np.mean(predict(images[data.test]) != data.labels[data.test]):.1%}")
