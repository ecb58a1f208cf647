"""What several examples share: the sample of MNIST, first weights, and a precision by name."""

import numpy as np

import symfx as sx
from symfx.data import SAMPLE, load


def sample():
    """The pair `(images, labels)` for training, and that for testing."""
    data = load("mnist", SAMPLE)
    images = data.inputs.reshape(-1, 28, 28) / np.float32(255)
    return [(images[rows], data.labels[rows]) for rows in (data.train, data.test)]


def weights(shapes, scale=0.1):
    """Make a shared variable of normal draws for each name and shape in `shapes`."""
    rng = np.random.default_rng(0)
    return [
        sx.shared(np.float32(rng.normal(0, scale, shape)), name) for name, shape in shapes.items()
    ]


def precision_named(name="float32"):
    """The precision that rounds the operands of every product to a format such as "fp8"."""
    if name == "float32":
        return None
    number = sx.number_format(name)
    return sx.Precision(number, inputs=number, placement="operands")
