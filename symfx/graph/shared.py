"""Shared variables: the state that functions read and update."""

from __future__ import annotations

import ctypes
import itertools
import math
import os
import signal
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol
from urllib.parse import quote

import numpy as np

from symfx.graph.basic import TensorType, Variable
from symfx.util import dtypes
from symfx.util.dtypes import Array

LOCK = threading.RLock()
"""Held by every call and every access to a shared value."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off a Ctrl-C until the end of the block, so that it cannot leave the state half changed."""
    if threading.current_thread() is not threading.main_thread():
        yield
    elif not callable(handler := signal.getsignal(signal.SIGINT)):
        yield
    else:
        received: list[Any] = []
        signal.signal(signal.SIGINT, lambda *details: received.append(details))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
            for details in received[:1]:
                handler(*details)


class DeviceArray(Protocol):
    """A value in a device's memory."""

    shape: tuple[int, ...]
    address: int

    def read(self) -> Array: ...

    def write(self, value: Array) -> None: ...


_WORD_AT, _HEAD = ctypes.c_int64.from_address, object.__basicsize__


def address_of(array: Array) -> int:
    """`array.ctypes.data`, five times as fast. In NumPy's C API it follows the object's header."""
    return _WORD_AT(id(array) + _HEAD).value


def aligned_empty(shape: Sequence[int], dtype: Any) -> Array:
    """An array that starts on a cache line, so that vector accesses never straddle two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def aligned_copy(value: Array) -> Array:
    result = aligned_empty(value.shape, value.dtype)
    result[...] = value
    return result


class SharedVariable(Variable):
    """A variable with a value. There is one current copy, on the device that used it last.

    Functions that read the variable also apply its `default_update`, if it has one.
    """

    moves: ClassVar[int] = 0
    """How often any shared value has changed its place, which tells plans to look again."""
    _serials = itertools.count()

    def __init__(self, type: TensorType, value: Array, name: str | None, borrow: bool) -> None:
        super().__init__(type, name)
        self.default_update: Any = None
        self.serial = next(self._serials)
        self.buffer: Array | DeviceArray
        self.borrowed = False  # whether the user may hold a reference to the buffer
        self._adopt(value, borrow)

    def get_value(self, borrow: bool = False, return_internal_type: bool = False) -> Array:
        """A copy of the value. With `borrow`, it may be the value's own memory."""
        with LOCK:
            if not isinstance(self.buffer, np.ndarray):
                return self.buffer.read()
            if borrow and not self.borrowed:
                self.move(self.buffer, borrowed=True)
            return self.buffer if borrow else self.buffer.copy()

    def set_value(self, new_value: Any, borrow: bool = False) -> None:
        """Replace the value, by one of any shape that the type admits."""
        value = dtypes.cast_value(new_value, self.dtype, f"the new value of {self}")
        if not self.type.admits(value.shape):
            raise TypeError(f"{self} is {self.type}, so it cannot take shape {value.shape}")
        with LOCK:
            if value.shape != self.buffer.shape:
                self._adopt(value, borrow)
            elif not isinstance(self.buffer, np.ndarray):
                self.buffer.write(value)
            elif borrow or self.borrowed:
                self._adopt(value, borrow)
            else:
                self.buffer[...] = value

    def on_host(self) -> Array:
        """The current copy, moved to the host if it was elsewhere."""
        if not isinstance(self.buffer, np.ndarray):
            self.move(aligned_copy(self.buffer.read()))
        assert isinstance(self.buffer, np.ndarray)
        return self.buffer

    def move(self, buffer: Array | DeviceArray, borrowed: bool = False) -> None:
        self.buffer, self.borrowed = buffer, borrowed
        SharedVariable.moves += 1

    def __getstate__(self) -> dict[str, Any]:
        value = {"buffer": self.get_value()} if "buffer" in vars(self) else {}
        return super().__getstate__() | value

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "buffer" in state:
            self._adopt(state["buffer"], borrow=False)

    def _adopt(self, value: Array, borrow: bool) -> None:
        borrow = borrow and value.flags.writeable
        self.move(value if borrow else aligned_copy(value), borrow)


class Alias(SharedVariable):
    """Another variable for the same value, with a `default_update` of its own."""

    def __init__(self, original: SharedVariable) -> None:
        Variable.__init__(self, original.type, original.name)
        self.original: SharedVariable = getattr(original, "original", original)
        self.default_update = None

    def get_value(self, borrow: bool = False, return_internal_type: bool = False) -> Array:
        return self.original.get_value(borrow)

    def set_value(self, new_value: Any, borrow: bool = False) -> None:
        self.original.set_value(new_value, borrow)


class Width(SharedVariable):
    """A format's number of bits. Kernels read it at run time, but plans choose containers by it."""

    def __init__(self, bits: int, name: str) -> None:
        super().__init__(TensorType("int32"), np.array(bits, "int32"), name, borrow=False)
        self.bits = int(bits)

    def set_value(self, new_value: Any, borrow: bool = False) -> None:
        with LOCK:
            super().set_value(new_value)
            SharedVariable.moves += self.bits != int(new_value)
            self.bits = int(new_value)


class History(SharedVariable):
    """The recent peaks of delayed scaling. Its shape follows the data, so checkpoints may change it."""


class Transient(SharedVariable):
    """State that checkpoints leave out, since no training depends on it."""


def set_values(values: Mapping[SharedVariable, Array]) -> None:
    """All together: no other thread, and no Ctrl-C, comes in between."""
    with LOCK, uninterrupted():
        for x, value in values.items():
            x.set_value(value)


@contextmanager
def restoring(variables: Iterable[SharedVariable]) -> Iterator[None]:
    """Put the values back after the block."""
    saved = {x: x.get_value() for x in variables}
    try:
        yield
    finally:
        set_values(saved)


def unique_names(names: Sequence[str]) -> list[str]:
    """Keys for a file: with odd characters percent-encoded, and twins numbered in their order."""
    names, seen = [quote(name, safe="") for name in names], Counter[str]()
    totals, keys = Counter(names), []
    for name in names:
        seen[name] += 1
        keys.append(f"{name}#{seen[name]}of{totals[name]}" if totals[name] > 1 else name)
    return keys


def shared(
    value: Any,
    name: str | None = None,
    borrow: bool = False,
    broadcastable: Sequence[bool] | None = None,
) -> SharedVariable:
    """A shared variable with the dtype and rank of `value`. Its extents may change later.

    The value is copied, unless `borrow` allows the variable to use (and update) the array itself.

    >>> shared([1.0, 2.0], name="v").get_value()
    array([1., 2.])
    """
    if isinstance(value, Variable):
        raise TypeError(f"shared needs an array or a number, not the symbolic variable {value}")
    array = np.asarray(value)
    type = TensorType(array.dtype, broadcastable=broadcastable or [False] * array.ndim)
    if not type.admits(array.shape):
        raise ValueError(f"broadcastable={broadcastable} does not fit shape {array.shape}")
    return SharedVariable(type, dtypes.cast_value(array, type.dtype, "the value"), name, borrow)
