"""How often a ResNet-20 that was trained in 8 bits predicts the same class in 8 bits as in float.

python benchmarks/agreement.py cifar-10-binary.tar.gz [--seeds 0 1] [--report]
"""

import argparse
import itertools
import tarfile

import numpy as np

import symfx as sx
import symfx.tensor as T
from symfx import optim
from symfx.tensor.nnet import bn

BATCH = 32
STEPS = 150
CALIBRATION_STEPS = 20

RULES = {  # The learning rule, and its rate in each step
    "momentum, 0.05 falling to 0": (optim.momentum, np.linspace(0.05, 0, STEPS, endpoint=False)),
    "momentum, 0.1": (optim.momentum, np.full(STEPS, 0.1)),
    "Adam, 0.002": (optim.adam, np.full(STEPS, 0.002)),
}


class ResNet20:
    def __init__(self, rng):
        self.rng = rng
        self.params = []
        self.running = {}
        """The updates of the batch norms' statistics."""
        self.stem = self.unit("stem", 3, 16, 3, 1)
        self.blocks = []
        channels = 16
        for i, filters in enumerate([16] * 3 + [32] * 3 + [64] * 3):
            stride = filters // channels
            first = self.unit(f"a{i}", channels, filters, 3, stride)
            second = self.unit(f"b{i}", filters, filters, 3, 1)
            shortcut = self.unit(f"skip{i}", channels, filters, 1, stride) if stride > 1 else None
            self.blocks.append((first, second, shortcut))
            channels = filters
        self.head = self.param("head", rng.normal(0, 0.1, (channels, 10)))

    def param(self, name, value):
        self.params.append(sx.shared(np.float32(value), name))
        return self.params[-1]

    def unit(self, name, channels, filters, size, stride):
        """A convolution with a batch norm."""
        deviation = (2 / (channels * size * size)) ** 0.5
        K = self.param(name, self.rng.normal(0, deviation, (filters, channels, size, size)))
        gain = self.param(f"{name}_gain", np.ones(filters))
        shift = self.param(f"{name}_shift", np.zeros(filters))
        mean = sx.shared(np.zeros(filters, "float32"), f"{name}_mean")
        variance = sx.shared(np.ones(filters, "float32"), f"{name}_variance")

        def apply(x, training):
            z = T.nnet.conv2d(x, K, border_mode=size // 2, subsample=(stride, stride))
            if not training:
                return bn.batch_normalization_test(z, gain, shift, mean, variance, "spatial", 1e-5)
            y, _, _, self.running[mean], self.running[variance] = bn.batch_normalization_train(
                z, gain, shift, "spatial", 1e-5, 0.1, mean, variance
            )
            return y

        return apply

    def __call__(self, x, training):
        h = T.nnet.relu(self.stem(x, training))
        for first, second, shortcut in self.blocks:
            y = second(T.nnet.relu(first(h, training)), training)
            h = T.nnet.relu(y + (shortcut(h, training) if shortcut else h))
        return h.mean((2, 3)) @ self.head


def read(archive, part):
    """The images, standardised, and the labels of the batches whose names contain `part`."""
    with tarfile.open(archive) as tar:
        content = b"".join(tar.extractfile(member).read() for member in tar if part in member.name)
    records = np.frombuffer(content, "uint8").reshape(-1, 1 + 3 * 32 * 32)
    return np.float32(records[:, 1:].reshape(-1, 3, 32, 32) / 64 - 2), np.int32(records[:, 0])


def run(images, labels, test_images, seed, rule, precision):
    """Train, and return the test images' scores: in the precision, and in float."""
    rng = np.random.default_rng(seed)
    model, x, y, rate = ResNet20(rng), T.tensor4("x"), T.ivector("y"), T.scalar("rate")
    learn, rates = RULES[rule]
    loss = T.nnet.categorical_crossentropy(T.nnet.softmax(model(x, training=True)), y).mean()
    updates = learn(loss, model.params, rate) | model.running
    train = sx.function([x, y, rate], loss, updates, precision=precision)
    scores = model(x, training=False)
    predictors = sx.function([x], scores, precision=precision), sx.function([x], scores)

    batches = rng.choice(len(images), (STEPS, BATCH))
    with precision.calibrating():
        for rows in batches[:CALIBRATION_STEPS]:
            train(images[rows], labels[rows], rates[0])
    for rows, own_rate in zip(batches, rates, strict=True):
        train(images[rows], labels[rows], own_rate)

    parts = np.array_split(test_images, len(test_images) // 100)
    return [np.concatenate([predict(part) for part in parts]) for predict in predictors]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--report", action="store_true", help="print the precision's report too")
    args = parser.parse_args()
    training = read(args.archive, "data_batch")
    test_images, labels = read(args.archive, "test_batch")

    print("| Rule | Seed | Agreement | With only the scores rounded | Right in 8 bits | In float |")
    print("|---|---|---|---|---|---|")
    for rule, seed in itertools.product(RULES, args.seeds):
        precision = sx.Precision(sx.DynamicFixed(8), storage=None)
        narrow, wide = run(*training, test_images, seed, rule, precision)
        codes, _ = precision.sites["head.preactivation"].encode(wide)
        narrow, wide, rounded = (scores.argmax(1) for scores in (narrow, wide, codes))
        pairs = (narrow, wide), (rounded, wide), (narrow, labels), (wide, labels)
        cells = " | ".join(f"{np.mean(a == b):.1%}" for a, b in pairs)
        print(f"| {rule} | {seed} | {cells} |", flush=True)
        if args.report:
            print(precision.report())


if __name__ == "__main__":
    main()
