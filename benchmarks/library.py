"""Layers against PyTorch's own, forward and backward, and the sparse-target update: library.py [DEVICE]."""

import statistics
import sys

import numpy as np
import torch
import torch.nn.functional as F
from formats import medians

import symfx as sx
import symfx.tensor as T
from symfx import nn

RNG = np.random.default_rng(0)
STEPS, BATCH, INPUTS, UNITS = 100, 32, 128, 256
LABELS, LENGTHS = RNG.integers(1, 30, (32, 40)), np.full(32, 200)


def draws(*shapes):
    return [RNG.normal(0, 0.1, shape).astype("float32") for shape in shapes]


def lstm(x, W, V, b):
    return nn.lstm(x @ W + b, V)[0]


def gru(x, *weights):
    return nn.gru(
        *(x @ W + b for W, b in zip(weights[:3], weights[3:6], strict=True)), *weights[6:]
    )[0]


def torch_recurrent(kind):
    def make(arrays, device):
        layer, x = kind(INPUTS, UNITS).to(device), arrays[0]
        return lambda: layer(x)[0], [x, *layer.parameters()]

    return make


def torch_function(function):
    return lambda arrays, device: (lambda: function(*arrays), arrays)


def torch_ctc(x):
    labels, lengths = torch.tensor(LABELS, device=x.device), torch.tensor(LENGTHS)
    return F.ctc_loss(x.log_softmax(2), labels, lengths, lengths // 5, reduction="none")


SEQUENCES = STEPS, BATCH, INPUTS
CASES = {  # the shapes of the inputs, symfx's layer and PyTorch's
    "LSTM, 256 units, 100 steps of 32": (
        [SEQUENCES, (INPUTS, 4 * UNITS), (UNITS, 4 * UNITS), (4 * UNITS,)],
        lstm,
        torch_recurrent(torch.nn.LSTM),
    ),
    "GRU, the same": (
        [SEQUENCES, *[(INPUTS, UNITS)] * 3, *[(UNITS,)] * 3, *[(UNITS, UNITS)] * 3],
        gru,
        torch_recurrent(torch.nn.GRU),
    ),
    "CTC, 200 steps of 32, 30 classes, 40 labels": (
        [(200, 32, 30)],
        lambda x: T.nnet.ctc.ctc(x, LABELS, LENGTHS),
        torch_function(torch_ctc),
    ),
    "conv3d, 8×16×16×16×16, 32 filters of 3": (
        [(8, 16, 16, 16, 16), (32, 16, 3, 3, 3)],
        lambda x, w: T.nnet.conv3d(x, w, border_mode=1, filter_flip=False),
        torch_function(lambda x, w: F.conv3d(x, w, padding=1)),
    ),
    "Batch normalisation, 64×64×32×32": (
        [(64, 64, 32, 32), (64,), (64,)],
        lambda *xs: T.nnet.bn.batch_normalization_train(*xs, "spatial")[0],
        torch_function(lambda x, *ps: F.batch_norm(x, None, None, *ps, True)),
    ),
    "Cross-map normalisation, 32×64×32×32, size 5": (
        [(32, 64, 32, 32)],
        lambda x: T.nnet.cross_map_norm(x, 5, 1e-4, 0.75),
        torch_function(lambda x: F.local_response_norm(x, 5, 5e-4, 0.75)),
    ),
}


def contestants(shapes, build, theirs, device):
    """Each gives the output and the gradients of all inputs, which are on the device already."""
    arrays = draws(*shapes)
    inputs = [sx.shared(array) for array in arrays]
    y = build(*inputs)
    (seed,) = draws(y.shape.eval())
    grads = sx.grad(None, inputs, known_grads={y: sx.shared(seed)})
    tensors = [torch.tensor(array, device=device, requires_grad=True) for array in arrays]
    (forward, wrt), g = theirs(tensors, device), torch.tensor(seed, device=device)

    def in_torch():
        output = forward()
        return [x.cpu() for x in (output, *torch.autograd.grad(output, wrt, g))]

    return {"symfx": sx.function([], [y, *grads], device=device), "PyTorch": in_torch}


def factored_step(outputs, device):
    layer, (h,) = nn.FactoredOutput(*draws((outputs, 128))), draws((64, 128))
    H, at = T.matrix(), T.lmatrix()
    loss, slope, updates = layer.step(H, at, T.ones_like(at, "float32"), 1e-5)
    step = sx.function([H, at], [loss, slope], updates, device=device)
    return lambda: step(h, RNG.integers(outputs, size=(64, 4)))


def main(device="cpu"):
    print("| Forward and backward | symfx | PyTorch | Ratio |\n|---|---|---|---|")
    ratios = []
    for name, case in CASES.items():
        ours, theirs = medians(contestants(*case, device), 11).values()
        ratios.append(theirs / ours)
        print(
            f"| {name} | {ours * 1e3:.3g} ms | {theirs * 1e3:.3g} ms | {ratios[-1]:.2f} |",
            flush=True,
        )
    print(f"| Geometric mean | | | {statistics.geometric_mean(ratios):.2f} |\n")
    steps = medians({n: factored_step(n, device) for n in (10**4, 10**5, 10**6)}, 200)
    print(
        "The sparse-target step:",
        ", ".join(f"{t * 1e3:.2f} ms for {n:,}" for n, t in steps.items()),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
