"""Shapes, hyperparameters and synthetic data shared by every peer.

Layouts: activations are (batch, features) or NHWC; weights are (in, out) or
HWIO. Maxout outputs are piece-major: column = piece * units + unit.
"""

import os
from dataclasses import dataclass

import numpy as np

DEVICE = os.environ.get("PEERS_DEVICE", "cpu")  # or "cuda"
PRODUCTS = os.environ.get("PEERS_PRODUCTS", "float32")  # operands of products; or "tf32", "bf16"
QUANTIZE_INPUTS = os.environ.get("PEERS_INPUTS") == "fixed"  # changes no result: see `batches`

PROP_BITS = 9  # magnitude bits of propagations, gradients and momenta
PARAM_BITS = 11  # magnitude bits of stored parameters

# trunc(x + copysign(HALF, x)) rounds half away from zero for every float32.
HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))

# The ten quantized tensors of a layer and their radix positions (a tensor
# spans +-2**range). Training moves these, so peers take them at run time.
RANGES = dict(z=2, y=2, w=-2, b=-2, dy=-4, dz=-4, dw=-2, db=-1, vw=-6, vb=-5)
SLOT = {name: i for i, name in enumerate(RANGES)}


@dataclass(frozen=True)
class Layer:
    kind: str  # "maxout", "softmax" or "conv"
    in_shape: tuple  # of one example
    units: int
    pieces: int
    keep: float  # dropout keep probability of the layer's input
    max_norm: float = 1.9365
    kernel: int = 0
    pad: int = 0
    pool: int = 0  # stride 2; the last window may overhang the edge

    @property
    def w_shape(self):
        window = (self.kernel, self.kernel) if self.kind == "conv" else ()
        return (*window, self.in_shape[-1], self.units * self.pieces)


@dataclass(frozen=True)
class Workload:
    batch: int
    lr: float
    momentum: float
    layers: tuple


WORKLOADS = {
    "pi_mnist": Workload(
        100,
        0.05,
        0.5,
        (
            Layer("maxout", (784,), 240, 5, 0.8),
            Layer("maxout", (240,), 240, 5, 0.5),
            Layer("softmax", (240,), 10, 1, 0.5),
        ),
    ),
    "wide_mlp": Workload(
        512,
        0.01,
        0.5,
        (
            *(Layer("maxout", (2048,), 2048, 1, keep) for keep in (0.8, 0.5, 0.5, 0.5)),
            Layer("softmax", (2048,), 10, 1, 0.5),
        ),
    ),
    "mnist_conv": Workload(
        128,
        0.02,
        0.5,
        (
            Layer("conv", (28, 28, 1), 48, 2, 0.8, 0.9, kernel=8, pad=0, pool=4),
            Layer("conv", (10, 10, 48), 48, 2, 0.5, kernel=8, pad=3, pool=4),
            Layer("conv", (4, 4, 48), 24, 4, 0.5, kernel=5, pad=3, pool=2),
            Layer("softmax", (216,), 10, 1, 0.5),
        ),
    ),
    "cifar10": Workload(
        128,
        0.02,
        0.5,
        (
            Layer("conv", (32, 32, 3), 64, 2, 0.8, 0.9, kernel=5, pad=2, pool=3),
            Layer("conv", (16, 16, 64), 128, 2, 0.5, kernel=5, pad=2, pool=3),
            Layer("conv", (8, 8, 128), 128, 2, 0.5, kernel=5, pad=2, pool=3),
            Layer("maxout", (2048,), 400, 5, 0.5),
            Layer("softmax", (400,), 10, 1, 0.5),
        ),
    ),
}


def scales(workload):
    """2**(PROP_BITS - range) for each layer and tensor: shape (layers, 10)."""
    row = [2.0 ** (PROP_BITS - r) for r in RANGES.values()]
    return np.array([row] * len(workload.layers), np.float32)


def initial_state(workload, seed=0):
    """Per layer: weights, biases and momenta, all on the parameter grid."""
    rng = np.random.default_rng(seed)
    grid = 2.0 ** (PARAM_BITS - RANGES["w"])
    state = []
    for layer in workload.layers:
        shape = layer.w_shape
        bound = np.sqrt(6 / (np.prod(shape[:-1]) + shape[-1]))
        w = (np.rint(rng.uniform(-bound, bound, shape) * grid) / grid).astype(np.float32)
        b = np.zeros(shape[-1], np.float32)
        state.append(dict(w=w, b=b, vw=np.zeros_like(w), vb=np.zeros_like(b)))
    return state


def batches(workload, count=8, seed=1, pixel_scale=256):
    """(x, one-hot targets, dropout masks) with MNIST's sparsity and value range.

    Pixels are k/256 rather than k/255: the cost is the same, and float32 dot
    products are then exact, so fixed-point results can be compared closely.
    """
    rng = np.random.default_rng(seed)
    n = workload.batch
    result = []
    for _ in range(count):
        shape = (n, *workload.layers[0].in_shape)
        pixels = rng.integers(0, 256, shape) * (rng.random(shape) < 0.2)
        x = (pixels / pixel_scale).astype(np.float32)
        t = np.eye(10, dtype=np.float32)[rng.integers(0, 10, n)]
        masks = [
            (rng.random((n, *layer.in_shape)) < layer.keep).astype(np.float32)
            for layer in workload.layers
        ]
        result.append((x, t, masks))
    return result
