"""Fill the GPU table of the README: compile many peers at once, then check and time them one at a time.

    python gpu_table.py                              # everything, one wave per format
    python gpu_table.py dfxp:pi_mnist:jax_scan,mine  # each argument is a wave: FORMATS:WORKLOADS:PEERS

An empty field means all, and "+" joins several selections into one wave. A wave needs about
1 GB of host and 1.5 GB of GPU memory per peer. Prints one JSON object per peer.
"""

import argparse
import collections
import itertools
import json
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import run


class Cell(run.Remote):
    """A peer whose failure or lateness costs only its own row."""

    def __init__(self, scratch, number_format, workload, name):
        run.configure(
            len(os.sched_getaffinity(0)), tempfile.mkdtemp(dir=scratch), "cuda"
        )  # empty caches
        os.environ.update(
            OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="6"
        )
        super().__init__(name, workload, number_format)
        self.key, self.times = (workload, number_format), []
        self.row = dict(peer=name, workload=workload, format=number_format)

    def attempt(self, deadline, *request):
        if "failed" not in self.row:
            try:
                self.pipe.send(request)
                if self.pipe.poll(max(0, deadline - time.monotonic())):
                    return self.pipe.recv()
            except (EOFError, OSError):
                pass
            self.row["failed"] = request[0]
            self.process.kill()

    def warm(self, deadline):
        self.row["first_call_s"] = round(self.attempt(deadline, "steps", 1) or 0, 1)
        self.attempt(deadline, "steps", 1)
        self.state = self.attempt(deadline, "state")
        self.attempt(deadline, "steps", run.CHUNK)  # compiles the scan, captures the graphs


def select(selection):
    fields = (selection.split(":") + ["", ""])[:3]
    choices = run.FORMATS, run.WORKLOADS, run.PEERS["cuda"]
    return itertools.product(
        *(
            field.split(",") if field else every
            for field, every in zip(fields, choices, strict=False)
        )
    )


def measure(cells, turns):
    for _ in range(turns):
        for cell in cells:
            cell.times += cell.attempt(time.monotonic() + 10, "rounds", 0.08) or []


def wave(cells, args):
    with ThreadPoolExecutor(len(cells)) as pool:
        deadline = time.monotonic() + args.timeout
        list(pool.map(lambda cell: cell.warm(deadline), cells))
        measure(cells, args.turns)
        deadline = time.monotonic() + 30  # last, because a profiler leaves its process slower
        traces = list(pool.map(lambda cell: cell.attempt(deadline, "kernels"), cells))

    first = {}
    for cell, trace in zip(cells, traces, strict=False):
        cell.process.kill()
        if cell.times:
            wall = [1e6 * seconds for seconds, _ in cell.times]
            cell.row.update(
                median_us=round(statistics.median(wall), 1),
                min_us=round(min(wall), 1),
                rounds=len(wall),
            )
        if trace:
            cell.row["kernels"] = round(len(trace) / run.CHUNK)
        if cell.state and first.setdefault(cell.key, cell) is not cell:
            other = first[cell.key]
            cell.row["check"] = (
                f"vs {other.name}: {run.compare(cell.state, other.state, *cell.key)[1]}"
            )
        print(json.dumps(cell.row), flush=True)
        if trace and args.profile:
            totals = collections.Counter()
            for name, microseconds in trace:
                totals[name[:120]] += microseconds / run.CHUNK
            with open(args.profile, "a") as file:
                print(json.dumps({**cell.row, "us_per_step": totals.most_common()}), file=file)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("waves", nargs="*", default=list(run.FORMATS))
    parser.add_argument("--timeout", type=float, default=600, help="seconds for a wave to compile")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--profile", help="append the time of each kernel to this file")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for selections in args.waves:
            wave(
                [
                    Cell(scratch, *key)
                    for selection in selections.split("+")
                    for key in select(selection)
                ],
                args,
            )


if __name__ == "__main__":
    main()
