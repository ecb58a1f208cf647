"""A training step of an LSTM written with scan, against JAX and PyTensor: lstm.py [DEVICE]."""

import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from formats import medians

import symfx as sx
import symfx.tensor as T

STEPS, BATCH, INPUTS, UNITS, RATE = 100, 32, 128, 256, np.float32(0.1)


def draws(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(0, 0.1, shape).astype("float32") for shape in shapes]


def weights():
    return draws((INPUTS, 4 * UNITS), (UNITS, 4 * UNITS), (4 * UNITS,))


def cell(z, h, c, U, sigmoid, tanh):
    z = z + h @ U
    i, f, o, g = (z[:, k * UNITS : (k + 1) * UNITS] for k in range(4))
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c


def symbolic(library, tensor, sigmoid, **options):
    """For symfx and PyTensor, which take the same program."""
    W, U, b = params = [library.shared(w) for w in weights()]
    xs, targets = (tensor.tensor3(dtype="float32") for _ in range(2))
    start = tensor.zeros((xs.shape[1], UNITS), "float32")
    (hs, _), _ = library.scan(
        lambda z, h, c: cell(z, h, c, U, sigmoid, tensor.tanh),
        tensor.dot(xs, W) + b,
        [start, start],
    )
    loss = ((hs - targets) ** 2).sum(2).mean()
    grads = library.grad(loss, params)
    updates = [(p, p - RATE * g) for p, g in zip(params, grads, strict=True)]
    return library.function([xs, targets], loss, updates=updates, **options)


def in_symfx(device, precision=None):
    return symbolic(sx, T, T.nnet.sigmoid, device=device, precision=precision)


def in_pytensor(mode):
    import pytensor
    import pytensor.tensor as pt

    return symbolic(pytensor, pt, pt.sigmoid, mode=mode)


def in_jax():
    import jax
    import jax.numpy as jnp

    def loss_of(params, xs, targets):
        W, U, b = params

        def step(state, z):
            state = cell(z, *state, U, jax.nn.sigmoid, jnp.tanh)
            return state, state[0]

        start = jnp.zeros((xs.shape[1], UNITS))
        return ((jax.lax.scan(step, (start, start), xs @ W + b)[1] - targets) ** 2).sum(2).mean()

    @jax.jit
    def train(params, *batch):
        loss, grads = jax.value_and_grad(loss_of)(params, *batch)
        return loss, [p - RATE * g for p, g in zip(params, grads, strict=True)]

    params = weights()

    def call(*batch):
        loss, params[:] = jax.block_until_ready(train(params, *batch))
        return loss

    return call


def batch_of(steps):
    return draws((steps, BATCH, INPUTS), (steps, BATCH, UNITS))


def first_call(device, steps):
    """From an empty cache, in a process of its own."""
    with tempfile.TemporaryDirectory() as os.environ["SYMFX_CACHE_DIR"]:
        batch, start = batch_of(steps), time.perf_counter()
        in_symfx(device).source(*batch)
        return time.perf_counter() - start


def main(device="cpu"):
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        compiling = list(pool.map(first_call, [device] * 3, (10, 100, 1000)))
    trainers = {"symfx": in_symfx(device), "JAX": in_jax()}
    if device == "cpu":
        trainers["PyTensor"] = in_pytensor("NUMBA")
    batch = batch_of(STEPS)
    losses = [[float(train(*batch)) for _ in range(3)] for train in trainers.values()]
    np.testing.assert_allclose(losses[1:], losses[:1] * (len(losses) - 1), rtol=1e-4)
    times = medians({k: lambda f=f: f(*batch) for k, f in trainers.items()}, 15)
    print("| LSTM | A step | Over symfx's |\n|---|---|---|")
    for name, seconds in times.items():
        print(f"| {name} | {seconds * 1e3:.0f} ms | {seconds / times['symfx']:.2f} |")
    print("\nCompiling for 10, 100 and 1000 steps: {:.1f}, {:.1f} and {:.1f} s.".format(*compiling))


if __name__ == "__main__":
    main(*sys.argv[1:])
