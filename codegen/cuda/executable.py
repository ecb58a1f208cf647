"""A plan's kernels, bound to device memory and captured as a CUDA graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from cuda.bindings import driver

from symfx.graph import Variable
from symfx.graph.shared import SharedVariable
from symfx.util.dtypes import Array

from ..errors import GuardFailed
from ..kernel import Kernel
from ..memory import MemoryLayout, constants_of, nbytes
from ..printer import as_comment
from ..schedule import Schedule
from ..static_graph import Guard, StaticGraph
from . import blas
from .arguments import ArgumentUploader
from .device import DeviceArray, api, get_device
from .emitter import THREADS
from .external import UserLaunch
from .launch import HEADER, FusedLaunch
from .launch_fusion import Chain, fuse_launches
from .loader import load_kernels
from .templates import emit_kernel

OPERAND_COST = 0
"""Every tile of a product loads its operands again, so they are stored first."""
WORD = 8
"""The bytes of an entry in a launch's table, and of the largest total of a side reduction."""


class Command(NamedTuple):
    """One piece of work for the device's stream, and the kernels that it does."""

    kernels: list[Kernel]
    work: FusedLaunch | blas.Gemm | UserLaunch


class CommandLoop(NamedTuple):
    """A loop. The CUDA graph holds its commands once for each step."""

    times: int
    body: list[Command | CommandLoop]


class GraphInstance:
    """An instantiated CUDA graph, which the driver frees with this object."""

    def __init__(self, graph: driver.CUgraph) -> None:
        self.handle = api("cuGraphInstantiate", graph, 0)
        get_device().release_with(self, "cuGraphExecDestroy", self.handle)


