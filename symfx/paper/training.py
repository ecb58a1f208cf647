"""The paper's protocol: formats, schedules, range initialisation, and selection by validation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

import symfx as sx
from symfx.dtypes import Array
from symfx.paper.mnist import DataError, Dataset
from symfx.paper.model import PI_MNIST, Network

FORMATS = ("float32", "float16", "fixed", "dfxp")
EPOCHS = 800
BATCH = 100
RATE = 0.05
MOMENTUM = (0.5, 0.7)
CALIBRATION_EPOCHS = 2
INTERVAL = 100

Progress = Callable[[Array, str], Iterable[Array]]
"""Wraps an epoch's batches, given its title."""


class Epoch(NamedTuple):
    number: int
    valid_error: float
    test_error: float


def precision_for(format: str, batches: int) -> sx.Precision | None:
    """The paper's formats. On a small data set, ranges still move five times in each epoch."""
    if format == "float32":
        return None
    if format == "float16":
        return sx.Precision(sx.float_format("float16"))
    if format == "fixed":
        return sx.Precision(sx.Fixed(20, 14, rounding="away", symmetric=True))
    interval = max(1, min(INTERVAL, batches // 5))
    return sx.Precision(
        sx.DynamicFixed(10, interval=interval), sx.DynamicFixed(12, interval=interval)
    )


def schedule(epochs: int) -> Iterator[tuple[float, float]]:
    """Each epoch's rate and momentum. The rate falls to a tenth in half of the epochs, and the
    momentum rises in a quarter; both by the paper's recurrence, which may overshoot once."""
    rate, last_rate = RATE, RATE / 10
    momentum, last_momentum = MOMENTUM
    fall = (last_rate - rate) / max(1, epochs // 2)
    rise = (last_momentum - momentum) / max(1, epochs // 4)
    for _ in range(epochs):
        yield rate, momentum
        rate = rate + fall if rate > last_rate else last_rate
        momentum = momentum + rise if momentum < last_momentum else last_momentum


def batches_of(rows: range | Array) -> Array:
    """Whole batches only."""
    return np.asarray(rows, "int32")[: len(rows) // BATCH * BATCH].reshape(-1, BATCH)


class Run:
    def __init__(self, data: Dataset, format: str, device: str, seed: int) -> None:
        for name, part in (
            ("training", data.train),
            ("validation", data.valid),
            ("test", data.test),
        ):
            if len(part) < BATCH:
                raise DataError(
                    f"the {name} set has {len(part)} examples, less than a batch of {BATCH}"
                )
        self.data, self.format, self.rng = data, format, np.random.RandomState(seed)
        precision = precision_for(format, len(data.train) // BATCH)
        self.network = Network(PI_MNIST, data, precision, device, self.rng)

    def epochs(self, count: int, progress: Progress) -> Iterator[Epoch]:
        """The errors before training, and after each epoch."""
        network, precision = self.network, self.network.precision
        if self.format == "dfxp" and precision is not None:
            with precision.calibrating("paper", restore=network.parameters):
                for number in range(1, CALIBRATION_EPOCHS + 1):
                    title = f"finding ranges {number}/{CALIBRATION_EPOCHS}"
                    for rows in progress(batches_of(self.data.train), title):
                        network.train(rows, RATE, MOMENTUM[0])
        yield self._evaluate(0)
        for number, (rate, momentum) in enumerate(schedule(count), 1):
            order = self.rng.permutation(len(self.data.train))
            for rows in progress(batches_of(order), f"epoch {number}/{count}"):
                network.train(rows, rate, momentum)
            yield self._evaluate(number)

    def _evaluate(self, number: int) -> Epoch:
        parts = batches_of(self.data.valid), batches_of(self.data.test)
        return Epoch(
            number, *(int(sum(map(self.network.errors, part))) / part.size for part in parts)
        )
