"""Arrays on the host, as kernels need them: aligned, and by address."""

from __future__ import annotations

import ctypes
import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from symfx.util.dtypes import Array

CACHE_LINE = 64

_word_at = ctypes.c_int64.from_address
_HEADER_SIZE = object.__basicsize__


def address_of(array: Array) -> int:
    """The same as `array.ctypes.data`, five times as fast.

    In NumPy's C API, the pointer to the data follows the object's header.
    """
    return _word_at(id(array) + _HEADER_SIZE).value


def aligned_empty(shape: Sequence[int], dtype: Any) -> Array:
    """An array that starts on a cache line, so that vector accesses never straddle two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    aligned: Array = _from_cache_line(np.empty(size + CACHE_LINE, np.uint8)).view(dtype)
    return aligned.reshape(shape)


def aligned_zeros(size: int) -> Array:
    """Zero bytes that start on a cache line. The system supplies their pages as they are touched."""
    return _from_cache_line(np.zeros(size + CACHE_LINE, np.uint8))


def _from_cache_line(raw: Array) -> Array:
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + raw.size - CACHE_LINE]


def aligned_copy(value: Array) -> Array:
    """A copy of an array that starts on a cache line."""
    result = aligned_empty(value.shape, value.dtype)
    result[...] = value
    return result


MANY_OBJECTS = 100_000
"""So many new objects would soon make Python go through all that it has, in some later call."""


@contextmanager
def collecting_afterwards() -> Iterator[None]:
    """Put off the collection of garbage. A compiler makes millions of objects, and keeps most."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        young, _, _ = gc.get_count()
        if young > MANY_OBJECTS:
            gc.collect()
        gc.enable()
