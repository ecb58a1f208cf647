"""Getting a call's arguments to the device."""

from __future__ import annotations

from collections.abc import Container, Sequence

import numpy as np
from cuda.bindings import driver

from symfx.graph import Variable
from symfx.util.dtypes import Array

from ..memory import MemoryLayout, nbytes
from .arrays import DeviceArray
from .device import api, get_device

SMALL = 16 * 1024
"""The most bytes of an argument that is packed with the others."""


class ArgumentUploader:
    """Lays out a plan's arguments in `size` bytes of the device, and fills those for each call.

    Small arguments travel together, in one copy. If there are large ones, all go by a second stream
    to two places in turn, so that they arrive while the previous call still runs.
    """

    def __init__(self, variables: list[Variable]) -> None:
        self._device = get_device()
        self._variables = variables
        small = {i: x for i, x in enumerate(variables) if nbytes(x) <= SMALL}
        self._large = [i for i in range(len(variables)) if i not in small]
        layout = self._layout = MemoryLayout()
        self._packed = np.zeros(len(layout.append(small.values(), alignment=16)), "uint8")
        layout.append(variables[i] for i in self._large)
        self._offsets = [layout.offsets[x] for x in variables]
        self._small_views = [
            (i, np.ndarray(x.static_shape, x.dtype, self._packed.data, layout.offsets[x]))
            for i, x in small.items()
        ]

        self.places = 2 if self._large else 1
        self.size = self.places * layout.size
        self._turn = 0
        self._arrived = self._event() if self._large else None
        self._free = [self._event() for _ in range(self.places) if self._large]

    def _event(self) -> driver.CUevent:
        event = api("cuEventCreate", driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self._device.release_with(self, "cuEventDestroy", event)
        return event

    def addresses(self, start: int, place: int) -> dict[Variable, int]:
        """The address of each argument in one of the places, if the memory begins at `start`."""
        start += place * self._layout.size
        return {x: start + offset for x, offset in self._layout.offsets.items()}

    def next_place(self) -> int:
        """Choose the place of the coming call's arguments."""
        self._turn = (self._turn + 1) % self.places
        return self._turn

    def upload(
        self, start: int, arrays: Sequence[Array | DeviceArray], lent: Container[Variable]
    ) -> None:
        """Queue the copies to the chosen place. Kernels read those that are `lent` where they lie."""
        device = self._device
        start += self._turn * self._layout.size
        on_device = {i: x for i, x in enumerate(arrays) if isinstance(x, DeviceArray)}
        small = [(view, arrays[i]) for i, view in self._small_views if i not in on_device]
        for view, array in small:
            view[...] = array

        stream = device.upload_stream if self._large else device.stream
        if self._large:
            api("cuStreamWaitEvent", stream, self._free[self._turn], 0)
        if small:
            device.upload(start, self._packed, stream)
        for i in self._large:
            if isinstance(array := arrays[i], np.ndarray):
                device.upload(start + self._offsets[i], array, stream)
        if self._large:
            api("cuEventRecord", self._arrived, stream)
            api("cuStreamWaitEvent", device.stream, self._arrived, 0)

        for i, source in on_device.items():
            if self._variables[i] not in lent:
                device.copy(start + self._offsets[i], source.address, source.nbytes)

    def release(self) -> None:
        """Note that the work which is queued so far is the last to read the latest arguments."""
        if self._large:
            api("cuEventRecord", self._free[self._turn], self._device.stream)

    def release_all(self) -> None:
        """Note that the work which is queued so far may use the memory of every place."""
        for event in self._free:
            api("cuEventRecord", event, self._device.stream)