class CudaExecutable:
    """Compiles a graph's kernels, and runs them as one CUDA graph.

    A call uploads the arguments and launches that graph. It waits only to return an output, or to
    learn whether a result is finite. A guard that fires in a call that does not wait stays raised,
    so that this and the later calls update nothing, until the host next reads from the device and
    reports it.
    """

    def __init__(self, graph: StaticGraph) -> None:
        self.device = get_device()
        self.device.activate()
        self.graph = graph
        self.schedule = Schedule(graph, OPERAND_COST, no_epilogue=blas.suits)
        self.waits = bool(graph.outputs) or any(guard.node is None for guard in graph.guards)
        self.starts_early = self.device.capability >= (9, 0)

        levels = fuse_launches(self.schedule.region)
        self.program = self._program(levels)
        self.commands = list(_flattened(self.program, unroll=False))
        self.launches = [work for _, work in self.commands if isinstance(work, FusedLaunch)]
        self.functions = dict(zip(self.launches, load_kernels(self.launches), strict=True))

        self._allocate(levels)
        self.arguments = ArgumentUploader(list(graph.arguments))
        # Each place of the arguments has its own copy of the launches' tables, and its own graph.
        self._entries = [entry for launch in self.launches for entry in launch.table]
        self._tables = [DeviceArray([len(self._entries)], "int64") for _ in self.arguments.places]
        self._instances: list[GraphInstance] = []
        self._captured_addresses: list[int] | None = None
        self._state_moves = -1

    def _program(self, levels: list[list[Chain]]) -> list[Command | CommandLoop]:
        """List the commands of a call, or of one step of a loop."""
        program: list[Command | CommandLoop] = []
        for chains in levels:
            program += self._commands([chain for chain in chains if chain.kernels])
            for chain in chains:
                if chain.loop:
                    body = self._program(fuse_launches(chain.loop))
                    program.append(CommandLoop(chain.loop.count, body))
        return program

    def _commands(self, chains: list[Chain]) -> list[Command]:
        """Make one launch of independent chains, but a command of each kernel that is not generated."""
        kernels = []
        sources = []
        others = []
        multiprocessors = self.device.multiprocessors
        for chain in chains:
            first = chain.kernels[0]
            work = UserLaunch(first) if first.call else blas.gemm_of(first)
            if work is None:
                kernels += chain.kernels
                sources.append(
                    [emit_kernel(k, multiprocessors, chain.mapping) for k in chain.kernels]
                )
            else:
                others.append(Command([first], work))
        if not sources:
            return others
        return [Command(kernels, FusedLaunch(sources, self.starts_early)), *others]

    def _allocate(self, levels: list[list[Chain]]) -> None:
        """Put every buffer but the state and the arguments in one allocation, and fill the constants."""
        schedule = self.schedule
        constants = constants_of(schedule.kernels)
        layout = MemoryLayout()
        layout.append([schedule.flag, *schedule.outputs, *constants])
        self._totals = layout.append(schedule.totals, alignment=WORD)
        # The kernels of a level may run at once, so they count as one step.
        steps = [[k for chain in chains for k in chain.all_kernels] for chains in levels]
        layout.share(steps, elsewhere={*self.graph.state, *self.graph.arguments})

        self.arena = DeviceArray([layout.size], "uint8")
        self.addresses = {x: self.arena.address + offset for x, offset in layout.offsets.items()}
        self._clear_flag()
        for constant in constants:
            self.device.upload(self.addresses[constant], constant.data)

    def _clear_flag(self) -> None:
        self.device.clear(self.addresses[self.schedule.flag], nbytes(self.schedule.flag))

    def _enqueue(self, place: int, after_each: Callable[[], None] | None = None) -> None:
        """Queue one call's work, with its arguments in one of their places."""
        tables = {}
        address = self._tables[place].address
        for launch in self.launches:
            tables[launch] = address
            address += WORD * len(launch.table)

        self.device.clear(self.arena.address + self._totals.start, len(self._totals))
        follows_launch = False
        for _, work in _flattened(self.program, unroll=True):
            if isinstance(work, FusedLaunch):
                self._launch(work, tables[work], starts_early=follows_launch and self.starts_early)
            else:
                work.launch(self.addresses | self.arguments.places[place])
            follows_launch = isinstance(work, FusedLaunch) and after_each is None
            if after_each is not None:
                after_each()

    def _launch(self, launch: FusedLaunch, table: int, starts_early: bool) -> None:
        # The driver takes a list of pointers to the kernel's arguments, and copies them at once.
        argument = np.array([table], "int64")
        pointers = np.array([argument.ctypes.data], "int64")
        config = _configuration(launch, self.device.stream, starts_early)
        api("cuLaunchKernelEx", config, self.functions[launch], pointers.ctypes.data, 0)

    def _capture(self, place: int) -> GraphInstance:
        """Record one call's work as a CUDA graph."""
        stream = self.device.stream
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        api("cuStreamBeginCapture", stream, mode)
        try:
            self._enqueue(place)
        finally:
            captured = api("cuStreamEndCapture", stream)
        instance = GraphInstance(captured)
        api("cuGraphDestroy", captured)
        return instance

    def _bind_state(self) -> None:
        """Move the shared values to the device, and point the kernels at them."""
        for x, source in self.graph.state.items():
            if isinstance(source.buffer, np.ndarray):
                source.move(DeviceArray.of(source.buffer))
            assert isinstance(source.buffer, DeviceArray)
            self.addresses[x] = source.buffer.address
        for table, places in zip(self._tables, self.arguments.places, strict=True):
            addresses = self.addresses | places
            words = [addresses[x] if isinstance(x, Variable) else x for x in self._entries]
            table.write(np.array(words, "int64"))

        # cuBLAS and users' kernels read no table, so the CUDA graphs hold their addresses.
        foreign = [work.kernel for _, work in self.commands if not isinstance(work, FusedLaunch)]
        held = [self.addresses.get(x, 0) for kernel in foreign for x in kernel.buffers]
        if held != self._captured_addresses:
            self._instances = [self._capture(place) for place in range(len(self._tables))]
            self._captured_addresses = held
        self._state_moves = SharedVariable.moves

    def run(self, arguments: list[Array]) -> list[Array]:
        device = self.device
        device.activate()
        if self.waits:
            device.raise_earlier_failure()
        if self._state_moves != SharedVariable.moves:
            self._bind_state()
        place = self.arguments.upload(arguments)
        api("cuGraphLaunch", self._instances[place].handle, device.stream)
        self.arguments.release()
        if self.graph.guards:
            if not self.waits:
                device.unchecked[self._raise_if_failed] = None
            elif guard := self._failed_guard():
                raise GuardFailed(guard)
        return [
            device.download(self.addresses[x], x.static_shape, x.dtype)
            for x in self.schedule.outputs
        ]

    def _failed_guard(self) -> Guard | None:
        """Wait for the device, and return the guard that has fired, if any. That lowers the flag."""
        flag = self.schedule.flag
        code = int(self.device.download(self.addresses[flag], [], flag.dtype))
        if not code:
            return None
        self._clear_flag()
        return self.graph.guards[code - 1]

    def _raise_if_failed(self) -> None:
        if guard := self._failed_guard():
            raise guard.error(" in an earlier call, and that function has updated nothing since")

    def timed(self, arguments: list[Array]) -> list[float]:
        """Make a call without the CUDA graph, with an event after each command."""
        device = self.device
        device.activate()
        self._bind_state()
        events: list[driver.CUevent] = []

        def mark() -> None:
            events.append(api("cuEventCreate", 0))
            api("cuEventRecord", events[-1], device.stream)

        place = self.arguments.upload(arguments)
        mark()
        self._enqueue(place, after_each=mark)
        self.arguments.release()
        api("cuStreamSynchronize", device.stream)

        seconds = {id(command): 0.0 for command in self.commands}
        commands = _flattened(self.program, unroll=True)
        for command, (start, end) in zip(commands, itertools.pairwise(events), strict=True):
            seconds[id(command)] += api("cuEventElapsedTime", start, end) / 1e3
        for event in events:
            api("cuEventDestroy", event)
        return list(seconds.values())

    def listing(self) -> list[tuple[list[Kernel], str]]:
        listing = []
        for number, (kernels, work) in enumerate(self.commands):
            if isinstance(work, FusedLaunch):
                source = work.source(f"kernel{number}", comments=True)
            elif isinstance(work, blas.Gemm):
                source = as_comment(f"cuBLAS: {work.kernel.label}")
            else:
                source = as_comment(work.kernel.label)
            listing.append((kernels, source))
        return listing

    def source(self) -> str:
        return "\n\n".join([HEADER, *(source for _, source in self.listing())])


def _flattened(program: list[Command | CommandLoop], unroll: bool) -> Iterator[Command]:
    """Yield a program's commands. Those of a loop come once, or with `unroll` once for each step."""
    for item in program:
        if isinstance(item, Command):
            yield item
        else:
            for _ in range(item.times if unroll else 1):
                yield from _flattened(item.body, unroll)


def _configuration(
    launch: FusedLaunch, stream: driver.CUstream, starts_early: bool
) -> driver.CUlaunchConfig:
    """Describe a launch to the driver. One that starts early waits for its predecessor by itself."""
    early = driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = THREADS, 1, 1
    config.sharedMemBytes = launch.shared_bytes
    config.hStream = stream
    config.attrs = [early]
    config.numAttrs = 1 if starts_early else 0
    return config
