"""Arrays out of binary containers. Nothing in a file is run, and no size in it is trusted."""

from __future__ import annotations

import math
import struct

import numpy as np

from symfx.data.search import File
from symfx.dtypes import Array


def _view(data: bytes, start: int, dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if len(data) - start != size:
        raise ValueError(
            f"it is damaged: a header gives shape {shape}, which is {size} bytes, "
            f"but {len(data) - start} follow"
        )
    return np.frombuffer(data, dtype, offset=start).reshape(shape)


def read_idx(file: File, ndim: int) -> Array:
    with file.open() as stream:
        data, start = stream.read(), 4 + 4 * ndim
        if len(data) < start or data[:4] != bytes([0, 0, 8, ndim]):
            raise ValueError(
                f"not an IDX file of bytes with {ndim} axes: it starts with {data[:8]!r}"
            )
        return _view(data, start, np.dtype("uint8"), struct.unpack(f">{ndim}I", data[4:start]))
