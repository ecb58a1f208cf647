"""Small plans that are compiled only once they have run for about as long as that takes."""

from __future__ import annotations

import functools
import time
from dataclasses import replace

import numpy as np

from symfx.graph import Variable
from symfx.util.dtypes import Array
from symfx.util.locking import uninterrupted

from ..errors import GuardFailed
from ..inlining import size
from ..kernel import Kernel
from ..memory import constants_of
from ..schedule import Region, Schedule
from ..static_graph import StaticGraph
from ..work import Stopwatch, work_of
from .emulator import Emulator
from .executable import OPERAND_COST, CpuExecutable

PATIENCE = 0.05  # seconds of emulation for each kernel
PASS = 20_000  # operations that take as long as one pass of NumPy through a small kernel
SMALL = 10_000_000  # operations in a call, for each kernel
MULTIPLY_ADDS = 10  # of a product that count as one operation


class LazyExecutable:
    """Whether a plan is small depends on its shapes alone. If it is, both ways of running it add
    float terms in order, so the moment of the change has no effect on any result."""

    def __init__(self, graph: StaticGraph, spent: Stopwatch) -> None:
        self.spent, self.graph = spent, replace(graph, ordered=True)
        self.schedule = Schedule(self.graph, OPERAND_COST)
        self.emulators = {kernel: Emulator(kernel) for kernel in self.schedule.kernels}
        self.patience = PATIENCE * len(self.emulators)
        cost = sum(
            work_of(k).operations / (MULTIPLY_ADDS if k.is_matmul else 1)
            + PASS * e.passes * k.repeats
            for k, e in self.emulators.items()
        )
        if cost > SMALL * len(self.emulators) or any(kernel.call for kernel in self.emulators):
            self.patience = -1
            for kernel in self.emulators:
                kernel.ordered = graph.ordered

    @functools.cached_property
    def compiled(self) -> CpuExecutable:
        return CpuExecutable(self.graph, self.schedule)

    def run(self, arguments: list[Array]) -> list[Array]:
        if self.spent.seconds > self.patience:
            return self.compiled.run(arguments)
        start, graph, plan = time.perf_counter(), self.graph, self.schedule
        outputs = [np.empty(x.static_shape, x.dtype) for x in plan.outputs]
        arrays = dict(zip([*graph.arguments, *plan.outputs], arguments + outputs, strict=True))
        arrays |= {x: x.data for x in constants_of(plan.kernels)}
        for x, source in graph.state.items():  # so that an interrupted call changes nothing
            arrays[x] = source.on_host().copy() if x in graph.updates else source.on_host()
        memory = EmulatedMemory({x: _flat(array) for x, array in arrays.items()})
        with np.errstate(all="ignore"):
            self._emulate(plan.region, memory)
        if code := memory[plan.flag][0]:
            raise GuardFailed(graph.guards[code - 1])
        with uninterrupted():
            for x in graph.updates:
                graph.state[x].on_host()[...] = arrays[x]
        self.spent.seconds += time.perf_counter() - start
        return outputs

    def _emulate(self, block: Region, memory: EmulatedMemory) -> None:
        for _ in range(block.count):
            for item in block.items:
                if isinstance(item, Region):
                    self._emulate(item, memory)
                else:
                    self.emulators[item].run(memory)

    def listing(self) -> list[tuple[list[Kernel], str]]:
        return self.compiled.listing()

    def timed(self, arguments: list[Array]) -> list[float]:
        return self.compiled.timed(arguments)

    def source(self) -> str:
        return self.compiled.source()


class EmulatedMemory(dict[Variable, Array]):
    def __missing__(self, x: Variable) -> Array:
        return self.setdefault(x, _flat(np.zeros(size(x), x.dtype)))


def _flat(array: Array) -> Array:
    return array.reshape(-1).view("uint16" if array.dtype == "float16" else array.dtype)
