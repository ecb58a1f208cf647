"""The paper's maxout network in 10-bit dynamic fixed point, on the bundled sample of MNIST."""

import numpy as np

import symfx as sx
import symfx.tensor as T
from symfx.data import SAMPLE, load

data, rng, masks = load("mnist", SAMPLE), np.random.default_rng(0), sx.RandomStreams(0)
images = data.inputs.reshape(-1, 784) / np.float32(255)
targets = np.eye(10, dtype="float32")[data.labels]

x, t = T.matrix("x"), T.matrix("t")
y, inferred, params = x, x, []
for i, (shape, drop) in enumerate([((784, 1200), 0.2), ((240, 1200), 0.5), ((240, 10), 0.5)], 1):
    bound = np.sqrt(6 / sum(shape)) if i < 3 else 0
    W = sx.shared(rng.uniform(-bound, bound, shape).astype("float32"), f"W{i}")
    b = sx.shared(np.zeros(shape[1], "float32"), f"b{i}")
    params += [W, b]
    scale = 0.5 if i > 1 else 1.0
    z = T.dot(T.nnet.dropout(y, drop, masks, rescale=False), W) + b
    y = T.nnet.maxout(z, 5) if i < 3 else sx.straight_through(T.nnet.softmax(z), z)
    z = T.dot(inferred, W * scale) + b * scale
    inferred = T.nnet.maxout(z, 5) if i < 3 else T.nnet.softmax(z)

updates = {}
for p, g in zip(params, sx.grad(None, params, known_grads={y: (y - t) / 10}), strict=True):
    velocity = sx.shared(np.zeros_like(p.get_value()))
    updates[velocity] = 0.5 * velocity - 0.05 * g
    updates[p] = p + updates[velocity]
    if p.ndim == 2:  # max-norm
        norm = T.sqrt(T.sum(T.sqr(updates[p]), axis=0))
        updates[p] = updates[p] * T.minimum(norm, 1.9365) / (1e-7 + norm)

# All that low precision takes. Without these two keywords, the same graph trains in float32.
precision = sx.Precision(sx.DynamicFixed(10, interval=9), storage=sx.DynamicFixed(12, interval=9))
train = sx.function([x, t], updates=updates, precision=precision)
predict = sx.function([x], T.argmax(inferred, axis=1), precision=precision)

with precision.calibrating("paper"):
    for rows in rng.choice(data.train, (90, 100)):
        train(images[rows], targets[rows])
for epoch in range(1, 9):
    for rows in rng.permutation(data.train).reshape(-1, 100):
        train(images[rows], targets[rows])
    error = np.mean(predict(images[data.test]) != data.labels[data.test])
    print(f"epoch {epoch}: test error {error:.1%}")
