"""Arrays in the GPU's memory, which pass to and from other libraries by DLPack."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from symfx.util.dtypes import DLPACK_CUDA, Array
from symfx.util.locking import LOCK

from .device import api, get_device

NO_STREAM = -1
"""Tells the producer of a tensor that there is no stream which it must make wait."""


class DeviceArray:
    """An array in C order in the GPU's memory.

    `torch.from_dlpack` and its like share that memory, and `numpy.asarray` copies it to the host.
    """

    def __init__(self, shape: Sequence[int], dtype: str, lender: Any = None) -> None:
        """Allocate memory that is freed with this object, unless a `lender` has some at its `ptr`."""
        self.shape = tuple(map(int, shape))
        self.dtype = np.dtype(dtype)
        self.ndim = len(self.shape)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self._device = get_device()
        self._lender = lender
        if lender is not None:
            self.address = int(lender.ptr)
            return
        with self._device:
            self.address = int(api("cuMemAlloc", max(1, self.nbytes)))  # It refuses a size of 0.
        self._device.release_with(self, "cuMemFree", self.address)

    @staticmethod
    def of(value: Array) -> DeviceArray:
        """Make a copy on the device of an array on the host."""
        array = DeviceArray(value.shape, value.dtype.name)
        array.write(value)
        return array

    def read(self) -> Array:
        """Copy the value to the host. This reports any earlier call that has failed unseen."""
        with LOCK, self._device as device:
            device.raise_earlier_failure()
            return device.download(self.address, self.shape, self.dtype.name)

    def write(self, value: Array, wait: bool = False) -> None:
        """Queue a copy of a new value, of the same shape and dtype.

        With `wait`, it follows the work of every library's streams, and is done when this returns.
        """
        with self._device as device:
            if wait:
                api("cuCtxSynchronize")
            device.upload(self.address, value)
            if wait:
                device.wait()

    def overlaps(self, other: DeviceArray) -> bool:
        """Whether two arrays have memory in common."""
        start = max(self.address, other.address)
        return start < min(self.address + self.nbytes, other.address + other.nbytes)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on the GPU cannot reach the host without a copy")
        return np.asarray(self.read(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self._device.ordinal

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        """The value is complete when this returns, so the consumer's `stream` need not wait."""
        from cuda.core.utils import StridedMemoryView

        with LOCK, self._device as device:
            device.raise_earlier_failure()
            device.wait()
            view = StridedMemoryView.from_cuda_array_interface(_Described(self), NO_STREAM)
            return view.__dlpack__(**options)

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape} on the GPU>"


class _Described:
    """Keeps an array alive, and describes it by the CUDA Array Interface."""

    def __init__(self, array: DeviceArray) -> None:
        self.array = array
        self.__cuda_array_interface__ = cuda_array_interface(
            array.address, array.shape, array.dtype.name
        )


def cuda_array_interface(address: int, shape: Sequence[int], dtype: str) -> dict[str, Any]:
    """Describe an array in C order, as Numba and cuda.core take it."""
    return {
        "shape": tuple(map(int, shape)),
        "typestr": np.dtype(dtype).str,
        "data": (address, False),
        "version": 3,
    }


def from_dlpack(tensor: Any, what: str) -> DeviceArray | Array:
    """Borrow another library's tensor on the GPU. One that is not in C order comes to the host.

    The device's stream waits for the work that produces it. Errors call it `what`.
    """
    from cuda.core.utils import StridedMemoryView

    if isinstance(tensor, DeviceArray):
        return tensor
    with get_device() as device:
        _, ordinal = tensor.__dlpack_device__()
        if ordinal != device.ordinal:
            raise ValueError(f"{what} is on GPU {ordinal}, and symfx runs on GPU {device.ordinal}")
        view = StridedMemoryView.from_dlpack(tensor, int(device.stream))
        dtype = view.dtype
        if dtype.kind not in "biuf":
            raise TypeError(f"{what} has dtype {dtype}, which symfx lacks")
        if view.strides is None or not view.size or _is_in_c_order(view.shape, view.strides):
            return DeviceArray(view.shape, dtype.name, lender=view)
        reaches = [(n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0) * dtype.itemsize
        span = device.download(view.ptr - before, [sum(map(abs, reaches)) + 1], dtype.name)
    strides = [stride * dtype.itemsize for stride in view.strides]
    return np.ndarray(view.shape, dtype, span.data, before, strides)


def _is_in_c_order(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return all(
        n == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape)
    )
