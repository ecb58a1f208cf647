"""The GPU, through the driver API: one context, its streams, and memory."""

from __future__ import annotations

import functools
import importlib.util
import math
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from symfx.util import mpi_env
from symfx.util.dtypes import Array
from symfx.util.memory import address_of

from ..errors import DeviceError


def api(name: str, *args: Any) -> Any:
    """Call the driver, and return the result if there is one."""
    status, *results = getattr(driver, name)(*args)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"the GPU is out of memory in {name}{args}")
    if status:
        raise DeviceError(f"{name} failed with {status.name}")
    return results[0] if results else None


class Device:
    """One GPU. All work goes to one stream, and the host waits only to read.

    It is the first visible one; or under MPI, the ranks of a machine take them in turn.
    """

    def __init__(self) -> None:
        api("cuInit", 0)
        ordinal, self._process = mpi_env.local_rank() % api("cuDeviceGetCount"), os.getpid()
        self._context = api("cuDevicePrimaryCtxRetain", ordinal)
        self.activate()
        self.name: str = api("cuDeviceGetName", 256, ordinal).split(b"\0")[0].decode()
        major, minor, self.multiprocessors = (
            api(
                "cuDeviceGetAttribute",
                getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"),
                ordinal,
            )
            for name in (
                "COMPUTE_CAPABILITY_MAJOR",
                "COMPUTE_CAPABILITY_MINOR",
                "MULTIPROCESSOR_COUNT",
            )
        )
        self.capability: tuple[int, int] = (major, minor)
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        self.stream, self.upload_stream = (api("cuStreamCreate", flags) for _ in range(2))
        self.unchecked: dict[Callable[[], None], None] = {}
        """For each launch that may have failed unseen, a function that raises if it did."""

    def activate(self) -> None:
        """Make the context current in the calling thread."""
        if os.getpid() != self._process:
            raise DeviceError("CUDA does not survive a fork; start processes with 'spawn'")
        api("cuCtxSetCurrent", self._context)

    def upload(self, address: int, array: Array, stream: Any = None) -> None:
        """Queue a copy. The driver has read the array when this returns."""
        if array.size:
            api(
                "cuMemcpyHtoDAsync", address, address_of(array), array.nbytes, stream or self.stream
            )

    def download(self, address: int, shape: Sequence[int], dtype: str) -> Array:
        array = np.empty(shape, dtype)
        if array.size:
            api("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self.stream)
            api("cuStreamSynchronize", self.stream)
        return array

    def clear(self, address: int, size: int) -> None:
        if size:
            api("cuMemsetD32Async", address, 0, size // 4, self.stream)

    def raise_earlier_failure(self) -> None:
        for check in list(self.unchecked):
            del self.unchecked[check]
            check()

    def release_with(self, owner: object, function: str, handle: Any) -> None:
        """Free a driver object once `owner` is gone. At exit the driver frees everything itself."""

        def release() -> None:
            if os.getpid() == self._process:
                driver.cuCtxSetCurrent(self._context)
                getattr(driver, function)(handle)

        weakref.finalize(owner, release).atexit = False


@functools.cache
def get_device() -> Device:
    if importlib.util.find_spec("numba_cuda") is None:
        raise ImportError("No module named 'numba_cuda'")
    return Device()


class DeviceArray:
    def __init__(self, shape: Sequence[int], dtype: str) -> None:
        self.shape, self.dtype, self.device = tuple(shape), dtype, get_device()
        self.device.activate()
        self.address = int(api("cuMemAlloc", max(1, math.prod(shape) * np.dtype(dtype).itemsize)))
        self.device.release_with(self, "cuMemFree", self.address)

    @staticmethod
    def of(value: Array) -> DeviceArray:
        array = DeviceArray(value.shape, value.dtype.name)
        array.write(value)
        return array

    def read(self) -> Array:
        self.device.activate()
        self.device.raise_earlier_failure()
        return self.device.download(self.address, self.shape, self.dtype)

    def write(self, value: Array) -> None:
        self.device.activate()
        self.device.upload(self.address, value)
