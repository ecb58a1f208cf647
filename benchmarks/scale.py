"""How time and memory grow with the graph, the data and the number of plans.

python benchmarks/scale.py [tenfold] [plans]
"""

import multiprocessing
import os
import pickle
import struct
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

import symfx as sx
import symfx.tensor as T
from symfx import data, nn, optim
from symfx.cli import main as command


def chain(nodes):
    y = x = T.dvector("x")
    for _ in range(nodes // 2):
        y = T.sin(y) * 1.0001
    slope = sx.grad(y.sum(), x)
    sx.dprint(slope, file="str")
    x, y, slope = pickle.loads(pickle.dumps((x, y, slope)))
    sx.function([x], [y, slope], device="cpu")([0.5, 1.0])


def epoch(folder):
    with redirect_stdout(None):
        command(f"train pi_mnist FLP --epochs 1 --device cpu --data {folder}".split())


def images(folder, count):
    """The bundled sample over and over, in MNIST's files."""
    sample, folder = data.load("mnist", data.SAMPLE), folder / str(count)
    folder.mkdir()
    for part, n in (("train", count * 6 // 7), ("t10k", count // 7)):
        pixels, labels = np.resize(sample.inputs, (n, 28, 28)), np.resize(sample.labels, n)
        for name, x in (("images-idx3", pixels), ("labels-idx1", labels.astype("uint8"))):
            head = struct.pack(f">{1 + x.ndim}I", 0x800 + x.ndim, *x.shape)
            (folder / f"{part}-{name}-ubyte").write_bytes(head + x.tobytes())
    return folder


def table(folder, count):
    rows = np.random.default_rng(0).normal(size=(1000, 30))
    text = "".join(f"{','.join(f'{x:.4f}' for x in row)},{'ab'[int(row[0] > 0)]}\n" for row in rows)
    (folder / f"{count}.csv").write_text(text * (count // 1000))
    return folder / f"{count}.csv"


def megabytes(field):
    status = Path("/proc/self/status").read_text()  # getrusage would count the parent's peak
    return int(status.split(f"{field}:")[1].split()[0]) / 1000


def measured(work, argument):
    start = time.perf_counter()
    work(argument)
    return time.perf_counter() - start, megabytes("VmHWM")


def new_processes():
    """An executor that gives each task a process of its own."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)


def tenfold():
    print("| Work | Seconds | Peak MB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        cases = {
            "A chain of {:,} to {:,} nodes": (chain, 5000, lambda _, n: n),
            "An epoch of `pi_mnist` on {:,} to {:,} images": (epoch, 70_000, images),
            "Reading a CSV file of {:,} to {:,} rows": (data.load_table, 100_000, table),
        }
        for label, (work, n, make) in cases.items():
            usual, large = (make(Path(name), size) for size in (n, 10 * n))
            with new_processes() as pool:
                _, *results = pool.map(
                    measured, [work] * 3, [usual, usual, large]
                )  # once to compile
            cells = (f"{a:.1f} to {b:.1f} ({b / a:.1f}×)" for a, b in zip(*results, strict=True))
            print(f"| {label.format(n, 10 * n)} | {' | '.join(cells)} |", flush=True)


def recurrent_step(layers):
    """The training step of a stack of recurrent layers, each of which is a loop."""
    xs = hs = T.tensor3("xs")
    params = []
    for _ in range(layers):
        W, U = (sx.shared(np.eye(8, dtype="float32") / 2) for _ in range(2))
        params += [W, U]
        start = T.zeros([xs.shape[1], 8])
        hs, _ = sx.scan(lambda x, h, W, U: T.tanh(x @ W + h @ U), hs, start, [W, U])
    cost = T.sqr(hs).mean()
    return sx.function([xs], cost, optim.sgd(cost, params), device="cpu")


def seconds_of(step, x):
    start = time.perf_counter()
    step(x)
    return time.perf_counter() - start


def planning_times(depths):
    """For each depth, the median time of a function's first call. The depths take turns."""
    x = np.ones((10, 4, 8), "float32")
    turns = [[seconds_of(recurrent_step(depth), x) for depth in depths] for _ in range(6)]
    return np.median(turns[1:], axis=0)  # The first turn compiles.


def weights(*shape):
    return sx.shared(np.float32(np.random.default_rng(0).normal(0, 0.05, shape)))


def attention_step(width=64, heads=4):
    xs = T.tensor3("xs")
    params = [weights(width, width) for _ in range(4)]
    x = xs.swapaxes(0, 1)
    split = x.shape[0], x.shape[1], heads, width // heads
    q, k, v = ((x @ w).reshape(split).swapaxes(1, 2) for w in params[:3])
    place = T.arange(x.shape[1])
    scores = T.switch(place[:, None] >= place, q @ k.swapaxes(2, 3) / 4, np.float32(-1e9))
    y = (T.nnet.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape) @ params[3]
    cost = T.sqr(y - x).mean()
    mxfp8 = sx.number_format("mxfp8")
    precision = sx.Precision(mxfp8, None, mxfp8, placement="operands")
    return sx.function([xs], cost, optim.adam(cost, params), precision=precision, device="cpu")


def blstm_step(width=64, layers=5):
    xs = hs = T.tensor3("xs")
    params = []
    for _ in range(layers):
        W_f, W_b = (weights(width, 2 * width) for _ in range(2))
        V_f, V_b = (weights(width // 2, 2 * width) for _ in range(2))
        params += [W_f, W_b, V_f, V_b]
        hs, _ = nn.blstm(hs @ W_f, hs @ W_b, V_f, V_b)
    cost = T.sqr(hs).mean()
    return sx.function([xs], cost, optim.adam(cost, params), device="cpu")


def cost_of_new_lengths(build):
    """The most seconds that one of ten further lengths adds to its step, and what they compile."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SYMFX_CACHE_DIR"] = cache
        step = build()
        lengths = 40, 64, 17, 23, 32, 50, 77, 96, 100, 128, 131, 200
        first, second, *further = (np.ones((n, 8, 64), "float32") for n in lengths)
        step(first)
        step(second)
        kernels = len(list(Path(cache).rglob("*")))
        added = max(seconds_of(step, x) - seconds_of(step, x) for x in further)
        return added, len(list(Path(cache).rglob("*"))) - kernels


def memory_of_new_batch_sizes(count):
    os.environ["NUMBA_NUM_THREADS"] = "16"
    x = T.matrix("x")
    layer = sx.function([x], x @ sx.shared(np.ones((512, 512), "float32")), device="cpu")
    resident = []
    for rows in range(600, 603 + count):
        layer(np.ones((rows, 512), "float32"))
        resident.append(megabytes("VmRSS"))
    return resident[-1] - resident[2]  # The first sizes compile.


def plans():
    with new_processes() as pool:
        few, many = pool.submit(planning_times, [2, 16]).result()
        builders = {
            "an attention block in `mxfp8`": attention_step,
            "five BLSTM layers": blstm_step,
        }
        lengths = list(pool.map(cost_of_new_lengths, builders.values()))
        added = pool.submit(memory_of_new_batch_sizes, 40).result()
    print("| Work | Cost |\n|---|---|")
    times = f"{few:.2f} s and {many:.2f} s ({many / few:.1f}×)"
    print(f"| Planning a training step of 2 and of 16 stacked loops | {times} |")
    for label, (seconds, kernels) in zip(builders, lengths, strict=True):
        cost = f"At most {1e3 * seconds:.0f} ms each, and {kernels} kernels compiled"
        print(f"| Ten further sequence lengths for {label} | {cost} |")
    print(f"| 40 new batch sizes of a 512 × 512 layer, on 16 threads | {added:.1f} MB |")


if __name__ == "__main__":
    TABLES = {"tenfold": tenfold, "plans": plans}
    for name in sys.argv[1:] or TABLES:
        TABLES[name]()
        print()
