"""The GPU, through the driver API: one context, its streams, and memory."""

from __future__ import annotations

import functools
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

    The driver may be called only within `with device:`. That makes the GPU's context current, and
    afterwards puts back the one that the thread had, from which PyTorch takes its current device.
    """

    def __init__(self) -> None:
        api("cuInit", 0)
        ordinal = self.ordinal = mpi_env.local_rank() % api("cuDeviceGetCount")
        self._process = os.getpid()
        self._context = api("cuDevicePrimaryCtxRetain", ordinal)

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(api("cuDeviceGetAttribute", which, ordinal))

        name, _, _ = api("cuDeviceGetName", 256, ordinal).partition(b"\0")
        self.name: str = name.decode()
        major = attribute("COMPUTE_CAPABILITY_MAJOR")
        minor = attribute("COMPUTE_CAPABILITY_MINOR")
        self.capability = (major, minor)
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        """The most shared memory that a block may have."""
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        with self:
            self.stream = api("cuStreamCreate", flags)
            self.upload_stream = api("cuStreamCreate", flags)
        self.unchecked: dict[Callable[[], None], None] = {}
        """For each launch that may have failed unseen, a function that raises if it did."""

    def __enter__(self) -> Device:
        if os.getpid() != self._process:
            raise DeviceError("CUDA does not survive a fork; start processes with 'spawn'")
        api("cuCtxPushCurrent", self._context)
        return self

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def wait(self) -> None:
        """Wait until the work that is queued has been done."""
        api("cuStreamSynchronize", self.stream)

    def upload(self, address: int, array: Array, stream: driver.CUstream | None = None) -> None:
        """Queue a copy to the device. The driver has read the array when this returns.

        It reads ordinary memory at once, but page-locked memory only when the stream gets there.
        """
        if array.size:
            stream = stream or self.stream
            api("cuMemcpyHtoDAsync", address, address_of(array), array.nbytes, stream)
            if _is_page_locked(array):
                api("cuStreamSynchronize", stream)

    def copy(self, target: int, source: int, size: int) -> None:
        """Queue a copy of `size` bytes within the device."""
        if size:
            api("cuMemcpyDtoDAsync", target, source, size, self.stream)

    def download(self, address: int, shape: Sequence[int], dtype: str) -> Array:
        """Copy an array from the device, once the work that is queued has been done."""
        array = np.empty(shape, dtype)
        if array.size:
            api("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self.stream)
            self.wait()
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
                driver.cuCtxPushCurrent(self._context)
                getattr(driver, function)(handle)
                driver.cuCtxPopCurrent()

        weakref.finalize(owner, release).atexit = False


def _is_page_locked(array: Array) -> bool:
    """Whether the driver knows an array's memory, as it does that of PyTorch's pinned tensors."""
    which = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    status, _ = driver.cuPointerGetAttribute(which, address_of(array))
    return not status


@functools.cache
def get_device() -> Device:
    """Return this process's GPU, which is set up on first use."""
    return Device()
