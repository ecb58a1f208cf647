"""How time and peak memory grow with ten times the graph, or the data. Each run is a new process."""

import multiprocessing
import pickle
import struct
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

import symfx as sx
import symfx.tensor as T
from symfx import data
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


def measured(work, argument):
    start = time.perf_counter()
    work(argument)
    status = Path("/proc/self/status").read_text()  # getrusage would count the parent's peak
    return time.perf_counter() - start, int(status.split("VmHWM:")[1].split()[0]) / 1000


def main():
    print("| Work | Seconds | Peak MB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        cases = {
            "A chain of {:,} to {:,} nodes": (chain, 5000, lambda _, n: n),
            "An epoch of `pi_mnist` on {:,} to {:,} images": (epoch, 70_000, images),
            "Reading a CSV file of {:,} to {:,} rows": (data.load_table, 100_000, table),
        }
        for label, (work, n, make) in cases.items():
            usual, large = (make(Path(name), size) for size in (n, 10 * n))
            context = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
                _, *results = pool.map(
                    measured, [work] * 3, [usual, usual, large]
                )  # once to compile
            cells = (f"{a:.1f} to {b:.1f} ({b / a:.1f}×)" for a, b in zip(*results, strict=True))
            print(f"| {label.format(n, 10 * n)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
