"""Getting a call's arguments to the device."""

from __future__ import annotations

from typing import Any

import numpy as np
from cuda.bindings import driver

from symfx.graph import Variable
from symfx.util.dtypes import Array

from ..memory import MemoryLayout, nbytes
from .device import DeviceArray, api, get_device

SMALL = 16 << 10  # bytes


class ArgumentUploader:
    """Small arguments travel together, in one copy. If there are large ones, all go by a second
    stream to two places in turn, so that they arrive while the previous call still runs."""

    def __init__(self, variables: list[Variable]) -> None:
        self.device, layout = get_device(), MemoryLayout()
        small = [x for x in variables if nbytes(x) <= SMALL]
        self.packed = np.zeros(len(layout.append(small, alignment=16)), "uint8")
        layout.append(x for x in variables if x not in small)
        self.views = [
            (i, np.ndarray(x.static_shape, x.dtype, self.packed.data, layout.offsets[x]))
            for i, x in enumerate(variables)
            if x in small
        ]
        self.large = [(i, layout.offsets[x]) for i, x in enumerate(variables) if x not in small]
        self.memory = [DeviceArray([layout.size], "uint8") for _ in range(2 if self.large else 1)]
        self.places = [{x: m.address + at for x, at in layout.offsets.items()} for m in self.memory]
        self.turn = 0
        self.arrived, *self.free = [self._event() for _ in range(3)] if self.large else [None]

    def _event(self) -> Any:
        event = api("cuEventCreate", driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self.device.release_with(self, "cuEventDestroy", event)
        return event

    def upload(self, arrays: list[Array]) -> int:
        """Returns which of `places` the next work on the device's stream finds them in."""
        device = self.device
        for i, view in self.views:
            view[...] = arrays[i]
        if not self.large:
            device.upload(self.memory[0].address, self.packed)
            return 0
        self.turn ^= 1
        base, stream = self.memory[self.turn].address, device.upload_stream
        api("cuStreamWaitEvent", stream, self.free[self.turn], 0)
        device.upload(base, self.packed, stream)
        for i, offset in self.large:
            device.upload(base + offset, arrays[i], stream)
        api("cuEventRecord", self.arrived, stream)
        api("cuStreamWaitEvent", device.stream, self.arrived, 0)
        return self.turn

    def release(self) -> None:
        """The work that is queued so far is the last to read them."""
        if self.large:
            api("cuEventRecord", self.free[self.turn], self.device.stream)
