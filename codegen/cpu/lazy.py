"""Small plans that are compiled only once they have run for about as long as that takes."""

from __future__ import annotations

import functools
import time
from dataclasses import replace

import numpy as np

from symfx.graph import Variable
from symfx.util.dtypes import HALF, Array
from symfx.util.locking import uninterrupted

from ..errors import GuardFailed
from ..inlining import size
from ..kernel import Kernel
from ..memory import constants_of
from ..schedule import Region, Schedule
from ..static_graph import StaticGraph
from ..work import KernelRecord, Stopwatch, operations_of, record_of
from .compiled import POLICY, CompiledKernels
from .emulator import Emulator, passes_of
from .executable import CpuExecutable

PATIENCE = 0.05
"""The seconds of emulation, for each kernel, after which a plan is compiled."""
SMALL = 10_000_000
"""The most operations in a call, for each kernel, that are emulated at all."""
PASS = 20_000
"""How many operations take as long as one pass of NumPy through a small kernel."""
MULTIPLY_ADDS = 10
"""How many of a product's multiply-adds count as one operation."""


def lazy_executable(graph: StaticGraph, spent: Stopwatch) -> LazyExecutable | CpuExecutable:
    """An executable that is lazy if the plan is small, which depends on its shapes alone."""
    ordered = replace(graph, ordered=True)
    schedule = Schedule(ordered, POLICY)
    if _is_worth_emulating(schedule.kernels):
        return LazyExecutable(ordered, schedule, spent)
    for kernel in schedule.kernels:  # The first call compiles, so sums need no particular order.
        kernel.ordered = graph.ordered
    return CpuExecutable(CompiledKernels(graph, schedule))


def _is_worth_emulating(kernels: list[Kernel]) -> bool:
    cost = 0
    for kernel in kernels:
        if kernel.call:
            return False
        operations = operations_of(kernel) // (MULTIPLY_ADDS if kernel.is_matmul else 1)
        cost += (operations + PASS * passes_of(kernel)) * kernel.repeats
    return cost <= SMALL * len(kernels)


class LazyExecutable:
    """Emulates a small plan's kernels at first, and compiles them once that has taken long enough.

    Both ways of running it add float terms in order, so the moment of the change has no effect on
    any result.
    """

    def __init__(self, graph: StaticGraph, schedule: Schedule, spent: Stopwatch) -> None:
        self.spent = spent
        self.graph = graph
        self.schedule = schedule
        self.emulators = {kernel: Emulator(kernel) for kernel in schedule.kernels}
        self.patience = PATIENCE * len(self.emulators)

    @functools.cached_property
    def compiled(self) -> CpuExecutable:
        """The same kernels, compiled."""
        return CpuExecutable(CompiledKernels(self.graph, self.schedule))

    def run(self, arguments: list[Array]) -> list[Array]:
        if self.spent.seconds > self.patience:
            return self.compiled.run(arguments)
        start = time.perf_counter()
        outputs = self._emulate_call(arguments)
        self.spent.seconds += time.perf_counter() - start
        return outputs

    def _emulate_call(self, arguments: list[Array]) -> list[Array]:
        graph = self.graph
        schedule = self.schedule
        outputs = [np.empty(x.static_shape, x.dtype) for x in schedule.outputs]
        arrays = dict(zip([*graph.arguments, *schedule.outputs], arguments + outputs, strict=True))
        arrays |= {x: x.data for x in constants_of(schedule.kernels)}
        for x, source in graph.state.items():
            # Updates go to copies, so that an interrupted call changes nothing.
            arrays[x] = source.on_host().copy() if x in graph.updates else source.on_host()
        memory = EmulatedMemory({x: _flat(array) for x, array in arrays.items()})

        with np.errstate(all="ignore"):
            self._emulate(schedule.region, memory)
        (code,) = memory[schedule.flag]
        if code:
            raise GuardFailed(graph.guards[code - 1])
        with uninterrupted():
            for x in graph.updates:
                graph.state[x].on_host()[...] = arrays[x]
        return outputs

    def _emulate(self, region: Region, memory: EmulatedMemory) -> None:
        for _ in range(region.count):
            for item in region.items:
                if isinstance(item, Region):
                    self._emulate(item, memory)
                else:
                    self.emulators[item].run(memory)

    def listing(self) -> list[tuple[list[Kernel], str]]:
        return self.compiled.listing()

    def records(self) -> list[KernelRecord]:
        return [record_of(kernel) for kernel in self.schedule.kernels]

    def timed(self, arguments: list[Array]) -> list[float]:
        return self.compiled.timed(arguments)

    def source(self, first: int = 0) -> str:
        return self.compiled.source(first)


class EmulatedMemory(dict[Variable, Array]):
    """A flat array for each buffer. That of a temporary appears, as zeros, when it is first used."""

    def __missing__(self, x: Variable) -> Array:
        return self.setdefault(x, _flat(np.zeros(size(x), x.dtype)))


def _flat(array: Array) -> Array:
    """View an array as kernels do: without a shape, and a float16 as its bits."""
    return array.reshape(-1).view(HALF if array.dtype == "float16" else array.dtype)
