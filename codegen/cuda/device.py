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
        ordinal = mpi_env.local_rank() % api("cuDeviceGetCount")
        self._process = os.getpid()
        self._context = api("cuDevicePrimaryCtxRetain", ordinal)
        self.activate()

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(api("cuDeviceGetAttribute", which, ordinal))

        name, _, _ = api("cuDeviceGetName", 256, ordinal).partition(b"\0")
        self.name: str = name.decode()
        major = attribute("COMPUTE_CAPABILITY_MAJOR")
        minor = attribute("COMPUTE_CAPABILITY_MINOR")
        self.capability = (major, minor)
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        self.stream = api("cuStreamCreate", flags)
        self.upload_stream = api("cuStreamCreate", flags)
        self.unchecked: dict[Callable[[], None], None] = {}
        """For each launch that may have failed unseen, a function that raises if it did."""

    def activate(self) -> None:
        """Make the context current in the calling thread."""
        if os.getpid() != self._process:
            raise DeviceError("CUDA does not survive a fork; start processes with 'spawn'")
        api("cuCtxSetCurrent", self._context)

    def upload(self, address: int, array: Array, stream: driver.CUstream | None = None) -> None:
        """Queue a copy to the device. The driver has read the array when this returns."""
        if array.size:
            stream = stream or self.stream
            api("cuMemcpyHtoDAsync", address, address_of(array), array.nbytes, stream)

    def download(self, address: int, shape: Sequence[int], dtype: str) -> Array:
        """Copy an array from the device, once the work that is queued has been done."""
        array = np.empty(shape, dtype)
        if array.size:
            api("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self.stream)
            api("cuStreamSynchronize", self.stream)
        return array

    def clear(self, address: int, size: int) -> None:
        """Queue the zeroing of `size` bytes, which are whole 32-bit words."""
        if size:
            api("cuMemsetD32Async", address, 0, size // 4, self.stream)

    def raise_earlier_failure(self) -> None:
        """Raise the error of a launch that nothing has waited for, if one has failed."""
        for check in list(self.unchecked):
            del self.unchecked[check]
            check()

    def release_with(self, owner: object, function: str, handle: object) -> None:
        """Free a driver object once `owner` is gone. At exit the driver frees everything itself."""

        def release() -> None:
            if os.getpid() == self._process:
                driver.cuCtxSetCurrent(self._context)
                getattr(driver, function)(handle)

        weakref.finalize(owner, release).atexit = False


@functools.cache
def get_device() -> Device:
    """Return this process's GPU, which is set up on first use."""
    if importlib.util.find_spec("numba_cuda") is None:
        raise ImportError("No module named 'numba_cuda'")
    return Device()


class DeviceArray:
    """An array in the GPU's memory, which is freed with this object."""

    def __init__(self, shape: Sequence[int], dtype: str) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype
        self.device = get_device()
        self.device.activate()
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self.address = int(api("cuMemAlloc", max(1, size)))  # The driver refuses a size of 0.
        self.device.release_with(self, "cuMemFree", self.address)

    @staticmethod
    def of(value: Array) -> DeviceArray:
        """Make a copy on the device of an array on the host."""
        array = DeviceArray(value.shape, value.dtype.name)
        array.write(value)
        return array

    def read(self) -> Array:
        """Copy the value to the host. This reports any earlier call that has failed unseen."""
        self.device.activate()
        self.device.raise_earlier_failure()
        return self.device.download(self.address, self.shape, self.dtype)

    def write(self, value: Array) -> None:
        """Queue a copy of a new value, of the same shape and dtype."""
        self.device.activate()
        self.device.upload(self.address, value)
