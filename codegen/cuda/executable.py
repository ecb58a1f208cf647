"""A plan's kernels, bound to device memory and captured as a CUDA graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from symfx.graph import Variable
from symfx.graph.shared import SharedVariable
from symfx.util.dtypes import Array

from ..errors import GuardFailed
from ..kernel import Kernel
from ..memory import MemoryLayout, constants_of
from ..schedule import Region, Schedule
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

OPERAND_COST = 0  # every tile of a product loads its operands again, so they are stored first


class Command(NamedTuple):
    kernels: list[Kernel]
    work: FusedLaunch | blas.Gemm | UserLaunch


class CommandLoop(NamedTuple):
    """A loop. The graph holds its launches once for each step."""

    times: int
    steps: list[Command | CommandLoop]


def _unrolled(steps: list[Command | CommandLoop], once: bool = False) -> Iterator[Command]:
    for step in steps:
        if isinstance(step, Command):
            yield step
        else:
            for _ in range(1 if once else step.times):
                yield from _unrolled(step.steps, once)


def _written_elsewhere(kernel: Kernel) -> blas.Gemm | UserLaunch | None:
    return UserLaunch(kernel) if kernel.call else blas.gemm_of(kernel)


class CudaExecutable:
    """A call uploads the arguments and launches the graph. It waits only to return an output.

    A guard that fires in a call with no output stays raised, so that this and the later calls
    update nothing, until the host next reads from the device and reports it.
    """

    def __init__(self, graph: StaticGraph) -> None:
        self.device = device = get_device()
        device.activate()
        self.graph = graph
        self.schedule = plan = Schedule(graph, OPERAND_COST, blas.suits)
        levels = fuse_launches(plan.region)
        self.starts_early = device.capability >= (9, 0)
        self.program = self._steps(levels)
        self.steps = list(_unrolled(self.program, once=True))
        self.launches = [step.work for step in self.steps if isinstance(step.work, FusedLaunch)]
        self.functions = dict(zip(self.launches, load_kernels(self.launches), strict=True))

        constants, layout = constants_of(plan.kernels), MemoryLayout()
        layout.append([plan.flag, *plan.outputs, *constants])
        self.zeroed = layout.append(plan.totals, alignment=8)
        steps = [
            [k for chain in level_chains for k in (chain.loop or chain).kernels]
            for level_chains in levels
        ]
        layout.share(steps, {*graph.state, *graph.arguments})
        self.arena = DeviceArray([layout.size], "uint8")
        self.addresses = {x: self.arena.address + at for x, at in layout.offsets.items()}
        device.clear(self.addresses[plan.flag], 4)
        for constant in constants:
            device.upload(self.addresses[constant], constant.data)
        self.arguments = ArgumentUploader(list(graph.arguments))
        self.entries = [entry for launch in self.launches for entry in launch.table]
        self.tables = [DeviceArray([len(self.entries)], "int64") for _ in self.arguments.places]
        self.captured: list[Any] = []
        self.fixed: list[int] | None = None  # the addresses that the captured graphs hold
        self.moves = -1
        self.waits = bool(graph.outputs) or any(guard.node is None for guard in graph.guards)

    def _steps(self, levels: list[list[Chain]]) -> list[Command | CommandLoop]:
        steps: list[Command | CommandLoop] = []
        for level_chains in levels:
            steps += self._launches([chain for chain in level_chains if chain.kernels])
            loops: list[Region] = [chain.loop for chain in level_chains if chain.loop]
            steps += [CommandLoop(loop.count, self._steps(fuse_launches(loop))) for loop in loops]
        return steps

    def _launches(self, level_chains: list[Chain]) -> Iterator[Command]:
        others = {
            chain: work for chain in level_chains if (work := _written_elsewhere(chain.kernels[0]))
        }
        if chains := [chain for chain in level_chains if chain not in others]:
            sms = self.device.multiprocessors
            tasks = [[emit_kernel(k, sms, chain.share) for k in chain.kernels] for chain in chains]
            yield Command(
                [k for chain in chains for k in chain.kernels],
                FusedLaunch(tasks, self.starts_early),
            )
        yield from (Command([work.kernel], work) for work in others.values())

    def _enqueue(self, copy: int, after_step: Callable[[], None] | None = None) -> None:
        """One call's work, on one copy of the arguments."""
        sizes = (8 * len(launch.table) for launch in self.launches)
        starts = itertools.accumulate(sizes, initial=self.tables[copy].address)
        places, table = dict(zip(self.launches, starts, strict=False)), np.zeros(1, "int64")
        parameters, follows = np.array([table.ctypes.data], "int64"), False
        self.device.clear(self.arena.address + self.zeroed.start, len(self.zeroed))
        for _, work in _unrolled(self.program):
            if isinstance(work, FusedLaunch):
                table[0] = places[work]
                config = _configuration(work, self.device.stream, follows and self.starts_early)
                api("cuLaunchKernelEx", config, self.functions[work], parameters.ctypes.data, 0)
            else:
                work.launch(self.addresses | self.arguments.places[copy])
            follows = isinstance(work, FusedLaunch) and after_step is None
            if after_step is not None:
                after_step()

    def _capture(self, copy: int) -> Any:
        stream = self.device.stream
        api(
            "cuStreamBeginCapture",
            stream,
            driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED,
        )
        try:
            self._enqueue(copy)
        finally:
            captured = api("cuStreamEndCapture", stream)
        instance = GraphInstance(api("cuGraphInstantiate", captured, 0))
        api("cuGraphDestroy", captured)
        self.device.release_with(instance, "cuGraphExecDestroy", instance.handle)
        return instance

    def _bind_state(self) -> None:
        for x, source in self.graph.state.items():
            if isinstance(source.buffer, np.ndarray):
                source.move(DeviceArray.of(source.buffer))
            assert isinstance(source.buffer, DeviceArray)
            self.addresses[x] = source.buffer.address
        for table, places in zip(self.tables, self.arguments.places, strict=True):
            addresses = self.addresses | places
            words = [addresses[e] if isinstance(e, Variable) else e for e in self.entries]
            table.write(np.array(words, "int64"))
        libraries = (
            step.kernels[0] for step in self.steps if not isinstance(step.work, FusedLaunch)
        )
        fixed = [self.addresses.get(x, 0) for kernel in libraries for x in kernel.buffers]
        if fixed != self.fixed:
            self.captured, self.fixed = list(map(self._capture, range(len(self.tables)))), fixed
        self.moves = SharedVariable.moves

    def run(self, arguments: list[Array]) -> list[Array]:
        device = self.device
        device.activate()
        if self.waits:
            device.raise_earlier_failure()
        if self.moves != SharedVariable.moves:
            self._bind_state()
        api("cuGraphLaunch", self.captured[self.arguments.upload(arguments)].handle, device.stream)
        self.arguments.release()
        if self.graph.guards and not self.waits:
            device.unchecked[self._raise_if_failed] = None
        elif self.graph.guards and (guard := self._failed_guard()):
            raise GuardFailed(guard)
        return [
            device.download(self.addresses[x], x.static_shape, x.dtype)
            for x in self.schedule.outputs
        ]

    def timed(self, arguments: list[Array]) -> list[float]:
        """Outside the graph, with an event after each launch."""
        device, events = self.device, list[Any]()
        device.activate()
        self._bind_state()

        def mark() -> None:
            events.append(api("cuEventCreate", 0))
            api("cuEventRecord", events[-1], device.stream)

        copy = self.arguments.upload(arguments)
        mark()
        self._enqueue(copy, mark)
        self.arguments.release()
        api("cuStreamSynchronize", device.stream)
        times = dict.fromkeys((id(step) for step in self.steps), 0.0)
        for step, pair in zip(_unrolled(self.program), itertools.pairwise(events), strict=True):
            times[id(step)] += api("cuEventElapsedTime", *pair) / 1e3
        for event in events:
            api("cuEventDestroy", event)
        return list(times.values())

    def _failed_guard(self) -> Guard | None:
        flag = self.addresses[self.schedule.flag]
        code = int(self.device.download(flag, [], "int32"))
        if not code:
            return None
        self.device.clear(flag, 4)
        return self.graph.guards[code - 1]

    def _raise_if_failed(self) -> None:
        if guard := self._failed_guard():
            raise guard.error(" in an earlier call, and that function has updated nothing since")

    def listing(self) -> list[tuple[list[Kernel], str]]:
        return [
            (kernels, work.source(f"kernel{n}", True))
            if isinstance(work, FusedLaunch)
            else (
                kernels,
                f"# {'' if kernels[0].call else 'cuBLAS: '}{ascii(kernels[0].label)[1:-1]}\n",
            )
            for n, (kernels, work) in enumerate(self.steps)
        ]

    def source(self) -> str:
        return "\n\n".join([HEADER, *(source for _, source in self.listing())])


class GraphInstance:
    """An instantiated graph, which the driver frees with this object."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle


def _configuration(launch: FusedLaunch, stream: Any, starts_early: bool) -> Any:
    config, early = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = THREADS, 1, 1
    config.sharedMemBytes, config.hStream = launch.shared_bytes, stream
    config.attrs, config.numAttrs = [early], int(starts_early)
    return config
