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
        self.data, self.arrays = data, [data.inputs, data.labels]
        self.streams = memory is not None and data.inputs.nbytes > memory
        if self.streams and memory is not None:
            rows = max(1, memory // (data.inputs[0].nbytes * batch)) * batch
            self.arrays = [np.zeros((rows, *a.shape[1:]), a.dtype) for a in self.arrays]
        self.inputs, self.labels = (
            sx.shared(array, name, borrow=not self.streams)
            for array, name in zip(self.arrays, ("inputs", "labels"), strict=True)
        )

    def rows(self, batches: Array) -> Iterator[Array]:
        """For each row of example numbers, where those examples now are in the variables."""
        if not self.streams:
            yield from batches
            return
        length = len(self.arrays[0]) // batches.shape[1]
        for start in range(0, len(batches), length):
            chunk = batches[start : start + length]
            sources = self.data.inputs, self.data.labels
            for variable, array, source in zip(
                (self.inputs, self.labels), self.arrays, sources, strict=True
            ):
                array[: chunk.size] = source[chunk.ravel()]
                variable.set_value(array)
            yield from np.arange(chunk.size, dtype="int32").reshape(chunk.shape)
