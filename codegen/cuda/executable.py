"""A plan's kernels on the GPU: laying out their memory, and making a call."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from symfx.graph import Variable
from symfx.graph.shared import SharedVariable
from symfx.util.dtypes import Array

from ..errors import GuardFailed
from ..kernel import Kernel
from ..memory import MemoryLayout, constants_of, nbytes
from ..policy import FusionPolicy
from ..printer import as_comment
from ..schedule import Schedule
from ..static_graph import Guard, StaticGraph
from ..work import KernelRecord, record_of
from . import blas
from .arena import SharedArena
from .arguments import ArgumentUploader
from .arrays import DeviceArray
from .capture import Replay
from .commands import Clear, Command, commands_of, flattened
from .device import api, get_device
from .launch import HEADER, WORD, FusedLaunch
from .launch_fusion import fuse_launches
from .residence import Addresses, Residence
from .tiles import CHUNK_BYTES

POLICY = FusionPolicy(
    operand_cost=0,
    trivial_cost=16,
    is_bound_by_memory=True,
    recent_readers=8,
    no_epilogue=blas.suits,
)
"""Every tile of a product loads its operands again, so they are stored first. Elsewhere, storing a
float and loading it again takes as long as dozens of operations."""


class Binding(NamedTuple):
    """The graphs that make a call, with the buffers at certain `addresses`."""

    key: object
    """All that decides those addresses."""
    place: int
    addresses: Addresses
    graphs: Replay


class CudaExecutable:
    """Runs a graph's kernels as a CUDA graph. They are compiled, and get memory, in the first call.

    A call uploads the arguments and launches that graph. It waits only to return an output, to learn
    whether a result is finite, or because another library can see memory that it uses. A guard that
    fires in a call that does not wait stays raised, so that this and the later calls update nothing,
    until the host next reads from the device and reports it.
    """

    def __init__(self, graph: StaticGraph) -> None:
        self.device = get_device()
        self.graph = graph
        self.schedule = schedule = Schedule(graph, POLICY)
        self.waits = bool(graph.outputs) or any(guard.node is None for guard in graph.guards)
        levels = fuse_launches(schedule.region, self.device.multiprocessors)
        program = commands_of(levels)
        self.commands = list(flattened(program, unroll=False))
        with self.device:
            self._arguments = ArgumentUploader(list(graph.arguments))

        # The arena holds these buffers, and after them the arguments.
        self._layout = MemoryLayout()
        totals = self._layout.append(schedule.totals, alignment=WORD)
        self._layout.append(schedule.outputs)
        # The kernels of a level may run at once, so they count as one step.
        steps = [[k for chain in chains for k in chain.all_kernels] for chains in levels]
        constants = constants_of(itertools.chain(*steps))
        elsewhere = {*graph.state, *graph.arguments, schedule.flag, *constants}
        self._layout.share(steps, elsewhere)
        clears = [Command([], Clear(schedule.totals[0], len(totals)))] if totals else []
        self._program = [*clears, *program]

        self._arena = SharedArena.shared()
        self.residence: Residence | None = None
        self._bindings: dict[int, Binding] = {}  # the latest, for each place of the arguments
        self._state_moves = -1
        self._state: dict[Variable, int] = {}
        self._shares_state = False

    def run(self, arguments: list[Array]) -> list[Array]:
        with self.device as device:
            if self.waits:
                device.raise_earlier_failure()
            is_seen = any(isinstance(array, DeviceArray) for array in arguments)
            binding, results = self._start(arguments, is_seen)
            binding.graphs.launch()
            self._arguments.release()

            outputs: list[Any] = results
            sources = [binding.addresses[x] for x in self.schedule.outputs]
            for result, source in zip(results, sources, strict=False):
                device.copy(result.address, source, result.nbytes)
            if is_seen or self._shares_state:
                device.wait()
            if self.graph.guards:
                if not self.waits:
                    device.unchecked[self._raise_if_failed] = None
                elif guard := self._failed_guard():
                    raise GuardFailed(guard)
            pairs = zip(sources, self.schedule.outputs, strict=True)
            return outputs or [device.download(at, x.static_shape, x.dtype) for at, x in pairs]

    def _start(self, arguments: Sequence[Any], may_lend: bool) -> tuple[Binding, list[DeviceArray]]:
        """Get all the memory of a call, and queue its arguments.

        The second result has an array for each output, if those are to stay on the device.
        """
        lent = self._lent(arguments) if may_lend else {}
        place = self._arguments.next_place()
        try:
            started = self._bind(place, lent), self._new_results()
        except MemoryError:
            started = None  # Its traceback holds memory, so the second try comes after this block.
        if started is None:
            self._arena.evict_all()
            started = self._bind(place, lent), self._new_results()
        if self._shares_state:  # Another library's streams may still be using it.
            api("cuCtxSynchronize")
        self._arguments.upload(self._arena.address + self._layout.size, arguments, lent)
        return started

    def _new_results(self) -> list[DeviceArray]:
        kept = self.schedule.outputs if self.graph.outputs_on_device else []
        return [DeviceArray(x.static_shape, x.dtype) for x in kept]

    def _lent(self, arguments: Sequence[Any]) -> dict[Variable, int]:
        """The addresses of the arguments that kernels can read where they lie."""
        buffers = [self.graph.state[x].buffer for x in self.graph.updates]
        updated = [buffer for buffer in buffers if isinstance(buffer, DeviceArray)]
        return {
            x: array.address
            for x, array in zip(self.graph.arguments, arguments, strict=True)
            if isinstance(array, DeviceArray)
            and array.address % CHUNK_BYTES == 0
            and not any(map(array.overlaps, updated))
        }

    def _bind(self, place: int, lent: dict[Variable, int]) -> Binding:
        """Make sure that every buffer has memory, and that the kernels point at it."""
        if self._state_moves != SharedVariable.moves:
            self._move_state()
        if self.residence is None:
            self.residence = Residence(self._program, self.schedule.flag, self._arguments.places)
        if self._arena.enter(self, self._layout.size + self._arguments.size):
            self._arguments.release_all()

        start = self._arena.address
        key = (self._state, start, lent)
        if place not in self._bindings or self._bindings[place].key != key:
            self._bindings.pop(place, None)
            addresses = {x: start + offset for x, offset in self._layout.offsets.items()}
            addresses |= self._arguments.addresses(start + self._layout.size, place)
            addresses |= self.residence.addresses | self._state | lent
            graphs = self.residence.bind(place, addresses)
            self._bindings[place] = Binding(key, place, addresses, graphs)
        return self._bindings[place]

    def _move_state(self) -> None:
        """Move the shared values to the device, and note where they lie."""
        addresses = {}
        for x, source in self.graph.state.items():
            if isinstance(source.buffer, np.ndarray):
                source.move(DeviceArray.of(source.buffer))
            assert isinstance(source.buffer, DeviceArray)
            addresses[x] = source.buffer.address
        if addresses != self._state:
            self._state = addresses
        self._shares_state = any(source.borrowed for source in self.graph.state.values())
        self._state_moves = SharedVariable.moves

    def evict(self) -> None:
        """Free the constants and the graphs, unless the flag beside them may hold a failure."""
        if self._raise_if_failed not in self.device.unchecked:
            self.residence = None
            self._bindings = {}

    def _failed_guard(self) -> Guard | None:
        """Wait for the device, and return the guard that has fired, if any. That lowers the flag."""
        assert self.residence is not None
        flag = self.schedule.flag
        address = self.residence.addresses[flag]
        code = int(self.device.download(address, [], flag.dtype))
        if not code:
            return None
        self.device.clear(address, nbytes(flag))
        return self.graph.guards[code - 1]

    def _raise_if_failed(self) -> None:
        if guard := self._failed_guard():
            raise guard.error(" in an earlier call, and that function has updated nothing since")

    def timed(self, arguments: list[Array]) -> list[float]:
        """Make a call without the CUDA graph, with an event after each command."""
        events: list[driver.CUevent] = []

        def mark() -> None:
            events.append(api("cuEventCreate", 0))
            api("cuEventRecord", events[-1], self.device.stream)

        with self.device as device:
            binding, _ = self._start(arguments, may_lend=True)
            assert self.residence is not None
            mark()
            self.residence.enqueue(self._program, binding.place, binding.addresses, mark)
            self._arguments.release()
            device.wait()

            seconds = {id(command): 0.0 for command in flattened(self._program, unroll=False)}
            commands = flattened(self._program, unroll=True)
            for command, (start, end) in zip(commands, itertools.pairwise(events), strict=True):
                seconds[id(command)] += api("cuEventElapsedTime", start, end) / 1e3
            for event in events:
                api("cuEventDestroy", event)
        return [seconds[id(command)] for command in self.commands]

    def records(self) -> list[KernelRecord]:
        records = []
        for kernels, work in self.commands:
            if isinstance(work, FusedLaunch):
                pairs = zip(kernels, work.sources, strict=True)
                records += [record_of(kernel, int(source.units)) for kernel, source in pairs]
            else:
                records.append(record_of(kernels[0])._replace(label=_label(kernels[0], work)))
        return records

    def listing(self, first: int = 0) -> list[tuple[list[Kernel], str]]:
        listing = []
        for number, (kernels, work) in enumerate(self.commands, first):
            if isinstance(work, FusedLaunch):
                source = work.source(f"kernel{number}", comments=True)
            else:
                source = as_comment(_label(kernels[0], work))
            listing.append((kernels, source))
        return listing

    def source(self, first: int = 0) -> str:
        return "\n\n".join([HEADER, *(source for _, source in self.listing(first))])


def _label(kernel: Kernel, work: object) -> str:
    return f"cuBLAS: {kernel.label}" if isinstance(work, blas.Gemm) else kernel.label
