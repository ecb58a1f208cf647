"""What data parallelism costs in a step: mpiexec -n 2 python benchmarks/ranks.py [TASK...]

The first rank also times the step alone, and its own share of a step for 64 ranks, with the
exchanges left out. The last column adds to that a ring over an assumed network.
"""

import statistics
import sys
import time
from unittest import mock

import numpy as np

from symfx import parallel
from symfx.data.dataset import assemble
from symfx.paper.feed import Feed
from symfx.paper.model import Network
from symfx.paper.tasks import TASKS, settings_for

MANY, BANDWIDTH, LATENCY = 64, 12.5e9, 2e-6  # ranks, bytes a second, and seconds for a message
SHAPES = {"mnist": (1, 28, 28), "cifar10": (3, 32, 32)}


class Unconnected(parallel.Ranks):
    """The last of many ranks, which has the most rows."""

    def __init__(self):
        self.rank, self.size, self.sent, self.seconds = MANY - 1, MANY, 0, 0.0

    def check_same(self, arrays, advice):
        pass

    def exchange(self, prepare, room):
        return prepare()


def measured(task, ranks):
    """The median seconds of a step and of its exchanges, and the bytes that it sends."""
    rng, shape = np.random.default_rng(0), SHAPES[TASKS[task].data]
    data = assemble(rng.integers(256, size=(600, *shape), dtype="uint8"), np.arange(600) % 10, 1, 1)
    settings = settings_for(task, "dfxp", data, {"exact": True})
    with mock.patch("symfx.compile.functions.world", lambda _: ranks):
        feed = Feed(data, settings.batch, None)
        network = Network(TASKS[task], settings, feed, "cpu", settings.precision(), divides=True)
    rows, samples = np.arange(settings.batch, dtype="int32"), []
    for _ in range(100 if task == "pi_mnist" else 12):
        before = time.perf_counter(), *((ranks.seconds, ranks.sent) if ranks else (0, 0))
        network.train(rows, 0.01, 0.5)
        after = time.perf_counter(), *((ranks.seconds, ranks.sent) if ranks else (0, 0))
        samples.append(np.subtract(after, before))
    return [statistics.median(column) for column in zip(*samples[2:], strict=True)]


def main():
    if (ranks := parallel.world()) is None:
        sys.exit(__doc__)
    together = {task: measured(task, ranks) for task in sys.argv[1:] or ["pi_mnist", "cifar10"]}
    if ranks.rank:
        return
    print(f"| Task | Sent by a rank | One rank | {ranks.size} ranks | Of that, exchange |", end="")
    print(f" A share of {MANY} | {MANY} ranks, projected |\n{'|---' * 7}|")
    for task, (step, exchange, sent) in together.items():
        alone, share = (measured(task, own)[0] for own in (None, Unconnected()))
        projected = share + 2 * (MANY - 1) * (sent / MANY / BANDWIDTH + LATENCY)
        cells = [f"{1e3 * t:.1f} ms" for t in (alone, step, exchange, share, projected)]
        cells[1] += f" ({alone / step:.2f}×)"
        cells[4] += f" ({alone / projected:.1f}×)"
        print(f"| `{task}` | {sent / 1e6:.2f} MB | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
