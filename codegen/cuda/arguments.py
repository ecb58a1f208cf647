"""Getting a call's arguments to the device."""

from __future__ import annotations

import numpy as np
from cuda.bindings import driver

from symfx.graph import Variable
from symfx.util.dtypes import Array

from ..memory import MemoryLayout, nbytes
from .device import DeviceArray, api, get_device

SMALL = 16 * 1024
"""The most bytes of an argument that is packed with the others."""


class ArgumentUploader:
    """Owns the device's memory for a plan's arguments, and fills it for each call.

    Small arguments travel together, in one copy. If there are large ones, all go by a second stream
    to two places in turn, so that they arrive while the previous call still runs.
    """

    def __init__(self, variables: list[Variable]) -> None:
        self._device = get_device()
        small = {i: x for i, x in enumerate(variables) if nbytes(x) <= SMALL}
        large = {i: x for i, x in enumerate(variables) if i not in small}
        layout = MemoryLayout()
        self._packed = np.zeros(len(layout.append(small.values(), alignment=16)), "uint8")
        layout.append(large.values())
        self._small_views = [
            (i, np.ndarray(x.static_shape, x.dtype, self._packed.data, layout.offsets[x]))
            for i, x in small.items()
        ]
        self._large_offsets = [(i, layout.offsets[x]) for i, x in large.items()]

        self._memory = [DeviceArray([layout.size], "uint8") for _ in range(2 if large else 1)]
        self.places = [
            {x: memory.address + offset for x, offset in layout.offsets.items()}
            for memory in self._memory
        ]
        """The address of each argument, in each of the places."""
        self._turn = 0
        if large:
            self._arrived = self._event()
            self._free = [self._event() for _ in self._memory]

    def _event(self) -> driver.CUevent:
        event = api("cuEventCreate", driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self._device.release_with(self, "cuEventDestroy", event)
        return event

    def upload(self, arrays: list[Array]) -> int:
        """Queue the copies, and return in which of `places` the device's next work finds them."""
        device = self._device
        for i, view in self._small_views:
            view[...] = arrays[i]
        if not self._large_offsets:
            device.upload(self._memory[0].address, self._packed)
            return 0
        self._turn = 1 - self._turn
        base = self._memory[self._turn].address
        stream = device.upload_stream
        api("cuStreamWaitEvent", stream, self._free[self._turn], 0)
        device.upload(base, self._packed, stream)
        for i, offset in self._large_offsets:
            device.upload(base + offset, arrays[i], stream)
        api("cuEventRecord", self._arrived, stream)
        api("cuStreamWaitEvent", device.stream, self._arrived, 0)
        return self._turn

    def release(self) -> None:
        """Note that the work which is queued so far is the last to read the latest arguments."""
        if self._large_offsets:
            api("cuEventRecord", self._free[self._turn], self._device.stream)
