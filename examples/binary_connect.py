"""BinaryConnect (Courbariaux, Bengio and David, 2015), on the bundled sample of MNIST.

Both propagations use binary weights, and clipped float weights gather the updates.
"""

import numpy as np

import symfx as sx
import symfx.tensor as T
from symfx import optim
from symfx.data import SAMPLE, load

STEPS = 600
BATCH = 100

rng = np.random.default_rng(0)
data = load("mnist", SAMPLE)
images = data.inputs.reshape(-1, 784) / np.float32(255)
binary = sx.Binary(frac_bits=4)  # Weights of ±1/16 keep the sums near 1.

x = T.matrix("x")
y = T.ivector("y")
W1 = sx.shared(np.float32(rng.uniform(-0.01, 0.01, (784, 256))), "W1")
W2 = sx.shared(np.float32(rng.uniform(-0.01, 0.01, (256, 10))), "W2")
logits = T.nnet.relu(x @ W1) @ W2
loss = T.nnet.categorical_crossentropy(T.nnet.softmax(logits), y).mean()
updates = optim.adam(loss, [W1, W2], learning_rate=0.001)
for W in (W1, W2):
    updates[W] = T.clip(updates[W], -binary.largest, binary.largest)

precision = sx.Precision(None, weights=binary)
train = sx.function([x, y], updates=updates, precision=precision)
predict = sx.function([x], T.argmax(logits, axis=1), precision=precision)

for rows in rng.choice(data.train, (STEPS, BATCH)):
    train(images[rows], data.labels[rows])

rounded_weights = predict.trace(images[:1])["W1.weight"]
print("weights:", *np.unique(rounded_weights))
error = np.mean(predict(images[data.test]) != data.labels[data.test])
print(f"test error {error:.1%}")
