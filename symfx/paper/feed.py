"""Getting examples to the device."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

import symfx as sx
from symfx.data import Dataset
from symfx.util.dtypes import Array


class Feed:
    """The data set as shared variables, so that a step is sent only the numbers of its rows.

    If it is larger than `memory` bytes, the variables hold one chunk of whole batches at a time.
    """

    def __init__(self, data: Dataset, batch: int, memory: int | None) -> None:
        self.data = data
        self.streams = False
        """Whether the variables hold only a chunk at a time."""
        self.arrays = [data.inputs, data.labels]
        if memory is not None and data.inputs.nbytes > memory:
            self.streams = True
            batch_bytes = data.inputs[0].nbytes * batch
            rows = max(1, memory // batch_bytes) * batch
            self.arrays = [np.zeros((rows, *whole.shape[1:]), whole.dtype) for whole in self.arrays]
        inputs, labels = self.arrays
        self.inputs = sx.shared(inputs, "inputs", borrow=not self.streams)
        self.labels = sx.shared(labels, "labels", borrow=not self.streams)

    def rows(self, batches: Array) -> Iterator[Array]:
        """For each row of example numbers, yield where those examples now are in the variables."""
        if not self.streams:
            yield from batches
            return
        inputs, labels = self.arrays
        batches_in_chunk = len(inputs) // batches.shape[1]
        for start in range(0, len(batches), batches_in_chunk):
            chunk = batches[start : start + batches_in_chunk]
            inputs[: chunk.size] = self.data.inputs[chunk.ravel()]
            labels[: chunk.size] = self.data.labels[chunk.ravel()]
            self.inputs.set_value(inputs)
            self.labels.set_value(labels)
            yield from np.arange(chunk.size, dtype="int32").reshape(chunk.shape)
