"""Shared variables: the state that functions read and update."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol

import numpy as np

from symfx.graph.basic import TensorType, Variable
from symfx.util import dtypes
from symfx.util.dtypes import Array
from symfx.util.locking import LOCK, uninterrupted
from symfx.util.memory import aligned_copy


class DeviceBuffer(Protocol):
    """A value in a device's memory."""

    shape: tuple[int, ...]
    address: int

    def read(self) -> Array: ...

    def write(self, value: Array, wait: bool = False) -> None: ...

    def __dlpack__(self, **options: Any) -> Any: ...

    def __dlpack_device__(self) -> tuple[int, int]: ...


class SharedVariable(Variable):
    """A variable with a value, which functions read and update. `shared` makes one.

    There is one current copy, on the device that used it last. Functions that read the variable also
    apply its `default_update`, if it has one.
    """

    moves: ClassVar[int] = 0
    """How often any shared value has changed its place, which tells plans to look again."""
    _serials = itertools.count()

    is_parameter: bool | None = None
    """Whether it is declared to be a parameter, or else a buffer. With None, training shows that."""

    def __init__(self, type: TensorType, value: Array, name: str | None, borrow: bool) -> None:
        super().__init__(type, name)
        self.default_update: Any = None
        self.serial = next(self._serials)
        """Numbers the variables in the order in which they were made."""
        self.buffer: Array | DeviceBuffer
        self.borrowed = False
        """Whether the user may hold a reference to the buffer."""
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
                self.buffer.write(value, wait=self.borrowed)
            elif borrow or self.borrowed:
                self._adopt(value, borrow)
            else:
                self.buffer[...] = value

    def __dlpack__(self, **options: Any) -> Any:
        """Share the current copy's memory, wherever that is, as `torch.from_dlpack(x)` asks."""
        with LOCK:
            if not self.borrowed:
                self.move(self.buffer, borrowed=True)
            return self.buffer.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.buffer.__dlpack_device__()

    def on_host(self) -> Array:
        """Return the current copy, after moving it to the host if it was elsewhere."""
        if not isinstance(self.buffer, np.ndarray):
            self.move(aligned_copy(self.buffer.read()))
        assert isinstance(self.buffer, np.ndarray)
        return self.buffer

    def move(self, buffer: Array | DeviceBuffer, borrowed: bool = False) -> None:
        """Make `buffer` the current copy."""
        self.buffer = buffer
        self.borrowed = borrowed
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

    def __dlpack__(self, **options: Any) -> Any:
        return self.original.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.original.__dlpack_device__()


class Width(SharedVariable):
    """A format's number of bits. Kernels read it at run time, but plans choose instructions by it."""

    def __init__(self, bits: int, name: str) -> None:
        super().__init__(TensorType("int32"), np.array(bits, "int32"), name, borrow=False)
        self.bits = int(bits)

    def set_value(self, new_value: Any, borrow: bool = False) -> None:
        with LOCK:
            super().set_value(new_value)
            if self.bits != int(new_value):
                SharedVariable.moves += 1
            self.bits = int(new_value)


class History(SharedVariable):
    """The recent peaks of delayed scaling. Its shape follows the data, so checkpoints may change it."""


class Transient(SharedVariable):
    """State that checkpoints leave out, since no training depends on it."""


def set_values(values: Mapping[SharedVariable, Array]) -> None:
    """Set several values together: no other thread, and no Ctrl-C, comes in between."""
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


def shared(
    value: Any,
    name: str | None = None,
    borrow: bool = False,
    broadcastable: Sequence[bool] | None = None,
) -> SharedVariable:
    """Make a shared variable with the dtype and rank of `value`. Its extents may change later.

    The value is copied, unless `borrow` allows the variable to use (and update) the array itself.

    >>> shared([1.0, 2.0], name="v").get_value()
    array([1., 2.])
    """
    if isinstance(value, Variable):
        raise TypeError(f"shared needs an array or a number, not the symbolic variable {value}")
    array = np.asarray(value)
    type = TensorType(
        array.dtype, broadcastable=[False] * array.ndim if broadcastable is None else broadcastable
    )
    if not type.admits(array.shape):
        raise ValueError(f"broadcastable={broadcastable} does not fit shape {array.shape}")
    return SharedVariable(type, dtypes.cast_value(array, type.dtype, "the value"), name, borrow)
