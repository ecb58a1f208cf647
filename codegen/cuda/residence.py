"""What a plan has on the device beside the arena: its constants, its tables and its CUDA graphs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import numpy as np

from symfx.graph import Variable

from ..memory import MemoryLayout, constants_of
from . import blas
from .arrays import DeviceArray
from .capture import Replay, capture
from .commands import Commands, flattened
from .device import get_device
from .launch import WORD, FusedLaunch
from .loader import launch_kernel, load_kernels

MOST_CAPTURES = 8
"""For how many sets of addresses a plan keeps its graphs. Arguments on the device may have several."""

Addresses = Mapping[Variable, int]


class Residence:
    """Loads a program's kernels, and binds them to memory.

    Generated kernels find their buffers in a table, of which each of the arguments' `places` has a
    copy. cuBLAS and users' kernels read no table, so the CUDA graphs hold their addresses.
    """

    def __init__(self, program: Commands, flag: Variable, places: int) -> None:
        self._device = get_device()
        self._program = program
        commands = list(flattened(program, unroll=False))
        launches = [work for _, work in commands if isinstance(work, FusedLaunch)]
        self.functions = dict(zip(launches, load_kernels(launches), strict=True))
        if any(isinstance(work, blas.Gemm) for _, work in commands):
            blas.handle()
        self._held = [
            x for _, work in commands if not isinstance(work, FusedLaunch) for x in work.buffers
        ]
        self._entries: list[Variable | int] = []
        self._rows: dict[FusedLaunch, int] = {}  # where each launch's part of a table starts
        for launch in launches:
            self._rows[launch] = WORD * len(self._entries)
            self._entries += launch.table
        self._tables = [DeviceArray([len(self._entries)], "int64") for _ in range(places)]
        self._captures: dict[tuple[int, ...], Replay] = {}

        constants = constants_of(kernel for kernels, _ in commands for kernel in kernels)
        layout = MemoryLayout()
        layout.append([flag, *constants])
        self._memory = DeviceArray([layout.size], "uint8")
        self.addresses = {x: self._memory.address + at for x, at in layout.offsets.items()}
        """The address of the flag and of each constant."""
        self._device.upload(self.addresses[flag], np.zeros((), flag.dtype))
        for constant in constants:
            self._device.upload(self.addresses[constant], constant.data)

    def bind(self, place: int, addresses: Addresses) -> Replay:
        """Point the kernels at their buffers, and return the graphs that then make one call."""
        words = [addresses[x] if isinstance(x, Variable) else x for x in self._entries]
        self._tables[place].write(np.array(words, "int64"))
        key = (place, *(addresses[x] for x in self._held))
        if key not in self._captures:
            if len(self._captures) == MOST_CAPTURES:
                del self._captures[next(iter(self._captures))]
            enqueue = functools.partial(self.enqueue, place=place, addresses=addresses)
            self._captures[key] = capture(self._program, enqueue)
        return self._captures[key]

    def enqueue(
        self,
        program: Commands,
        place: int,
        addresses: Addresses,
        after_each: Callable[[], None] | None = None,
    ) -> None:
        """Queue some of the plan's commands, with the arguments in one of their places."""
        follows_launch = False
        for _, work in flattened(program, unroll=True):
            if isinstance(work, FusedLaunch):
                table = self._tables[place].address + self._rows[work]
                launch_kernel(self.functions[work], work, table, follows_launch)
            else:
                work.launch(addresses)
            follows_launch = isinstance(work, FusedLaunch) and after_each is None
            if after_each is not None:
                after_each()
