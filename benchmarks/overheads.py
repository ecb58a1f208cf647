"""What a call costs, and how compile time, step time and memory grow: overheads.py [DEVICE]."""

import multiprocessing
import os
import sys
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import symfx as sx
import symfx.tensor as T
from symfx import nn, optim

X, Y = np.ones((32, 64), "float32"), np.zeros(32, "int32")


def seconds(call, number):
    return min(timeit.repeat(call, number=number, repeat=7)) / number


def trainer(widths, device):
    model = nn.Sequential((64,), [*(nn.Maxout(n, 2) for n in widths), nn.Softmax(10)], seed=0)
    x, y, number = T.matrix("x"), T.ivector("y"), sx.DynamicFixed(10)
    loss = T.nnet.categorical_crossentropy(model(x), y).mean()
    updates = optim.momentum(loss, model.params, 0.01)
    return sx.function(
        [x, y], loss, updates, precision=sx.Precision(number, inputs=number), device=device
    )


def compile_and_step(widths, device):
    with tempfile.TemporaryDirectory() as os.environ["SYMFX_CACHE_DIR"]:
        x = T.vector()
        sx.function([x], x + 1, device=device)([1])  # loads the compiler
        start = time.perf_counter()
        train = trainer(widths, device)
        train(X, Y)
        return time.perf_counter() - start, seconds(lambda: train(X, Y), 50)


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def main(device="cpu"):
    import jax

    x, values = T.vector("x"), np.ones(4, "float32")
    own, theirs = sx.function([x], x * 2 + 1, device=device), jax.jit(lambda x: x * 2 + 1)
    calls = [1e6 * seconds(lambda f=f: np.asarray(f(values)), 2000) for f in (own, theirs)]
    print("| Measure | Result |\n|---|---|")
    print("| A call of `x * 2 + 1` | {:.1f} µs; JAX: {:.1f} µs |".format(*calls))

    context = multiprocessing.get_context("spawn")
    for label, step in (("equal", 0), ("different", 1)):
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            shapes = [
                [64 + step * (i * 7 % depth - depth // 2) for i in range(depth)]
                for depth in (4, 40)
            ]
            few, many = pool.map(compile_and_step, shapes, [device] * 2)
        compiling = f"compiling {few[0]:.1f} to {many[0]:.1f} s ({many[0] / few[0]:.1f}×)"
        stepping = f"a step {few[1] * 1e3:.2f} to {many[1] * 1e3:.2f} ms ({many[1] / few[1]:.1f}×)"
        print(f"| From 4 to 40 layers of {label} widths | {compiling}; {stepping} |")

    train, sizes = trainer([8], device), []
    for steps in (1000, 100_000):
        for _ in range(steps):
            train(X, Y)
        sizes.append(resident_megabytes())
    print(f"| Resident memory over 100,000 steps | {sizes[1] - sizes[0]:+.1f} MB |")


if __name__ == "__main__":
    main(*sys.argv[1:])
